"""Which of a folder's tables are the dataset, and whether its class folders are meant instead."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from picca_engine.data.classes import spelling
from picca_engine.data.dataset import UNSPLIT, Dataset, ReadOptions, named_like_splits, split_named_in
from picca_engine.data.files import files_in
from picca_engine.data.readers import class_folders
from picca_engine.data.readers.columns import MissingColumnError, bare, match_columns, names_an_image
from picca_engine.data.readers.manifests import SUFFIXES, Part, as_dataset, names_images, read_part
from picca_engine.data.readers.records import Row
from picca_engine.data.readers.tables import Table, read_table
from picca_engine.errors import InputError
from picca_engine.settings.benchmark import Columns

UNLISTED_SHARE = 0.05
# Names that people give to the listing of a dataset, and to columns that are never its labels.
THE_LISTING = re.compile("label|annot|manifest|metadata|list|train|val|test|^(all|data|dataset|index)$")
_MARKS = re.compile(r"(label|class|categor|attribute|annotation)\w*':", re.IGNORECASE)
_ABOUT_FILES = re.compile(
    "licen[cs]e|author|credit|source|owner|photographer|artist|copyright|url|date|year|"
    "width|height|size|format|camera|note"
)


def read_folder(folder: Path, request: ReadOptions) -> Dataset | None:
    """Reads one manifest, or train.csv and test.csv, or one in each of train/ and test/."""
    tables = [(split_named_in(file.stem), file) for file in _tables_in(folder, request)]
    parts, unusable = _read_tables(tables, request)
    if not parts and UNSPLIT not in (folders := class_folders.split_folders(folder, request)):
        tables = [
            (split, file) for split, location in folders.items() for file in _tables_in(location, request)
        ]
        parts, within = _read_tables(tables, request)
        unusable |= within
    if not parts:
        return _without_tables(folder, unusable, request)
    parts = [part for part in parts if part.split != UNSPLIT] or parts
    if len({part.split for part in parts}) < len(parts):
        first, second = [part.file for part in parts if sum(part.split == p.split for p in parts) > 1][:2]
        raise InputError(f"{folder}: it has {first.name} and {second.name}; set path to one of them")
    if len({part.kind for part in parts}) > 1:
        raise InputError(f"{folder}: its manifests have different columns; give them the same")
    for (split, _), fault in unusable.items():
        if split == "train" and all(part.split != "train" for part in parts):
            raise fault
    by_folder = _by_folders(folder, request) if parts[0].kind == "classes" else None
    more = _splits_in_folders(by_folder, parts) if by_folder else []
    is_scored = parts[0].split == "test" or (parts[0].split == "val" and request.had_splits)
    alone = len(parts) == 1 and not more and parts[0].file.parent == folder and not is_scored
    if alone:
        parts = [_unsplit(parts[0], request)]
    dataset = as_dataset("manifest", parts[0].file if alone else folder, parts, more)
    dataset = replace(dataset, left_out={file: "it has no labels or captions" for _, file in unusable})
    return _weighed(dataset, by_folder, request)


def read_beside_folders(
    file: Path, read: Callable[[], Dataset | None], request: ReadOptions
) -> Dataset | None:
    """Reads a folder's one JSON file, which may be as stray as any table."""
    try:
        dataset = read()
    except MissingColumnError:
        if (
            _asks_for_table(request)
            or THE_LISTING.search(file.stem.lower())
            or not _by_folders(file.parent, request)
        ):
            raise
        return None
    if dataset is None or not dataset.tables or dataset.kind != "classes":
        return dataset
    return _weighed(dataset, _by_folders(file.parent, request), request)


def _weighed(listed: Dataset, by_folder: Dataset | None, request: ReadOptions) -> Dataset:
    """Decides between a table and class folders that hold images which it does not list."""
    if by_folder is None or _asks_for_table(request):
        return listed
    labels = labels_by_image(listed)
    folders = labels_by_image(by_folder)
    unlisted = len(folders.keys() - labels.keys())
    if unlisted <= UNLISTED_SHARE * len(folders) or not labels.keys() & folders.keys():
        return listed
    file = listed.tables[0]
    is_stray = not THE_LISTING.search(file.stem.lower()) and UNSPLIT in listed.splits
    if is_stray and 2 * unlisted >= len(folders) and labels.items() <= folders.items():
        return replace(by_folder, left_out={file: "it lists only some of the class folders' images"})
    if set(labels.values()).isdisjoint(folders.values()) and not is_stray:
        return listed
    raise InputError(
        f"{file}: it lists {len(labels):,} images, and the class folders beside it hold {len(folders):,}; "
        'set layout = "table" or layout = "class folders" on the task'
    )


def labels_by_image(dataset: Dataset) -> dict[str, str]:
    classes = [spelling(name) for name in dataset.classes]
    return {example.image.name: classes[example.label] for example in dataset.examples()}


