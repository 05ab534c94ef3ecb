"""Tells a path's layout, and reads it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from os.path import exists
from pathlib import Path

from picca_engine.data.accounting import account_for
from picca_engine.data.dataset import SPLIT_NAMES, Dataset, ReadOptions
from picca_engine.data.files import files_in, read_json, subfolders
from picca_engine.data.listed_images import ImagesNotFoundError
from picca_engine.data.readers import (
    arrays,
    captions,
    class_folders,
    concepts,
    coop,
    hub,
    label_files,
    manifests,
    shards,
    sidecars,
    table_folders,
    torchvision_sets,
)
from picca_engine.data.readers.columns import MissingColumnError
from picca_engine.data.readers.tables import SPREADSHEETS
from picca_engine.errors import InputError
from picca_engine.settings.presence import COOP_SPLIT_PREFIX

Reader = Callable[[Path, ReadOptions], Dataset | None]

LAYOUTS = (
    "class folders; a CSV, TSV, JSON Lines or Excel manifest; CVAT, FiftyOne, COCO, YOLO, Pascal VOC or "
    "LabelMe labels; a caption file beside each image; a CoOp split file; COCO, Karpathy or Flickr captions; "
    "SugarCrepe or VL-CheckList; a Hugging Face dataset; WebDataset shards"
)
MOST_WRAPPERS = 4
_PUBLISHED_FILES = (COOP_SPLIT_PREFIX, "dataset_coco", "dataset_flickr")
_JSON_PARSERS = (
    captions.parse_karpathy,
    captions.parse_coco,
    concepts.parse_sugarcrepe,
    concepts.parse_checklist,
    coop.parse,
)


def read_path(path: Path, request: ReadOptions) -> Dataset:
    with explained(path):
        if "{" in path.name and not exists(path):  # noqa: PTH110 (never raises)
            return shards.read_shards(
                [path.parent / name for name in shards.expand(path.name)], path.parent, request
            )
        if not exists(path):  # noqa: PTH110
            raise InputError(f"{path} does not exist; a path starts at the profile's folder, or at the root")
        dataset = read_first([path], request)
    if dataset is None:
        raise InputError(f"{path}: no images in a layout that can be read. The layouts are: {LAYOUTS}")
    return dataset


def read_first(paths: Sequence[Path], request: ReadOptions) -> Dataset | None:
    """Reads the best layout that any of the paths has, with notes on what it leaves out."""
    seeks_labels = request.needs_labels and not request.catalogued
    for read in _folder_readers(request):
        for path in paths:
            with explained(path):
                if not path.is_dir():
                    if dataset := _read_file(path, request):
                        return dataset
                elif dataset := _or_label_files(read, path, request) if seeks_labels else read(path, request):
                    return _accounted(dataset, path, request)
    return None


def _or_label_files(read: Reader, folder: Path, request: ReadOptions) -> Dataset | None:
    """Reads a folder by its files of labels, where `read` has only folders' names or a table without any."""
    try:
        dataset = read(folder, request)
    except (MissingColumnError, ImagesNotFoundError):
        # The table may be YOLO's train.txt or a list of credits. If it has fellows, its fault stands.
        dataset = None
        with suppress(MissingColumnError):
            dataset = label_files.read_folder(folder, None, request)
        if dataset is None or any(
            table.name.lower().endswith(manifests.SUFFIXES) for table in dataset.tables
        ):
            raise
    if dataset and dataset.by_folders and not request.layout:
        return label_files.read_folder(folder, dataset, request)
    return dataset


def _accounted(dataset: Dataset, folder: Path, request: ReadOptions) -> Dataset:
    if not request.accounts or dataset.kind is None or (dataset.published and request.catalogued):
        return dataset
    return replace(dataset, notes=[*dataset.notes, *account_for(dataset, folder, request)])


