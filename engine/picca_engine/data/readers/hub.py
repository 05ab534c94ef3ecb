"""Hugging Face datasets on disk, saved by `save_to_disk` or as Parquet files, through `datasets`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from picca_engine.data.dataset import UNSPLIT, Dataset, ReadOptions, split_named_in
from picca_engine.data.files import files_in, subfolders
from picca_engine.data.images import EncodedImage, FileImage, digest
from picca_engine.data.listed_images import image_finder
from picca_engine.data.readers.columns import MissingColumnError, match_columns, read_columns
from picca_engine.data.readers.records import Row, build_dataset, rows_of
from picca_engine.errors import InputError, counted, import_extra
from picca_engine.host.cache_folder import file_version, folder_for_copies
from picca_engine.protocols import Kind


class Column:
    """A column of images in memory-mapped Arrow files, which pickles as their paths."""

    def __init__(self, table: Any, name: str, location: str, origins: tuple[str, ...]) -> None:
        self.table = table
        self.name = name
        self.location = location
        self.origins = origins
        self.version = digest(ascii(origins).encode())

    def images(self) -> list[EncodedImage]:
        """Returns each row's image. A cell holds an image's bytes, or else names its file."""
        import pyarrow.compute as arrow

        cells = self.table.data.column(self.name)
        files = [None] * len(cells)
        if {"bytes", "path"} <= set(getattr(cells.type, "names", ())):
            lacking = arrow.struct_field(cells, "bytes").is_null().to_pylist()
            paths = arrow.struct_field(cells, "path").to_pylist()
            files = [path if lacks else None for path, lacks in zip(paths, lacking, strict=True)]
        return [FileImage(file) if file else CellImage(self, row) for row, file in enumerate(files)]


class CellImage(EncodedImage):
    __slots__ = ("column", "row")

    def __init__(self, column: Column, row: int) -> None:
        super().__init__()
        self.column, self.row = column, row

    @property
    def name(self) -> str:
        return f"{self.column.location}#{self.row}"

    @property
    def cache_key(self) -> str:
        return f"{self.column.version}:{self.column.name}#{self.row}"

    @property
    def origins(self) -> tuple[str, ...]:
        return self.column.origins

    def read(self) -> bytes:
        cell = self.column.table[self.row][self.column.name]
        if not cell:
            raise OSError("the row has no image")
        return cell if isinstance(cell, bytes) else cell["bytes"] or b""


def library() -> ModuleType:
    datasets = import_extra("datasets", "hub", "A Hugging Face dataset")
    datasets.disable_progress_bars()
    return datasets


def read_saved(folder: Path, request: ReadOptions) -> Dataset | None:
    alone = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    if not alone and not (folder / "dataset_dict.json").is_file():
        return None
    try:
        loaded = library().load_from_disk(str(folder))
    except (LookupError, ValueError) as error:
        raise InputError(f"{folder}: not a whole saved dataset ({error}); save or fetch it again") from error
    tables = {UNSPLIT: loaded} if alone else loaded
    origins = {
        name: tuple(file_version(file["filename"]) for file in table.cache_files)
        for name, table in tables.items()
    }
    return _dataset(folder, tables, origins, {}, request)


def read_parquet(path: Path, request: ReadOptions) -> Dataset | None:
    folders = [path, *subfolders(path)] if path.is_dir() else []
    files = defaultdict(list)
    for file in [file for folder in folders for file in files_in(folder, ".parquet")] if folders else [path]:
        files[split_named_in(str(file.relative_to(path)))].append(str(file))
    if not files:
        return None
    datasets = library()
    tables = {}
    origins = {split: tuple(map(file_version, paths)) for split, paths in files.items()}
    try:
        for split, paths in files.items():
            _refuse_other_label_names(paths)
            # In the library's own cache, its copy of the images would outlive them.
            with folder_for_copies(origins[split]) as copies, _home_in(copies):
                tables[split] = datasets.Dataset.from_parquet(paths, cache_dir=str(copies))
    except (datasets.exceptions.DatasetsError, ValueError) as error:
        raise InputError(f"{path}: not Parquet that can be read ({error.__cause__ or error})") from error
    return _dataset(path, tables, origins, files, request)


@contextmanager
def _home_in(folder: Path) -> Iterator[None]:
    """Moves the library's cache folder, which it makes even where it is given another."""
    config = library().config
    before, config.HF_DATASETS_CACHE = config.HF_DATASETS_CACHE, folder
    try:
        yield
    finally:
        config.HF_DATASETS_CACHE = before


