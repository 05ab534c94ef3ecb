"""Errors that users are meant to read, their exit codes, and text that is safe to show."""

import difflib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from importlib import import_module
from types import ModuleType

# C0 and C1 controls, the bidirectional overrides, and the stand-ins for bytes that are not UTF-8.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    if keep_lines:
        return "\n".join(printable(line) for line in text.splitlines())
    return _CONTROLS.sub("?", text.replace("\t", " "))


Progress = Callable[[str, int, int], None]
"""Reports (what is being done, units done, units in all). It may raise to stop the work."""


def ignore_progress(what: str, done: int, total: int) -> None:
    """The `Progress` of work that nobody watches."""


class ExitCode(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    REQUIREMENT_MISSED = 3
    INTERRUPTED = 130


class PiccaError(Exception):
    """An error that is shown without a traceback. Each problem names where, the value and the way out."""

    exit_code = ExitCode.FAILED

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = list(problems)

    def report(self) -> ExitCode:
        for problem in self.problems:
            print(f"error: {printable(problem, keep_lines=True)}", file=sys.stderr)
        return self.exit_code


class InputError(PiccaError):
    """An error in what the user gave. Nothing was trained."""

    exit_code = ExitCode.BAD_INPUT


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Adds an InputError's problems to a list, so that all of them can be reported at once."""
    try:
        yield
    except InputError as error:
        problems += error.problems


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def some_of(names: Sequence[str], most: int = 4) -> str:
    """Joins the first few names, and counts the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def suggest(word: str, valid: Iterable[str]) -> str:
    """Returns the way out of a misspelling: the nearest valid word, or all of them."""
    choices = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    if nearest:
        return f"did you mean {choices[nearest[0]]}?"
    listed = list(choices.values())
    return f"use one of {', '.join(listed[:30])}{', ...' if listed[30:] else ''}"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which command installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which is not installed; in a clone of picca-tui, run: "
            f'pip install ".[{extra}]"'
        ) from error
