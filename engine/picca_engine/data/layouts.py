"""Tells a path's layout, and reads it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os.path import exists
from pathlib import Path

from picca_engine.data.dataset import Dataset, ReadOptions
from picca_engine.data.files import files_in, read_json
from picca_engine.data.readers import (
    arrays,
    captions,
    class_folders,
    concepts,
    coop,
    hub,
    manifests,
    shards,
    torchvision_sets,
)
from picca_engine.errors import InputError

Reader = Callable[[Path, ReadOptions], Dataset | None]

LAYOUTS = (
    "class folders; a CSV, TSV or JSON Lines manifest; a CoOp split file; COCO, Karpathy or Flickr captions; "
    "SugarCrepe or VL-CheckList; a Hugging Face dataset; WebDataset shards"
)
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
    """The best layout that any of the paths has."""
    for read in _folder_readers(request):
        for path in paths:
            with explained(path):
                if dataset := read(path, request) if path.is_dir() else _read_file(path, request):
                    return dataset
    return None


def _folder_readers(request: ReadOptions) -> tuple[Reader, ...]:
    """The more a layout demands of a folder, the earlier it stands."""
    by_source: tuple[Reader, ...] = (coop.read, *torchvision_sets.READERS)
    if request.split_source == "torchvision":
        by_source = (*torchvision_sets.READERS, coop.read)
    return (
        *by_source,
        arrays.read_mnist,
        arrays.read_cifar100,
        hub.read_saved,
        captions.read_karpathy,
        captions.read_coco,
        captions.read_flickr,
        concepts.read_sugarcrepe,
        manifests.read_folder,
        _read_lone_json,
        class_folders.read,
        hub.read_parquet,
        shards.read_folder,
        class_folders.read_bare,
    )


def _read_file(file: Path, request: ReadOptions) -> Dataset | None:
    name = file.name.lower()
    if name.endswith(".json"):
        return _read_json(file, request)
    if name.endswith(captions.TOKEN_SUFFIXES):
        return captions.read_tokens(file, request)
    if name.endswith(".parquet"):
        return hub.read_parquet(file, request)
    if name.endswith(".tar"):
        return shards.read_shards([file], file.parent, request)
    if name.endswith((*manifests.SUFFIXES, ".txt")):
        return manifests.read_file(file, request)
    if name.endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise InputError(f'{file}: spreadsheets are not read; save it as "CSV UTF-8"')
    if name.endswith((".zip", ".gz", ".tgz")):
        raise InputError(f"{file}: it is compressed; unpack it, and set path to what comes out")
    return None


def _read_json(file: Path, request: ReadOptions) -> Dataset | None:
    content = read_json(file)
    if isinstance(content, list) and content and isinstance(content[0], dict):
        return manifests.read_objects("manifest", file, content, request)
    return next(filter(None, (parse(file, content, request) for parse in _JSON_PARSERS)), None)


def _read_lone_json(folder: Path, request: ReadOptions) -> Dataset | None:
    files = [file for file in files_in(folder, ".json") if manifests.names_images(file)]
    return _read_json(files[0], request) if len(files) == 1 else None


@contextmanager
def explained(path: Path | str) -> Iterator[None]:
    """A file that is not shaped as its layout says is bad input, not a crash."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read: {error.strerror or error}") from error
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path}: not as its layout should be ({fault}); repair it or fetch it again"
        ) from error
