"""Which of a dataset's classes an entry keeps, what it calls them, and how they are cut into parts."""

from collections.abc import Sequence

from picca_engine import limits
from picca_engine.data.files import composed
from picca_engine.data.prompts import spoken
from picca_engine.errors import InputError, suggest
from picca_engine.settings.benchmark import TaskSettings

LISTED_AT_MOST = 12


def class_parts(entry: TaskSettings, on_disk: Sequence[str], names: Sequence[str]) -> list[dict[int, str]]:
    """For each part, {the dataset's label: the name in prompts}, in the part's own label order."""
    if not on_disk:
        for key in ("classes", "class_names", "parts"):
            if getattr(entry, key) not in (None, 1):
                raise InputError(f"{key} is set, but the dataset has no classes; remove that key")
        return [{}]
    find = _Finder(on_disk, names)
    labels = find("classes", entry.classes) if entry.classes else list(range(len(on_disk)))
    kept = {label: names[label] for label in labels}
    if isinstance(entry.class_names, dict):
        renamed = zip(find("class_names", list(entry.class_names)), entry.class_names.values(), strict=True)
        kept |= {label: name for label, name in renamed if label in kept}
    elif entry.class_names is not None:
        if len(entry.class_names) != len(kept):
            raise InputError(
                f"class_names has {len(entry.class_names):,} names for {len(kept):,} classes "
                f"({_listed(list(kept.values()))}); give one for each, or a table of old = new"
            )
        kept = dict(zip(kept, entry.class_names, strict=True))
    return _cut(list(kept.items()), entry.parts)


def _cut(classes: list[tuple[int, str]], parts: int) -> list[dict[int, str]]:
    if parts > len(classes):
        raise InputError(f"parts is {parts}, but there are {len(classes)} classes; use fewer parts")
    ends = [-(-len(classes) * part // parts) for part in range(parts + 1)]
    if ends[1] > limits.CLASSES_PER_TASK:
        raise InputError(
            f"it has {ends[1]:,} classes; the limit for a task is {limits.CLASSES_PER_TASK:,}. "
            "Check that the labels are class names, or set parts"
        )
    return [dict(classes[ends[part] : ends[part + 1]]) for part in range(parts)]


class _Finder:
    """Users may name a class as it is on disk or as it is in prompts."""

    def __init__(self, on_disk: Sequence[str], names: Sequence[str]) -> None:
        self.on_disk = on_disk
        self.exact = {name: label for listed in (names, on_disk) for label, name in enumerate(listed)}
        self.loose = {_loose(name): label for name, label in self.exact.items()}

    def __call__(self, key: str, wanted: list[str]) -> list[int]:
        unknown = [name for name in wanted if _loose(name) not in self.loose]
        if unknown:
            raise InputError(
                *(f"{key} has {name!r}, which is not a class; {self._hint(name)}" for name in unknown)
            )
        return [self.exact.get(name, self.loose[_loose(name)]) for name in wanted]

    def _hint(self, name: str) -> str:
        hint = suggest(name, self.on_disk)
        return hint if hint.endswith("?") else f"use one of {_listed(self.on_disk)}"


def _loose(name: str) -> str:
    return spoken(composed(name)).casefold()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:LISTED_AT_MOST]) + (", ..." if len(names) > LISTED_AT_MOST else "")
