"""Follows a run's events.jsonl, starting from the engine's snapshot where there is one.

The engine writes the snapshot with every checkpoint and at its end, so either file makes up for damage to the
other. What came after the last checkpoint is done again by a resume, so a damaged line there costs nothing.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic import BaseModel

from picca_engine import limits
from picca_engine.contract import events
from picca_engine.contract.events import End, Event, Saved, Start, parse_event
from picca_engine.contract.metrics import Score
from picca_engine.contract.state import RECENT_STEPS, RunState
from picca_engine.errors import InputError
from picca_engine.stored import (
    FORMAT,
    DamageError,
    check_format,
    is_sound,
    read_json,
    run_id_of,
    unreadable,
    unsound,
)

SNAPSHOT_FILE = "snapshot.json"
SUMMARY_FILE = "summary.json"


class Snapshot(BaseModel, defer_build=True):
    """The state that the first `offset` bytes of events.jsonl fold to."""

    format: int = FORMAT
    offset: int = 0
    state: RunState


class EventReader:
    def __init__(self, events_file: Path, *, from_snapshot: bool = False) -> None:
        self.file = events_file
        self.state = RunState()
        self.offset = 0
        self.unreadable_lines = 0
        self.is_cut = False
        """Whether the file has lost an end that the snapshot still knows of."""
        self._run_id: str | None = None
        self._summary: dict[str, Any] = {}
        self._damaged_at: int | None = None
        # It is held back until events are asked for, so that a viewer can open and say what is wrong.
        self._problem: InputError | None = None
        try:
            self._open(from_snapshot)
        except InputError as error:
            self._problem = error
        except OSError as error:
            self._problem = unreadable(self.file, error)

    def new_events(self) -> Iterator[Event]:
        """Folds each sound line written since the last call into `state`, and yields its event.

        After the last, raises InputError if `state` lacks something that the run once recorded.
        """
        with suppress(FileNotFoundError), self.file.open("rb") as stream:
            stream.seek(self.offset)
            while (line := _whole_line(stream)) is not None:
                event = self.parse(line)
                began = self.offset
                self.offset = stream.tell()
                if event is None:
                    self._skip(line, began)
                    continue
                if isinstance(event, Start):
                    check_format(event.format, self.file)
                if self._damaged_at is not None:
                    self._weigh_damage(event)
                self.state.apply(event)
                yield event
        if self._summary:
            self._hold_against(self._summary)
            self._summary = {}
        if self._problem is not None:
            raise self._problem.with_traceback(None)

    def catch_up(self) -> RunState:
        for _ in self.new_events():
            pass
        return self.state

    def parse(self, line: bytes) -> Event | None:
        """Returns a line's event, or None if it is damaged, is another run's, or is of an unknown type."""
        return parse_event(line) if is_sound(line, self._run_id) else None

    def events_before(self, time: float, most_bytes: int) -> list[Event]:
        """Returns the last events up to `time`. It bisects the file, so that a long one costs no more."""
        with suppress(OSError), self.file.open("rb") as stream:
            end = bisect_right(range(self.offset), time, key=lambda offset: _time_from(stream, offset))
            begin = stream.seek(max(0, end - most_bytes))
            lines = (stream.read(end - begin) + stream.readline(limits.EVENT_BYTES)).split(b"\n")
            return [event for event in map(self.parse, lines) if event and event.time <= time]
        return []

    def _open(self, from_snapshot: bool) -> None:
        self._run_id = run_id_of(self.file.parent)
        snapshot = self._read_snapshot()
        if snapshot is None or self._run_id is None:
            # The summary is read first, as the engine writes it after the events that it sums up.
            with suppress(InputError):
                self._summary = read_json(self.file.with_name(SUMMARY_FILE))
        first_line, whole_bytes = _first_line_and_extent(self.file)
        if snapshot is not None:
            self.is_cut = snapshot.offset > whole_bytes
            if from_snapshot:
                self.state = snapshot.state
                self.offset = min(snapshot.offset, whole_bytes)
            elif self.is_cut:
                raise DamageError.of(self.file, "it has lost its end")
        if self.state.status != "finished" and isinstance(first := parse_event(first_line), Start):
            check_format(first.format, self.file)
            if not is_sound(first_line, self._run_id):
                raise unsound(self.file)

    def _read_snapshot(self) -> Snapshot | None:
        with suppress(OSError, ValueError):
            content = self.file.with_name(SNAPSHOT_FILE).read_bytes()
            if is_sound(content, self._run_id):
                snapshot = Snapshot.model_validate_json(content)
                return snapshot if snapshot.format == FORMAT else None
        return None

    def _skip(self, line: bytes, offset: int) -> None:
        self.unreadable_lines += 1
        if self._damaged_at is None and not (is_sound(line, self._run_id) and _is_json(line)):
            self._damaged_at = offset

    def _weigh_damage(self, following: Event) -> None:
        if isinstance(following, Start):
            # The new engine went back to the last checkpoint, and does the rest again.
            self._damaged_at = None
        elif isinstance(following, Saved) or (isinstance(following, End) and following.status == "finished"):
            finding = f"the line at byte {self._damaged_at:,} is damaged"
            self._problem = self._problem or DamageError.of(self.file, finding)

    def _hold_against(self, summary: dict[str, Any]) -> None:
        """Checks the events against the summary. Without a sealed snapshot, nothing else shows a cut."""
        try:
            recorded = _cells([summary["zero_shot"], *summary["matrix"]])
            status = summary["status"]
        except (KeyError, TypeError):
            return
        if not recorded <= _cells([self.state.row(-1), *self.state.matrix()]):
            finding = f"it lacks scores that {SUMMARY_FILE} holds, so one of them is damaged or another run's"
            self._problem = self._problem or DamageError.of(self.file, finding)
        elif recorded and status == "finished" and self.state.end is None:
            self.state.apply(End(time=self.state.last_time, status="finished", exit_code=0))


def _cells(rows: list[list[Score]]) -> set[tuple[int, int, float]]:
    return {(i, j, score) for i, row in enumerate(rows) for j, score in enumerate(row) if score is not None}


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode())
    except ValueError:
        return False
    return True


def _first_line_and_extent(file: Path) -> tuple[bytes, int]:
    """Returns a file's first line, and the number of bytes up to the end of its last whole line."""
    with suppress(FileNotFoundError), file.open("rb") as stream:
        first = _whole_line(stream)
        end = stream.seek(0, 2)
        while first is not None and end:
            begin = stream.seek(max(0, end - 64 * 1024))
            if whole := stream.read(end - begin).rfind(b"\n") + 1:
                return first, begin + whole
            end = begin
    return b"", 0


