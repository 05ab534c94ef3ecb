"""Tells what the engines are doing, on stderr: live bars on a terminal, a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from picca_engine.contract import events
from picca_engine.contract.metrics import Score, mean_of_known
from picca_engine.contract.state import RunState
from picca_engine.errors import ExitCode
from picca_tui import standings
from picca_tui.drawing.numbers import ESTIMATE_MARK, SAMPLE_MARK, duration, score
from picca_tui.headless.engines import EngineProcess
from picca_tui.headless.lineup import QueuedRun
from picca_tui.output import as_written, open_console, say

LINE_SECONDS = 15.0
LOG_LINES = 15
ESTIMATED_LOSS = "estimated forgetting"


class Reporter:
    """Reports in plain lines, of which those on mere progress are throttled."""

    def __init__(self) -> None:
        self.console = open_console(sys.stderr)
        self._began: dict[QueuedRun, float] = {}
        self._last_line: dict[QueuedRun, float] = {}

    def say(self, text: str, style: str = "") -> None:
        say(self.console, text, style)

    def started(self, entry: QueuedRun, engine: EngineProcess) -> None:
        self._began[entry] = time.monotonic()
        gpus = engine.environment.get("CUDA_VISIBLE_DEVICES")
        verb = "resumed" if engine.resumed else "started over" if entry.start_over else "started"
        self.say_of(entry, f"{verb}{f' on GPU {gpus}' if gpus else ''} in {engine.run.path}")

    def advanced(self, entry: QueuedRun, engine: EngineProcess, news: list[events.Event]) -> None:
        for event in news:
            for text, style in _lines(event, engine.reader.state):
                self.say_of(entry, text, style)
            if isinstance(event, events.Alert) and self.console.is_terminal:
                with suppress(OSError):
                    self.console.bell()
        if not engine.exited:
            self._show_progress(entry, engine.reader.state)

    def ended(self, entry: QueuedRun, engine: EngineProcess) -> None:
        elapsed = duration(time.monotonic() - self._began[entry])
        style = {"finished": "green", "stopped": "yellow"}.get(entry.status, "red")
        self.say_of(entry, f"{entry.status} after {elapsed}", style)
        for line in (entry.summary or {})["message"].splitlines():
            self.say(f"  {line}", style)
        if entry.status == "crashed":
            self.say(f"  The end of {engine.run.log_file}:")
            for line in engine.run.log_tail(LOG_LINES):
                self.say(f"  | {line}")
        refused_at_once = entry.exit_code == ExitCode.BAD_INPUT and not engine.run.has_progress()
        if entry.status != "finished" and not refused_at_once:
            self.say(f"  To go on: {engine.run.resume_command()}")

    def say_of(self, entry: QueuedRun, text: str, style: str = "") -> None:
        self._last_line[entry] = time.monotonic()
        self.say(f"{entry.plan.label}: {text}", style)

    def _show_progress(self, entry: QueuedRun, state: RunState) -> None:
        if time.monotonic() - self._last_line[entry] >= LINE_SECONDS:
            self.say_of(entry, activity(state))


class LiveReporter(Reporter):
    """Reports in the same lines, above a bar for each engine and one for the batch."""

    def __init__(self, runs: int) -> None:
        super().__init__()
        label = Column(no_wrap=True, max_width=24)
        doing = Column(no_wrap=True, ratio=1)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=label),
            BarColumn(bar_width=12),
            TextColumn("{task.fields[doing]}", markup=False, table_column=doing),
            console=self.console,
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._runs = runs
        self._ended = 0
        self._whole = self.bars.add_task("all runs", total=runs, doing=f"0/{runs} ended", visible=runs > 1)
        self._bar_of: dict[QueuedRun, TaskID] = {}

    def started(self, entry: QueuedRun, engine: EngineProcess) -> None:
        super().started(entry, engine)
        with suppress(OSError):
            label = as_written(entry.plan.label, self.console)
            self._bar_of[entry] = self.bars.add_task(label, total=None, doing="")

    def ended(self, entry: QueuedRun, engine: EngineProcess) -> None:
        if entry in self._bar_of:
            self.bars.remove_task(self._bar_of.pop(entry))
        self._ended += 1
        self.bars.update(self._whole, completed=self._ended, doing=f"{self._ended}/{self._runs} ended")
        super().ended(entry, engine)

    def _show_progress(self, entry: QueuedRun, state: RunState) -> None:
        total = state.total_steps or None
        doing = as_written(activity(state), self.console)
        with suppress(OSError, KeyError):  # The terminal has hung up.
            bar = self._bar_of[entry]
            self.bars.update(bar, total=total, completed=state.step, doing=doing, refresh=True)


@contextmanager
def open_reporter(entries: list[QueuedRun]) -> Iterator[Reporter]:
    if not sys.stderr.isatty() or open_console(sys.stderr).is_dumb_terminal:
        yield Reporter()
        return
    reporter = LiveReporter(sum(entry.exit_code is None for entry in entries))
    reporter.bars.start()
    try:
        yield reporter
    finally:
        with suppress(OSError):
            reporter.bars.stop()


def activity(state: RunState) -> str:
    if state.paused:
        return "paused"
    if phase := state.phase:
        return phase.name + f" {phase.done:,}/{phase.total:,}" * bool(phase.total)
    if not state.recent_steps or not state.plan or state.end:
        return "ending" if state.status == "finished" else "waiting for the engine"
    now = state.recent_steps[-1]
    parts = [f"{now.task + 1}/{len(state.tasks)} {state.tasks[now.task]}"]
    parts.append(f"step {now.task_step}/{state.plan.steps[now.task]}")
    if (loss := now.losses.get("task")) is not None:
        parts.append(f"loss {loss:.3f}")
    if state.seconds_left is not None:
        parts.append(f"ETA {duration(state.seconds_left)}")
    if (estimate := standings.fresh_estimate(state)) is not None:
        parts.append(_scores_by_model(state, partial(_live_scores, estimate.task), SAMPLE_MARK))
    return "  ".join(parts)


def _lines(event: events.Event, state: RunState) -> Iterator[tuple[str, str]]:
    """Yields (text, style) for the events that deserve lines of their own."""
    match event:
        case events.Plan():
            yield f"{len(state.tasks)} tasks, {sum(event.steps):,} steps, on {event.device}", ""
            for name, count in event.skipped_images.items():
                yield f"warning: {name}: {count:,} unreadable images are left out", "yellow"
        case events.Evaluation(row=-1):
            scores = {"all tasks": standings.mean_score(event), "held out": standings.mean_held_out(event)}
            yield f"zero-shot: {_listed(scores)}", ""
        case events.Evaluation(row=row):
            after = f"after {row + 1}/{len(state.tasks)} {state.tasks[row]}"
            yield f"{after}: {_scores_by_model(state, partial(_row_scores, row))}", ""
        case events.Notice(level="warning"):
            yield f"warning: {event.message}", "yellow"
        case events.Notice():
            yield event.message, ""
        case events.Alert():
            yield f"ALERT: {event.message}", "bold red"
        case events.Pause():
            yield "paused" if event.paused else "going on", ""


def _row_scores(row: int, state: RunState) -> dict[str, Score]:
    so_far = state.evaluations[row].scores[: row + 1]
    return {
        "this task": standings.at(so_far, row),
        "the scored tasks so far" if None in so_far else "tasks so far": mean_of_known(so_far),
        ESTIMATED_LOSS: mean_of_known(state.estimated_losses(state.evaluations[row]).values()),
        "held out": standings.mean_held_out(state.evaluations[row]),
    }


def _live_scores(task: int, state: RunState) -> dict[str, Score]:
    tasks = standings.task_standings(state)
    return {
        "this task": tasks[task].now,
        "forgot": standings.mean_loss(tasks),
        ESTIMATED_LOSS: standings.mean_loss(tasks, estimated=True),
        "held out": mean_of_known(standing.now for standing in standings.holdout_standings(state)),
    }


def _scores_by_model(
    state: RunState, scores_of: Callable[[RunState], dict[str, Score]], mark: str = ""
) -> str:
    return "; ".join(
        f"{model} model: " * bool(model) + _listed(scores_of(view), mark)
        for model, view in state.by_model().items()
    )


def _listed(scores: dict[str, Score], mark: str = "") -> str:
    known = [
        f"{name} {score(value, ESTIMATE_MARK if name == ESTIMATED_LOSS else mark)}"
        for name, value in scores.items()
        if value is not None
    ]
    return ", ".join(known) or "not scored"
