"""Writes a run's events, and what is derived from them: the snapshot and the summary."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from picca_engine import limits
from picca_engine.contract import events
from picca_engine.contract.event_reader import Snapshot
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import summarise
from picca_engine.errors import PiccaError, printable
from picca_engine.stored import seal, write_atomically

# A viewer folds this much in well under a tenth of a second.
SNAPSHOT_EVERY_BYTES = 1_000_000
RESERVE_BYTES = 256 * 1024
MESSAGE_LENGTH = 100_000


class Journal:
    """An append-only log. What a resumed run does again is not written again, so no curve doubles back."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self._run_id = run, run.id
        self._lock, self._snapshot_lock = threading.RLock(), threading.Lock()
        reader = run.reader()
        self._snapshot_offset = reader.offset
        self.state = reader.catch_up()
        self.listeners: list[Callable[[events.Event], None]] = []
        self._offset = reader.offset
        self._file = os.open(run.events_file, os.O_WRONLY | os.O_CREAT, 0o666)
        # A killed engine may have left half a line, which no viewer has read.
        os.ftruncate(self._file, self._offset)
        self._reserve = run.path / ".reserve"
        if reader.is_cut:
            # Its offset lies past the events' end, and would seem right once they had grown.
            self._write_snapshot()
        self.has_lost_events = reader.is_cut
        for leftover in run.path.rglob(".*.partial"):
            leftover.unlink(missing_ok=True)

    def reserve_room(self) -> None:
        """Holds disk space until the end, so that a run which fills the disk can still say so."""
        self._reserve.write_bytes(os.urandom(RESERVE_BYTES))

    def write(self, event: events.Event) -> None:
        with self._lock:
            if self._is_repeat(event):
                return
            self._append(event)
            self.state.apply(event)
        for listener in self.listeners:
            listener(event)

    def notice(self, message: str, *, warning: bool = True) -> None:
        message = _storable(message)
        with suppress(OSError):
            print(f"{'warning: ' if warning else ''}{message}", flush=True)
        self.write(events.Notice(level="warning" if warning else "info", message=message))

    def sync(self) -> None:
        """Puts all that has happened on the disk twice: as events, and as their snapshot."""
        os.fsync(self._file)
        self._write_snapshot()

    def write_summary(self) -> None:
        with self._lock:
            summary = summarise(self.state, self.run.path)
        # A summary that outlived its events in a power cut would be taken for a sign of damage.
        os.fsync(self._file)
        self.run.write_summary(summary)

    def snapshot_if_due(self) -> None:
        if self._offset - self._snapshot_offset >= SNAPSHOT_EVERY_BYTES:
            self._write_snapshot()

    def close(self, end: events.End) -> None:
        """Writes the summary and then the final event, so that whoever sees that event finds it."""
        self._reserve.unlink(missing_ok=True)
        end.message = _storable(end.message)
        self.state.apply(end)
        try:
            self.write_summary()
        finally:
            try:
                self._append(end)
                os.fsync(self._file)
                # The end is told, also where a full disk has no room for this.
                with suppress(OSError):
                    self._write_snapshot()
            finally:
                os.close(self._file)
        for listener in self.listeners:
            listener(end)

    def _write_snapshot(self) -> None:
        with self._snapshot_lock:
            with self._lock:
                self._snapshot_offset = self._offset
                content = Snapshot(offset=self._offset, state=self.state).model_dump_json().encode()
            write_atomically(self.run.snapshot_file, seal(content, self._run_id))

    def _append(self, event: events.Event) -> None:
        line = seal(event.model_dump_json().encode(), self._run_id) + b"\n"
        if len(line) >= limits.EVENT_BYTES:
            raise PiccaError(
                f"a {event.type} event of {len(line):,} bytes is past the limit of {limits.EVENT_BYTES:,}; "
                "use fewer tasks or shorter names"
            )
        written = 0
        try:
            while written < len(line):
                written += os.pwrite(self._file, line[written:], self._offset + written)
        except OSError:
            os.ftruncate(self._file, self._offset)
            raise
        self._offset += written

    def _is_repeat(self, event: events.Event) -> bool:
        match event:
            case events.Step():
                return event.step <= self.state.step
            case events.Estimate() | events.Drift():
                return event.step < self.state.step
            case events.Evaluation():
                known = self.state.evaluations.get(event.row)
                return known is not None and known.model_copy(update={"time": event.time}) == event
        return False


def _storable(message: str) -> str:
    """Escapes a message, which may quote a file name that is not UTF-8 and that no event could hold."""
    return printable(message[:MESSAGE_LENGTH], keep_lines=True)
