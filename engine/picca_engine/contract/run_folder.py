"""A run's folder, through which everything between the engine and its viewers passes."""

import itertools
import json
import os
import re
import shlex
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self, get_args

from picca_engine.contract.event_reader import SNAPSHOT_FILE, SUMMARY_FILE, EventReader
from picca_engine.contract.liveness import Liveness
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import Summary, summarise
from picca_engine.errors import InputError, suggest
from picca_engine.migration import refuse_resuming, retired_settings
from picca_engine.settings.loading import dump_profile, load_profile, read_table, to_table
from picca_engine.settings.profile import Profile, Table
from picca_engine.stored import (
    FORMAT,
    RECORD_FILE,
    DamageError,
    checksum,
    read_json,
    run_id_of,
    unreadable,
    unsound,
    write_atomically,
    write_json,
)

Request = Literal["stop", "pause", "evaluate", "save"]
"""What a viewer asks of an engine. `pause` holds while its file exists; the engine removes the others."""
_SEAL_MARK = b"\n# crc32 "


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.name = self.path.name
        self.profile_file = self.path / "profile.toml"
        self.record_file = self.path / RECORD_FILE
        self.events_file = self.path / "events.jsonl"
        self.snapshot_file = self.path / SNAPSHOT_FILE
        self.log_file = self.path / "engine.log"
        self.summary_file = self.path / SUMMARY_FILE
        self.checkpoints = self.path / "checkpoints"
        self.image_hashes = self.checkpoints / "images"
        self.requests = self.path / "requests"
        self.liveness = Liveness(self.path)

    @classmethod
    def create(cls, logs: Path, label: str, *, exact: bool = False) -> Self:
        """Makes an empty folder under `logs`: named `label` if exact, else after the time and label."""
        stem = label if exact else f"{time.strftime('%Y%m%d-%H%M%S')}-{slug(label)}"
        try:
            logs.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                path = logs / (stem if attempt == 1 else f"{stem}-{attempt}")
                try:
                    path.mkdir()
                    break
                except FileExistsError:
                    if exact:
                        raise InputError(f"{path} exists; add --resume, or choose another --name") from None
        except OSError as error:
            raise InputError(f"{logs}: cannot make a run folder: {error.strerror}; use --logs DIR") from None
        return cls(path)

    def initialise(
        self,
        profile: Profile,
        source: str = "",
        parent: Path | None = None,
        requirements: Sequence[str] = (),
        **more: Any,
    ) -> None:
        """Writes what an engine needs to begin, and `more` into run.json. `source` names the profile."""
        # A run that starts over keeps its gate.
        earlier = self.record().get("unjudged", []) if self.is_run() else []
        self.checkpoints.mkdir(0o700, exist_ok=True)
        self.requests.mkdir(exist_ok=True)
        self.events_file.touch()
        self.log_file.write_text(f"picca-tui engine log, format {FORMAT}\n")
        record = {"created": time.time(), "source": source, "parent": parent and str(parent), "pid": None}
        ids = {"id": uuid.uuid4().hex, "parent_id": parent and run_id_of(parent)}
        unjudged = list(dict.fromkeys([*earlier, *requirements]))
        write_json(self.record_file, record | ids | more | {"unjudged": unjudged})
        self._write_profile_text(dump_profile(profile))

    def is_run(self) -> bool:
        return os.path.isfile(self.profile_file) and os.path.isfile(self.record_file)  # noqa: PTH113

    def is_half_made(self) -> bool:
        """Whether it holds nothing but what an interrupted `initialise` leaves."""
        initial = {self.checkpoints, self.requests, self.events_file, self.log_file, self.record_file}
        initial |= {self.liveness.lock_file, self.liveness.heartbeat_file, self.path / "method"}
        if not self.path.is_dir() or self.has_progress():
            return False
        return all(path in initial or path.suffix == ".partial" for path in self.path.iterdir())

    def has_progress(self) -> bool:
        """Whether starting over would lose a checkpoint or a result."""
        state = self.reader().catch_up()
        stored = (path for path in self.checkpoints.glob("[!.]*") if path != self.image_hashes)
        return state.saved is not None or state.status == "finished" or any(stored)

    def clear(self) -> None:
        """Deletes the results of the attempts so far. The user's own files stay."""
        for file in (self.summary_file, self.snapshot_file, self.events_file):
            file.unlink(missing_ok=True)

    @property
    def id(self) -> str | None:
        """The id that seals the run's files together, if it has one."""
        return run_id_of(self.path)

    def read_json(self, file: Path) -> dict[str, Any]:
        """Reads a JSON file of the run, and refuses one that is damaged or that another run wrote."""
        return read_json(file, run_id=self.id)

    def write_json(self, file: Path, content: dict[str, Any]) -> None:
        write_json(file, content, run_id=self.id)

    def write_summary(self, summary: Summary) -> None:
        """Writes summary.json unsealed, so that equal runs have equal ones. No command relies on it."""
        write_atomically(self.summary_file, f"{json.dumps(summary, indent=1, allow_nan=False)}\n".encode())

    def mend_summary(self, summary: Summary) -> None:
        """Writes a finished run's summary.json again if it is damaged or another run's."""
        with suppress(InputError):
            stored = read_json(self.summary_file)
            # Keys are added over time, so only those that tell runs apart are compared.
            if all(
                stored.get(key) == summary[key] for key in ("status", "method", "seed", "tasks", "matrix")
            ):
                return
        # A colleague who may not write still gets the results.
        with suppress(OSError):
            self.write_summary(summary)

    def profile_text(self) -> str:
        """Returns the stored profile's text without its seal. Raises if it is damaged."""
        try:
            content = self.profile_file.read_bytes()
            run_id = self.id
        except OSError as error:
            raise unreadable(self.profile_file, error) from None
        text = content.partition(_SEAL_MARK)[0]
        if content == _sealed_profile(text, run_id):
            return text.decode()
        if run_id is not None or text != content:
            raise unsound(self.profile_file)
        # Without a seal, the last table shows that no default will stand in for a lost line.
        if b"[logging]" not in text:
            raise DamageError.of(self.profile_file, "it has lost its end")
        return text.decode(errors="replace")

    def profile(self) -> Profile:
        self.profile_text()
        return load_profile(self.profile_file)

    def settings(self) -> Table:
        """Returns the settings as they are stored, retired keys included."""
        return to_table(self.profile(), read_table(self.profile_file))

    def refuse_unless_resumable(self) -> None:
        refuse_resuming(self.path, self.settings())

    def write_profile(self, profile: Profile) -> None:
        """Replaces the stored profile. Retired keys stay, as the run was trained with them."""
        self._write_profile_text(dump_profile(profile, retired_settings(read_table(self.profile_file))))

    def _write_profile_text(self, text: str) -> None:
        write_atomically(self.profile_file, _sealed_profile(text.encode(), self.id))

    def record(self) -> dict[str, Any]:
        return read_json(self.record_file)

    def update_record(self, **fields: Any) -> None:
        write_json(self.record_file, self.record() | fields)

    def reader(self) -> EventReader:
        return EventReader(self.events_file, from_snapshot=True)

    def refresh(self, reader: EventReader) -> RunState:
        """Brings a reader up to date, with the run's true status."""
        # This comes first: an engine that ends between the two looks has left its final event by then.
        alive = self.liveness.is_alive()
        state = reader.catch_up()
        if state.end is None:
            state.status = "running" if alive else "crashed"
        elif state.end.status != "finished":
            # A new engine holds the run for a moment before its first event puts the last End behind it.
            beat = self.liveness.last_beat() if alive else None
            taken_again = beat is not None and time.time() - beat[1] > state.end.time
            state.status = "running" if taken_again else state.end.status
        return state

    def state(self) -> RunState:
        return self.refresh(self.reader())

    def summary(self) -> Summary:
        """Returns the results so far, with the true status and the folder's present path."""
        self.record()  # Refuses a newer format.
        return summarise(self.state(), self.path)

    def request(self, request: Request) -> None:
        try:
            self.requests.mkdir(exist_ok=True)
            (self.requests / request).touch()
        except OSError as error:
            raise InputError(
                f"{self.requests}: cannot ask for {request}: {error.strerror}; it takes write permission"
            ) from None

    def withdraw(self, *requests: Request) -> None:
        for request in requests or get_args(Request):
            (self.requests / request).unlink(missing_ok=True)

    def log_tail(self, lines: int, most_bytes: int = 256 * 1024) -> list[str]:
        try:
            with self.log_file.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - most_bytes))
                return log.read().decode(errors="replace").splitlines()[-lines:]
        except OSError:
            return []

    def resume_command(self) -> str:
        return f"picca-tui resume {shlex.quote(str(self.path))}"


