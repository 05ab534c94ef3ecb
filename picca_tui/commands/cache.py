"""`picca-tui cache`"""

import sys
from contextlib import suppress

import typer
from rich.filesize import decimal

from picca_engine.errors import PiccaError
from picca_engine.host import cache_folder as stored
from picca_tui.output import open_console, say

cache = typer.Typer(help="Show, prune or empty the cache of decoded images, which lies at $PICCA_CACHE.")


@cache.command()
def info() -> None:
    """Show where the cache lies and how large it is."""
    stored.open_cache()
    sizes = []
    for path in stored.entries():
        with suppress(FileNotFoundError):  # A running engine has just evicted it.
            sizes.append(stored.size_of(path))
    say(open_console(sys.stdout), f"{stored.cache_folder()} holds {_amount(sizes)}")


@cache.command()
def prune() -> None:
    """Delete what was cached of data that is gone or has changed."""
    _report(stored.prune())


@cache.command()
def clear() -> None:
    """Delete the cached images. Other files in the folder stay."""
    _report(stored.drop(stored.entries()))


def _report(dropped: stored.Dropped) -> None:
    say(open_console(sys.stdout), f"Deleted {_amount(dropped.sizes)} from {stored.cache_folder()}")
    if dropped.problems:
        raise PiccaError(*dropped.problems)


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes):,} cache file{'' if len(sizes) == 1 else 's'} ({decimal(sum(sizes))})"
