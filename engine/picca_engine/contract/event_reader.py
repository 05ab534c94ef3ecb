"""Follows a run's events.jsonl, starting from the engine's snapshot where there is one."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ConfigDict

from picca_engine.contract import limits
from picca_engine.contract.events import Event, Start, parse_event
from picca_engine.contract.state import RunState
from picca_engine.contract.stored import FORMAT, check_format


class Snapshot(BaseModel):
    """The fold of the first `offset` bytes of events.jsonl. It can always be made again."""

    model_config = ConfigDict(defer_build=True)

    format: int = FORMAT
    offset: int = 0
    state: RunState


class EventReader:
    def __init__(self, events_file: Path, snapshot_file: Path | None = None) -> None:
        self.file = events_file
        self.state = RunState()
        self.offset = 0
        self.unreadable_lines = 0
        if snapshot_file is not None:
            with suppress(OSError, ValueError):
                snapshot = Snapshot.model_validate_json(snapshot_file.read_bytes())
                if snapshot.format == FORMAT and snapshot.offset <= events_file.stat().st_size:
                    self.state, self.offset = snapshot.state, snapshot.offset

    def new_events(self) -> Iterator[Event]:
        """Fold each whole line written since the last call into `state`, and yield its event."""
        with suppress(FileNotFoundError), self.file.open("rb") as stream:
            stream.seek(self.offset)
            while (line := _whole_line(stream)) is not None:
                event = parse_event(line)
                if isinstance(event, Start):
                    check_format(event.format, self.file)
                self.offset = stream.tell()
                if event is None:
                    self.unreadable_lines += 1
                    continue
                self.state.apply(event)
                yield event

    def catch_up(self) -> RunState:
        for _ in self.new_events():
            pass
        return self.state

    def events_before(self, time: float, most_bytes: int) -> list[Event]:
        """The last events up to `time`, found by bisection so that a long file costs no more."""
        with suppress(OSError), self.file.open("rb") as stream:
            end = bisect_right(range(self.offset), time, key=lambda offset: _time_from(stream, offset))
            begin = stream.seek(max(0, end - most_bytes))
            lines = (stream.read(end - begin) + stream.readline(limits.EVENT_BYTES)).split(b"\n")
            return [event for event in map(parse_event, lines) if event and event.time <= time]
        return []


def _time_from(stream: BinaryIO, offset: int) -> float:
    """The time of the first whole event from a byte on."""
    stream.seek(offset)
    while (line := _whole_line(stream)) is not None:
        if event := parse_event(line):
            return event.time
    return float("inf")


def _whole_line(stream: BinaryIO) -> bytes | None:
    """None while the line is still being written. A line past the limit comes back empty."""
    line = piece = stream.readline(limits.EVENT_BYTES)
    while len(piece) == limits.EVENT_BYTES and not piece.endswith(b"\n"):
        line, piece = b"", stream.readline(limits.EVENT_BYTES)
    return line if piece.endswith(b"\n") else None
