"""How a run is stopped, paused or asked to save, and how its slower phases show progress."""

import time
from dataclasses import dataclass
from enum import IntFlag, auto

from picca_engine.contract import events
from picca_engine.contract.run_folder import Request
from picca_engine.errors import printable
from picca_engine.training.journal import Journal

PHASE_EVERY_SECONDS = 0.5
PAUSE_POLL_SECONDS = 0.1


class Stopped(BaseException):
    """Ends a run on request. It is no Exception, so that no library takes it for a failure of its own."""


@dataclass
class StopSignal:
    """A request to stop, which is safe to set from a signal handler or any thread."""

    reason: str = ""

    def set(self, reason: str) -> None:
        self.reason = self.reason or reason


class Due(IntFlag):
    """What is to be done before the next step. One number, so that the leader can tell all ranks."""

    STOP = auto()
    PAUSE = auto()
    SAVE = auto()
    ESTIMATE = auto()
    GIVE_UP = auto()


ONE_OFF: dict[Request, Due] = {"save": Due.SAVE, "evaluate": Due.ESTIMATE}


class Controls:
    def __init__(self, journal: Journal, stop: StopSignal) -> None:
        self.journal, self.stop = journal, stop
        self.last_moved = time.monotonic()
        self.pauses_anywhere = True
        """Ranks pause together between steps, as one that waited alone would time the others out."""
        self._requested: set[str] = set()
        self._phase, self._phase_time = "", 0.0
        self._reported: tuple[str, int, int] | None = None

    def poll(self) -> None:
        """Reads the requests from another thread, so that no step waits for a network file system."""
        folder = self.journal.run.requests
        self._requested = {file.name for file in folder.iterdir()} if folder.is_dir() else set()
        if "stop" in self._requested:
            self.stop.set("a stop was requested")

    def due(self) -> Due:
        self.last_moved = time.monotonic()
        self._reported = None
        due = Due.STOP if self.stop.reason else Due.PAUSE if "pause" in self._requested else Due(0)
        for request, action in ONE_OFF.items():
            if request in self._requested and (self.journal.run.requests / request).exists():
                self.journal.run.withdraw(request)
                due |= action
        self._show_pause(Due.PAUSE in due)
        return due

    def progress(self, what: str, done: int, total: int) -> None:
        """The `Progress` of everything between steps. Such work is done again on resume."""
        while self.pauses_anywhere and "pause" in self._requested and not self.stop.reason:
            self._show_pause(True)
            time.sleep(PAUSE_POLL_SECONDS)
        self._show_pause(False)
        if self.stop.reason:
            raise Stopped(self.stop.reason)
        now = time.monotonic()
        # Whoever waits says the same again and again, which must not hide a stall.
        if (what, done, total) != self._reported:
            self.last_moved, self._reported = now, (what, done, total)
        if what != self._phase or now - self._phase_time >= PHASE_EVERY_SECONDS:
            self._phase, self._phase_time = what, now
            self.journal.write(events.Phase(name=printable(what), done=done, total=total))

    def _show_pause(self, paused: bool) -> None:
        if paused != self.journal.state.paused:
            self.journal.write(events.Pause(paused=paused))
