"""Printing for commands. Text from outside is never read as markup, nor as escape codes."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from picca_engine.errors import printable

# A log has no width, and a table cut to 80 columns there loses what scripts search for.
LOG_WIDTH = 1_000


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit; training matters more than a reader that has left."""
        self.quiet = True


def open_console(stream: TextIO) -> Console:
    width = None if stream.isatty() else LOG_WIDTH
    return _Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def say(console: Console, text: str, style: str = "") -> None:
    """Unwrapped, so that a path or a command in it can be copied."""
    with suppress(OSError):  # The terminal has hung up.
        console.print(Text(printable(text, keep_lines=True), style), soft_wrap=True)


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> None:
    """The first `words` columns hold words, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, title in enumerate(header):
        table.add_column(
            Text(printable(title)), justify="left" if number < words else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    with suppress(OSError):
        console.print(table)


def print_json(content: dict[str, Any]) -> None:
    with suppress(OSError):
        print(json.dumps(content, allow_nan=False), flush=True)


def figure(score: float | None, *, signed: bool = False) -> str:
    return "-" if score is None else f"{score:{'+' if signed else ''}z.1f}"


def has_terminal() -> bool:
    """Whether a full-screen app can draw and read keys here."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    return all(stream and stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"
