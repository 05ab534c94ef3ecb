"""Manifests: tables with a row for each image or caption."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from picca_engine.data.dataset import UNSPLIT, Dataset, ReadOptions, named_like_splits
from picca_engine.data.files import read_lines
from picca_engine.data.images import IMAGE_SUFFIXES
from picca_engine.data.listed_images import ImagesNotFoundError, finder_in, image_finder
from picca_engine.data.readers.columns import MissingColumnError, read_columns, split_in_cell
from picca_engine.data.readers.records import Row, build_dataset, rows_of
from picca_engine.data.readers.tables import JSON_LINES, Table, object_table, read_table
from picca_engine.errors import InputError
from picca_engine.protocols import Kind

SUFFIXES = (".csv", ".tsv", *JSON_LINES, "captions.txt")
NAME_LISTS = ("classes.txt", "classnames.txt", "class_names.txt", "labels.txt", "synsets.txt")


class Part(NamedTuple):
    split: str
    file: Path
    kind: Kind
    rows: list[Row]
    layout: str = "manifest"
    by_folders: bool = False
    """Whether its labels are the names of the images' folders."""


def read_file(file: Path, request: ReadOptions) -> Dataset:
    return as_dataset("manifest", file, [read_part(file, read_table(file, request), request)])


def read_objects(
    layout: str, file: Path, objects: Iterable[Any], request: ReadOptions, usual: Sequence[Path] = ()
) -> Dataset:
    """Reads the entries of a JSON file as a manifest."""
    table = object_table(file, enumerate(objects, 1))
    return as_dataset(layout, file, [read_part(file, table, request, usual=usual)])


def names_images(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(65536).replace(b"\0", b"").lower()
    return any(suffix.encode() in start for suffix in IMAGE_SUFFIXES)


def read_part(
    file: Path,
    table: Table,
    request: ReadOptions,
    *,
    usual: Sequence[Path] = (),
    split: str = UNSPLIT,
    may_be_gone: bool = False,
) -> Part:
    labelled = _with_folder_column(table, split)
    kind, columns = read_columns(file, labelled.header, labelled.columns.__getitem__, request)
    if split == "test" and kind == "classes" and set(map(str, columns["label"])) <= {"", "-1", "None"}:
        raise MissingColumnError(f"{file}: its labels are withheld; set path to a table that has some")
    names = [str(name).strip() if type(name) in (str, int) else "" for name in columns["image"]]
    if "" in names:
        line = table.lines[names.index("")]
        raise InputError(f"{file}: row {line:,} names no image; fill it in, or remove the row")
    if split == UNSPLIT and "split" not in columns and request.columns.split is None:
        columns |= _splits_in_paths(names)
    try:
        find = image_finder(file, names, request, usual, scattered=True)
    except ImagesNotFoundError:
        if not may_be_gone:
            raise
        find = finder_in(file.parent)  # Scoring goes on without them; training names them as missing.
    request.progress(f"Reading {file.name}", 0, len(names))
    rows = rows_of(str(file), table.lines, map(find, names), columns, split)
    return Part(split, file, kind, rows, by_folders=labelled is not table)


def _with_folder_column(table: Table, split: str) -> Table:
    """Adds the images' folders as labels to a list that only says which split they belong to."""
    header, columns = table.header, table.columns
    says_split = len(header) == 2 and all(map(split_in_cell, set(map(str, columns[1]))))
    if says_split or (len(header) == 1 and split != UNSPLIT):
        folders = [re.split(r"[/\\]", f"/{name}")[-2] for name in columns[0]]
        if len(set(folders)) > 1 and all(folders) and not named_like_splits(set(folders)):
            return Table([*header, "class"], table.lines, [*columns, folders])
    return table


def _splits_in_paths(names: list[str]) -> dict[str, Sequence[Any]]:
    """Returns a column of splits, where every image lies in a folder called train, val or test."""
    folders = [name.replace("\\", "/").rpartition("/")[0] for name in names]
    steps = {folder: folder.split("/") for folder in set(folders)}
    for depth, level in enumerate(zip(*steps.values(), strict=False)):
        if None not in (splits := set(map(split_in_cell, level))) and {"train"} < splits:
            return {"split": [steps[folder][depth] for folder in folders]}
    return {}


def as_dataset(layout: str, location: Path, parts: list[Part], more: Sequence[Row] = ()) -> Dataset:
    dataset = build_dataset(
        layout, location, parts[0].kind, [*more, *(r for part in parts for r in part.rows)]
    )
    by_folders = all(part.by_folders for part in parts)
    dataset = replace(dataset, stratify=False, tables=[part.file for part in parts], by_folders=by_folders)
    numbered = dataset.classes and list(dataset.classes) == list(map(str, range(len(dataset.classes))))
    for file in (parts[0].file.parent / name for name in NAME_LISTS if numbered):
        if (
            file.is_file()
            and not names_images(file)
            and len(names := read_lines(file)) == len(dataset.classes)
        ):
            notes = [f"its labels are named by the lines of {file.name}"]
            numbers = dict(zip(names, dataset.classes, strict=True))
            return replace(dataset, classes=names, numbers=numbers, notes=notes)
    return dataset
