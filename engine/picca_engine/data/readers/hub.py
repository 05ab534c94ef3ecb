"""Hugging Face datasets on disk, saved by `save_to_disk` or as Parquet files, through `datasets`."""

from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

from picca_engine.data.dataset import UNSPLIT, Dataset, ReadOptions, split_named_in
from picca_engine.data.files import files_in, subfolders
from picca_engine.data.images import EncodedImage, FileImage, digest
from picca_engine.data.listed_images import image_finder
from picca_engine.data.readers.records import Row, build_dataset, choose_kind, match_columns
from picca_engine.errors import InputError, import_extra
from picca_engine.host.cache_folder import file_version, folder_for_copies
from picca_engine.protocols import Kind


class Column:
    """A column of images in memory-mapped Arrow files, which pickles as their paths."""

    def __init__(self, table: Any, name: str, place: str, origins: tuple[str, ...]) -> None:
        self.table, self.name, self.place, self.origins = table, name, place, origins
        self.version = digest(ascii(origins).encode())

    def images(self) -> list[EncodedImage]:
        """A cell holds an image's bytes, or else names its file."""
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
        return f"{self.column.place}#{self.row}"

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
    loaded = library().load_from_disk(str(folder))
    tables = {UNSPLIT: loaded} if alone else loaded
    origins = {
        name: tuple(file_version(file["filename"]) for file in table.cache_files)
        for name, table in tables.items()
    }
    return _dataset(folder, tables, origins, request)


def read_parquet(path: Path, request: ReadOptions) -> Dataset | None:
    places = [path, *subfolders(path)] if path.is_dir() else []
    files = defaultdict(list)
    for file in [file for place in places for file in files_in(place, ".parquet")] if places else [path]:
        files[split_named_in(str(file.relative_to(path)))].append(str(file))
    if not files:
        return None
    datasets, tables = library(), {}
    origins = {split: tuple(map(file_version, own)) for split, own in files.items()}
    try:
        for split, own in files.items():
            # In the library's own cache, its copy of the images would outlive them.
            with folder_for_copies(origins[split]) as copies:
                tables[split] = datasets.Dataset.from_parquet(own, cache_dir=str(copies))
    except datasets.exceptions.DatasetsError as error:
        raise InputError(f"{path}: not Parquet that can be read ({error.__cause__ or error})") from error
    return _dataset(path, tables, origins, request)


def _dataset(
    location: Path, tables: dict[str, Any], origins: dict[str, tuple[str, ...]], request: ReadOptions
) -> Dataset:
    rows: list[Row] = []
    kind: Kind = "classes"
    classes: list[str] = []
    for name, table in tables.items():
        kind = choose_kind(location, table.column_names, request)
        columns = {
            role: table.column_names[at] for role, at in match_columns(table.column_names, request).items()
        }
        classes = getattr(table.features.get(columns.get("label")), "names", [])
        split = split_named_in(name) if len(tables) > 1 else UNSPLIT
        own = _rows(location, name, split, table, origins[name], columns, request)
        # A test split whose labels are withheld has -1 throughout.
        if (split != UNSPLIT or len(tables) == 1) and not all(row.label == -1 for row in own):
            rows += own
    return build_dataset("Hugging Face", location, kind, rows, classes)


def _rows(
    location: Path,
    name: str,
    split: str,
    table: Any,
    origins: tuple[str, ...],
    columns: dict[str, str],
    request: ReadOptions,
) -> list[Row]:
    request.progress(f"Reading {location.name}", 0, len(table))
    place, image = f"{location}[{name}]", columns["image"]

    def cells(role: str, default: Any = None) -> list[Any]:
        return table[columns[role]][:] if role in columns else [default] * len(table)

    if getattr(table.features[image], "dtype", "").endswith("string"):
        names = cells("image")
        images = list(
            map(image_finder(location / "_" if location.is_dir() else location, names, request), names)
        )
    else:
        datasets, alone = library(), table.select_columns([image])
        if isinstance(table.features[image], datasets.Image):
            alone = alone.cast_column(image, datasets.Image(decode=False))
        held = Column(alone, image, place, origins).images()
        images = [(found, f"{name}#{row}") for row, found in enumerate(held)]  # type: ignore[misc]
    texts = zip(cells("split", split), cells("label"), cells("caption"), cells("negative"), strict=True)
    return [Row(place, number, *images[number], *own) for number, own in enumerate(texts)]
