"""The thread that goes on while training is busy or stuck: requests, heartbeat, alerts and system figures."""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from picca_engine.contract import events
from picca_engine.contract.liveness import HEARTBEAT_SECONDS
from picca_engine.contract.metrics import Score, difference
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import drift_figures
from picca_engine.errors import ExitCode
from picca_engine.host.resources import GB, visible_gpus
from picca_engine.process.ending import abandon
from picca_engine.settings.profile import AlertSettings
from picca_engine.training.controls import Controls

Finding = tuple[str, str, str]
"""An alert's kind, subject and message."""
Loss = tuple[str, str, Score]
"""An alert's setting, a set's name, and the points that the set has lost."""


class Alerts:
    def __init__(self, settings: AlertSettings, controls: Controls) -> None:
        self.settings = settings
        self.controls = controls
        self.state = controls.journal.state
        self._raised = {(alert.kind, alert.subject) for alert in self.state.alerts}
        self.stop_reason = ""
        """The reason, once an alert has asked the run to stop."""

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.Evaluation() if event.row < self.state.inherited:
                # What the parent run forgot is no reason to stop this one.
                return
            case events.Evaluation() | events.Estimate():
                findings = list(self._losses(event))
            case events.Drift():
                findings = list(self._drift(event))
            case _:
                return
        for finding in findings:
            self._raise(*finding)

    def on_silence(self, seconds: float) -> None:
        limit = self.settings.stalled_seconds
        if limit is not None and seconds > limit and not self.state.paused:
            self._raise("stalled", f"step {self.state.step}", f"nothing has moved for more than {limit:g} s")

    def _raise(self, kind: str, subject: str, message: str) -> None:
        if (kind, subject) not in self._raised:
            self._raised.add((kind, subject))
            self.controls.journal.write(
                events.Alert(step=self.state.step, kind=kind, subject=subject, message=message)
            )
            if self.settings.stop:
                self.stop_reason = self.stop_reason or f"an alert was raised: {message}"
                self.controls.stop.set(self.stop_reason)

    def _losses(self, event: events.Evaluation | events.Estimate) -> Iterator[Finding]:
        """Yields the served model's losses, then the merged model's, which a head can hide."""
        if self.settings.forgetting is None and self.settings.holdout_loss is None:
            return
        is_live = isinstance(event, events.Estimate)
        for model, state in self.state.by_model().items():
            frame = (
                state.evaluations[event.row] if isinstance(event, events.Evaluation) else state.estimates[-1]
            )
            where = f" in the {model} model" * bool(model) + " on its live sample" * is_live
            for kind, name, lost in (*_task_losses(state, frame), *_holdout_losses(state, frame)):
                limit = getattr(self.settings, kind)
                if limit is not None and lost is not None and lost > limit:
                    subject = f"held-out {name}" if kind == "holdout_loss" else name
                    yield kind, name, f"{subject} has lost {lost:.1f} points{where}; the limit is {limit:g}"
            for index, lost in state.estimated_losses(frame).items():
                if (limit := self.settings.forgetting) is not None and lost > limit:
                    name = state.tasks[index]
                    where = f" in the {model} model" * bool(model)
                    message = f"{name} has lost an estimated {lost:.1f} points{where}; the limit is {limit:g}"
                    yield "forgetting", name, message

    def _drift(self, event: events.Drift) -> Iterator[Finding]:
        limit = self.settings.drift
        figures = drift_figures(event)
        for tower in ("image", "text"):
            angle = figures[f"{tower}_angle"]
            if limit is not None and angle is not None and angle > limit:
                yield "drift", tower, f"the {tower} tower has turned {angle:.1f}°; the limit is {limit:g}°"


def _task_losses(state: RunState, frame: events.Evaluation | events.Estimate) -> Iterator[Loss]:
    for task, (name, now) in enumerate(zip(state.tasks, frame.scores, strict=False)):
        if isinstance(frame, events.Estimate):
            best = state.best_estimates.get(task)
        else:
            earlier = (state.row(row)[task] for row in range(task, frame.row))
            best = max((score for score in earlier if score is not None), default=None)
        yield "forgetting", name, difference(best, now)


def _holdout_losses(state: RunState, frame: events.Evaluation | events.Estimate) -> Iterator[Loss]:
    is_live = isinstance(frame, events.Estimate)
    first = state.estimates[0] if is_live else state.evaluations.get(state.inherited - 1)
    for name, now in frame.holdout.items():
        yield "holdout_loss", name, difference(first.holdout.get(name) if first else None, now)


POLL_SECONDS = 0.2
SYSTEM_EVERY_SECONDS = 2.0
STOP_PATIENCE_SECONDS = 60.0


@contextmanager
def _surviving() -> Iterator[None]:
    """Keeps the monitor alive through errors, or a run would ignore `stop` and look dead to other hosts."""
    try:
        yield
    except OSError:
        pass  # Training meets a full disk soon enough, and reports it.
    except Exception as error:
        warnings.warn(f"the monitor failed: {error!r}", stacklevel=1)


class Monitor:
    def __init__(self, controls: Controls, alerts: Alerts) -> None:
        self.controls = controls
        self.alerts = alerts
        self.journal = controls.journal
        self.gpu: int | None = None
        """The N of the `cuda:N` in use, once that is known."""

    @contextmanager
    def beating(self) -> Iterator[None]:
        # A request that came while the engine started must not wait for the first tick.
        with _surviving():
            self.controls.poll()
        done = threading.Event()
        thread = threading.Thread(target=self._loop, args=[done], name="monitor", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _loop(self, done: threading.Event) -> None:
        next_beat = next_system = 0.0
        unasked = time.monotonic()
        while not done.wait(POLL_SECONDS):
            now = time.monotonic()
            with _surviving():
                self.controls.poll()
            among_ranks = not self.controls.pauses_anywhere
            if not self.controls.stop.reason:
                unasked = now
            elif among_ranks and now - max(unasked, self.controls.last_moved) > STOP_PATIENCE_SECONDS:
                self._stop_unsaved()
            with _surviving():
                if now >= next_beat:
                    next_beat = now + HEARTBEAT_SECONDS
                    self.journal.run.liveness.beat()
                    self.journal.snapshot_if_due()
                self.alerts.on_silence(now - self.controls.last_moved)
                if now >= next_system and not self.journal.state.paused:
                    next_system = now + SYSTEM_EVERY_SECONDS
                    self.journal.write(self._system())

    def _stop_unsaved(self) -> None:
        """Ends the run without a checkpoint, as a rank that waits for another cannot be interrupted."""
        message = (
            f"{self.controls.stop.reason}, and the ranks did not answer within {STOP_PATIENCE_SECONDS:.0f} "
            "seconds; resume goes on from the last checkpoint"
        )
        abandon(self.journal, events.End(status="stopped", exit_code=ExitCode.INTERRUPTED, message=message))

    def _system(self) -> events.System:
        event = events.System(
            step=self.journal.state.step, host_memory_gb=round(psutil.Process().memory_info().rss / GB, 3)
        )
        for gpu in visible_gpus() if self.gpu is not None else ():
            if gpu.index == self.gpu:
                event.gpu_percent, event.gpu_watts = gpu.percent, gpu.watts
                event.gpu_memory_gb, event.gpu_memory_total_gb = gpu.memory_gb, gpu.memory_total_gb
        return event
