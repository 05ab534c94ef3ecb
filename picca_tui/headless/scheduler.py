"""Planned runs in, ended runs out: starts engines as room allows and follows them to their end."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from picca_engine.errors import ExitCode, InputError, PiccaError
from picca_tui.headless.data_check import check_data_first
from picca_tui.headless.engine_process import EngineProcess
from picca_tui.headless.entry import Batch, Entry
from picca_tui.headless.folders import ready_folder
from picca_tui.headless.interrupts import Interrupts, noting_interrupts
from picca_tui.headless.progress import Reporter, open_reporter
from picca_tui.headless.slots import Environment, Slots

POLL_SECONDS = 0.2
OnEnd = Callable[[Entry], None]


def run_entries(
    entries: list[Entry],
    logs: Path,
    *,
    devices: Sequence[int] = (),
    jobs: int = 1,
    on_end: OnEnd | None = None,
) -> Batch:
    """Train every entry that has not ended, with progress on stderr. One's failure does not end the others.

    Raises InputError only before anything has started. `on_end` is told of each run that has a summary.
    """
    waiting = [entry for entry in entries if entry.exit_code is None]
    # Finished runs count too: with more threads than before, a resumed run would round its sums otherwise.
    slots = Slots([entry.plan for entry in entries] if waiting else [], devices, jobs)
    with noting_interrupts() as interrupts, open_reporter(entries) as reporter:
        for warning in slots.warnings:
            reporter.say(f"warning: {warning}", "yellow")
        check_data_first(waiting, reporter, interrupts)
        _Scheduler(entries, logs, slots, reporter, on_end or (lambda entry: None)).run(interrupts)
    return Batch(entries, interrupts.received)


class _Scheduler:
    def __init__(
        self, entries: list[Entry], logs: Path, slots: Slots, reporter: Reporter, on_end: OnEnd
    ) -> None:
        self.entries, self.logs, self.slots = entries, logs, slots
        self.reporter, self.on_end = reporter, on_end
        self.waiting = [entry for entry in entries if entry.exit_code is None]
        self.running: dict[Entry, EngineProcess] = {}
        self.stopping = False

    def run(self, interrupts: Interrupts) -> None:
        for entry in self.entries:
            if entry.summary:
                self.reporter.skipped(entry)
                self.on_end(entry)
        try:
            while self.waiting or self.running:
                if interrupts.received:
                    self._stop(kill=interrupts.insisted)
                while self.waiting and (environment := self.slots.take(self.waiting[0].plan)) is not None:
                    self._start(self.waiting.pop(0), environment)
                time.sleep(POLL_SECONDS)
                for entry, engine in list(self.running.items()):
                    self._follow(entry, engine)
        finally:
            for engine in self.running.values():
                engine.ask_to_stop()

    def _stop(self, *, kill: bool) -> None:
        self.waiting.clear()
        for engine in self.running.values():
            engine.kill() if kill else engine.ask_to_stop()
        if self.running and not self.stopping:
            self.reporter.say("Saving and stopping. Ctrl-C again ends the engines without saving.", "yellow")
        self.stopping = True

    def _start(self, entry: Entry, environment: Environment) -> None:
        try:
            entry.run = ready_folder(entry, self.logs)
            self.running[entry] = EngineProcess(entry.run, environment)
        except (PiccaError, OSError) as error:
            self.slots.release(environment)
            entry.exit_code = ExitCode.BAD_INPUT if isinstance(error, InputError) else ExitCode.FAILED
            self.reporter.say(f"error: {entry.plan.label} cannot start: {error}", "red")
        else:
            self.reporter.started(entry, self.running[entry])

    def _follow(self, entry: Entry, engine: EngineProcess) -> None:
        self.reporter.advanced(entry, engine, engine.poll())
        if not engine.exited:
            return
        del self.running[entry]
        self.slots.release(engine.environment)
        entry.summary, entry.exit_code = engine.summary(), engine.exit_code()
        if entry.status == "crashed":
            engine.record_crash()
        self.reporter.ended(entry, engine)
        self.on_end(entry)
        if entry.exit_code == ExitCode.BAD_INPUT:
            self._drop_other_seeds(entry)

    def _drop_other_seeds(self, refused: Entry) -> None:
        experiment = refused.experiment
        for entry in [entry for entry in self.waiting if entry.experiment == experiment]:
            self.waiting.remove(entry)
            self.reporter.say(f"{entry.plan.label}: not started, as it has the same input")
