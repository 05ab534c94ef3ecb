"""Printing for commands. Text from outside is never read as markup, nor as escape codes."""

import codecs
import io
import json
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from picca_engine.errors import printable

# A log has no width, and a table cut to 80 columns there loses what scripts search for.
LOG_WIDTH = 1_000
STAND_INS = str.maketrans({"±": "+-", "°": "deg", "…": "~", "×": "x", "≈": "e"})


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end].translate(STAND_INS)
    return lacking.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error("stand-in", _stand_in)


def never_fail_to_spell(encoding: str | None = None) -> None:
    """Makes the output spell out what its encoding lacks, as an odd name must not cost a result."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="stand-in")


def as_written(text: str, console: Console) -> str:
    """Returns a line as the console will write it, for a layout that needs its true width."""
    return printable(text).encode(console.encoding, "stand-in").decode(console.encoding)


class _Console(Console):
    """A console that falls silent when its reader has left, as training matters more than its output."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def print(self, *objects: Any, **options: Any) -> None:
        with suppress(OSError):  # The terminal has hung up.
            super().print(*objects, **options)


def open_console(stream: TextIO) -> Console:
    width = None if stream.isatty() else LOG_WIDTH
    return _Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def say(console: Console, text: str, style: str = "") -> None:
    """Prints text unwrapped, so that a path or a command in it can be copied."""
    console.print(Text(printable(text, keep_lines=True), style), soft_wrap=True)


def tell(text: str, style: str = "") -> None:
    """Prints on stderr, where progress and remarks go."""
    say(open_console(sys.stderr), text, style)


def warn(text: str) -> None:
    tell(f"warning: {text}", "yellow")


def print_json(content: dict[str, Any]) -> None:
    with suppress(OSError):
        print(json.dumps(content, allow_nan=False), flush=True)


def has_terminal() -> bool:
    """Returns whether a full-screen app can draw and read keys here."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    return all(stream and stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"
