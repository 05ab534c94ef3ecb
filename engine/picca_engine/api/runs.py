"""Starting and reading runs from Python. Needs no torch."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from picca_engine.contract.event_reader import EventReader
from picca_engine.contract.launching import start_engine
from picca_engine.contract.new_run import plan_run
from picca_engine.contract.requirements import read_verdicts
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.errors import ExitCode, InputError, PiccaError

PathName = str | os.PathLike[str]


class Run:
    """A run folder. Each property reads it anew, so it follows a run that is still going."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def status(self) -> str:
        return self.folder.state().status

    @property
    def summary(self) -> dict[str, Any]:
        return self.folder.summary()

    @property
    def profile(self) -> dict[str, Any]:
        return self.folder.settings()

    @property
    def verdicts(self) -> list[dict[str, Any]]:
        """Of `--require`: those of each key's latest check."""
        return [verdict.model_dump() for verdict in read_verdicts(self.folder)]

    def events(self, *types: str) -> Iterator[dict[str, Any]]:
        """The events so far, oldest first: all, or those of the given types."""
        for event in EventReader(self.folder.events_file).new_events():
            if not types or event.type in types:
                yield event.model_dump()


def read_run(run: PathName | None = None, *, logs: PathName = "logs") -> Run:
    """A run by its folder, or by its name under `logs`; with neither, the newest."""
    return Run(find_run(None if run is None else Path(run).expanduser(), Path(logs).expanduser()))


def train(
    profile: PathName,
    overrides: Mapping[str, Any] | None = None,
    *,
    logs: PathName = "logs",
    name: str | None = None,
    parent: PathName | None = None,
    force: bool = False,
    trust_code: bool = False,
) -> Run:
    """Run a profile in an engine process, and wait for it. An interrupt makes it save and stop.

    Raises InputError if nothing could be trained, and PiccaError if the run fails.
    """
    plan = plan_run(
        os.fspath(profile),
        as_assignments(overrides),
        Path(logs).expanduser(),
        name=name,
        parent=None if parent is None else Path(parent).expanduser(),
        force=force,
        trust_code=trust_code,
    )
    plan.refuse_missing_data()
    folder = plan.create(Path(logs).expanduser())
    engine = start_engine(folder, detach=False)
    try:
        engine.wait()
    finally:
        # Closes its stdin, and waits until it has saved.
        engine.communicate()
    end = folder.state().end
    if end is None:
        raise PiccaError(
            f"{folder.path}: the engine ended with code {engine.returncode} and no final event; "
            f"read {folder.log_file.name} there, then run `{folder.resume_command()}`"
        )
    if end.status == "failed":
        raise (InputError if end.exit_code == ExitCode.BAD_INPUT else PiccaError)(
            f"{folder.path}: {end.message}"
        )
    return Run(folder)


def as_assignments(overrides: Mapping[str, Any] | None) -> list[str]:
    """As `--set` takes them."""
    return [f"{key}={_as_toml(key, value)}" for key, value in (overrides or {}).items()]


def _as_toml(key: str, value: Any) -> str:
    # NumPy's and torch's numbers, as a sweep yields them.
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        pairs = (f"{_as_toml(key, name)} = {_as_toml(key, inner)}" for name, inner in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_as_toml(key, inner) for inner in value)}]"
    if isinstance(value, str | int | float | os.PathLike):
        plain = os.fspath(value) if isinstance(value, os.PathLike) else value
        return tomli_w.dumps({"value": plain}).removeprefix("value = ").strip()
    raise InputError(f"{key} is {value!r}; use text, a number, a truth value, a path, a list or a dict")
