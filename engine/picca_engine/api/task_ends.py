"""Where a run keeps its model as it was at the end of a task. Needs no torch."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from picca_engine.contract.checkpoints import Checkpoint, Checkpoints, require_readable, task_folder
from picca_engine.contract.class_edits import only_edits
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.errors import InputError, suggest
from picca_engine.stored import TASK_RECORD, DamageError, unreadable, verify_task_file

ADAPTER_FILE = "adapter.safetensors"
# Where a checkpoint holds the tensors of an adapter and of a certificate; the first that has a name counts.
PREFIXES = {
    ADAPTER_FILE: ("adapter.",),
    "certificate.safetensors": ("running.target.", "method.certificate."),
}


@dataclass(frozen=True)
class TaskEnd:
    run: RunFolder
    tasks: list[str]
    """The tasks trained by then, in order."""

    @property
    def folder(self) -> Path:
        return task_folder(self.run.checkpoints, len(self.tasks))

    def file(self, name: str) -> Path | None:
        """Returns the checked file of the adapter, certificate or head, unless the run wrote none."""
        file, record = self.folder / name, self.folder / TASK_RECORD
        is_listed = record.exists() and name in self.run.read_json(record)["sha256"]
        if not (is_listed or name == ADAPTER_FILE or file.exists()):
            return None
        if not verify_task_file(file):
            self._compare_with_checkpoint(file)
        return file

    def head_file(self) -> Path | None:
        """Returns a checked file that holds the tensors of the head as they were then."""
        if file := self.file("head.safetensors"):
            return file
        # A checkpoint of that moment holds the same tensors.
        checkpoint = self.checkpoint()
        return checkpoint.carried_file if checkpoint else None

    def entries(self) -> list[TaskRecord]:
        """Returns the tasks' classes and templates."""
        task_records = read_task_records(self.run.path) if self.tasks else {}
        return [task_records[name] for name in self.tasks]

    def checkpoint(self) -> Checkpoint | None:
        """Returns the earliest checkpoint that carries this moment's state, if the run has kept one."""
        for record in reversed(Checkpoints(self.run.checkpoints).records()):
            if record.name.startswith(f"task-{len(self.tasks):03d}-"):
                checkpoint = Checkpoint.read(record)
                checkpoint.verify()
                return checkpoint
        return None

    def _compare_with_checkpoint(self, file: Path) -> None:
        """Checks a file that has no recorded hash against a checkpoint, which holds the same tensors."""
        stored = _arrays(file, "")
        vouching: dict[str, np.ndarray] = {}
        with suppress(DamageError):
            if checkpoint := self.checkpoint():
                # Once the next task has begun, only what is carried from task to task is as it was.
                at_task_end = checkpoint.position.task_step == 0
                sources = [checkpoint.carried_file, *[checkpoint.state_file] * at_task_end]
                for prefix in PREFIXES.get(file.name, ()) if at_task_end or file.name == ADAPTER_FILE else ():
                    for source in sources:
                        vouching = _arrays(source, prefix) | vouching
        for name, whole in vouching.items():
            if name not in stored or not _is_trimmed(stored[name], whole):
                finding = f"it is damaged, or is not this run's ({name} is not as in the run's checkpoint)"
                raise DamageError.of(file, finding)


def _arrays(file: Path, prefix: str) -> dict[str, np.ndarray]:
    try:
        with safe_open(file, "np") as opened:
            names = [name for name in opened.keys() if name.startswith(prefix)]  # noqa: SIM118 (not a dict)
            return {name.removeprefix(prefix): opened.get_tensor(name) for name in names}
    except (OSError, SafetensorError) as error:
        raise unreadable(file, error) from None


def _is_trimmed(part: np.ndarray, whole: np.ndarray) -> bool:
    """An adapter is stored without the spare rank at its end, which changes nothing."""
    return part.ndim == whole.ndim and np.array_equal(part, whole[tuple(map(slice, part.shape))])


def find_task_end(run: RunFolder, after: int | str | None = None) -> TaskEnd:
    """Finds the last finished task's end, or that `after` a task's name or a number of tasks from 0."""
    names, state = run.profile().benchmark.task_names(), run.state()
    # A run that only changed classes has its own model of its last task.
    inherited = state.inherited - only_edits(state)
    require_readable(run.checkpoints)
    # What is written last tells that the folder is whole.
    last_written = ADAPTER_FILE if run.id is None else TASK_RECORD
    saved = [
        count
        for count in range(inherited + 1, len(names) + 1)
        if (task_folder(run.checkpoints, count) / last_written).is_file()
    ]
    if after is None:
        count = len(names) if state.status == "finished" else max([inherited, *saved])
    else:
        count = _count(after, names)
    if count == 0 and after is not None:
        return TaskEnd(run, [])
    if count in saved:
        return TaskEnd(run, names[:count])
    if 0 < count <= inherited:
        return find_task_end(_parent(run, names[count - 1]), count)
    if state.status == "finished" or count < max(saved, default=0):
        raise DamageError.of(task_folder(run.checkpoints, count) / last_written, "it is missing")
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
    record = run.record()
    parent = RunFolder(Path(record["parent"]))
    if not parent.is_run():
        raise InputError(f"{parent.path}: this run, which trained {task}, is gone; put it back")
    if parent.id != record.get("parent_id", parent.id):
        raise InputError(f"{parent.path}: it is not the run that trained {task}, but another; put that back")
    return parent
