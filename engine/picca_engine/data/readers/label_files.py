"""Labels that lie beside the images, at any depth, which outrank the names of the images' folders.

A file that names the folder's images and may hold labels is read, or the task is refused by its name.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from picca_engine.data.classes import spelling
from picca_engine.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset, ReadOptions, are_numbers, split_named_in
from picca_engine.data.files import has_images, is_image, read_lines, walk_files
from picca_engine.data.images import FileImage
from picca_engine.data.readers import annotations
from picca_engine.data.readers.annotations import Marked
from picca_engine.data.readers.columns import MissingColumnError, match_columns, names_an_image, split_in_cell
from picca_engine.data.readers.manifests import Part, as_dataset, read_part
from picca_engine.data.readers.records import Row
from picca_engine.data.readers.table_folders import (
    THE_LISTING,
    UNLISTED_SHARE,
    is_submission,
    labels_by_image,
    may_hold_labels,
)
from picca_engine.data.readers.tables import (
    JSON_LINES,
    SPREADSHEETS,
    Table,
    json_table,
    read_table,
    sheets_of,
)
from picca_engine.errors import InputError
from picca_engine.host.text import composed, read_text
from picca_engine.settings.benchmark import Columns

TABLES = (".csv", ".tsv", ".txt", *JSON_LINES, *SPREADSHEETS)
# These hide the names in them, so they are judged by their own.
OPAQUE = (".parquet", ".feather", ".mat", ".npy", ".npz", ".h5", ".numbers", ".gz", *SPREADSHEETS)
SUFFIXES = (*TABLES, *OPAQUE, ".json", ".xml", ".yaml", ".yml", ".manifest", ".lst", ".pkl", ".db", ".sqlite")
SEARCHED_BYTES = 4_000_000
_OF_LABELS = re.compile("label|annot|ground.?truth", re.IGNORECASE)
_OF_OTHER_THINGS = re.compile(
    "readme|credit|licen[cs]e|caption|box|thumbs|checksum|md5|sha[0-9]|[_-]map", re.I
)
_LABEL_KEY = re.compile(r'["<](labels?|class\w*|tags?|categor\w+|objects)[">\s]', re.IGNORECASE)
# Other tables in subfolders may be a model's answers.
_MEANT = re.compile(rf"{THE_LISTING.pattern}|export|project|\.(xls.?|ods)$")
_STORE = re.compile("(jpeg)?images?|imgs?|photos|pics|labels?|annotations?|anns?|xmls?|data", re.IGNORECASE)
_WORD = re.compile(r"""[^\s"'<>,;:|/\\=\[\]]+""")
_NOT_READ = (
    "it names the images, but is in no format that is read; list their labels in a table of image,label"
)


def read_folder(folder: Path, by_folders: Dataset | None, request: ReadOptions) -> Dataset | None:
    """Reads a folder by its files of labels. `by_folders` is its reading without them, if it has one."""
    try:
        return _Search(folder, by_folders, request).dataset()
    except InputError as error:
        if by_folders is None or len(by_folders.classes) < 2:
            raise
        raise InputError(
            f'{error}. To read the folders instead, set layout = "{by_folders.setting}"'
        ) from None


def read_file(file: Path, request: ReadOptions) -> Dataset | None:
    """Reads a JSON or XML file that a task's path names, if it holds labels."""
    tree = annotations.read_tree(file)
    if export := annotations.parse_export(file, tree):
        return _joined([_export_part(file, *export, UNSPLIT, request)])
    table = json_table(file, tree)
    return _joined([read_part(file, table, request, usual=_image_folders(file))]) if table else None


