"""A dataset as a reader finds it, before it is split and cut into tasks."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from picca_engine.data.tasks import ImageSource
from picca_engine.errors import Progress, ignore_progress
from picca_engine.protocols import Kind
from picca_engine.settings.benchmark import Columns, Layout

UNSPLIT = "all"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLER = "(?:set|sets|data|dataset|image|images|img|imgs|photos|pics|files|split|folder|dir)"
_UNLABELLED = re.compile("(no|un|not|without)label(s|ed|led)?|unannotated|unsorted|unclassified|tolabel")


def split_named_in(name: str) -> str:
    """Returns the split that a name such as "train.csv" or "captions_val2017.json" speaks of."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), UNSPLIT)


def split_and_rest(name: str) -> tuple[str, str]:
    """Returns a name's split and its other words: ("train", "seg") for "seg_train"."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in (re.sub(f"{_FILLER}$", "", word) for word in words) if word]
    split = split_named_in(" ".join(words))
    return split, " ".join(word for word in words if word not in SPLIT_NAMES)


def named_like_splits(names: Iterable[str]) -> list[str]:
    """Returns names that pair up as splits, like "seg_train" and "seg_test" but not "blood test"."""
    by_rest: dict[str, dict[str, str]] = {}
    for name in names:
        split, rest = split_and_rest(name)
        if split != UNSPLIT:
            by_rest.setdefault(rest, {})[name] = split
    return next((list(by_rest[rest]) for rest in sorted(by_rest) if len(set(by_rest[rest].values())) > 1), [])


def marks_unlabelled(name: str) -> bool:
    """Tells whether labelling tools export what nobody has labelled under this name."""
    return bool(_UNLABELLED.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def are_numbers(classes: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.\d+)?([eE][+-]\d+)?", name) for name in classes)


def in_label_order(classes: Collection[str]) -> list[str]:
    """Sorts class names, and numbers by value, so that a list of `class_names` meets 2 before 10."""
    return sorted(sorted(classes), key=float) if are_numbers(classes) else sorted(classes)


class Example(NamedTuple):
    image: ImageSource
    key: str
    """Names the image within its dataset, wherever that lies. Seeded choices are drawn from it."""
    label: int = -1
    captions: tuple[str, ...] = ()


Splits = dict[str, list[Example]]
"""Examples by "train", "val" and "test", or all under UNSPLIT."""


@dataclass(frozen=True)
class Dataset:
    layout: str
    location: Path | str
    kind: Kind | None
    """None for bare images."""
    splits: Splits
    classes: Sequence[str] = ()
    """The class names as they are on disk."""
    stratify: bool = True
    """False where another task may give the same images other labels, and must split them alike."""
    test_share: float = 0.2
    source: str = ""
    """Whose split it has, "coop" or "torchvision", where the two differ."""
    templates: Sequence[str] = ()
    """The templates that it ships, if any."""
    caveats: Sequence[str] = ()
    published: bool = False
    """Whether the layout is one that benchmarks are published in."""
    tables: Sequence[Path] = ()
    """The listings, shards and Parquet files that were read."""
    left_out: Mapping[Path, str] = field(default_factory=dict)
    """Files and folders that the reader passed over for a harmless reason, with that reason."""
    notes: Sequence[str] = ()
    by_folders: bool = False
    """Whether nothing but the names of folders has labelled its images."""
    unlisted: str = ""
    """Why other images of its folder are not in it, where the reader has a particular reason."""
    numbers: Mapping[str, str] = field(default_factory=dict)
    """For each class that a list of names has named, the number that its table gives it."""

    @property
    def setting(self) -> Layout:
        """The task's `layout` that chooses this reading."""
        if self.layout != "class folders":
            return "table"
        return "split folders" if len(self.splits) > 1 or "train" in self.splits else "class folders"

    def examples(self) -> Iterable[Example]:
        return chain.from_iterable(self.splits.values())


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
    layout: Layout | None = None
    catalogued: bool = False
    accounts: bool = True
    """Whether to look for what is left out. A run does so once, when it first reads the data."""
    had_splits: bool = False
    """Whether a run has found splits here, of which the training one may be deleted by now."""
    needs_labels: bool = True
    """Whether files of labels are sought beside images that can be read without them."""
