"""A folder for each class, with or without train, val and test folders above them."""

import os
from pathlib import Path

from picca_engine.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset, Example, ReadOptions, in_label_order
from picca_engine.data.files import composed, files_in, subfolders, walk_images
from picca_engine.data.images import IMAGE_SUFFIXES, FileImage
from picca_engine.errors import InputError


def read(folder: Path, request: ReadOptions) -> Dataset | None:
    folder = _unwrapped(folder)
    found = {split: list_classes(place, request) for split, place in split_folders(folder).items()}
    classes = in_label_order({name for listed in found.values() for name in listed})
    if not classes:
        return None
    for name in classes:
        if name != name.encode(errors="replace").decode():
            raise InputError(
                f"{folder}: the class name {os.fsencode(name)!r} is not UTF-8; rename its folder"
            )
    splits = {split: label_files(listed, classes) for split, listed in found.items()}
    return Dataset("class folders", folder, "classes", splits, classes)


def read_bare(folder: Path, request: ReadOptions) -> Dataset | None:
    """Images with neither classes nor captions."""
    examples = label_files(list_images({"": folder}, request), [""])
    return Dataset("images", folder, None, {UNSPLIT: examples}) if examples else None


def _unwrapped(folder: Path) -> Path:
    """An unpacked archive often has one more folder round the classes."""
    children = subfolders(folder)
    if (
        len(children) != 1
        or children[0].name.lower() in SPLIT_NAMES
        or files_in(children[0], *IMAGE_SUFFIXES)
    ):
        return folder
    return children[0] if len(subfolders(children[0])) > 1 else folder


def split_folders(folder: Path) -> dict[str, Path]:
    children = subfolders(folder)
    named = [child for child in children if child.name.lower() in SPLIT_NAMES]
    splits = {SPLIT_NAMES[child.name.lower()]: child for child in named}
    # A lone folder of images called "train", among other classes, is the vehicle.
    if not named or (len(named) == 1 < len(children) and not subfolders(named[0])):
        return {UNSPLIT: folder}
    if len(splits) < len(named):
        names = ", ".join(child.name for child in named)
        raise InputError(
            f"{folder}: two of {names} name the same split; keep one each of train, val and test"
        )
    return splits


def list_classes(folder: Path, request: ReadOptions) -> dict[str, dict[str, str]]:
    return list_images({composed(child.name): child for child in subfolders(folder)}, request)


def list_images(folders: dict[str, Path], request: ReadOptions) -> dict[str, dict[str, str]]:
    """{class: {key: path}} for the classes that have images."""
    listed = {}
    for number, (name, folder) in enumerate(folders.items()):
        request.progress(f"Listing {folder.parent.name}", number, len(folders))
        start = len(str(folder))
        if paths := {name + composed(path[start:]): path for path in walk_images(folder)}:
            listed[name] = paths
    return listed


def label_files(listed: dict[str, dict[str, str]], classes: list[str]) -> list[Example]:
    return [
        Example(FileImage(path), key, label)
        for label, name in enumerate(classes)
        for key, path in listed.get(name, {}).items()
    ]