def may_hold_labels(table: Table, folder_classes: Sequence[str]) -> bool:
    """Tells whether a table without a label column may still sort its images otherwise than their folders.

    It may by a few repeated values, by a tool's nested marks, or by a column of images for each class.
    """
    classes = set(map(spelling, folder_classes))
    of_images = 0
    for name, cells in zip(table.header, table.columns, strict=True):
        if _ABOUT_FILES.search(bare(name)):
            continue
        values = {spelling(cell) for cell in set(map(str, cells))}
        if 1 < len(values) <= len(cells) / 2 and not values <= classes:
            return True
        if any(isinstance(cell, dict | list) and _MARKS.search(str(cell)) for cell in cells):
            return True
        of_images += any(map(names_an_image, cells[:1])) and not re.search("id|path|name|file", bare(name))
    return of_images > 1


def is_submission(file: Path) -> bool:
    """Tells whether a table is a submission, whose labels are placeholders or a model's answers."""
    return "submission" in file.name.lower()


def is_list(file: Path) -> bool:
    """Tells whether a text file is named like a listing. Others are captions, prompts and notes."""
    return file.suffix.lower() == ".txt" and bool(THE_LISTING.search(file.stem.lower()))


def _asks_for_table(request: ReadOptions) -> bool:
    return bool(request.layout) or request.columns != Columns()


def _tables_in(folder: Path, request: ReadOptions) -> list[Path]:
    tables = [file for file in files_in(folder, *SUFFIXES) if not is_submission(file)]
    lists = [file for file in files_in(folder, ".txt") if file not in tables and is_list(file)]
    # A table that names no image may hold ids.
    return [*tables, *filter(names_images, lists)]


def _read_tables(
    tables: list[tuple[str, Path]], request: ReadOptions
) -> tuple[list[Part], dict[tuple[str, Path], InputError]]:
    """Returns the tables that can be trained on or scored, and why each other listing cannot."""
    parts = []
    faults = []
    unusable: dict[tuple[str, Path], InputError] = {}
    for split, file in tables:
        header: list[str] = []
        try:
            table = read_table(file, request)
            header = table.header
            gone = split == "train" and len(tables) > 1
            parts.append(read_part(file, table, request, split=split, may_be_gone=gone))
        except InputError as error:
            has_ids = "image" in match_columns(header, request) and (
                split != UNSPLIT or _asks_for_table(request)
            )
            has_labels = isinstance(error, MissingColumnError) and re.search("label|annot", file.stem.lower())
            if names_images(file) or has_ids or has_labels:
                if isinstance(error, MissingColumnError):
                    unusable[split, file] = error
                else:
                    faults.append((split, error))
            # Any other table is somebody's notes, unless it is all that the task can mean.
            elif _asks_for_table(request):
                unusable[UNSPLIT, file] = error
    for split, fault in faults:
        if split != UNSPLIT or all(part.split == UNSPLIT for part in parts):
            raise fault
    return parts, unusable


def _by_folders(folder: Path, request: ReadOptions) -> Dataset | None:
    """Reads the folder as class folders, if it could be meant so."""
    with suppress(InputError):
        dataset = class_folders.read(folder, request)
        if dataset and len(dataset.classes) > 1 and not named_like_splits(dataset.classes):
            return dataset
    return None


def _without_tables(
    folder: Path, unusable: dict[tuple[str, Path], InputError], request: ReadOptions
) -> Dataset | None:
    """Reads class folders beside a table of credits, but not beside labels in an unknown column."""
    if not unusable or (request.columns == Columns() and any(map(names_images, files_in(folder, ".json")))):
        return None
    fault = next(iter(unusable.values()))
    wants_table = _asks_for_table(request) or request.kind not in ("classes", None)
    if wants_table or (by_folder := _by_folders(folder, request)) is None:
        raise fault
    for (_, file), fault in unusable.items():
        if may_hold_labels(read_table(file, request), by_folder.classes):
            raise MissingColumnError(
                f'{fault}. To read the folders instead, set layout = "{by_folder.setting}"'
            )
    reasons = {file: "it has no labels or captions" for _, file in unusable}
    return replace(by_folder, left_out={**by_folder.left_out, **reasons})


def _splits_in_folders(by_folder: Dataset, parts: list[Part]) -> list[Row]:
    """Returns the class folders' splits that no table has, as where only val/ comes with a list."""
    if parts[0].split == UNSPLIT or UNSPLIT in by_folder.splits:
        return []
    listed = {row.image.name for part in parts for row in part.rows}
    return [
        Row(
            str(by_folder.location), None, example.image, example.key, split, by_folder.classes[example.label]
        )
        for split, examples in by_folder.splits.items()
        if all(part.split != split for part in parts) and listed.isdisjoint(e.image.name for e in examples)
        for example in examples
    ]


def _unsplit(part: Part, request: ReadOptions) -> Part:
    """Reads a train.csv or val.csv that turns out to stand alone as the whole dataset."""
    return part if part.split == UNSPLIT else read_part(part.file, read_table(part.file, request), request)
