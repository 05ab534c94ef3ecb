"""What a run starts from: its data, and its own or its parent's checkpoint. Needs no torch."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from picca_engine.contract.checkpoints import Checkpoint, Checkpoints, Position
from picca_engine.contract.class_edits import ClassEdits
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.caveats import skipped_caveats
from picca_engine.data.copies import Copies, Hashes, Separation, read_hashes
from picca_engine.data.later_classes import follow_edits
from picca_engine.data.stream import Records, list_entry, load_entry, rivals, scored_readings, written_names
from picca_engine.data.task_pixels import follow_pixels
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.data.tasks import Stream, Task
from picca_engine.errors import InputError, Progress, collecting, counted
from picca_engine.host.text import class_key
from picca_engine.migration import misreading_hint, unsupported_settings
from picca_engine.settings.benchmark import TaskSettings
from picca_engine.settings.presence import check_command
from picca_engine.settings.profile import Profile

MOST_NAMED_IMAGES = 200
ALTERED = "its scored images are not those of the parent run"


@dataclass(frozen=True)
class Prepared:
    stream: Stream
    task_records: list[TaskRecord]
    """The tasks, then the held-out sets."""
    checkpoint: Checkpoint | None
    parent: RunFolder | None
    """The parent, until the run has a checkpoint of its own; `checkpoint` is then the parent's last."""
    warnings: list[str]
    caveats: list[str]
    hashes: dict[str, Hashes]
    """The image hashes for the run to store, or none if it resumes."""
    class_edits: ClassEdits
    """What is yet to be changed in the parent's classes."""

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
    """Reads a run's sets and finds its checkpoint, or raises with every set's problems."""
    benchmark = profile.benchmark
    parent = None if checkpoint else parent_of(run)
    known = read_task_records(run.path) if checkpoint else {}
    edits = run.record().get("class_edits", {}) if parent else {}
    if parent is not None:
        checkpoint = Checkpoints(parent.checkpoints).final(len(parent.profile().benchmark.task_names()))
        known = {name: record.edited(edits) for name, record in bequest(parent, profile).items()}
    trained = benchmark.task_names()[: checkpoint.position.task if checkpoint else 0]
    problems: list[str] = []
    listed = {}
    # All are listed first, so that the last set's faults need not wait until the others have been decoded.
    for entry in (e for e in benchmark.entries if e.part_names()[0] not in known):
        with collecting(problems):
            listed[entry.name] = list_entry(entry, benchmark, progress)
    if problems:
        raise InputError(*problems)
    sets = Sets(profile, known, progress)
    for entry in benchmark.entries:
        with collecting(problems):
            if all(name in known and known[name].inherited for name in entry.part_names()):
                sets.add_inherited(entry)
            else:
                dataset = listed.pop(entry.name, None)
                sets.add_own(entry, load_entry(entry, benchmark, progress, trained, dataset, known))
    if problems:
        raise InputError(*(problem + misreading_hint(run.path) * bool(known) for problem in problems))
    hashes = sets.keep_apart(parent) if parent or checkpoint is None else {}
    tasks = sets.tasks
    count = len(benchmark.task_names())
    stream = Stream(tasks[:count], tasks[count:], rivals(benchmark))
    check = check_command(str(run.profile_file))
    left_out = skipped_caveats(benchmark, stream.rivals)
    warnings = [
        *left_out,
        *sets.warnings,
        *sets.altered,
        *(_skipped(task, check) for task in tasks if task.skipped),
    ]
    caveats = [
        *left_out,
        *sets.altered,
        *(f"{task.name}: {caveat}" for task in tasks for caveat in task.caveats),
        *sets.leaks,
        *(f"{record.name}: its classes were edited" for record in sets.task_records if record.label_of),
    ]
    if parent is not None:
        warnings += changes_from(parent, profile)
    if (
        benchmark.rules.joint_labels
        and not benchmark.rules.grows
        and any(e.inherited for e in sets.task_records)
    ):
        caveats.append("the parent's rows were scored without the new tasks' classes")
    return Prepared(stream, sets.task_records, checkpoint, parent, warnings, caveats, hashes, edits)


