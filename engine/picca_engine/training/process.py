"""What every engine process does about signals, the run's lock and its own end."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil


def on_stop_signals(stop: Callable[[str], None]) -> None:
    """`stop` is given the reason. SIGUSR1 is how Slurm usually warns of a job's end."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: stop(f"it received {signal.Signals(number).name}"))


def keep_from_children(lock: int) -> None:
    """A loader worker that held the lock would make a killed engine look alive."""
    os.set_inheritable(lock, False)
    engine = os.getpid()
    os.register_at_fork(after_in_child=lambda: os.close(lock) if os.getppid() == engine else None)


def leave(code: int) -> NoReturn:
    """Loader workers ignore SIGTERM, and a library's thread may hang: neither may keep the GPU."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)
