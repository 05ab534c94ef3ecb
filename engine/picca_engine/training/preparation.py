"""What a run starts from: its data, and its own or its parent's checkpoint. Needs no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from picca_engine.contract.checkpoints import Checkpoint, Checkpoints, Position
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.caveats import skipped_caveats
from picca_engine.data.dataset import Dataset
from picca_engine.data.stream import Records, list_entry, load_entry, rivals, scored_readings
from picca_engine.data.task_pixels import follow_pixels
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.data.tasks import Stream, Task
from picca_engine.errors import InputError, Progress
from picca_engine.host.text import class_key
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.presence import check_command
from picca_engine.settings.profile import Profile
from picca_engine.settings.retired import unhonoured

MOST_NAMED_IMAGES = 200


@dataclass(frozen=True)
class Prepared:
    stream: Stream
    task_records: list[TaskRecord]
    """The tasks, then the held-out sets."""
    checkpoint: Checkpoint | None
    parent: RunFolder | None
    """Set until the run has a checkpoint of its own; `checkpoint` is then the parent's last."""
    warnings: list[str]
    caveats: list[str]

    @property
    def position(self) -> Position:
        return self.checkpoint.position if self.checkpoint else Position(0, 0)

    @property
    def resumes(self) -> bool:
        return self.checkpoint is not None and self.parent is None

    @property
    def sets(self) -> list[Task]:
        return [*self.stream.tasks, *self.stream.holdout]


def parent_of(run: RunFolder) -> RunFolder | None:
    path = run.record().get("parent")
    if path is not None and not RunFolder(Path(path)).is_run():
        raise InputError(
            f"{path}: the run given by --from is gone, and is needed until the first checkpoint; put it back"
        )
    return None if path is None else RunFolder(Path(path))


def prepare(run: RunFolder, profile: Profile, checkpoint: Checkpoint | None, progress: Progress) -> Prepared:
    """Raises one InputError with every task's problems."""
    benchmark, parent = profile.benchmark, None if checkpoint else parent_of(run)
    known = read_task_records(run.path) if checkpoint else {}
    if parent is not None:
        checkpoint = Checkpoints(parent.checkpoints).final(len(parent.profile().benchmark.task_names()))
        known = _bequest(parent, profile)
    trained = benchmark.task_names()[: checkpoint.position.task if checkpoint else 0]
    entries = [*benchmark.tasks, *benchmark.holdout]
    own = [e for e in entries if not all(name in known and known[name].inherited for name in e.part_names())]
    listed = _list_all(own, benchmark, known, progress)
    sets, problems = _Sets(profile, known, progress), []
    for entry in entries:
        try:
            if entry.name in listed:
                sets.add_own(entry, trained, listed.pop(entry.name))
            else:
                sets.add_inherited(entry)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    tasks, count = sets.tasks, len(benchmark.task_names())
    stream = Stream(tasks[:count], tasks[count:], rivals(benchmark))
    check = check_command(str(run.profile_file))
    left_out = skipped_caveats(benchmark, stream.rivals)
    warnings = [
        *left_out,
        *sets.unscored,
        *sets.altered,
        *(_skipped(task, check) for task in tasks if task.skipped),
    ]
    caveats = [
        *left_out,
        *sets.altered,
        *(f"{task.name}: {caveat}" for task in tasks for caveat in task.caveats),
    ]
    if parent is not None:
        warnings += changes_from(parent, profile)
    if (
        benchmark.rules.joint_labels
        and not benchmark.rules.grows
        and any(e.inherited for e in sets.task_records)
    ):
        caveats.append("the parent's rows were scored without the new tasks' classes")
    return Prepared(stream, sets.task_records, checkpoint, parent, warnings, caveats)


def inherited_sets(
    parent: RunFolder, profile: Profile, entries: list[TaskSettings], progress: Progress
) -> tuple[list[Task], list[str]]:
    """Those of a parent's sets that a continued run could score, and warnings about the others."""
    sets = _Sets(profile, _bequest(parent, profile), progress)
    for entry in entries:
        sets.add_inherited(entry)
    return [task for task in sets.tasks if task.test], [
        *sets.unscored,
        *sets.altered,
        *changes_from(parent, profile),
    ]


def changes_from(parent: RunFolder, profile: Profile) -> Iterator[str]:
    for setting in unhonoured(parent.settings()):
        yield f"the parent was trained with {setting}, so the new tasks are trained without it"
    before, now = parent.profile().benchmark.protocol, profile.benchmark.protocol
    if before != now:
        yield f"the parent's scores under {before} are left out, and its last model is scored under {now}"


