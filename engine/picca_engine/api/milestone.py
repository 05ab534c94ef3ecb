"""Where a run keeps its model as it was at the end of a task. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from picca_engine.contract.errors import InputError, suggest
from picca_engine.contract.run_folder import RunFolder
from picca_engine.training.checkpoints import Checkpoint, Checkpoints, task_folder
from picca_engine.training.ledger import Entry, read_ledger

ADAPTER_FILE = "adapter.safetensors"


@dataclass(frozen=True)
class Milestone:
    run: RunFolder
    tasks: list[str]
    """Those trained by then, in order."""

    @property
    def folder(self) -> Path:
        return task_folder(self.run.checkpoints, len(self.tasks))

    def file(self, name: str) -> Path | None:
        """The adapter or the certificate, checked. None if the method wrote no such file."""
        return self.folder / name if (self.folder / name).is_file() else None

    def head_file(self) -> Path | None:
        """A checked file that holds `head.expansion` and `head.weights` as they were then."""
        if file := self.file("head.safetensors"):
            return file
        # The first release kept the head only in its last few checkpoints.
        checkpoint = self.checkpoint()
        return checkpoint.carried_file if checkpoint else None

    def entries(self) -> list[Entry]:
        """The tasks' classes and templates."""
        ledger = read_ledger(self.run.path) if self.tasks else {}
        return [ledger[name] for name in self.tasks]

    def checkpoint(self) -> Checkpoint | None:
        """One that carries the head of this moment. A run keeps only its last few."""
        for record in Checkpoints(self.run.checkpoints).records():
            checkpoint = Checkpoint.read(record)
            if checkpoint.position.task == len(self.tasks):
                checkpoint.verify()
                return checkpoint
        return None


def find_milestone(run: RunFolder, after: int | str | None = None) -> Milestone:
    """`after` is a task's name or a number of tasks, with 0 for none. Default: the last finished task."""
    names, state = run.profile().benchmark.task_names(), run.state()
    inherited = state.start.inherited if state.start else 0
    saved = [
        count
        for count in range(inherited + 1, len(names) + 1)
        if (task_folder(run.checkpoints, count) / ADAPTER_FILE).is_file()
    ]
    if after is None:
        count = len(names) if state.status == "finished" else max([inherited, *saved])
    else:
        count = _count(after, names)
    if count == 0 and after is not None:
        return Milestone(run, [])
    if count in saved:
        return Milestone(run, names[:count])
    if 0 < count <= inherited:
        return find_milestone(_parent(run, names[count - 1]), count)
    if state.status == "finished" or count < max(saved, default=0):
        file = task_folder(run.checkpoints, count) / ADAPTER_FILE
        raise InputError(f"{file}: it is missing; restore it from a copy of the run")
    task = names[max(count - 1, 0)]
    way_out = "wait for it" if state.status == "running" else f"go on with `{run.resume_command()}`"
    raise InputError(f"{run.path}: its status is {state.status}, and it has not finished {task}; {way_out}")


def _count(after: int | str, names: list[str]) -> int:
    if after in names:
        return names.index(str(after)) + 1
    if str(after) in map(str, range(len(names) + 1)):
        return int(after)
    raise InputError(
        f"after is {after!r}, which is neither a task of the run nor a number of tasks from 0 to "
        f"{len(names)}; {suggest(str(after), names)}"
    )


def _parent(run: RunFolder, task: str) -> RunFolder:
    parent = RunFolder(Path(run.record()["parent"]))
    if not parent.is_run():
        raise InputError(f"{parent.path}: this run, which trained {task}, is gone; put it back")
    return parent
