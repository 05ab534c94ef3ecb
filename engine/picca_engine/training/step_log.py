"""Turns steps into events without making the host wait: values are copied at once and read late."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from picca_engine.batches.feed import Batch
from picca_engine.contract import events
from picca_engine.devices.placement import Placement
from picca_engine.training.journal import Journal


class Stopwatch:
    """On CUDA a call returns before its work is done, so the device's own clock is read."""

    def __init__(self, placement: Placement) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 if placement.on_cuda else 0)]
        self._start = self._end = time.perf_counter()
        if self._events:
            self._events[0].record()

    def stop(self) -> None:
        self._end = time.perf_counter()
        if self._events:
            self._events[1].record()

    def is_done(self) -> bool:
        return not self._events or self._events[1].query()

    def milliseconds(self) -> float:
        if not self._events:
            return 1000 * (self._end - self._start)
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1])


@dataclass
class _Unread:
    event: events.Step
    names: list[str]
    values: Tensor
    figures: dict[str, Tensor]
    stopwatch: Stopwatch


class StepLog:
    def __init__(self, journal: Journal, placement: Placement) -> None:
        self.journal, self.placement = journal, placement
        self.skipped_in_a_row = 0
        self.culprit = ""
        self._unread: deque[_Unread] = deque()

    def timed(self, batches: Iterable[Batch], task: int, steps_before: int) -> Iterator[Batch]:
        """Yields the same batches, each of which starts the clock for `record`."""
        self._task, self._steps_before = task, steps_before
        waiting_since = time.perf_counter()
        for batch in batches:
            self._waited = time.perf_counter() - waiting_since
            self._stopwatch = Stopwatch(self.placement)
            yield batch
            waiting_since = time.perf_counter()

    def record(
        self, batch: Batch, rate: float, losses: dict[str, Tensor], finite: Tensor, figures: dict[str, Tensor]
    ) -> None:
        event = events.Step(
            step=self._steps_before + batch.step + 1,
            task=self._task,
            task_step=batch.step + 1,
            losses={},
            data_ms=round(1000 * self._waited, 3),
            images=len(batch),
            learning_rate=rate,
        )
        self.add(event, losses, finite, figures, self._stopwatch)

    def add(
        self,
        event: events.Step,
        losses: dict[str, Tensor],
        finite: Tensor,
        figures: dict[str, Tensor],
        stopwatch: Stopwatch,
    ) -> None:
        values = torch.stack([*(loss.float() for loss in losses.values()), finite.float()])
        # A copy that does not block lands in pinned memory, and is whole once the stopwatch has stopped.
        values = values.to("cpu", non_blocking=self.placement.on_cuda)
        # They are not stacked, as some may lie on the host.
        figures = {
            name: value.to("cpu", non_blocking=self.placement.on_cuda) for name, value in figures.items()
        }
        stopwatch.stop()
        self._unread.append(_Unread(event, list(losses), values, figures, stopwatch))
        while self._unread and self._unread[0].stopwatch.is_done():
            self._write_oldest()

    def flush(self) -> None:
        while self._unread:
            self._write_oldest()

    def _write_oldest(self) -> None:
        unread = self._unread[0]
        milliseconds = unread.stopwatch.milliseconds()
        *values, finite = unread.values.tolist()
        losses = {name: float(f"{value:.6g}") for name, value in zip(unread.names, values, strict=True)}
        figures = {name: float(f"{value.item():.6g}") for name, value in unread.figures.items()}
        measured = {"losses": losses, "figures": figures, "ms": round(milliseconds, 3), "skipped": not finite}
        event = events.Step(**unread.event.model_dump(exclude={"time", *measured}), **measured)
        self.journal.write(event)
        # Only now, or a full disk would leave a gap in the history.
        self._unread.popleft()
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        if not finite:
            terms = [name for name, value in event.losses.items() if value is None]
            self.culprit = f"the loss term {' and '.join(terms)}" if terms else "the gradient"
            if self.skipped_in_a_row == 1:
                self.journal.notice(f"step {event.step} was skipped: {self.culprit} is not finite")
