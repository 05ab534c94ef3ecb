"""Planned runs in, ended runs out: checks their data, starts engines as room allows, and follows them."""

import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from picca_engine.contract.launching import Job
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import ExitCode, InputError, PiccaError
from picca_engine.settings.benchmark import BenchmarkSettings
from picca_engine.settings.changes import added_sets
from picca_engine.settings.presence import as_typed, is_missing
from picca_tui.headless.engines import EngineProcess, Environment, Slots
from picca_tui.headless.lineup import Outcome, QueuedRun, by_experiment, ready_folder
from picca_tui.headless.progress import Reporter, open_reporter

# `timeout` and some launchers deliver one Ctrl-C twice, to the process and to its group.
ECHO_SECONDS = 1.0


@dataclass
class Interrupts:
    first: float | None = None
    insisted: bool = False
    """Whether Ctrl-C came again, as the user will not wait for a checkpoint."""

    @property
    def received(self) -> bool:
        return self.first is not None

    def note(self, number: int, _frame: object) -> None:
        if self.first is None:
            self.first = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.first > ECHO_SECONDS:
            self.insisted = True


@contextmanager
def noting_interrupts() -> Iterator[Interrupts]:
    interrupts = Interrupts()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, interrupts.note) for number in numbers if on_main_thread}
    try:
        yield interrupts
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def check_data_first(waiting: Sequence[QueuedRun], reporter: Reporter, interrupts: Interrupts) -> None:
    """Raises one InputError with every profile's problems. A lone profile's images are left to its engine."""
    experiments = by_experiment(waiting)
    fresh = [entry.plan for group in experiments for entry in group if entry.run is None or entry.start_over]
    _refuse_missing_data(fresh)
    if len(experiments) < 2:
        return
    problems = []
    for benchmark, plan in {_needed(plan).model_dump_json(): plan for plan in fresh}.items():
        if not interrupts.received:
            reporter.say(f"Checking the data of {plan.source}")
            for problem in _problems(benchmark, interrupts):
                problems.append(f"{plan.source}: {as_typed(problem, plan.check_command)}")
    if problems and not interrupts.received:
        raise InputError(*problems)


def _refuse_missing_data(plans: Sequence[PlannedRun]) -> None:
    """Raises if data is missing. Profiles that lack the same sets, as in a study, share one message."""
    tables: dict[tuple[str | None, ...], str] = {}
    for plan in plans:
        try:
            plan.refuse_missing_data()
        except InputError as error:
            needed = _needed(plan)
            gone = [entry for entry in (*needed.tasks, *needed.holdout) if is_missing(entry, needed)]
            key = (needed.root, *sorted(entry.path or entry.name for entry in gone))
            tables.setdefault(key, f"{plan.source}: {error}")
    if tables:
        raise InputError(*tables.values())


def _needed(plan: PlannedRun) -> BenchmarkSettings:
    benchmark = plan.profile.benchmark
    return added_sets(benchmark, RunFolder(plan.parent).profile().benchmark) if plan.parent else benchmark


def _problems(benchmark: str, interrupts: Interrupts) -> list[str]:
    """Returns the problems of a benchmark's data; none if the check breaks, as the engine will log why."""
    arguments = {"benchmark": benchmark}
    with Job("check_benchmark", arguments, stdin=subprocess.DEVNULL, stdout=sys.__stderr__) as job:
        while job.process.poll() is None and not interrupts.received:
            time.sleep(0.05)
        return [] if interrupts.received else list(job.result().get("problems", []))


POLL_SECONDS = 0.2
OnEnd = Callable[[QueuedRun], None]


def run_entries(
    entries: list[QueuedRun], logs: Path, on_end: OnEnd, *, devices: Sequence[int] = (), jobs: int = 1
) -> Outcome:
    """Trains every entry that has not ended, with progress on stderr. One's failure does not end the others.

    Raises InputError only before anything has started. `on_end` is told of each run that has a summary.
    """
    waiting = [entry for entry in entries if entry.exit_code is None]
    # Finished runs count too: with more threads than before, a resumed run would round its sums otherwise.
    slots = Slots([entry.plan for entry in entries] if waiting else [], devices, jobs)
    with noting_interrupts() as interrupts, open_reporter(entries) as reporter:
        for warning in slots.warnings:
            reporter.say(f"warning: {warning}", "yellow")
        check_data_first(waiting, reporter, interrupts)
        for entry in (entry for entry in entries if entry.summary):
            reporter.say_of(entry, "finished already")
            on_end(entry)
        _Scheduler(waiting, logs, slots, reporter, on_end).run(interrupts)
    return Outcome(entries, interrupts.received)


@dataclass
class _Scheduler:
    waiting: list[QueuedRun]
    logs: Path
    slots: Slots
    reporter: Reporter
    on_end: OnEnd
    running: dict[QueuedRun, EngineProcess] = field(default_factory=dict)
    stopping: bool = False

    def run(self, interrupts: Interrupts) -> None:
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

    def _start(self, entry: QueuedRun, environment: Environment) -> None:
        try:
            entry.run = ready_folder(entry, self.logs)
            self.running[entry] = EngineProcess(entry.run, environment)
        except (PiccaError, OSError) as error:
            self.slots.release(environment)
            entry.exit_code = ExitCode.BAD_INPUT if isinstance(error, InputError) else ExitCode.FAILED
            self.reporter.say(f"error: {entry.plan.label} cannot start: {error}", "red")
        else:
            self.reporter.started(entry, self.running[entry])

    def _follow(self, entry: QueuedRun, engine: EngineProcess) -> None:
        self.reporter.advanced(entry, engine, engine.poll())
        if not engine.exited:
            return
        del self.running[entry]
        self.slots.release(engine.environment)
        entry.summary = engine.summary()
        entry.exit_code = engine.exit_code()
        if entry.status == "crashed":
            engine.record_crash()
        self.reporter.ended(entry, engine)
        self.on_end(entry)
        if entry.exit_code == ExitCode.BAD_INPUT:
            self._drop_other_seeds(entry)

    def _drop_other_seeds(self, refused: QueuedRun) -> None:
        experiment = refused.experiment
        for entry in [entry for entry in self.waiting if entry.experiment == experiment]:
            self.waiting.remove(entry)
            self.reporter.say(f"{entry.plan.label}: not started, as it has the same input")
