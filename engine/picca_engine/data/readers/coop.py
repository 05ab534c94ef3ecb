"""CoOp's split files: {"train": [[image, label, class name], ...], "val": ..., "test": ...}."""

from pathlib import Path
from typing import Any

from picca_engine.data.dataset import SPLIT_NAMES, Dataset, Example, ReadOptions
from picca_engine.data.files import files_in, read_json, shaped
from picca_engine.data.listed_images import image_finder
from picca_engine.errors import InputError
from picca_engine.host.text import plain_text
from picca_engine.settings.presence import COOP_SPLIT_PREFIX

IMAGE_FOLDERS = ("images", "dtd/images", "101_ObjectCategories", "2750", "jpg", "SUN397")


def split_files(folder: Path) -> list[Path]:
    return [file for file in files_in(folder, ".json") if file.name.startswith(COOP_SPLIT_PREFIX)]


def read(folder: Path, request: ReadOptions) -> Dataset | None:
    files = split_files(folder)
    if len(files) > 1:
        raise InputError(f"{folder}: it has {files[0].name} and {files[1].name}; set path to one of them")
    return parse(files[0], read_json(files[0]), request) if files else None


def parse(file: Path, content: Any, request: ReadOptions) -> Dataset | None:
    if not isinstance(content, dict) or not content.keys() & SPLIT_NAMES.keys():
        return None
    rows = {
        SPLIT_NAMES[split]: shaped(file, content[split], list[Any])
        for split in content
        if split in SPLIT_NAMES
    }
    names: dict[int, str] = {}
    for split, listed in rows.items():
        for number, row in enumerate(listed, 1):
            if (
                not isinstance(row, list)
                or len(row) != 3
                or not isinstance(row[0], str)
                or not str(row[1]).isdecimal()
            ):
                raise InputError(
                    f"{file}: entry {number} of {split} is {row!r}; write [image, label, class name]"
                )
            if names.setdefault(int(row[1]), plain_text(row[2])) != plain_text(row[2]):
                raise InputError(
                    f"{file}: label {row[1]} is both {names[int(row[1])]!r} and {row[2]!r}; give it one name"
                )
    labels = {stored: label for label, stored in enumerate(sorted(names))}
    usual = [file.parent / name for name in IMAGE_FOLDERS if (file.parent / name).is_dir()]
    find = image_finder(file, [row[0] for listed in rows.values() for row in listed], request, usual)
    splits = {
        split: [Example(*find(row[0]), labels[int(row[1])]) for row in listed]
        for split, listed in rows.items()
    }
    classes = [names[stored] for stored in labels]
    return Dataset("CoOp split", file, "classes", splits, classes, source="coop")
