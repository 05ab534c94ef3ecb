"""How a new set's classes follow what `picca-tui classes` has dropped, renamed and merged before."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from picca_engine.data.task_records import TaskRecord
from picca_engine.data.tasks import Label, Task, every_class
from picca_engine.errors import InputError
from picca_engine.host.text import class_key


def follow_edits(
    task: Task, learned: Sequence[TaskRecord], wanted: Collection[str]
) -> tuple[Task, dict[str, int | None]]:
    """Returns a new set in the `learned` tasks' names and words, and its record's `label_of`.

    An old name is read as the new one. A dropped class is left out, unless it is `wanted`.
    """
    meanings = _meanings(learned)
    classes: dict[tuple[str, str], int] = {}
    label_of: dict[str, int | None] = {}
    notes = []
    for name in task.classes:
        own = Label(name, task.name, task.templates)
        if (label := meanings.get(class_key(name), own) or (own if name in wanted else None)) is None:
            label_of[name] = None
            notes.append(
                f"{name!r} was dropped from the run, so its images are left out; "
                "to learn it again, list it in the task's `classes`"
            )
            continue
        shown = name if class_key(name) == class_key(label.name) else label.name
        if shown != name:
            notes.append(f"{name!r} is read as {shown!r}, as the run has renamed it")
        label_of[name] = classes.setdefault((shown, label.words or shown), len(classes))
    if list(classes) == [(name, name) for name in label_of]:
        return task, {}
    names, words = ([pair[side] for pair in classes] for side in (0, 1))
    followed = replace(TaskRecord.of(task), classes=names, words=words, label_of=label_of).applied_to(task)
    if not followed.test or (task.train and not followed.train):
        raise InputError(
            f"{task.name}: {'; '.join(notes)}. That leaves no images, so do that or remove the task"
        )
    return replace(followed, notes=[*task.notes, *notes]), label_of


def _meanings(learned: Sequence[TaskRecord]) -> dict[str, Label | None]:
    """Returns the label that each name's key stands for, or None for a dropped one."""
    meanings: dict[str, Label | None] = {}
    for record in learned:
        labels = every_class([record])
        meanings |= {
            class_key(name): None if index is None else labels[index]
            for name, index in record.label_of.items()
        }
    # A name in use outranks a former one, and of a merged class's words those that are its name come first.
    labels = sorted(every_class(learned), key=lambda label: not label.words)
    return meanings | {class_key(label.name): label for label in labels}
