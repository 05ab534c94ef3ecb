"""Listing folders and reading text, the same way for every reader."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from picca_engine.data.images import IMAGE_SUFFIXES
from picca_engine.errors import InputError
from picca_engine.host.text import composed, read_text

_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
T = TypeVar("T")


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """Lists a folder by name, without hidden files and what operating systems leave behind."""
    with os.scandir(folder) as listing:
        kept = [entry for entry in listing if not entry.name.startswith(".") and entry.name not in _LITTER]
    return sorted(kept, key=lambda entry: composed(entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if entry.is_dir()]


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    if not folder.is_dir():
        return []
    return [Path(e.path) for e in entries(folder) if e.name.lower().endswith(suffixes) and not e.is_dir()]


def walk_files(folder: Path | str, above: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """Yields a folder's files at any depth, through symbolic links but not round a loop of them."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from walk_files(entry.path, (*above, real))
        else:
            yield entry


def walk_images(folder: Path | str) -> Iterator[str]:
    return (entry.path for entry in walk_files(folder) if is_image(entry))


def is_image(entry: os.DirEntry[str]) -> bool:
    """Tells an image by its suffix, or by its first bytes, as downloaded images often have no suffix."""
    name = entry.name.lower()
    if name.endswith(IMAGE_SUFFIXES):
        return True
    if re.search(r"\.[a-z]\w{0,7}$", name) or not entry.is_file():
        return False
    with suppress(OSError), open(entry.path, "rb") as stream:  # noqa: PTH123
        return bool(_IMAGE_START.match(stream.read(12)))
    return False


def has_images(folder: Path) -> bool:
    return any(walk_images(folder))


def holding(folder: Path, file: str, *inner: str) -> Path | None:
    """Returns `folder` or the first of its `inner` folders that has `file`."""
    return next((folder / name for name in ("", *inner) if (folder / name / file).exists()), None)


def read_lines(path: Path) -> list[str]:
    """Returns a file's lines, stripped and without the empty ones."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}); repair it or fetch it again") from None


def shaped(file: Path, content: Any, shape: type[T]) -> T:
    """Returns a JSON file's content, or raises if it has not the shape that its layout says."""
    try:
        return TypeAdapter(shape).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "its top"
        raise InputError(
            f"{file}: not as its layout should be ({key}: {first['msg']}); repair it or fetch it again"
        ) from None
