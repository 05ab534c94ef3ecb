"""Turns the bytes of users' files into text, and makes names comparable."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from picca_engine.errors import InputError

# Padding and invisible marks would make a second class of one name. Half of a cut emoji breaks tokenizers.
_NOT_TEXT = re.compile(r"[\0\u200b\ufeff\ud800-\udfff]")


def decode(content: bytes, source: Path | str) -> str:
    """Decodes UTF-8, UTF-16 or Excel's Windows-1252, with line ends of one kind."""
    from ftfy import guess_bytes  # Commands that read no file start sooner without it.

    try:
        text, _ = guess_bytes(content)
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: byte {error.start:,} is not text; save the file as UTF-8") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode(path.read_bytes(), path)


def composed(text: str) -> str:
    """Joins each accent to its letter, as macOS stores the two apart and keyboards type them as one."""
    return unicodedata.normalize("NFC", text)


def plain_text(cell: Any) -> str:
    """Returns a caption or a label with one spelling for its accents and its spaces."""
    return "" if cell is None else " ".join(composed(_NOT_TEXT.sub("", str(cell))).split())


def class_key(name: str) -> str:
    """Returns the key that equal class names share, such as annual_crop and Annual Crop."""
    return plain_text(name.replace("_", " ")).casefold()
