"""From the labels that a user gives to their prompts, and to the classes that a run has learned."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from picca_engine.contract.errors import InputError
from picca_engine.data.files import plain_text
from picca_engine.data.prompts import PLAIN
from picca_engine.data.tasks import fill
from picca_engine.training.ledger import Entry


class Label(NamedTuple):
    name: str
    prompts: list[str]
    learned: tuple[str, str] | None
    """The task and the class that it is, if it is one."""


def resolve_labels(names: Sequence[str], template: str | None, tasks: Sequence[Entry]) -> list[Label]:
    """Where the labels are all classes of the run's tasks, each gets the prompts that it was scored with."""
    _check(names, template)
    wanted = [_key(name) for name in names]
    # Tasks may share a class name. The one that holds the most labels is meant.
    by_fit = sorted(tasks, key=lambda task: len(set(wanted) & set(map(_key, task.classes))))
    classes = {_key(name): (task, name) for task in by_fit for name in task.classes}
    all_learned = template is None and all(key in classes for key in wanted)
    labels = []
    for name, key in zip(names, wanted, strict=True):
        task, learned = classes.get(key, (None, name))
        if task and all_learned:
            prompts = [fill(own, learned) for own in task.templates]
        else:
            prompts = [fill(template or PLAIN[0], name)]
        labels.append(Label(name, prompts, (task.name, learned) if task else None))
    return labels


def class_names(tasks: Sequence[Entry]) -> list[str]:
    return list({_key(name): name for task in tasks for name in task.classes}.values())


def _key(name: str) -> str:
    """Folders are named annual_crop or Annual Crop, and people type either."""
    return plain_text(name.replace("_", " ")).casefold()


def _check(names: Sequence[str], template: str | None) -> None:
    if isinstance(names, str) or len(names) < 2:
        raise InputError(f"labels are {names!r}; give two or more to choose from, as in --labels cat,dog")
    for key, count in Counter(map(_key, names)).items():
        if not key:
            raise InputError("one of the labels is empty; remove it")
        if count > 1:
            raise InputError(f"the label {key!r} is there twice; give each label once")
    if template is not None and "{}" not in template:
        raise InputError(f"template is {template!r}; put {{}} where the label belongs")
