"""Turns SIGINT, SIGTERM, SIGUSR1 and SIGHUP into flags that a batch looks at between polls."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# `timeout` and some launchers deliver one Ctrl-C twice, to the process and to its group.
ECHO_SECONDS = 1.0


@dataclass
class Interrupts:
    first: float | None = None
    insisted: bool = False
    """Ctrl-C came again: the user will not wait for a checkpoint."""

    @property
    def received(self) -> bool:
        return self.first is not None

    def note(self, number: int, _frame: object) -> None:
        if self.first is None:
            self.first = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.first > ECHO_SECONDS:
            self.insisted = True


@contextmanager
def noting_interrupts() -> Iterator[Interrupts]:
    interrupts = Interrupts()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, interrupts.note) for number in numbers if on_main_thread}
    try:
        yield interrupts
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
