"""How every stored file is written and its format number checked."""

import json
import os
from pathlib import Path
from typing import Any

from picca_engine.contract.errors import InputError

FORMAT = 1


class NewerFormatError(InputError):
    """The file is whole, but written by a later release."""


def check_format(found: object, place: object) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{place}: format is {found!r}; this picca-tui reads format {FORMAT}")
    if found > FORMAT:
        raise NewerFormatError(
            f"{place}: format {found} is newer than format {FORMAT}, which this picca-tui reads; "
            "upgrade picca-tui"
        )


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Readers see the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any], *, durable: bool = True) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False)
    write_atomically(path, f"{text}\n".encode(), durable=durable)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}); restore it from a copy of the run") from error
    check_format(content.get("format") if isinstance(content, dict) else None, path)
    return dict(content)