def _list_all(
    entries: list[TaskSettings], benchmark: BenchmarkSettings, known: Records, progress: Progress
) -> dict[str, Dataset]:
    """First of all, so that the last set's faults need not wait until the others have been decoded."""
    listed, problems = {}, []
    for entry in entries:
        try:
            listed[entry.name] = list_entry(entry, benchmark, progress, known)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    return listed


def _bequest(parent: RunFolder, profile: Profile) -> dict[str, TaskRecord]:
    """The parent's sets, but for those that it held out and that are trained on now."""
    theirs = parent.profile().benchmark
    still = {*theirs.task_names(), *profile.benchmark.holdout_names()}
    return {
        name: replace(entry, steps=0, inherited=True, protocol=entry.protocol or theirs.protocol)
        for name, entry in read_task_records(parent.path).items()
        if name in still
    }


class _Sets:
    """Reads a run's sets one by one, and holds each against what is `known` of it."""

    def __init__(self, profile: Profile, known: dict[str, TaskRecord], progress: Progress) -> None:
        self.profile, self.benchmark, self.known, self.progress = profile, profile.benchmark, known, progress
        self.tasks: list[Task] = []
        self.task_records: list[TaskRecord] = []
        self.unscored: list[str] = []
        self.altered: list[str] = []

    def add_own(self, entry: TaskSettings, trained: list[str], listed: Dataset) -> None:
        for task in load_entry(entry, self.benchmark, self.progress, trained, listed, self.known):
            if self.benchmark.rules.grows and task.name not in self.known:
                task = self._as_served(task)
            now = TaskRecord.of(task, _steps(entry, task, self.profile), root=self.benchmark.root)
            before = self.known.get(task.name) or replace(now, reading=task.reading or {})
            if changes := before.changes(now):
                raise InputError(
                    f"{task.name}: its {' and its '.join(changes)} have changed since the run began "
                    f"({task.location}); put the data back as it was, or start a new run"
                    + (". The release that began it may have misread them" if before.reading is None else "")
                )
            self.tasks.append(task)
            self.task_records.append(before)

    def _as_served(self, task: Task) -> Task:
        """The tasks' images, and held-out ones of their classes, all become pixels alike."""
        names = set(self.benchmark.task_names())
        pairs = zip(self.tasks, self.task_records, strict=True)
        earlier = [(other, record.pixel_rule) for other, record in pairs if other.name in names]
        learned = (class_key(name) for other, _ in earlier for name in other.classes)
        if task.name not in names and set(map(class_key, task.classes)).isdisjoint(learned):
            return task
        return follow_pixels(task, earlier)

    def add_inherited(self, entry: TaskSettings) -> None:
        """A parent's set is scored where its test images still exist: under our root, or under its own."""
        earlier, reasons = [self.known[name] for name in entry.part_names()], []
        for root, found in scored_readings(entry, self.benchmark, self.known, self.progress):
            if isinstance(found, InputError):
                reasons.append(found.problems[0])
                continue
            pairs = list(zip(earlier, map(TaskRecord.of, found), strict=True))
            if all(before.same_classes(now) for before, now in pairs):
                changed = [before.name for before, now in pairs if before.changes(now)]
                self.altered += [
                    f"{name}: its scored images are not those of the parent run" for name in changed
                ]
                self.tasks += found
                self.task_records += [replace(before, root=root) for before in earlier]
                return
            reasons.append(f"{entry.name}: its classes are not those of the parent run")
        self.unscored.append(f"{entry.name} is not scored. {reasons[0]}")
        self.tasks += [before.without_images() for before in earlier]
        self.task_records += earlier


def _steps(entry: TaskSettings, task: Task, profile: Profile) -> int:
    train, images = profile.train, len(task.train)
    if not images:
        return 0
    epochs = entry.epochs or (None if entry.steps else train.epochs)
    if epochs is None:
        return entry.steps or train.steps_for(images)
    return math.ceil(epochs * (images // min(train.batch_size, images)))


def _skipped(task: Task, check: str) -> str:
    named = "".join(f"\n  {line}" for line in task.skipped[:MOST_NAMED_IMAGES])
    rest = f"\n  `{check}` names them all" if task.skipped[MOST_NAMED_IMAGES:] else ""
    count = len(task.skipped)
    return f"{task.name}: {count:,} unreadable image{'s' * (count > 1)} skipped:{named}{rest}"
