"""What manifests, Hugging Face datasets and shards share: rows of an image with a label or captions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from picca_engine.data.dataset import (
    SPLIT_NAMES,
    UNSPLIT,
    Dataset,
    Example,
    ReadOptions,
    Splits,
    in_label_order,
)
from picca_engine.data.files import composed, plain_text
from picca_engine.data.tasks import ImageSource
from picca_engine.errors import InputError
from picca_engine.limits import text_fault
from picca_engine.protocols import Kind

# The earlier a name stands, the more it is preferred.
COLUMN_NAMES = {
    "image": (
        *("image", "filepath", "imagepath", "imgpath", "path", "filename", "file", "img", "imagename"),
        *("imagefile", "photo", "picture", "jpg", "png", "webp"),
    ),
    "label": (
        "classname",
        "labelname",
        "label",
        "class",
        "category",
        "finelabel",
        "variant",
        "labels",
        "cls",
    ),
    "caption": (
        *("caption", "captions", "captionenriched", "positive", "pos", "truecaption", "text", "title"),
        *("prompt", "sentences", "comment", "description", "txt"),
    ),
    "negative": ("negativecaption", "negative", "neg", "falsecaption"),
    "split": ("split", "set", "subset", "partition"),
}
# What pandas, databases and spreadsheets write where they have nothing.
NO_VALUE = {"NaN", "nan", "<NA>", "NULL", "n/a", "N/A", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"}
NEEDED: dict[Kind, tuple[str, ...]] = {
    "concepts": ("caption", "negative"),
    "captions": ("caption",),
    "classes": ("label",),
}


class Row(NamedTuple):
    place: str
    """The file, for messages."""
    line: int
    image: ImageSource
    key: str
    split: Any = None
    label: Any = None
    caption: Any = None
    negative: Any = None


def match_columns(header: Sequence[str], request: ReadOptions) -> dict[str, int]:
    """{role: position} for the roles that the header has a column for."""
    names = [_bare(name) for name in header]
    found = {}
    for role, usual in COLUMN_NAMES.items():
        chosen = getattr(request.columns, role)
        if name := next((name for name in ([_bare(chosen)] if chosen else usual) if name in names), None):
            found[role] = names.index(name)
    return found


def choose_kind(place: Path | str, header: Sequence[str], request: ReadOptions) -> Kind:
    """What the table is read as, or an error that names the missing column."""
    found = match_columns(header, request)
    offered = [kind for kind, roles in NEEDED.items() if all(role in found for role in roles)]
    kind = request.kind or "captions"
    if offered and request.any_kind and (request.kind is None or kind not in offered):
        kind = offered[0]
    for role in ("image", *NEEDED[kind], *request.columns.model_dump(exclude_none=True)):
        if role not in found:
            wanted = getattr(request.columns, role) or role
            raise InputError(
                f"{place}: it has no {wanted!r} column, only {', '.join(map(repr, header[:12]))}; "
                f'name one so in the first line, or set columns = {{ {role} = "..." }}'
            )
    for role, position in found.items():
        if [_bare(name) for name in header].count(_bare(header[position])) > 1:
            raise InputError(f"{place}: two columns are named {header[position]!r}; keep one for the {role}")
    return kind


def build_dataset(
    layout: str, location: Path | str, kind: Kind, rows: list[Row], classes: Sequence[str] = ()
) -> Dataset:
    """With `classes` the rows' labels are indices into it; without, they are names."""
    if not rows:
        raise InputError(f"{location}: it lists no images; add some, or remove the task")
    labels = [-1] * len(rows)
    if kind == "classes" or all(isinstance(row.label, str | int) and plain_text(row.label) for row in rows):
        labels, classes = _indexed(rows, classes) if classes else _named(rows)
    else:
        classes = ()
    splits: Splits = defaultdict(list)
    for row, label in zip(rows, labels, strict=True):
        splits[_split(row)] += [Example(row.image, row.key, label, texts) for texts in _texts(row, kind)]
    if kind == "captions":
        splits = {split: merge_captions(examples) for split, examples in splits.items()}
    return Dataset(layout, location, kind, dict(splits), classes)


def merge_captions(examples: Iterable[Example]) -> list[Example]:
    """One example for each image, with the captions of all its rows."""
    by_image = defaultdict(list)
    for example in examples:
        by_image[example.image.name].append(example)
    return [
        own[0]._replace(captions=tuple(text for example in own for text in example.captions))
        for own in by_image.values()
    ]


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", composed(name).casefold())


def _fault(row: Row, fault: str) -> InputError:
    return InputError(f"{row.place}: row {row.line:,} {fault}")


def _split(row: Row) -> str:
    if row.split is None or row.split is UNSPLIT:
        return UNSPLIT
    if (name := plain_text(row.split).lower()) not in SPLIT_NAMES:
        raise _fault(row, f"has the split {row.split!r}; use train, val or test")
    return SPLIT_NAMES[name]


def _texts(row: Row, kind: Kind) -> list[tuple[str, ...]]:
    """The captions of each example that the row makes."""
    if kind == "classes":
        return [()]
    true = _captions(row, row.caption, "caption")
    if kind == "captions":
        return [true]
    false = _captions(row, row.negative, "false caption")
    if len(true) not in (1, len(false)):
        raise _fault(row, f"has {len(true)} true and {len(false)} false captions; pair them up")
    return [(true[index % len(true)], text) for index, text in enumerate(false)]


def _captions(row: Row, cell: Any, what: str) -> tuple[str, ...]:
    cells = cell if isinstance(cell, list) else [cell]
    if any(isinstance(one, dict | list) for one in cells):
        raise _fault(row, f"has a table for its {what}; give text, or a list of texts")
    if not (texts := tuple(filter(None, map(plain_text, cells)))):
        raise _fault(row, f"has no {what}; fill it in, or remove the row")
    if fault := next(filter(None, map(text_fault, texts)), ""):
        raise _fault(row, f"has a {what} that {fault}")
    return texts


def _indexed(rows: list[Row], classes: Sequence[str]) -> tuple[list[int], Sequence[str]]:
    for row in rows:
        if not str(row.label).isdecimal() or int(row.label) >= len(classes):
            raise _fault(row, f"has the label {row.label!r}; use 0 to {len(classes) - 1}")
    return [int(row.label) for row in rows], classes


def _named(rows: list[Row]) -> tuple[list[int], Sequence[str]]:
    spelt: dict[str, str] = {}
    names = []
    for row in rows:
        name = plain_text(row.label)
        if not name or isinstance(row.label, list | dict):
            raise _fault(
                row, f"has {'several labels' if name else 'no label'}; give it one, or remove the row"
            )
        if fault := text_fault(name):
            raise _fault(row, f"has a label that {fault}")
        if name in NO_VALUE:
            raise _fault(row, f"has the label {name!r}, which marks a missing value; give it a class")
        first = spelt.setdefault(name.casefold().replace("_", " "), name)
        if first != name:
            raise _fault(
                row, f"has the label {name!r}, and an earlier row {first!r}; spell the class one way"
            )
        names.append(first)
    classes = in_label_order(spelt.values())
    labels = {name: label for label, name in enumerate(classes)}
    return [labels[name] for name in names], classes
