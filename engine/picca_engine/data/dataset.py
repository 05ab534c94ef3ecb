"""A dataset as a reader finds it, before it is split and cut into tasks."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from picca_engine.data.tasks import ImageSource
from picca_engine.errors import Progress, ignore_progress
from picca_engine.protocols import Kind
from picca_engine.settings.benchmark import Columns

UNSPLIT = "all"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named_in(name: str) -> str:
    """The split that a name such as "train.csv" or "captions_val2017.json" speaks of."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), UNSPLIT)


def are_numbers(classes: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.\d+)?([eE][+-]\d+)?", name) for name in classes)


def in_label_order(classes: Collection[str]) -> list[str]:
    """Numbers go by value, so that a list of `class_names` meets 2 before 10."""
    return sorted(sorted(classes), key=float) if are_numbers(classes) else sorted(classes)


class Example(NamedTuple):
    image: ImageSource
    key: str
    """Names the image within its dataset, wherever that lies. Seeded choices are drawn from it."""
    label: int = -1
    captions: tuple[str, ...] = ()


Splits = dict[str, list[Example]]
"""By "train", "val" and "test", or all under UNSPLIT."""


@dataclass(frozen=True)
class Dataset:
    layout: str
    location: Path | str
    kind: Kind | None
    """None for bare images."""
    splits: Splits
    classes: Sequence[str] = ()
    """As they are on disk."""
    stratify: bool = True
    """False where another task may give the same images other labels, and must split them alike."""
    test_share: float = 0.2
    source: str = ""
    """"coop" or "torchvision", where the two differ."""
    templates: Sequence[str] = ()
    """Its own, where it ships some."""
    caveats: Sequence[str] = ()


@dataclass(frozen=True)
class ReadOptions:
    """What a reader is told besides the path."""

    root: Path | None = None
    kind: Kind | None = None
    """What to read from a table that offers several things."""
    any_kind: bool = True
    """Whether another kind will do."""
    split_source: str = "auto"
    seed: int = 42
    images: str | None = None
    columns: Columns = field(default_factory=Columns)
    progress: Progress = ignore_progress
