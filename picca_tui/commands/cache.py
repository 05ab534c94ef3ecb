"""`picca-tui cache`"""

import sys
from contextlib import suppress
from pathlib import Path

import typer
from rich.filesize import decimal

from picca_engine.contract.cache_folder import cache_folder, entries
from picca_engine.contract.errors import PiccaError
from picca_tui.output import open_console, say

cache = typer.Typer(help="Show or empty the cache of decoded images, which lies at $PICCA_CACHE.")


@cache.command()
def info() -> None:
    """Show where the cache lies and how large it is."""
    say(open_console(sys.stdout), f"{cache_folder()} holds {_amount(list(_sizes().values()))}")


@cache.command()
def clear() -> None:
    """Delete the cached images. Other files in the folder stay."""
    removed, problems = [], []
    for file, size in _sizes().items():
        try:
            file.unlink(missing_ok=True)
            removed.append(size)
        except OSError as error:
            problems.append(f"{file}: cannot be deleted: {error.strerror}; ask its owner to delete it")
    say(open_console(sys.stdout), f"Deleted {_amount(removed)} from {cache_folder()}")
    if problems:
        raise PiccaError(*problems)


def _sizes() -> dict[Path, int]:
    sizes = {}
    for file in entries():
        with suppress(FileNotFoundError):  # A running engine has just evicted it.
            sizes[file] = file.lstat().st_size
    return sizes


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes):,} cache file{'' if len(sizes) == 1 else 's'} ({decimal(sum(sizes))})"