def _time_from(stream: BinaryIO, offset: int) -> float:
    """Returns the time of the first whole event from a byte on."""
    stream.seek(offset)
    while (line := _whole_line(stream)) is not None:
        if event := parse_event(line):
            return event.time
    return float("inf")


def _whole_line(stream: BinaryIO) -> bytes | None:
    """Reads a line without its break: None while it is being written, and empty if it is past the limit."""
    line = piece = stream.readline(limits.EVENT_BYTES)
    while len(piece) == limits.EVENT_BYTES and not piece.endswith(b"\n"):
        line, piece = b"", stream.readline(limits.EVENT_BYTES)
    return line[:-1] if piece.endswith(b"\n") else None


# Room for RECENT_STEPS steps and whatever was written between them.
LOOK_BACK_BYTES = 1024 * 1024


class Moment(NamedTuple):
    """A point in a run. The task tells apart evaluations with no step between them, as in zero-shot."""

    step: int
    task: int


def moments(state: RunState) -> list[Moment]:
    """Returns the moment of every estimate and evaluation, in order."""
    live = {Moment(estimate.step, estimate.task) for estimate in state.estimates}
    return sorted(live | {Moment(evaluation.step, row) for row, evaluation in state.evaluations.items()})


def task_ends(state: RunState) -> list[Moment]:
    """Returns the last moment of each task, after that of the base model."""
    return sorted({moment.task: moment for moment in moments(state)}.values())


def as_of(reader: EventReader, moment: Moment) -> RunState:
    """Returns the run's state as it was at a moment."""
    now = reader.state
    then = RunState(start=now.start, plan=now.plan)
    scored: list[events.Estimate | events.Drift | events.Evaluation] = [
        *(frame for frame in now.estimates if (frame.step, frame.task) <= moment),
        *(frame for frame in now.drifts if (frame.step, frame.task) <= moment),
        *(frame for row, frame in now.evaluations.items() if (frame.step, row) <= moment),
    ]
    for frame in scored:
        then.apply(frame)
    then.last_time = max((frame.time for frame in scored), default=0.0)
    then.seconds = 0.0
    then.losses = {name: series.until(moment.step) for name, series in now.losses.items()}
    then.figures = {name: series.until(moment.step) for name, series in now.figures.items()}
    then.step_ms, then.data_ms = now.step_ms.until(moment.step), now.data_ms.until(moment.step)
    then.skips = now.skips.until(moment.step)
    then.skipped_steps = sum(bucket.count for bucket in then.skips.buckets)
    then.systems = [system for system in now.systems if system.step <= moment.step]
    then.alerts = [alert for alert in now.alerts if alert.step <= moment.step]
    then.notices = [notice for notice in now.notices if notice.time <= then.last_time]
    steps: dict[int, events.Step] = {}
    for event in reader.events_before(then.last_time, LOOK_BACK_BYTES):
        if isinstance(event, events.Step) and event.step <= moment.step:
            steps.setdefault(event.step, event)
        elif isinstance(event, events.Saved):
            then.saved = event
    then.recent_steps = [steps[step] for step in sorted(steps)[-RECENT_STEPS:]]
    return then