def changes_from(parent: RunFolder, profile: Profile) -> Iterator[str]:
    for setting in unsupported_settings(parent.settings()):
        yield f"the parent was trained with {setting}, so the new tasks are trained without it"
    then, now = parent.profile().benchmark.protocol, profile.benchmark.protocol
    if then != now:
        yield f"the parent's scores under {then} are left out, and its last model is scored under {now}"


def bequest(parent: RunFolder, profile: Profile) -> dict[str, TaskRecord]:
    """Returns the parent's sets, but for those that it held out and that are trained on now."""
    parents = parent.profile().benchmark
    kept = {*parents.task_names(), *profile.benchmark.holdout_names()}
    return {
        name: replace(entry, steps=0, inherited=True, protocol=entry.protocol or parents.protocol)
        for name, entry in read_task_records(parent.path).items()
        if name in kept
    }


class Sets:
    """Reads a run's sets one by one, and holds each against what is `known` of it."""

    def __init__(self, profile: Profile, known: Records, progress: Progress) -> None:
        self.profile = profile
        self.benchmark = profile.benchmark
        self.known = known
        self.progress = progress
        self.tasks: list[Task] = []
        self.task_records: list[TaskRecord] = []
        self.warnings: list[str] = []
        self.altered: list[str] = []

    @property
    def leaks(self) -> list[str]:
        """The caveats of published splits that keep images which were trained on."""
        return [
            f"{record.name}: {record.copies.caveat}" for record in self.task_records if record.copies.caveat
        ]

    def add_own(self, entry: TaskSettings, parts: list[Task]) -> None:
        names = set(self.benchmark.task_names())
        for task in parts:
            label_of: dict[str, int | None] = {}
            if task.name not in self.known:
                # A dropped class may be held out, to see that it is refused.
                wanted = written_names(entry, task) if task.name in names else task.classes
                learned = [record for record in self.task_records if record.name in names]
                task, label_of = follow_edits(task, learned, wanted)
                task = self._as_served(task) if self.benchmark.rules.grows else task
            now = TaskRecord.of(task, _steps(entry, task, self.profile), root=self.benchmark.root)
            record = self.known.get(task.name) or replace(
                now, reading=task.reading or {}, hashed=True, label_of=label_of
            )
            if changes := record.changes(now):
                raise InputError(
                    f"{task.name}: its {' and its '.join(changes)} have changed since the run began "
                    f"({task.location}); put the data back as it was, or start a new run"
                )
            self.tasks.append(task)
            self.task_records.append(record)

    def _as_served(self, task: Task) -> Task:
        """Gives a task, or a held-out set of learned classes, the pixel rule of the earlier tasks."""
        names = set(self.benchmark.task_names())
        pairs = zip(self.tasks, self.task_records, strict=True)
        earlier = [(other, record.pixel_rule) for other, record in pairs if other.name in names]
        learned = (class_key(name) for other, _ in earlier for name in other.classes)
        if task.name not in names and set(map(class_key, task.classes)).isdisjoint(learned):
            return task
        return follow_pixels(task, earlier)

    def add_inherited(self, entry: TaskSettings) -> None:
        """Adds a parent's set, which is scored if its test images lie under our root or the parent's."""
        earlier = [self.known[name] for name in entry.part_names()]
        reasons = []
        for root, parts in scored_readings(entry, self.benchmark, self.known, self.progress):
            if isinstance(parts, InputError):
                reasons.append(parts.problems[0])
                continue
            pairs = list(zip(earlier, map(TaskRecord.of, parts), strict=True))
            if all(record.same_classes(now) for record, now in pairs):
                changed = [record.name for record, now in pairs if record.changes(now)]
                self.altered += [f"{name}: {ALTERED}" for name in changed]
                self.tasks += parts
                self.task_records += [
                    replace(
                        record,
                        root=root,
                        published=now.published,
                        test_sha256=record.test_sha256 or now.test_sha256,
                    )
                    for record, now in pairs
                ]
                return
            reasons.append(f"{entry.name}: its classes are not those of the parent run")
        if not all(record.is_emptied for record in earlier):
            self.warnings.append(f"{entry.name} is not scored. {reasons[0]}")
        self.tasks += [record.without_images() for record in earlier]
        self.task_records += earlier

    def keep_apart(self, parent: RunFolder | None) -> dict[str, Hashes]:
        """Leaves out the copies between the sets, once all are added. Returns the hashes to store."""
        if not self.tasks:
            return {}
        stored = self._hashes_from(parent) if parent else {}
        published = {record.name for record in self.task_records if record.published}
        separation = Separation(self.tasks, stored, published)
        names = set(self.benchmark.task_names())
        # A held-out set is scored before the run's first task is trained.
        ages = [(not record.inherited, record.name in names) for record in self.task_records]
        for index in sorted(range(len(ages)), key=ages.__getitem__):
            self._leave_out(index, *separation.of(self.tasks[index]))
        return {task.name: Hashes.of(task, stored.get(task.name)) for task in self.tasks}

    def _leave_out(self, index: int, copies: Copies, notes: list[str]) -> None:
        whole, record = self.tasks[index], self.task_records[index]
        task = copies.left_out_of(whole)
        if record.inherited:
            self.warnings += [f"{task.name}: {note}" for note in notes if copies.unscored]
            if copies.unscored and f"{task.name}: {ALTERED}" not in self.altered:
                self.altered.append(f"{task.name}: {ALTERED}")
            unscored = sorted({*record.copies.unscored, *copies.unscored})
            copies = Copies(record.copies.untrained, unscored, copies.caveat or record.copies.caveat)
        elif not task.test or (whole.train and not task.train):
            raise InputError(
                f"{task.name}: {'; '.join(notes)}, which leaves none; give it other images, or remove it"
            )
        elif copies.untrained or copies.unscored:
            steps = _steps(self.benchmark.entry_of(task.name), task, self.profile)
            record = replace(record.with_splits_of(task), steps=steps)
        self.tasks[index] = task if record.inherited else replace(task, notes=[*task.notes, *notes])
        self.task_records[index] = replace(record, copies=copies)

    def _hashes_from(self, parent: RunFolder) -> dict[str, Hashes]:
        """Reads the parent's hashes, and makes those that it lacks from the images that are still there."""
        has_hashes = any(record.hashed for record in self.known.values())
        stored = read_hashes(parent.image_hashes, self.known) if has_hashes else {}
        # The parent's shots and seed chose its training images.
        parents = parent.profile().benchmark.model_copy(update={"holdout": self.benchmark.holdout})
        records = {record.name: record for record in self.task_records}
        for entry in self.benchmark.entries:
            lacking = [name for name in entry.part_names() if name in self.known and not records[name].hashed]
            if not lacking:
                continue
            benchmark = parents.model_copy(update={"root": records[lacking[0]].root or self.benchmark.root})
            with suppress(InputError):
                for task in load_entry(entry, benchmark, self.progress, records=self.known):
                    if records[task.name].train_sha256 in (None, TaskRecord.of(task).train_sha256):
                        stored[task.name] = Hashes.of(task, stored.get(task.name))
                        records[task.name] = replace(records[task.name], hashed=True)
            self.warnings += [
                f"{name}: its images are gone or changed, and its run stored no hashes, "
                "so copies of them may go unnoticed"
                for name in lacking
                if not records[name].hashed
            ]
        self.task_records = list(records.values())
        return stored


def _steps(entry: TaskSettings, task: Task, profile: Profile) -> int:
    train = profile.train
    images = len(task.train)
    if not images:
        return 0
    if (epochs := profile.epochs_of(entry)) is None:
        return entry.steps or train.steps_for(images)
    return math.ceil(epochs * math.ceil(images / train.batch_size))


def _skipped(task: Task, check: str) -> str:
    named = "".join(f"\n  {line}" for line in task.skipped[:MOST_NAMED_IMAGES])
    rest = f"\n  `{check}` names them all" if task.skipped[MOST_NAMED_IMAGES:] else ""
    return f"{task.name}: {counted(len(task.skipped), 'unreadable image')} skipped:{named}{rest}"
