"""From the labels that a user gives to their prompts, and to the set whose kind of image is meant."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from picca_engine.data.pixels import WHITE, Decoded, Deep, PixelRule, is_transparent
from picca_engine.data.prompts import DEFAULT_TEMPLATES
from picca_engine.data.task_records import TaskRecord
from picca_engine.data.tasks import class_key, fill, label_space
from picca_engine.errors import InputError
from picca_engine.limits import text_fault


class Label(NamedTuple):
    name: str
    prompts: list[str]


def resolve_labels(
    names: Sequence[str], template: str | None, sets: Sequence[TaskRecord], joined: Sequence[TaskRecord] = ()
) -> list[Label]:
    """Where the labels are all classes of the run's sets, each gets the prompts that it was scored with.

    `joined` are those of the sets whose classes make up one label space.
    """
    _check(names, template)
    wanted = [class_key(name) for name in names]
    # Sets may share a class name. The one that holds the most labels is meant, and of those the last.
    by_fit = sorted(
        (one for one in sets if one not in joined),
        key=lambda one: len(set(wanted) & set(map(class_key, one.classes))),
    )
    prompts = {
        class_key(name): [fill(own, name) for own in one.templates] for one in by_fit for name in one.classes
    }
    served = {class_key(label.name): label.prompts for label in label_space(joined)}
    # Classes outside the label space are scored among their set's, with that set's prompts.
    alone = [set(map(class_key, one.classes)) for one in by_fit]
    if set(wanted) <= set(served) or set(wanted) not in alone:
        prompts |= served
    if template is None and all(key in prompts for key in wanted):
        return [Label(name, prompts[key]) for name, key in zip(names, wanted, strict=True)]
    return [Label(name, [fill(template or DEFAULT_TEMPLATES[0], name)]) for name in names]


def sets_meant(
    names: Sequence[str], tasks: Sequence[TaskRecord], others: Sequence[TaskRecord]
) -> list[Sequence[TaskRecord]]:
    """Likeliest first: those that hold all the labels, those that hold some, and then any."""
    wanted, sets = set(map(class_key, names)), [*tasks, *others]
    shared = [(one, wanted & set(map(class_key, one.classes))) for one in sets]
    whole = [one for one, found in shared if found and found == wanted]
    return [whole] if whole else [[one for one, found in shared if found], tasks, others]


def rule_for(image: Decoded, meant: Sequence[Sequence[TaskRecord]]) -> PixelRule:
    """That of the likeliest sets that have one for such an image. Raises ValueError if they differ."""
    span = agreed_rule(meant, "range", None) if isinstance(image, Deep) else None
    return PixelRule(span, agreed_rule(meant, "ground", WHITE) if is_transparent(image) else WHITE)


def agreed_rule(meant: Sequence[Sequence[TaskRecord]], key: str, default: Any) -> Any:
    for sets in meant:
        found = {getattr(one.pixel_rule, key): one.name for one in sets}
        found.pop(default, None)
        if len(found) > 1:
            # A measured range outranks the one that goes by data type.
            found.pop("type", None)
        if len(found) > 1:
            raise ValueError(
                f"{' and '.join(found.values())} differ in the {key} that they give such an image; "
                "give the labels of one of them, or in Python its name as task="
            )
        if found:
            return next(iter(found))
    return default


def class_names(tasks: Sequence[TaskRecord]) -> list[str]:
    return [label.name for label in label_space(tasks)]


def _check(names: Sequence[str], template: str | None) -> None:
    if isinstance(names, str) or len(names) < 2:
        raise InputError(f"labels are {names!r}; give two or more to choose from, as in --labels cat,dog")
    for what, text in [*(("a label", name) for name in names), ("the template", template or "")]:
        if fault := text_fault(text):
            raise InputError(f"{what} {fault}")
    for key, count in Counter(map(class_key, names)).items():
        if not key:
            raise InputError("one of the labels is empty; remove it")
        if count > 1:
            raise InputError(f"the label {key!r} is there twice; give each label once")
    if template is not None and "{}" not in template:
        raise InputError(f"template is {template!r}; put {{}} where the label belongs")
