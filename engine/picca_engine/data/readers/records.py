"""What manifests, Hugging Face datasets and shards share: rows of an image with a label or captions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from picca_engine.data.dataset import UNSPLIT, Dataset, Example, Splits, in_label_order
from picca_engine.data.readers.columns import Cells, cell_values, split_in_cell
from picca_engine.data.tasks import ImageSource
from picca_engine.errors import InputError
from picca_engine.host.text import plain_text
from picca_engine.limits import text_fault
from picca_engine.protocols import Kind

# What pandas, databases and spreadsheets write where they have nothing.
NO_VALUE = {"NaN", "nan", "<NA>", "NULL", "n/a", "N/A", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"}


class Row(NamedTuple):
    source: str
    """The file, for messages."""
    line: int | None
    image: ImageSource
    key: str
    split: Any = None
    label: Any = None
    caption: Any = None
    negative: Any = None


def rows_of(
    source: str,
    lines: Iterable[int | None],
    images: Iterable[tuple[ImageSource, str]],
    columns: Cells,
    split: str,
) -> list[Row]:
    """Makes rows from a table's columns. `split` is the whole table's, which a column of splits outranks."""
    splits = (cell or "" for cell in columns["split"]) if "split" in columns else repeat(split)
    texts = (columns.get(role) or repeat(None) for role in ("label", "caption", "negative"))
    return [
        Row(source, line, *image, *cells)
        for line, image, *cells in zip(lines, images, splits, *texts, strict=False)
    ]


def build_dataset(
    layout: str, location: Path | str, kind: Kind, rows: list[Row], classes: Sequence[str] = ()
) -> Dataset:
    """Builds a dataset from rows, whose labels are indices into `classes`, or else names."""
    if not rows:
        raise InputError(f"{location}: it lists no images; add some, or remove the task")
    labels = [-1] * len(rows)
    if kind == "classes" or all(isinstance(row.label, str | int) and plain_text(row.label) for row in rows):
        labels, classes = _indexed(rows, classes) if classes else _named(rows, kind)
    else:
        classes = ()
    splits: Splits = defaultdict(list)
    for row, label in zip(rows, labels, strict=True):
        splits[_split(row)] += [Example(row.image, row.key, label, texts) for texts in _texts(row, kind)]
    if kind == "captions":
        splits = {split: merge_captions(examples) for split, examples in splits.items()}
    return Dataset(layout, location, kind, dict(splits), classes)


def merge_captions(examples: Iterable[Example]) -> list[Example]:
    """Returns one example for each image, with the captions of all its rows."""
    by_image = defaultdict(list)
    for example in examples:
        by_image[example.image.name].append(example)
    return [
        rows[0]._replace(captions=tuple(text for example in rows for text in example.captions))
        for rows in by_image.values()
    ]


def _fault(row: Row, fault: str) -> InputError:
    return InputError(f"{row.source}: {'it' if row.line is None else f'row {row.line:,}'} {fault}")


def _split(row: Row) -> str:
    if row.split is None or row.split is UNSPLIT:
        return UNSPLIT
    if (split := split_in_cell(str(row.split))) is None:
        raise _fault(row, f"has the split {row.split!r}; use train, val or test")
    return split


def _texts(row: Row, kind: Kind) -> list[tuple[str, ...]]:
    """Returns the captions of each example that a row makes."""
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
    cells = cell_values(cell)
    if any(isinstance(value, dict | list) for value in cells):
        raise _fault(row, f"has a table for its {what}; give text, or a list of texts")
    if not (texts := tuple(text for text in map(plain_text, cells) if text and text not in NO_VALUE)):
        raise _fault(row, f"has no {what}; fill it in, or remove the row")
    if fault := next(filter(None, map(text_fault, texts)), ""):
        raise _fault(row, f"has a {what} that {fault}")
    return texts


def _indexed(rows: list[Row], classes: Sequence[str]) -> tuple[list[int], Sequence[str]]:
    for row in rows:
        if not str(row.label).isdecimal() or int(row.label) >= len(classes):
            raise _fault(row, f"has the label {row.label!r}; use 0 to {len(classes) - 1}")
    return [int(row.label) for row in rows], classes


def _named(rows: list[Row], kind: Kind) -> tuple[list[int], Sequence[str]]:
    spelt = cache(plain_text)
    names: list[str] = []
    known: set[str] = set()
    for row in rows:
        cells = cell_values(row.label)
        if len(cells) > 1 or any(isinstance(cell, list | dict) for cell in cells):
            raise _fault(row, "has several labels; give it one, or remove the row")
        name = spelt(str(cells[0])) if cells and cells[0] is not None else ""
        if name not in known:
            if not name:
                raise _fault(row, "has no label; give it one, or remove the row")
            if fault := text_fault(name):
                raise _fault(row, f"has a label that {fault}")
            if name in NO_VALUE and kind == "classes":
                raise _fault(row, f"has the label {name!r}, which marks a missing value; give it a class")
            known.add(name)
        names.append(name)
    classes = in_label_order(known)
    labels = {name: label for label, name in enumerate(classes)}
    return [labels[name] for name in names], classes
