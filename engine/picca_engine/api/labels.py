"""From the labels that a user gives to their prompts, and to the set whose kind of image is meant."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from picca_engine.data.pixels import WHITE, Decoded, Deep, PixelRule, is_transparent
from picca_engine.data.prompts import DEFAULT_TEMPLATES
from picca_engine.data.task_records import TaskRecord
from picca_engine.data.tasks import Label, class_key, label_space
from picca_engine.errors import InputError
from picca_engine.limits import text_fault


def resolve_labels(
    names: Sequence[str], template: str | None, sets: Sequence[TaskRecord], joined: Sequence[TaskRecord] = ()
) -> list[Label]:
    """Gives each name the prompts that it was scored with, where all are classes of the run's sets.

    `joined` are those of the sets whose classes make up one label space. A merged class has a label for each
    of its parts.
    """
    _check(names, template)
    keys = [class_key(name) for name in names]
    # Sets may share a class name. The one that holds the most labels is meant, and of those the last.
    by_fit = sorted(
        (record for record in sets if record not in joined),
        key=lambda record: len(set(keys) & set(map(class_key, record.classes))),
    )
    labels, served = _by_name(label_space(by_fit)), _by_name(label_space(joined))
    # Classes outside the label space are scored among their set's, with that set's prompts.
    alone = [set(map(class_key, record.classes)) for record in by_fit]
    if set(keys) <= set(served) or set(keys) not in alone:
        labels |= served
    if template is None and all(key in labels for key in keys):
        return [label for key in keys for label in labels[key]]
    return [
        Label(name, "", [template or DEFAULT_TEMPLATES[0]], words)
        for name, key in zip(names, keys, strict=True)
        for words in [label.words for label in labels.get(key, ())] or [""]
    ]


def _by_name(labels: Sequence[Label]) -> dict[str, list[Label]]:
    groups: dict[str, list[Label]] = {}
    for label in labels:
        groups.setdefault(class_key(label.name), []).append(label)
    return groups


def sets_meant(
    names: Sequence[str], tasks: Sequence[TaskRecord], others: Sequence[TaskRecord]
) -> list[Sequence[TaskRecord]]:
    """Ranks groups of sets, likeliest first: those that hold all the labels, some of them, and none."""
    keys = set(map(class_key, names))
    overlaps = [(record, keys & set(map(class_key, record.classes))) for record in (*tasks, *others)]
    whole = [record for record, shared in overlaps if shared and shared == keys]
    return [whole] if whole else [[record for record, shared in overlaps if shared], tasks, others]


def rule_for(image: Decoded, meant: Sequence[Sequence[TaskRecord]]) -> PixelRule:
    """Returns the rule of the likeliest sets with one for such an image, or raises ValueError."""
    span = agreed_rule(meant, "range", None) if isinstance(image, Deep) else None
    return PixelRule(span, agreed_rule(meant, "ground", WHITE) if is_transparent(image) else WHITE)


def agreed_rule(meant: Sequence[Sequence[TaskRecord]], key: str, default: Any) -> Any:
    for sets in meant:
        rules = {getattr(record.pixel_rule, key): record.name for record in sets}
        rules.pop(default, None)
        if len(rules) > 1:
            # A measured range outranks the one that goes by data type.
            rules.pop("type", None)
        if len(rules) > 1:
            raise ValueError(
                f"{' and '.join(rules.values())} differ in the {key} that they give such an image; "
                "give the labels of one of them, or in Python its name as task="
            )
        if rules:
            return next(iter(rules))
    return default


def class_names(tasks: Sequence[TaskRecord]) -> list[str]:
    return [parts[-1].name for parts in _by_name(label_space(tasks)).values()]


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
