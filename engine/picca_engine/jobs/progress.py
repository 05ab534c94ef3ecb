"""Shows a job's progress on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bars

from picca_engine.errors import Progress, printable

LOG_EVERY_SECONDS = 10


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Shows a bar on a terminal. In a log, it writes a line for each download and then one now and then."""
    if not sys.stderr.isatty():
        yield _LogLines()
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Bars(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bars:
        bar = bars.add_task("")
        yield lambda what, done, total: bars.update(
            bar, description=printable(what), completed=done, total=total
        )


class _LogLines:
    def __init__(self) -> None:
        self.what = ""
        self.due = time.monotonic() + LOG_EVERY_SECONDS

    def __call__(self, what: str, done: int, total: int) -> None:
        new_download = what != self.what and what.lower().startswith("downloading")
        self.what = what
        if new_download or time.monotonic() >= self.due:
            self.due = time.monotonic() + LOG_EVERY_SECONDS
            print(printable(what) + (f": {done / total:.0%}" if total else ""), file=sys.stderr, flush=True)