class _Search:
    """Sorts a folder's files into those that hold labels, those that may, and the rest."""

    def __init__(self, folder: Path, by_folders: Dataset | None, request: ReadOptions) -> None:
        self.folder = folder
        self.by_folders = by_folders
        self.classes = by_folders.classes if by_folders and len(by_folders.classes) > 1 else ()
        self.request = request
        self.files: list[Path] = []
        self.images: list[str] = []
        for entry in walk_files(folder):
            # "~$" starts the name of an open workbook's lock file.
            if entry.name.lower().endswith(SUFFIXES) and entry.is_file() and not entry.name.startswith("~$"):
                self.files.append(Path(entry.path))
            elif is_image(entry):
                self.images.append(entry.path)
        self.suspects: list[InputError] = []
        """Why each file that may hold labels is not read."""
        self.named_by_suspects: set[str] = set()

    def dataset(self) -> Dataset | None:
        if not self.files or not (self.images or self.request.images):
            return self.by_folders
        image_of = self._sidecars()
        passed = {*image_of, *(self.by_folders.left_out if self.by_folders else ())}
        listings = [file for file in self.files if file not in passed and not is_submission(file)]
        parts = [*self._sidecar_parts(image_of), *filter(None, map(self._listing, listings))]
        if self.classes and self.request.kind in ("classes", None):
            parts = [part for part in parts if part.kind == "classes"]
        if not parts and self.suspects and 2 * len(self.named_by_suspects) >= len(self._stems):
            raise self.suspects[0]
        return self._weighed(_joined(parts)) if parts else self.by_folders

    def _weighed(self, labelled: Dataset) -> Dataset:
        """Decides between the files' labels and the class folders."""
        if not self.by_folders or not self.classes or labelled.kind != "classes":
            return labelled
        labels = labels_by_image(labelled)
        adds_splits = UNSPLIT in self.by_folders.splits and UNSPLIT not in labelled.splits
        if self._agrees(labels) and not adds_splits:
            reasons = dict.fromkeys(labelled.tables, "it agrees with the class folders")
            return replace(self.by_folders, left_out={**self.by_folders.left_out, **reasons})
        if len(labelled.classes) == 1:
            raise InputError(f"{labelled.location}: it gives every image the class {labelled.classes[0]!r}")
        unlisted = len(self._folder_labels.keys() - labels.keys())
        if unlisted > UNLISTED_SHARE * len(self.images) and set(labels.values()) & {
            *self._folder_labels.values()
        }:
            raise InputError(
                f"{labelled.location}: it labels {len(labels):,} images, and the class folders hold "
                f'{len(self._folder_labels):,}; to read it, set layout = "table"'
            )
        return labelled

    def _agrees(self, labels: dict[str, str]) -> bool:
        """Tells whether labels say what the class folders do, in their words or as a number for each."""
        pairs = {(label, self._folder_labels.get(image)) for image, label in labels.items()}
        if any(folder is None for _, folder in pairs):
            return False
        is_one_to_one = len(pairs) == len({label for label, _ in pairs}) == len({name for _, name in pairs})
        return all(label == folder for label, folder in pairs) or (
            is_one_to_one and are_numbers(labels.values())
        )

    @cached_property
    def _folder_labels(self) -> dict[str, str]:
        return labels_by_image(self.by_folders) if self.by_folders and self.classes else {}

    def _sidecars(self) -> dict[Path, str]:
        """Returns the image of each file that is named after one, beside it or in a folder like labels/."""
        candidates = [file for file in self.files if file.suffix.lower() in (".txt", ".json", ".xml")]
        images: dict[tuple[str, ...] | str, list[str]] = defaultdict(list)
        for image in self.images if candidates else ():
            images[key := self._key(image)].append(image)
            # By its name alone, for labels that lie flat while the images do not.
            images[key[-1]].append(image)
        fitting = {file: images.get(key := self._key(file)) or images[key[-1]] for file in candidates}
        return {file: paths[0] for file, paths in fitting.items() if len(paths) == 1}

    def _key(self, path: Path | str) -> tuple[str, ...]:
        *folders, name = self._relative(path).casefold().split("/")
        return *(folder for folder in folders if not _STORE.fullmatch(folder)), _stem(
            name.rpartition(".")[0] or name
        )

    def _relative(self, path: Path | str) -> str:
        return composed(str(path).removeprefix(f"{self.folder}/"))

    def _sidecar_parts(self, image_of: dict[Path, str]) -> Iterator[Part]:
        @cache
        def names_in(folder: Path) -> dict[str, str]:
            # The task's folder may be one split of an export, so the search ends one folder above it.
            is_last = folder == self.folder.parent
            return annotations.yolo_names(folder) or ({} if is_last else names_in(folder.parent))

        by_layout = defaultdict(list)
        for file, image in image_of.items():
            name = self._relative(image)
            if parsed := annotations.parse_sidecar(file, name, names_in(file.parent)):
                if label := parsed[1].label(file):
                    row = Row(str(file), None, FileImage(image), name, self._split_of(name), label)
                    by_layout[parsed[0]].append(row)
            elif file.suffix.lower() != ".txt" and _LABEL_KEY.search(read_text(file)):
                self._suspect(InputError(f"{file}: {_NOT_READ}"), {_last_word(image)})
        for layout, rows in by_layout.items():
            # A few words may be a note or a caption, unless most images have them and they repeat.
            repeat = 2 * len({row.label for row in rows}) <= len(rows)
            if layout != annotations.BARE_LABELS or (repeat and 2 * len(rows) > len(self.images)):
                yield Part(
                    UNSPLIT, Path(os.path.commonpath([row.source for row in rows])), "classes", rows, layout
                )

    def _split_of(self, image: str) -> str:
        """Returns an image's split by its folders, or else by lists such as train.txt."""
        # Darknet's folders are called obj_train_data.
        splits = (split_in_cell(folder.removeprefix("obj_")) for folder in image.split("/")[:-1])
        return next(filter(None, splits), None) or self._listed_splits.get(_stem(image), UNSPLIT)

    @cached_property
    def _listed_splits(self) -> dict[str, str]:
        lists = [file for file in self.files if file.suffix == ".txt" and file.stem.lower() in SPLIT_NAMES]
        # Pascal VOC's trainval.txt has the validation images too, so the other lists come after it.
        lists.sort(key=lambda file: split_named_in(file.stem) != "train")
        return {_stem(line): split_named_in(file.stem) for file in lists for line in read_lines(file)}

    def _listing(self, file: Path) -> Part | None:
        """Reads a file that may list many images, or else notes whether it is a suspect."""
        relative = self._relative(file.with_suffix(""))
        split = split_named_in(relative)
        tree = None
        with suppress(InputError):
            tree = annotations.read_tree(file)
        if export := annotations.parse_export(file, tree):
            part = _export_part(file, *export, split, self.request)
            if part.rows or (split != "test" and not _OF_OTHER_THINGS.search(file.name)):
                return part
            return None
        is_of_labels = bool(_OF_LABELS.search(relative)) and not _OF_OTHER_THINGS.search(file.name)
        named = self._named_in(file, is_of_labels)
        if len(named) < 2 and not file.name.lower().endswith(SPREADSHEETS + OPAQUE * is_of_labels):
            return None
        try:
            return self._table_part(file, split)
        except InputError as error:
            is_broken = file.name.lower().endswith(TABLES) and not isinstance(error, MissingColumnError)
            if is_of_labels and is_broken and file.suffix != ".txt":
                raise
            if not _OF_OTHER_THINGS.search(file.name):
                self._suspect(error, self._stems if is_of_labels else named)
        return None

    def _table_part(self, file: Path, split: str) -> Part | None:
        """Reads a table of labels. Returns None if it plainly has none, and raises if it may."""
        is_table = file.name.lower().endswith(TABLES)
        table = read_table(file, self.request) if is_table else json_table(file, annotations.read_tree(file))
        if table is None:
            raise InputError(f"{file}: {_NOT_READ}")
        if len(table.columns) == 1:
            has_more = any(" " in str(cell) and not names_an_image(cell) for cell in table.columns[0])
            if has_more or self._may_list_a_class(file, table):
                raise InputError(f"{file}: {_NOT_READ}")
            return None
        label = match_columns(table.header, self.request).get("label")
        # Where no value repeats, they are checksums or the names of numbered classes.
        if (
            label is not None
            and split == UNSPLIT
            and len(set(map(str, table.columns[label]))) == len(table.lines)
        ):
            return None
        try:
            part = _read_listed(file, table, split, self.request)
        except MissingColumnError:
            if self.request.columns != Columns() or may_hold_labels(table, self.classes):
                raise
            return None
        is_meant = file.parent == self.folder or _MEANT.search(self._relative(file).lower())
        if self.classes and not is_meant and not self._agrees(labels_by_image(_joined([part]))):
            raise InputError(f"{file}: its labels are not the images' folders; to read it, set path to it")
        return None if part.by_folders else part

    def _may_list_a_class(self, file: Path, names: Table) -> bool:
        """Tells whether a list of bare names may be named after a class, as bolt.txt is."""
        is_explained = THE_LISTING.search(file.stem.lower()) or {file.stem, file.parent.name} & {
            *self.classes
        }
        return not is_explained and len(names.lines) < len(self.images)

    def _suspect(self, error: InputError, named: set[str]) -> None:
        self.suspects += [error] if named else []
        self.named_by_suspects |= named

    def _named_in(self, file: Path, is_of_labels: bool) -> set[str]:
        """Returns those of the images' `_stems` that a file's text has, in whatever format."""
        text = ""
        with suppress(InputError), file.open("rb") as stream:
            if file.name.lower().endswith(SPREADSHEETS):
                text = "".join(sheets_of(file).values())
            else:
                text = stream.read(SEARCHED_BYTES).replace(b"\0", b"").decode(errors="ignore")
        words = set(_WORD.findall(composed(text).casefold()))
        # Any file may have short numbers, so they count only in files of labels, and only if most are there.
        named = {_stem(word) for word in words if not (word.isdecimal() and len(word) < 5)} & self._stems
        numbers = words & self._stems if is_of_labels else set()
        return named | numbers if 2 * len(numbers) > len(self._stems) else named

    @cached_property
    def _stems(self) -> set[str]:
        return set(map(_last_word, self.images))


