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
STAND_INS = str.maketrans({"±": "+-", "°": "deg", "…": "~", "×": "x"})


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end].translate(STAND_INS)
    return lacking.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error("stand-in", _stand_in)


def never_fail_to_spell() -> None:
    """A name that the terminal's encoding lacks must not cost a result."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="stand-in")


def as_written(text: str, console: Console) -> str:
    """One line as that console will write it, for a layout that needs its true width."""
    return printable(text).encode(console.encoding, "stand-in").decode(console.encoding)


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


def warn(text: str) -> None:
    say(open_console(sys.stderr), f"warning: {text}", "yellow")


def print_json(content: dict[str, Any]) -> None:
    with suppress(OSError):
        print(json.dumps(content, allow_nan=False), flush=True)


def has_terminal() -> bool:
    """Whether a full-screen app can draw and read keys here."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    return all(stream and stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"