def _folder_readers(request: ReadOptions) -> tuple[Reader, ...]:
    """Returns the readers to try. The more a layout demands of a folder, the earlier it stands."""
    if request.layout in ("class folders", "split folders"):
        return (class_folders.read,)
    by_source: tuple[Reader, ...] = (coop.read, *torchvision_sets.READERS)
    if request.split_source == "torchvision":
        by_source = (*torchvision_sets.READERS, coop.read)
    published = (
        *by_source,
        arrays.read_mnist,
        arrays.read_cifar100,
        captions.read_karpathy,
        captions.read_coco,
        captions.read_flickr,
        concepts.read_sugarcrepe,
    )
    listed = (*map(_as_published, published), hub.read_saved, table_folders.read_folder, _read_lone_json)
    packed = (hub.read_parquet, shards.read_folder)
    loose: tuple[Reader, ...] = (_read_several_classes, sidecars.read)
    loose = loose[::-1] if request.kind == "captions" else loose
    if request.layout == "table":
        return (*map(_within_wrappers, (*listed, *packed)), sidecars.read, _read_label_files)
    return (
        *map(_within_wrappers, listed),
        *loose,
        *map(_within_wrappers, packed),
        class_folders.read,
        class_folders.read_bare,
        *[_read_label_files] * bool(request.images),
    )


def _as_published(read: Reader) -> Reader:
    """Wraps a benchmark's reader. Its files have a fixed form, so a failed look-up is their fault."""

    def read_published(folder: Path, request: ReadOptions) -> Dataset | None:
        try:
            dataset = read(folder, request)
        except (LookupError, ValueError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{folder}: not as its layout should be ({fault}); repair it or fetch it again"
            ) from error
        return dataset and replace(dataset, published=True)

    return read_published


def _within_wrappers(read: Reader) -> Reader:
    """Wraps a reader so that it looks into the folders that an archive puts round a dataset."""

    def read_within(folder: Path, request: ReadOptions) -> Dataset | None:
        for _ in range(MOST_WRAPPERS):
            if dataset := read(folder, request):
                return dataset
            inner = subfolders(folder)
            if len(inner) != 1 or inner[0].name.lower() in SPLIT_NAMES:
                break
            folder = inner[0]
        return None

    return read_within


def _read_several_classes(folder: Path, request: ReadOptions) -> Dataset | None:
    """Reads two or more class folders. A lone one may hold figures, or images with captions."""
    dataset = class_folders.read(folder, request)
    return dataset if dataset and len(dataset.classes) > 1 else None


def _read_label_files(folder: Path, request: ReadOptions) -> Dataset | None:
    return label_files.read_folder(folder, None, request)


def _read_file(file: Path, request: ReadOptions) -> Dataset | None:
    name = file.name.lower()
    if name.endswith(".json"):
        return _read_json(file, request) or label_files.read_file(file, request)
    if name.endswith(".xml"):
        return label_files.read_file(file, request)
    if name.endswith((".yaml", ".yml")):
        return _read_label_files(file.parent, request)
    if name.endswith(captions.TOKEN_SUFFIXES):
        return captions.read_tokens(file, request)
    if name.endswith(".parquet"):
        return hub.read_parquet(file, request)
    if name.endswith(".tar"):
        return shards.read_shards([file], file.parent, request)
    if name.endswith((*manifests.SUFFIXES, ".txt", *SPREADSHEETS)):
        return manifests.read_file(file, request)
    if name.endswith(".numbers"):
        raise InputError(f'{file}: Numbers files are not read; save it as "CSV UTF-8"')
    if name.endswith((".zip", ".gz", ".tgz")):
        raise InputError(f"{file}: it is compressed; unpack it, and set path to what comes out")
    return None


def _read_json(file: Path, request: ReadOptions) -> Dataset | None:
    content = read_json(file)
    if isinstance(content, list) and content and isinstance(content[0], dict):
        return manifests.read_objects("manifest", file, content, request)
    dataset = next(filter(None, (parse(file, content, request) for parse in _JSON_PARSERS)), None)
    return dataset and replace(dataset, published=file.name.startswith(_PUBLISHED_FILES))


def _read_lone_json(folder: Path, request: ReadOptions) -> Dataset | None:
    files = [file for file in files_in(folder, ".json") if manifests.names_images(file)]
    if len(files) != 1:
        return None
    return table_folders.read_beside_folders(files[0], lambda: _read_json(files[0], request), request)


@contextmanager
def explained(path: Path | str) -> Iterator[None]:
    """Turns the error of a file that cannot be opened into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read: {error.strerror or error}") from error
