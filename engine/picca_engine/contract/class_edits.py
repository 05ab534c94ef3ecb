"""What `picca-tui classes` drops, renames and merges, and how the run that it makes is read.

Such a run inherits every task and trains none. Its last row is the edited model's.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from picca_engine.contract.metrics import Matrix
from picca_engine.contract.state import RunState
from picca_engine.errors import InputError, printable, suggest
from picca_engine.host.text import class_key
from picca_engine.limits import text_fault

ClassEdits = Mapping[str, str | None]
"""Each changed class's new name by its `class_key`, or None if it is dropped. All apply at once."""


def new_name(edits: ClassEdits, name: str) -> str | None:
    return edits.get(class_key(name), name)


def new_names(edits: ClassEdits, names: Iterable[str]) -> list[str]:
    """Returns the classes that remain, with each name once."""
    return list({class_key(new): new for name in names if (new := new_name(edits, name))}.values())


def parse_edits(drops: Sequence[str], renames: Sequence[str], names: Iterable[str]) -> ClassEdits:
    """Parses --drop and --rename for a run with these classes."""
    classes = {class_key(name): name for name in names}
    requests: list[tuple[str, str, str | None]] = [(f"--drop {name}", name, None) for name in drops]
    requests += [(f"--rename {text}", *_old_and_new(text)) for text in renames]
    edits: dict[str, str | None] = {}
    for option, old, new in requests:
        if (key := class_key(old)) not in classes:
            raise InputError(
                f"{option}: the run has no class named {old!r}; {suggest(old, classes.values())}"
            )
        if key in edits:
            raise InputError(f"{option}: {classes[key]!r} is changed twice; name each class once")
        if new == classes[key]:
            raise InputError(f"{option}: {new!r} is its name already; give another")
        edits[key] = new
    # A merged class is spelt as the class that was there, or else as it was first typed.
    spellings = {key: name for key, name in classes.items() if key not in edits}
    edits = {key: new and spellings.setdefault(class_key(new), new) for key, new in edits.items()}
    if len(spellings) < 2:
        left = f"only {next(iter(spellings.values()))!r}" if spellings else "no class"
        raise InputError(f"{requests[-1][0]}: that leaves {left} to choose from; keep two classes or more")
    return edits


def _old_and_new(text: str) -> tuple[str, str]:
    names = [name.replace("\\=", "=").strip() for name in re.split(r"(?<!\\)=", text)]
    if len(names) != 2 or not all(map(class_key, names)):
        raise InputError(
            f"--rename {text}: write OLD=NEW, as in cup=mug. An = in a name takes a backslash, "
            "as in --rename 'ph\\=7=neutral'"
        )
    old, new = names
    if fault := text_fault(new) or "holds a control character; remove it" * (new != printable(new)):
        raise InputError(f"--rename {old}: its new name {fault}")
    return old, new


def describe_edits(edits: ClassEdits, names: Iterable[str]) -> list[str]:
    """Returns a sentence for each change, with what later tasks make of the old name."""
    classes = {class_key(name): name for name in names}
    results = [new_name(edits, name) for name in classes.values()]
    sentences = []
    for key, new in edits.items():
        change = (
            "dropped"
            if new is None
            else f"{'merged into' if results.count(new) > 1 else 'renamed to'} {new!r}"
        )
        later = f"are read as {new!r}" if new else "are left out, unless the task's `classes` name it"
        is_reused = key in map(class_key, filter(None, results))
        sentences.append(
            f"{classes[key]!r} is {change}." + f" Later tasks' images of it {later}." * (not is_reused)
        )
    return sentences


def only_edits(state: RunState) -> bool:
    """Whether a run has only changed its parent's classes."""
    return 0 < state.inherited == len(state.tasks)


def before_edits(state: RunState) -> RunState:
    """Returns the state with the parent's last row in place of the edited model's, if it has both."""
    last = state.evaluations.get(len(state.tasks) - 1)
    if last is None or last.before is None:
        return state
    return replace(state, evaluations=state.evaluations | {last.row: last.before})


def without_emptied(state: RunState, matrix: Matrix) -> Matrix:
    """Leaves out of a matrix the tasks that have no class left, which would make every metric null."""
    kept = [index for index, task in enumerate(state.tasks) if task not in state.no_accuracy]
    rows = [*(matrix[index] for index in kept[:-1]), *matrix[-1:]]
    return [[row[index] for index in kept] for row in rows]
