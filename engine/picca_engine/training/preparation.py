"""What a run starts from: its data, and its own or its parent's checkpoint. Needs no torch."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from picca_engine.contract.benchmark_settings import TaskSettings
from picca_engine.contract.errors import InputError, Progress
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.settings import Profile
from picca_engine.data.stream import load_entry, load_scored
from picca_engine.data.tasks import Stream, Task
from picca_engine.training.checkpoints import Checkpoint, Checkpoints, Position
from picca_engine.training.ledger import Entry, read_ledger

MOST_NAMED_IMAGES = 200


@dataclass(frozen=True)
class Prepared:
    stream: Stream
    ledger: list[Entry]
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
    known = read_ledger(run.path) if checkpoint else {}
    if parent is not None:
        checkpoint = Checkpoints(parent.checkpoints).final(len(parent.profile().benchmark.task_names()))
        known = {
            name: replace(entry, steps=0, inherited=True) for name, entry in read_ledger(parent.path).items()
        }
    trained = benchmark.task_names()[: checkpoint.position.task if checkpoint else 0]
    tasks, ledger, warnings, caveats, problems = [], [], [], [], []
    for entry in (*benchmark.tasks, *benchmark.holdout):
        earlier = [known[name] for name in entry.part_names() if name in known]
        # A set that the parent held out may be trained on now.
        inherited = any(
            one.inherited and (one.name in trained or entry in benchmark.holdout) for one in earlier
        )
        try:
            if inherited:
                found = _inherited(entry, earlier, profile, progress, warnings)
            else:
                found = load_entry(entry, benchmark, progress, trained)
        except InputError as error:
            problems += error.problems
            continue
        for task in found:
            now, before = (
                Entry.of(task, _steps(entry, task, profile), inherited=inherited),
                known.get(task.name),
            )
            changes = before.changes(now) if before else []
            if changes and inherited:
                caveats.append(f"{task.name}: its scored images are not those of the parent run")
            elif changes and parent is None:
                problems.append(
                    f"{task.name}: its {' and its '.join(changes)} have changed since the run began "
                    f"({task.location}); put the data back as it was, or start a new run"
                )
            tasks.append(task)
            ledger.append(before if before and (inherited or parent is None) else now)
    if problems:
        raise InputError(*problems)
    warnings += [*caveats, *(_skipped(task) for task in tasks if task.skipped)]
    caveats += [f"{task.name}: {caveat}" for task in tasks for caveat in task.caveats]
    if benchmark.protocol == "xtail" and any(entry.inherited for entry in ledger):
        caveats.append("the parent's rows were scored without the new tasks' classes")
    count = len(benchmark.task_names())
    return Prepared(Stream(tasks[:count], tasks[count:]), ledger, checkpoint, parent, warnings, caveats)


def _inherited(
    entry: TaskSettings, earlier: list[Entry], profile: Profile, progress: Progress, warnings: list[str]
) -> list[Task]:
    """A parent's task is scored where its test set still exists."""
    try:
        found = load_scored(entry, profile.benchmark, progress)
        if all(one.same_classes(Entry.of(task)) for one, task in zip(earlier, found, strict=True)):
            return found
        reason = f"{entry.name}: its classes are not those of the parent run"
    except InputError as error:
        reason = error.problems[0]
    warnings.append(f"{entry.name} is not scored. {reason}")
    return [one.without_images() for one in earlier]


def _steps(entry: TaskSettings, task: Task, profile: Profile) -> int:
    train, images = profile.train, len(task.train)
    if not images:
        return 0
    epochs = entry.epochs or (None if entry.steps else train.epochs)
    if epochs is None:
        return entry.steps or train.steps
    return math.ceil(epochs * (images // min(train.batch_size, images)))


def _skipped(task: Task) -> str:
    named = "".join(f"\n  {line}" for line in task.skipped[:MOST_NAMED_IMAGES])
    rest = "\n  `picca-tui check` names them all" if task.skipped[MOST_NAMED_IMAGES:] else ""
    return f"{task.name}: {len(task.skipped):,} unreadable image{'s' * (len(task.skipped) > 1)} skipped:{named}{rest}"
