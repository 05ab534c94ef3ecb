"""The thread that goes on while training is busy or stuck: requests, heartbeat and system figures."""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from picca_engine.contract import events
from picca_engine.contract.errors import ExitCode
from picca_engine.contract.gpus import GB, visible_gpus
from picca_engine.contract.liveness import HEARTBEAT_SECONDS
from picca_engine.training.alerts import Alerts
from picca_engine.training.controls import Controls
from picca_engine.training.process import leave

POLL_SECONDS = 0.2
SYSTEM_EVERY_SECONDS = 2.0
STOP_PATIENCE_SECONDS = 60.0


@contextmanager
def _surviving() -> Iterator[None]:
    """Without this thread a run would ignore `stop`, and other hosts would take it for dead."""
    try:
        yield
    except OSError:
        pass  # Training meets a full disk soon enough, and reports it.
    except Exception as error:
        warnings.warn(f"the monitor failed: {error!r}", stacklevel=1)


class Pulse:
    def __init__(self, controls: Controls, alerts: Alerts) -> None:
        self.controls, self.alerts, self.journal = controls, alerts, controls.journal
        self.gpu: int | None = None
        """The N of the `cuda:N` in use, once that is known."""

    @contextmanager
    def beating(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._loop, args=[done], name="pulse", daemon=True)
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
        """A rank that waits for another, which may wait for its images, cannot be interrupted."""
        message = (
            f"{self.controls.stop.reason}, and the ranks did not answer within {STOP_PATIENCE_SECONDS:.0f} "
            "seconds; resume goes on from the last checkpoint"
        )
        try:
            self.journal.close(events.End(status="stopped", exit_code=ExitCode.INTERRUPTED, message=message))
            self.journal.run.liveness.stop_beating()
        finally:
            leave(ExitCode.INTERRUPTED)

    def _system(self) -> events.System:
        event = events.System(
            step=self.journal.state.step, host_memory_gb=round(psutil.Process().memory_info().rss / GB, 3)
        )
        for gpu in visible_gpus() if self.gpu is not None else ():
            if gpu.index == self.gpu:
                event.gpu_percent, event.gpu_watts = gpu.percent, gpu.watts
                event.gpu_memory_gb, event.gpu_memory_total_gb = gpu.memory_gb, gpu.memory_total_gb
        return event
