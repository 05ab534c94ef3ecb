"""A run as a viewer follows it: its true status, and the moment that is on show. It only reads."""

import os
import re
import time
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property

from picca_engine.contract.breakdown import Breakdown, read_breakdown
from picca_engine.contract.event_reader import Moment, as_of, moments, task_ends
from picca_engine.contract.events import End, Status
from picca_engine.contract.liveness import HEARTBEAT_SECONDS
from picca_engine.contract.requirements import Verdict, read_verdicts
from picca_engine.contract.run_folder import Request, RunFolder
from picca_engine.contract.state import RunState
from picca_engine.errors import ExitCode, InputError
from picca_tui.standings import current_task

FROZEN_SECONDS = 30.0
READING_SECONDS = 0.15
LOG_LINES, LOG_BYTES = 5000, 1024 * 1024
# Libraries write these even into a file, and with only the escape removed they are noise.
_COLOUR_OR_MOVE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class WatchedRun:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.reader = run.reader()
        self.status: Status = "running"
        self.read_share = 1.0
        """The share of the events that is read; less than 1 during a long history with no snapshot."""
        self.frozen_seconds: float | None = None
        self.problem: str | None = None
        self.moment: Moment | None = None
        self._then: RunState | None = None
        self._refused: RunState | None = None
        self._was_alive = False
        self._earlier_end: End | None = None
        self._log: tuple[int, list[str]] = (-1, [])
        self._breakdowns: dict[Hashable, Breakdown | None] = {}
        self.poll()

    @property
    def now(self) -> RunState:
        return self._refused or self.reader.state

    @property
    def is_known(self) -> bool:
        """Whether `now` is the present, and not some point of a history that is still being read."""
        return self.read_share == 1

    @property
    def shown(self) -> RunState:
        return self._then or self.now

    @property
    def end(self) -> End | None:
        return None if self.status in ("running", "crashed") else self.now.end

    @property
    def exit_code(self) -> int:
        if self.end:
            return self.end.exit_code
        return ExitCode.FAILED if self.status == "crashed" else ExitCode.DONE

    @property
    def live_status(self) -> str:
        """The run's status, or something more exact while it runs."""
        if self.status != "running":
            return self.status
        if self.frozen_seconds:
            return "frozen"
        if self.is_asked_to("stop"):
            return "stopping"
        return "paused" if self.now.paused else "pausing" if self.is_asked_to("pause") else "running"

    @property
    def verdicts(self) -> list[Verdict]:
        """The stored verdicts; none if the record cannot be read, which is reported elsewhere."""
        with suppress(InputError):
            return read_verdicts(self.run)
        return []

    @property
    def can_resume(self) -> bool:
        return self.status in ("stopped", "failed", "crashed")

    @property
    def scores_stamp(self) -> Hashable:
        """A value that changes with each estimate, evaluation and drift, and when a task begins."""
        state = self.shown
        frames = (*state.estimates[-1:], *state.drifts[-1:], *state.evaluations.values())
        stage = (state.start is None, state.plan is None, current_task(state))
        return self.moment, self.status, self.is_known, stage, *(frame.time for frame in frames)

    @property
    def steps_stamp(self) -> Hashable:
        return (self.moment, self.status, self.is_known, self.shown.last_time, self.shown.step)

    def paced(self, stamp: Hashable, seconds: float) -> Hashable:
        """Returns the stamp, or while the run trains, one that changes only once in that many seconds."""
        live = self.status == "running" and self.moment is None and self.is_known and self.now.step
        return time.monotonic() // seconds if live else stamp

    def poll(self) -> None:
        try:
            self._poll()
            self.problem = None
        except InputError as error:
            self.problem = str(error)
        except OSError as error:
            self.problem = f"{error.filename or self.run.path}: cannot be read: {error.strerror}"

    def _poll(self) -> None:
        # Liveness comes first: an engine that ends between the two looks has left its final event by then.
        alive = self.run.liveness.is_alive()
        behind = not self.is_known
        try:
            self._read()
        except InputError:
            # Scores that the run's files cannot vouch for are not shown.
            self._refused = RunState(start=self.reader.state.start)
            self.read_share = 1.0
            self.status = "running" if alive else "crashed"
            raise
        if not self.is_known:
            return
        end = self.now.end
        beat = self.run.liveness.last_beat()
        if alive and (behind or not self._was_alive):
            # A new engine holds the run for a while before its Start puts the last End behind it.
            self._earlier_end = end
        self._was_alive = alive
        if alive:
            self.status = "running" if end is None or end == self._earlier_end else end.status
        else:
            died_starting = end == self._earlier_end and beat is not None
            self.status = "crashed" if end is None or died_starting else end.status
        silence = beat[1] if beat and self.status == "running" else 0.0
        frozen = silence > 3 * HEARTBEAT_SECONDS and silence > self._frozen_after
        self.frozen_seconds = silence if frozen else None

    def _read(self) -> None:
        """Reads events for a slice of time, so that the screen answers keys throughout."""
        deadline = time.monotonic() + READING_SECONDS
        for _ in self.reader.new_events():
            if time.monotonic() > deadline:
                self.read_share = self.reader.offset / (self.run.events_file.stat().st_size + 1)
                return
        self.read_share = 1.0
        self._refused = None

    @cached_property
    def _frozen_after(self) -> float:
        with suppress(InputError):
            return self.run.profile().alerts.stalled_seconds or FROZEN_SECONDS
        return FROZEN_SECONDS

    def is_asked_to(self, request: Request) -> bool:
        return self.status == "running" and os.path.exists(self.run.requests / request)  # noqa: PTH110

    def breakdown(self, row: int, *, live: bool) -> Breakdown | None:
        """Returns a breakdown, read again only after new scores. Raises InputError if it is damaged."""
        key = (row, live, self.scores_stamp)
        if key not in self._breakdowns:
            # A page shows two at a time, and with many classes each is large.
            self._breakdowns = dict(list(self._breakdowns.items())[-1:])
            self._breakdowns[key] = read_breakdown(self.run, row, live=live)
        return self._breakdowns[key]

    def log(self) -> list[str]:
        with suppress(OSError):
            if (size := self.run.log_file.stat().st_size) != self._log[0]:
                lines = self.run.log_tail(LOG_LINES, LOG_BYTES)
                self._log = (size, [_COLOUR_OR_MOVE.sub("", line) for line in lines])
        return self._log[1]

    @property
    def log_stamp(self) -> Hashable:
        self.log()
        return self._log[0]

    def go_to(self, moment: Moment | None) -> None:
        self.moment = moment
        self._then = None if moment is None else as_of(self.reader, moment)

    def travel(self, direction: int, *, by_task: bool) -> None:
        """Moves the replay one stop back or on. Past the last stop lies the present."""
        stops = task_ends(self.now) if by_task else moments(self.now)
        if not stops or not self.is_known:
            return
        if self.moment is None:
            # The last stop is skipped where the screen shows it already, or where its task has not ended.
            last = stops[-1]
            is_past = last.step < self.now.step and (not by_task or last.task != current_task(self.now))
            self.go_to(None if direction > 0 else last if is_past else stops[max(len(stops) - 2, 0)])
        elif direction < 0:
            self.go_to(max((stop for stop in stops if stop < self.moment), default=stops[0]))
        else:
            self.go_to(min((stop for stop in stops if stop > self.moment), default=None))
