"""From a profile and its options to a run folder that an engine can start."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from picca_engine import limits
from picca_engine.contract.class_edits import ClassEdits, new_names, parse_edits
from picca_engine.contract.method_code import MethodCode, code_of, method_file
from picca_engine.contract.requirements import refuse_if_missed
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.errors import InputError, printable
from picca_engine.migration import unsupported_settings
from picca_engine.settings import presence
from picca_engine.settings.changes import added_sets, continued
from picca_engine.settings.loading import find_profile, load_profile, read_table, stated_keys
from picca_engine.settings.profile import Profile
from picca_engine.stored import TASKS_FILE


@dataclass(frozen=True)
class PlannedRun:
    """A run whose settings are known to be valid, and that has touched no disk yet."""

    profile: Profile
    source: str
    """The profile as the user named it."""
    name: str | None = None
    """The folder's name. Default: the time, the profile, the method and the seed."""
    parent: Path | None = None
    stated: frozenset[str] = frozenset()
    """The keys that the user gave, as against defaults."""
    code: MethodCode | None = None
    """A custom method's source, which this user trusts."""
    overrides: tuple[str, ...] = ()
    requirements: tuple[str, ...] = ()
    """The conditions of --require, which whatever finishes the run judges."""
    class_edits: ClassEdits = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.name is not None and not _is_folder_name(self.name):
            raise InputError(
                f"--name is {self.name!r}; use the bare name of a folder, of at most "
                f"{limits.NAME_LENGTH} bytes, and --logs for the folder around it"
            )

    @property
    def label(self) -> str:
        method = self.profile.method.name.rpartition(":")[2]
        return self.name or f"{Path(self.source).stem}-{method}-seed{self.profile.train.seed}"

    @property
    def check_command(self) -> str:
        return presence.check_command(self.source, self.overrides, self.parent)

    def refuse_missing_data(self) -> None:
        """Raises if data is missing. It comes before `create`, so that such a run leaves no folder."""
        benchmark = self.profile.benchmark
        if self.parent is not None:
            benchmark = added_sets(benchmark, RunFolder(self.parent).profile().benchmark)
        presence.refuse_missing(benchmark, self.check_command)

    def with_seed(self, seed: int) -> Self:
        train = self.profile.train.model_copy(update={"seed": seed})
        profile = self.profile.model_copy(update={"train": train})
        return replace(self, profile=profile, stated=self.stated | {"train.seed"})

    def create(self, logs: Path) -> RunFolder:
        run = RunFolder.create(logs, self.label, exact=self.name is not None)
        self.initialise(run)
        return run

    def initialise(self, run: RunFolder) -> None:
        try:
            edits = {"class_edits": self.class_edits} if self.class_edits else {}
            run.initialise(self.profile, self.source, self.parent, self.requirements, **edits)
            if self.code is not None:
                self.code.keep_in(run, named="method.name" in self.stated)
        except OSError as error:
            raise InputError(f"{run.path}: cannot be written: {error.strerror}; use --logs DIR") from None


def plan_run(
    profile: str | Path,
    overrides: Sequence[str] = (),
    logs: Path = Path("logs"),
    *,
    seed: int | None = None,
    name: str | None = None,
    parent: str | Path | None = None,
    force: bool = False,
    trust_code: bool = False,
) -> PlannedRun:
    """Checks everything that can be checked without the data. `parent` is a run folder or its name.

    `force` takes a parent that has missed a requirement, and `trust_code` one whose method is new code.
    """
    for setting in unsupported_settings(read_table(find_profile(profile))):
        raise InputError(f"{profile}: it has {setting}; delete that line from a copy of the file")
    given = tuple(overrides)
    overrides = [*overrides, *([] if seed is None else [f"train.seed={seed}"])]
    if parent is None:
        finished = None
        settings = load_profile(profile, overrides)
    else:
        finished = finished_run(parent, logs, "--from")
        if not force:
            refuse_if_missed(finished)
        earlier = finished.profile()
        settings = continued(load_profile(profile, overrides, earlier), earlier, str(find_profile(profile)))
    stated = stated_keys(profile, overrides)
    owner = finished if "method.name" not in stated else _run_around(find_profile(profile), settings)
    code = code_of(owner) if owner else MethodCode.read(method_file(settings))
    if code is not None:
        code.require_trust() if owner and not trust_code else code.trust()
    return PlannedRun(settings, str(profile), name, finished.path if finished else None, stated, code, given)


def create_run(
    profile: str | Path, overrides: Sequence[str] = (), logs: Path = Path("logs"), **options: Any
) -> RunFolder:
    """Makes a run folder under `logs` from `plan_run`'s arguments. Bad input leaves nothing."""
    return plan_run(profile, overrides, logs, **options).create(logs)


def plan_edits(
    parent: RunFolder,
    drops: Sequence[str],
    renames: Sequence[str],
    logs: Path,
    name: str | None = None,
    *,
    force: bool = False,
    trust_code: bool = False,
) -> PlannedRun:
    """Plans the run that is a finished one with classes dropped, renamed or merged."""
    profile, by_task = parent.profile(), learned_classes(parent)
    edits = parse_edits(drops, renames, (each for names in by_task.values() for each in names))
    for task, names in by_task.items():
        if not profile.benchmark.rules.joint_labels and len(new_names(edits, names)) == 1 < len(names):
            raise InputError(
                f"{parent.path}: {task} would keep only {new_names(edits, names)[0]!r}, which under "
                f"{profile.benchmark.protocol} has no rival; keep two of its classes, or drop them all"
            )
    if not force:
        refuse_if_missed(parent)
    if (code := code_of(parent)) is not None:
        code.trust() if trust_code else code.require_trust()
    source = parent.record().get("source") or parent.name
    plan = PlannedRun(profile, source, name, parent.path, code=code, class_edits=edits)
    if name and os.path.lexists(logs / name):
        raise InputError(f"{logs / name} exists; choose another --name")
    return plan


def learned_classes(run: RunFolder) -> dict[str, list[str]]:
    """Returns each task's class names, or raises if a run has none."""
    benchmark = run.profile().benchmark
    records = {record["name"]: record["classes"] for record in run.read_json(run.path / TASKS_FILE)["tasks"]}
    by_task = {task: records[task] for task in benchmark.task_names()}
    if not any(by_task.values()):
        raise InputError(
            f"{run.path}: its tasks under {benchmark.protocol} have captions and no classes; "
            "name a run that was trained on labelled images"
        )
    return by_task


def finished_run(name: str | Path, logs: Path, wanted_by: str) -> RunFolder:
    run = find_run(name, logs)
    status = run.state().status
    if status != "finished":
        way_out = "wait for its end" if status == "running" else f"finish it with `{run.resume_command()}`"
        raise InputError(
            f"{wanted_by} {name}: its status is {status}, and only a finished run will do; {way_out}"
        )
    return run


def _run_around(file: Path, settings: Profile) -> RunFolder | None:
    """Returns the run whose own profile.toml `file` is, as the user has not named that run's code."""
    run = RunFolder(file.resolve().parent)
    is_its_profile = method_file(settings) and file.resolve() == run.profile_file and run.is_run()
    return run if is_its_profile and run.profile().method.name == settings.method.name else None


def _is_folder_name(name: str) -> bool:
    is_bare = name.strip() not in ("", ".", "..") and "/" not in name and name == printable(name)
    return is_bare and len(name.encode()) <= limits.NAME_LENGTH