def _sealed_profile(text: bytes, run_id: str | None) -> bytes:
    advice = b"Do not edit this file; `picca-tui resume --set` changes a setting."
    return b"%s%s%08x. %s\n" % (text, _SEAL_MARK, checksum(text, run_id), advice)


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("-.")[:80] or "run"


def list_runs(logs: Path) -> list[RunFolder]:
    """Returns the runs under `logs`, oldest first."""
    runs = [RunFolder(path) for path in logs.iterdir()] if logs.is_dir() else []
    return sorted((run for run in runs if run.is_run()), key=lambda run: (_created(run), run.name))


def _created(run: RunFolder) -> float:
    try:
        return float(run.record()["created"])
    except (InputError, KeyError, TypeError, ValueError):
        # A command that is given no run would else pass over a damaged newest one in silence.
        return run.record_file.stat().st_mtime


def find_run(name: str | Path | None, logs: Path) -> RunFolder:
    """Returns a run by its folder or by its name under `logs`; with no name, the newest."""
    # Shells leave the ~ of `--from=~/run` alone.
    paths = [] if name is None else [Path(os.path.expanduser(name)), logs / name]  # noqa: PTH111 (never raises)
    for candidate in map(RunFolder, paths):
        if candidate.is_run():
            candidate.record()  # Refuses a newer format.
            return candidate
    runs = list_runs(logs)
    if name is None and runs:
        return find_run(runs[-1].path, logs)
    if not runs:
        prefix = f"{name}: not a run folder, and " if name else ""
        raise InputError(
            f"{prefix}{logs} holds no runs; use --logs DIR, or start one with `picca-tui run demo`"
        )
    raise InputError(f"{name}: no such run in {logs}; {suggest(str(name), [run.name for run in runs[-20:]])}")