def _stem(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if names_an_image(name) else name


def _last_word(image: str) -> str:
    """Returns the last word of an image's name without its suffix, as spaces part the words of any text."""
    return _stem("".join(_WORD.findall(composed(image).casefold())[-1:]))


def _image_folders(file: Path) -> list[Path]:
    """Returns where tools put a listing's images, such as images/train2017 for instances_train2017.json."""
    home = file.parent if has_images(file.parent) else file.parent.parent
    subsets = (file.stem.partition("_")[2], file.stem.rpartition("_")[2], "")
    folders = (home / store / subset for subset in subsets for store in ("images", "data", ""))
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _read_listed(file: Path, table: Table, split: str, request: ReadOptions) -> Part:
    may_be_gone = split == "train" and request.had_splits
    return read_part(file, table, request, usual=_image_folders(file), split=split, may_be_gone=may_be_gone)


def _export_part(file: Path, layout: str, images: list[Marked], split: str, request: ReadOptions) -> Part:
    labelled = {
        number: (image, label) for number, image in enumerate(images, 1) if (label := image.label(file))
    }
    if not labelled:
        return Part(split, file, "classes", [], layout)
    subsets = {image.subset for image in images}
    # A CVAT project keeps each subset's images in a folder, and leaves that out of their names.
    folders = {name: f"{name}/" for name in subsets if name and (file.parent / "images" / name).is_dir()}
    columns = {
        "image": [folders.get(image.subset, "") + image.name for image, _ in labelled.values()],
        "label": [label for _, label in labelled.values()],
    }
    if len(subsets) > 1 and any(map(split_in_cell, subsets)):
        columns["split"] = [split_in_cell(image.subset) or "train" for image, _ in labelled.values()]
    table = Table(list(columns), list(labelled), list(columns.values()))
    return _read_listed(file, table, split, replace(request, columns=Columns()))._replace(layout=layout)


def _joined(parts: list[Part]) -> Dataset:
    """Makes one dataset of several files' rows. An image that two of them label alike counts once."""
    if not any(part.rows for part in parts):
        raise InputError(f"{parts[0].file}: it gives no image a label; export it again once they have some")
    parts = sorted((part for part in parts if part.rows), key=lambda part: part.split == UNSPLIT)
    parts = [part for part in parts if part.kind == parts[0].kind]
    first: dict[str, Row] = {}
    for index, part in enumerate(parts):
        rows = [row for row in part.rows if row.image.name not in first or part.kind != "classes"]
        for row in (row for row in part.rows if row.image.name in first and part.kind == "classes"):
            if spelling(str(row.label)) != spelling(str((earlier := first[row.image.name]).label)):
                raise InputError(
                    f"{row.source}: {row.key} is {row.label!r} here, and {earlier.label!r} in "
                    f"{earlier.source}; remove one of the two files, or set path to the other"
                )
        first |= {row.image.name: row for row in rows}
        parts[index] = part._replace(rows=rows)
    location = Path(os.path.commonpath([part.file for part in parts]))
    dataset = as_dataset(parts[0].layout, location, parts)
    sources = dict.fromkeys(row.source for row in first.values())
    unlisted = f"{location.name} gives them no label"
    return replace(dataset, tables=sorted({*dataset.tables, *map(Path, sources)}), unlisted=unlisted)
