"""A folder for each class, with or without train, val and test folders above them."""

import os
import re
from collections import defaultdict
from pathlib import Path

from picca_engine.data.dataset import (
    SPLIT_NAMES,
    UNSPLIT,
    Dataset,
    Example,
    ReadOptions,
    in_label_order,
    marks_unlabelled,
    named_like_splits,
    split_and_rest,
)
from picca_engine.data.files import files_in, has_images, subfolders, walk_images
from picca_engine.data.images import IMAGE_SUFFIXES, FileImage
from picca_engine.errors import InputError
from picca_engine.host.text import composed

Listed = dict[str, dict[str, str]]
"""Images as {class: {key: path}}."""

# What people keep beside a split, and what they call the one folder in a split without labels.
_NO_CLASS = re.compile("hold|held|extra|pred|backup|old|aug|mask|sample|raw|orig|misc|new|other|figure|plot")
_PLACEHOLDERS = ("unknown", "images", "test", "data", "all")
NO_LABELS = "they have no labels"


def read(folder: Path, request: ReadOptions) -> Dataset | None:
    folder = _unwrapped(folder, request)
    folders = split_folders(folder, request)
    left_out = {}
    by_split = {split: list_classes(location, request) for split, location in folders.items()}
    if UNSPLIT in by_split:
        by_split = _split_within_classes(by_split[UNSPLIT]) or by_split
    elif not (test := by_split.get("test", {})).keys() & by_split.get("train", ()):
        if len(test) == 1 and min(test).lower() in _PLACEHOLDERS:
            by_split["test"] = {}
        left_out = {folders["test"]: NO_LABELS} if by_split.get("test") == {} else {}
    classes = in_label_order({name for listed in by_split.values() for name in listed})
    if not classes:
        return None
    for name in classes:
        if name != name.encode(errors="replace").decode():
            raise InputError(
                f"{folder}: the class name {os.fsencode(name)!r} is not UTF-8; rename its folder"
            )
    splits = {split: label_files(listed, classes) for split, listed in by_split.items()}
    return Dataset("class folders", folder, "classes", splits, classes, left_out=left_out, by_folders=True)


def read_bare(folder: Path, request: ReadOptions) -> Dataset | None:
    """Reads images that have neither classes nor captions."""
    examples = label_files(list_images({"": folder}, request), [""])
    return Dataset("images", folder, None, {UNSPLIT: examples}, by_folders=True) if examples else None


def _unwrapped(folder: Path, request: ReadOptions) -> Path:
    """Returns the folder that holds the classes, inside those that an archive has put round it."""
    inner = folder
    visited = set()
    while (
        len(children := list(filter(has_images, subfolders(inner)))) == 1 and inner.resolve() not in visited
    ):
        visited.add(inner.resolve())
        if UNSPLIT not in split_folders(inner, request):
            return inner
        # A cover picture does not make a wrapper a class.
        if len(files_in(children[0], *IMAGE_SUFFIXES)) > 2:
            return folder
        inner = children[0]
    return inner if children else folder


def split_folders(folder: Path, request: ReadOptions) -> dict[str, Path]:
    """Returns the folder of each split, or the folder itself under UNSPLIT."""
    children = subfolders(folder)
    named = [child for child in children if child.name.lower() in SPLIT_NAMES]
    if request.layout == "class folders":
        return {UNSPLIT: folder}
    named += _loosely_named(children, named, request)
    others = [child for child in children if child not in named]
    if not named or (len(named) == 1 and others and _is_a_class(named[0], others, request)):
        return {UNSPLIT: folder}
    splits = {split_and_rest(child.name)[0]: child for child in named}
    if len(splits) < len(named):
        names = ", ".join(child.name for child in named)
        raise InputError(
            f"{folder}: two of {names} name the same split; keep one each of train, val and test"
        )
    return {split: _undoubled(child) for split, child in splits.items()}


def _loosely_named(children: list[Path], exact: list[Path], request: ReadOptions) -> list[Path]:
    """Returns splits such as seg_train or test_set, where the exact names leave a split missing."""
    have = {SPLIT_NAMES[child.name.lower()] for child in exact}
    names = named_like_splits(child.name for child in children)
    if not names and not exact and (request.had_splits or request.layout == "split folders"):
        names = [child.name for child in children if split_and_rest(child.name)[0] != UNSPLIT]
    return [
        child
        for child in children
        if child.name in names
        and (split := split_and_rest(child.name)[0]) not in have
        and (split == "train" or not have & {"val", "test"} or not re.search(r"\d", child.name))
    ]


def _is_a_class(lone: Path, others: list[Path], request: ReadOptions) -> bool:
    """Tells whether a lone split folder is a class. "train" among others may be the vehicle."""
    if request.layout == "split folders" or (request.had_splits and split_and_rest(lone.name)[0] != "train"):
        return False
    if not subfolders(lone):
        return True
    rivals = [
        other
        for other in others
        if not _NO_CLASS.match(other.name.lower())
        and not marks_unlabelled(other.name)
        and split_and_rest(other.name)[0] == UNSPLIT
        and has_images(other)
    ]
    rival_images = sum(1 for other in rivals for _ in walk_images(other))
    share = rival_images and rival_images / (rival_images + sum(1 for _ in walk_images(lone)))
    if share < 0.1 or (len(rivals) > 1 and share > 0.4):
        return share >= 0.1
    raise InputError(
        f"{lone.parent}: {lone.name}/ may be a split, or a class beside {rivals[0].name}/; "
        'set layout = "split folders" or layout = "class folders" on the task'
    )


def _undoubled(folder: Path) -> Path:
    """Steps into the inner folder of train/train/CLASS and train/images/CLASS."""
    children = subfolders(folder)
    is_doubled = len(children) == 1 and children[0].name.lower() in (folder.name.lower(), "images", "data")
    return children[0] if is_doubled and subfolders(children[0]) else folder


def _split_within_classes(listed: Listed) -> dict[str, Listed]:
    """Sorts CLASS/train and CLASS/test by split, if most images lie so, and leaves out the rest."""
    by_split: dict[str, Listed] = defaultdict(lambda: defaultdict(dict))
    splits: dict[str, str] = {}
    placed = 0
    for name, paths in listed.items():
        for key, path in paths.items():
            inner, slash, _ = key[len(name) + 1 :].partition("/")
            if slash and inner not in splits:
                split, rest = split_and_rest(inner)
                splits[inner] = split if rest in ("", name.lower()) else UNSPLIT
            if slash and splits[inner] != UNSPLIT:
                by_split[splits[inner]][name][key] = path
                placed += 1
    return by_split if by_split.keys() - {"train"} and 2 * placed > sum(map(len, listed.values())) else {}


def list_classes(folder: Path, request: ReadOptions) -> Listed:
    return list_images({composed(child.name): child for child in subfolders(folder)}, request)


def list_images(folders: dict[str, Path], request: ReadOptions) -> Listed:
    """Lists each class's folder, for the classes that have images."""
    listed = {}
    for number, (name, folder) in enumerate(folders.items()):
        request.progress(f"Listing {folder.parent.name}", number, len(folders))
        start = len(str(folder))
        if paths := {name + composed(path[start:]): path for path in walk_images(folder)}:
            listed[name] = paths
    return listed


def label_files(listed: Listed, classes: list[str]) -> list[Example]:
    return [
        Example(FileImage(path), key, label)
        for label, name in enumerate(classes)
        for key, path in listed.get(name, {}).items()
    ]
