"""An engine that lives no longer than this process, and the events that it writes."""

import os
import signal
from collections.abc import Mapping
from contextlib import suppress

from picca_engine.contract.events import End, Event
from picca_engine.contract.launching import start_engine
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import Summary, summarise
from picca_engine.errors import ExitCode, PiccaError


class EngineProcess:
    def __init__(self, run: RunFolder, environment: Mapping[str, str]) -> None:
        self.run, self.environment = run, dict(environment)
        self.reader = run.reader()
        self.resumed = self.reader.catch_up().start is not None
        # A resumed run's events still close with an earlier engine's End, so only a new one counts.
        self.end: End | None = None
        self.process = start_engine(run, detach=False, environment=environment)

    def poll(self) -> list[Event]:
        """The events since the last call. Once `exited` is true, none are left."""
        if not self.exited and self.process.poll() is not None:
            # Loader workers and ranks may outlive their engine, holding its GPU and its lock.
            self.kill()
            self.ask_to_stop()
        events = list(self.reader.new_events())
        self.end = next((event for event in reversed(events) if isinstance(event, End)), self.end)
        return events

    @property
    def exited(self) -> bool:
        return self.process.returncode is not None

    def ask_to_stop(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def summary(self) -> Summary:
        summary = summarise(self.reader.state, self.run.path)
        return summary if self.end else summary | {"status": "crashed", "message": self._cause_of_death()}

    def record_crash(self) -> None:
        """The engine could not: summary.json says `running`, and other hosts still trust its heartbeat."""
        with suppress(PiccaError, OSError), self.run.liveness.held():
            self.run.write_summary(self.summary())

    def exit_code(self) -> ExitCode:
        if self.end is None:
            return ExitCode.FAILED
        if self.end.status == "failed":
            return ExitCode.BAD_INPUT if self.end.exit_code == ExitCode.BAD_INPUT else ExitCode.FAILED
        return ExitCode.DONE if self.end.status == "finished" else ExitCode.INTERRUPTED

    def _cause_of_death(self) -> str:
        code = self.process.returncode
        if code == -signal.SIGKILL:
            return "the engine was killed (SIGKILL); a system that runs out of memory does that too"
        if code < 0:
            return f"the engine was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"the engine exited with code {code} and no final event"
