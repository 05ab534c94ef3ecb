"""The one place where the bytes of users' files become text."""

from pathlib import Path

from picca_engine.errors import InputError


def decode(content: bytes, place: Path | str) -> str:
    """UTF-8, UTF-16 or Excel's Windows-1252, with line ends of one kind."""
    from ftfy import guess_bytes  # Commands that read no file start sooner without it.

    try:
        text, _ = guess_bytes(content)
    except UnicodeDecodeError as error:
        raise InputError(f"{place}: byte {error.start:,} is not text; save the file as UTF-8") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode(path.read_bytes(), path)
