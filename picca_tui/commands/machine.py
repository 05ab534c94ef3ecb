"""The commands about this machine: `bench` and `cache`."""

import sys
from contextlib import suppress
from typing import Annotated

import typer
from rich.filesize import decimal

from picca_engine.contract.launching import run_job
from picca_engine.errors import PiccaError, counted
from picca_engine.host import cache_folder as stored
from picca_tui.commands.options import Json, Overrides, option
from picca_tui.output import open_console, say


def bench(
    overrides: Overrides = None,
    rounds: Annotated[
        int | None, option("--rounds", "N", "Rounds of timing. Default: 7, and 3 on a CPU.", min=1, max=100)
    ] = None,
    classes: Annotated[
        int | None, option("--classes", "N", "Class prompts. Default: 100, and 12 on a CPU.", min=2, max=512)
    ] = None,
    images: Annotated[
        int | None,
        option(
            "--images",
            "N",
            "Images in the evaluation. Default: 8192 on CUDA, else a batch.",
            min=1,
            max=100_000,
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Time a training step, the geometry and an evaluation, each in turn with a plain baseline.

    The model is ViT-B/16 with random weights, at batch 64, or 8 on a CPU; --set changes either. It needs
    no data and no download, and takes some minutes on a CPU.
    """
    sizes = {"rounds": rounds, "classes": classes, "images": images}
    raise typer.Exit(run_job("bench", overrides=overrides or [], as_json=as_json, **sizes))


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
    return f"{counted(len(sizes), 'cache file')} ({decimal(sum(sizes))})"