def _refuse_other_label_names(files: list[str]) -> None:
    """Raises if files differ in their label names, as the library would use the first one's."""
    from pyarrow.parquet import read_schema

    def names(file: str) -> list[Any]:
        features = library().Features.from_arrow_schema(read_schema(file))
        return [getattr(feature, "names", None) for feature in features.values() if hasattr(feature, "names")]

    first = names(files[0])
    if other := next((file for file in files[1:] if names(file) != first), None):
        raise InputError(f"{other}: its label names are not those of {files[0]}; save both with the same")


def _dataset(
    location: Path,
    tables: dict[str, Any],
    origins: dict[str, tuple[str, ...]],
    files: dict[str, list[str]],
    request: ReadOptions,
) -> Dataset:
    rows: list[Row] = []
    kind: Kind = "classes"
    classes: list[str] = []
    notes = []
    # The training split's names come first.
    for name, table in sorted(tables.items(), key=lambda named: split_named_in(named[0]) != "train"):
        split = split_named_in(name) if len(tables) > 1 else UNSPLIT
        request.progress(f"Reading {location.name}", 0, len(table))
        try:
            kind, split_rows, names = _rows(location, name, split, table, origins[name], request)
        except MissingColumnError:
            if len(tables) == 1 or split in ("train", "val"):
                raise
            split_rows = []
        if split == UNSPLIT and len(tables) > 1:
            what = Path(files[name][0]).name if files else f"the split {name!r}"
            notes.append(f"{counted(len(table), 'row')} left out, as {what} is not train, val or test")
        # A test split whose labels are withheld has -1 throughout.
        elif not split_rows or all(row.label == -1 for row in split_rows):
            notes.append(f"{counted(len(table), 'row')} of {name} left out, as they have no labels")
        else:
            if names and classes and names != classes:
                split_rows, names = _renumbered(split_rows, names, classes)
            rows, classes = rows + split_rows, names or classes
    dataset = build_dataset("Hugging Face", location, kind, rows, classes)
    return replace(dataset, notes=notes, tables=[Path(file) for paths in files.values() for file in paths])


def _renumbered(rows: list[Row], names: list[str], classes: list[str]) -> tuple[list[Row], list[str]]:
    """Turns labels that go by a split's `names` into labels of `classes`, which it extends."""
    classes = [*classes, *(name for name in names if name not in classes)]
    label_of = {name: label for label, name in enumerate(classes)}
    labels = {stored: label_of[name] for stored, name in enumerate(names)}
    return [row._replace(label=labels.get(row.label, -1)) for row in rows], classes


def _rows(
    location: Path, name: str, split: str, table: Any, origins: tuple[str, ...], request: ReadOptions
) -> tuple[Kind, list[Row], list[str]]:
    """Returns (what a table holds, its rows, the names of its labels)."""
    header = table.column_names
    source = f"{location}[{name}]"
    matched = {role: header[at] for role, at in match_columns(header, request).items()}
    kind, columns = read_columns(location, header, partial(_cells, table, matched), request)
    if columns["image"]:
        names = list(map(str, columns["image"]))
        listing = location / "_" if location.is_dir() else location
        images = list(map(image_finder(listing, names, request), names))
    else:
        datasets = library()
        image = matched["image"]
        alone = table.select_columns([image])
        if isinstance(table.features[image], datasets.Image):
            alone = alone.cast_column(image, datasets.Image(decode=False))
        held = Column(alone, image, source, origins).images()
        images = [(cell, f"{name}#{row}") for row, cell in enumerate(held)]  # type: ignore[misc]
    classes = getattr(table.features.get(matched.get("label")), "names", [])
    return kind, rows_of(source, range(len(table)), images, columns, split), classes


def _cells(table: Any, matched: dict[str, str], index: int) -> Sequence[Any]:
    """Returns a column's cells, unless it holds images, or has no known role and neither texts nor flags."""
    name = table.column_names[index]
    kind = getattr(table.features[name], "dtype", "")
    if name == matched.get("image"):
        return table[name][:] if kind.endswith("string") else ()
    return table[name][:] if name in matched.values() or kind.endswith(("string", "bool")) else ()
