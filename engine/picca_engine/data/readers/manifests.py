"""CSV, TSV, JSON Lines and JSON manifests: a row for each image or caption."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from picca_engine import limits
from picca_engine.data.dataset import UNSPLIT, Dataset, ReadOptions, split_named_in
from picca_engine.data.files import files_in
from picca_engine.data.images import IMAGE_SUFFIXES
from picca_engine.data.listed_images import ImagesNotFoundError, finder_in, image_finder
from picca_engine.data.readers.class_folders import split_folders
from picca_engine.data.readers.records import Row, build_dataset, choose_kind, match_columns
from picca_engine.errors import InputError
from picca_engine.host.text import read_text
from picca_engine.protocols import Kind

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", *JSON_LINES, "captions.txt")
DELIMITERS = ",\t;|"
TITLE_ROWS = 20

Table = tuple[list[str], Iterable[tuple[int, Sequence[Any]]]]
"""The header, and each row with its line number."""


def read_folder(folder: Path, request: ReadOptions) -> Dataset | None:
    """One manifest; or train.csv and test.csv; or one in each of train/ and test/."""
    found = [(split_named_in(file.stem), file) for file in _manifests_in(folder)]
    if not found:
        places = split_folders(folder).items()
        found = [(split, file) for split, place in places for file in _manifests_in(place)]
    if len(found) == 1 and found[0][1].parent == folder and found[0][0] != "test":
        return read_file(found[0][1], request)
    found = [(split, file) for split, file in found if split != UNSPLIT] or found
    if len(dict(found)) < len(found):
        raise InputError(
            f"{folder}: it has {found[0][1].name} and {found[1][1].name}; set path to one of them"
        )
    parts = [_rows(file, _table(file, request), request, split=split) for split, file in found]
    if len({kind for kind, _ in parts}) > 1:
        raise InputError(f"{folder}: its manifests have different columns; give them the same")
    return (
        _dataset("manifest", folder, parts[0][0], [row for _, rows in parts for row in rows])
        if parts
        else None
    )


def read_file(file: Path, request: ReadOptions) -> Dataset:
    return _dataset("manifest", file, *_rows(file, _table(file, request), request))


def read_objects(
    layout: str, file: Path, objects: Iterable[Any], request: ReadOptions, usual: Sequence[Path] = ()
) -> Dataset:
    """The entries of a JSON file, as a manifest."""
    return _dataset(layout, file, *_rows(file, _object_table(file, enumerate(objects, 1)), request, usual))


def _dataset(layout: str, location: Path, kind: Kind, rows: list[Row]) -> Dataset:
    return replace(build_dataset(layout, location, kind, rows), stratify=False)


def _manifests_in(folder: Path) -> list[Path]:
    """A table that names no image is somebody's notes."""
    return [file for file in files_in(folder, *SUFFIXES) if names_images(file)]


def names_images(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(65536).replace(b"\0", b"").lower()
    return any(suffix.encode() in start for suffix in IMAGE_SUFFIXES)


def _rows(
    file: Path, table: Table, request: ReadOptions, usual: Sequence[Path] = (), split: str = UNSPLIT
) -> tuple[Kind, list[Row]]:
    header, lines = table
    kind, columns = choose_kind(file, header, request), match_columns(header, request)
    positions = [columns.get(role) for role in ("split", "label", "caption", "negative")]
    names: list[str] = []
    rest: list[tuple[Any, ...]] = []
    for line, cells in lines:
        if len(names) % 20_000 == 0:
            request.progress(f"Reading {file.name}", len(names), 0)
        name = cells[columns["image"]]
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{file}: row {line:,} names no image; fill it in, or remove the row")
        names.append(name.strip())
        rest.append((line, *(None if at is None else cells[at] for at in positions)))
    try:
        find = image_finder(file, names, request, usual)
    except ImagesNotFoundError:
        if split != "train":
            raise
        find = finder_in(file.parent)  # Scoring goes on without them; training names them as missing.
    place = str(file)
    rows: list[Row] = []
    for name, (line, own_split, *texts) in zip(names, rest, strict=True):
        if len(rows) % 20_000 == 0:
            request.progress(f"Reading {file.name}", len(rows), len(names))
        rows.append(Row(place, line, *find(name), (own_split or "") if "split" in columns else split, *texts))
    return kind, rows


def _table(file: Path, request: ReadOptions) -> Table:
    text = read_text(file)
    if not text.strip():
        raise InputError(f"{file}: it is empty; write a header such as image,label and a row for each image")
    if file.name.lower().endswith(JSON_LINES):
        return _object_table(file, _json_lines(file, text))
    start = text[:100_000]
    delimiter, skipped, header = max(
        (
            (delimiter, number, cells)
            for delimiter in DELIMITERS
            for number, cells in enumerate(
                islice(csv.reader(io.StringIO(start), delimiter=delimiter), TITLE_ROWS)
            )
        ),
        key=lambda found: (len(match_columns(found[2], request)), -found[1], len(found[2])),
    )
    header = [name.strip() for name in header]
    while header and not header[-1]:
        header.pop()
    caption_last = match_columns(header, request).get("caption") == len(header) - 1
    return header, _csv_rows(file, text, delimiter, skipped, header, caption_last=caption_last)


def _csv_rows(
    file: Path, text: str, delimiter: str, skipped: int, header: list[str], *, caption_last: bool
) -> Iterator[tuple[int, list[str]]]:
    # Strict, or a stray quote would swallow the rows after it. Flickr30K's bar-separated file quotes nothing.
    quoting: Any = csv.QUOTE_NONE if delimiter == "|" else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True, quoting=quoting
    )
    width, line = len(header), 0
    try:
        for number, cells in enumerate(reader):
            line = reader.line_num
            while cells and not cells[-1].strip():
                cells.pop()
            if number <= skipped or not cells or cells == header:
                continue
            if len(cells) > width and not caption_last:
                raise InputError(
                    f"{file}: row {line:,} has {len(cells)} cells under {width} columns; "
                    f"put quotes round text that has a {delimiter!r} in it"
                )
            if len(cells) > width:
                cells[width - 1 :] = [f"{delimiter} ".join(cells[width - 1 :])]
            yield line, cells + [""] * (width - len(cells))
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{file}: row {line + 1:,} has a cell past the limit of {limits.TEXT_LENGTH:,} characters; "
                "shorten it, or close its quote"
            ) from None
        raise InputError(
            f'{file}: row {line + 1:,} has a stray quote ({error}); quote the cell, and double the " in it'
        ) from None


def _json_lines(file: Path, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            fault = getattr(error, "msg", "nested too deeply")
            raise InputError(
                f"{file}: row {number:,} is not JSON ({fault}); write one object a line"
            ) from None


def _object_table(file: Path, objects: Iterable[tuple[int, Any]]) -> Table:
    numbered = list(objects)
    for number, record in numbered:
        if not isinstance(record, dict):
            raise InputError(
                f'{file}: row {number:,} is not an object such as {{"image": ..., "label": ...}}'
            )
    header = list(dict.fromkeys(name for _, record in numbered for name in record))
    return header, ((number, [record.get(name) for name in header]) for number, record in numbered)
