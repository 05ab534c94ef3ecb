"""The lines above a run's panels: what it is, how far it is, and what needs attention."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from picca_engine.contract.event_reader import Moment, moments
from picca_engine.contract.metrics import Score
from picca_engine.contract.requirements import misses, only_estimated
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import only_scored, summarise
from picca_engine.settings.methods import method_label
from picca_tui.dashboard.panels.accuracy import serving_words
from picca_tui.dashboard.panels.texts import clock
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.drawing.bars import progress
from picca_tui.drawing.lines import Line, Room, apart, fit, join, labelled, shorten, width_of
from picca_tui.drawing.numbers import ESTIMATE_MARK, duration, score
from picca_tui.standings import current_task

BADGES = {
    "running": ("●", "good"),
    "finished": ("■", "accent"),
    "stopped": ("■", "warn"),
    "failed": ("x", "bad"),
    "crashed": ("x", "bad"),
    "frozen": ("!", "bad"),
}
HEADLINE = {
    "last": "Last",
    "average": "Average",
    "transfer": "Transfer",
    "forgetting": "Forgetting",
    "holdout": "Held out",
}


def badge(status: str) -> Line:
    mark, ink = BADGES.get(status, ("●", "warn"))
    return [(f"{mark} {status}", f"{ink} bold")]


def model_label(model: str) -> str:
    return "bridge (not CLIP)" if model == "bridge" else shorten(model, 28)


def headline(metrics: Mapping[str, Score]) -> list[Line]:
    return [
        labelled(label, score(metrics[key]), "bold")
        for key, label in HEADLINE.items()
        if metrics.get(key) is not None
    ]


def title_line(watched: WatchedRun, room: Room, readonly: bool) -> Line:
    start = watched.now.start
    status = badge(watched.live_status if watched.is_known else "reading")
    right = [(" read-only  " if readonly else " ", "muted"), *status, (" ", "")]
    parts: list[Line] = []
    if start:
        parts = [[(method_label(start.method, None), "bold")]]
        parts += [[(word, "")] for word in (model_label(start.model), start.protocol, f"seed {start.seed}")]
        parts.append([(f"from {Path(start.parent).name}", "muted")] if start.parent else [])
    facts = join(parts, room.width - width_of(right) - 1, (" · ", "faint"))
    spare = room.width - width_of(right) - width_of(facts) - 4
    if spare >= 10:
        facts += [(" · " if facts else "", "faint"), (shorten(watched.run.name, spare), "muted")]
    return apart([(" ", ""), *facts], right, room.width)


def progress_line(watched: WatchedRun, room: Room) -> Line:
    state = watched.shown
    if not watched.is_known:
        return _with_bar([("reading the run's history", "")], watched.read_share, 1, [], room)
    if watched.status == "finished" and not watched.moment:
        summary = summarise(state, watched.run.path)
        figures = headline(summary["metrics"])
        for lost in only_estimated(summary).values():
            figures.append(labelled("Estimated forgetting", score(lost, ESTIMATE_MARK), "bold"))
        if (merged := summary["metrics"].get("last_without_head")) is not None:
            figures.append(labelled("merged model's Last", score(merged), "bold"))
        if partial := headline(only_scored(summary)):
            figures += [[("of what was scored: ", "warn"), *partial[0]], *partial[1:]]
        figures += serving_words(state.serving(len(state.tasks) - 1))
        return [(" ", ""), *join([*figures, labelled("took", duration(state.seconds))], room.width - 1)]
    running = watched.status == "running" and not watched.moment
    left = state.seconds_left if running and state.step < state.total_steps else None
    times = labelled("ETA", duration(left)) if left is not None else []
    if room.width >= 110 and not watched.moment:
        times = join([times, labelled("elapsed", duration(state.seconds))])
    if running and (state.phase or not state.recent_steps or state.end):
        phase = state.phase
        name, done, total = (phase.name, phase.done, phase.total) if phase else ("starting the engine", 0, 0)
        doing = [(shorten(name, room.width // 2), "warn"), (f" {done:,}/{total:,}" if total else "", "")]
        if not state.recent_steps or state.end:
            return _with_bar(doing, done, total, times, room, "warn")
        # Once training has begun the bar stays the run's, or it would jump at every evaluation.
        return _with_bar([*_task_number(state), *doing], state.step, state.total_steps, times, room)
    return _with_bar(_position(state, room), state.step, state.total_steps, times, room)


def _task_number(state: RunState) -> Line:
    task = current_task(state)
    return [] if task is None else labelled("task", f"{task + 1}/{len(state.tasks)} ")


def _position(state: RunState, room: Room) -> Line:
    task = current_task(state)
    if task is None:
        return [("before the first step", "muted")]
    steps = state.plan.steps[task] if state.plan and task < len(state.plan.steps) else 0
    step = f"{state.recent_steps[-1].task_step:>{len(str(steps))}}/{steps}"
    name = shorten(state.tasks[task], room.width // 5)
    return [*_task_number(state), (f"{name}  ", "bold"), *labelled("step", step)]


def _with_bar(left: Line, done: float, total: float, right: Line, room: Room, ink: str = "accent") -> Line:
    # The ends keep their widths, so that the bar does not jump about as figures change.
    left = fit(left, max(width_of(left), min(room.width // 2, 48)))
    right = fit(right, max(width_of(right), 27 if room.width >= 110 else 10), ">")
    width = room.width - width_of(left) - width_of(right) - 11
    if not total or width < 4:
        return apart([(" ", ""), *left], [*right, (" ", "")], room.width)
    share = f" {int(100 * min(max(done / total, 0), 1)):3}%  "
    bar = progress(done, total, replace(room, width=width), ink)
    return [(" ", ""), *left, ("  ", ""), *bar, (share, ""), *right]


def banners(watched: WatchedRun, room: Room, *, dismissed_until: float, readonly: bool) -> list[Line]:
    """Returns a line for each thing that needs attention, leaving out the alerts that were dismissed."""
    banners: list[tuple[str, str, str]] = []
    if watched.problem:
        banners.append((watched.problem, "", "bad"))
    if watched.frozen_seconds:
        silence = duration(watched.frozen_seconds)
        banners.append((f"FROZEN  The engine holds the run, but has been silent for {silence}.", "", "bad"))
    if alerts := [alert for alert in watched.shown.alerts if alert.time > dismissed_until]:
        count = f" 1 of {len(alerts)}" if len(alerts) > 1 else ""
        banners.append((f"ALERT{count}  {alerts[-1].message}", "x dismiss", "bad"))
    verdicts = [] if watched.status == "running" else watched.verdicts
    if missed := misses(verdicts):
        count = f" 1 of {len(missed)}" if len(missed) > 1 else ""
        banners.append((f"MISSED{count}  {missed[-1].message}", "l log", "bad"))
    if watched.moment:
        banners.append((_replay_words(watched), "[ ] step  { } task  n now", "warn"))
    elif watched.status == "finished":
        held = " Every requirement holds." if verdicts and not missed else ""
        banners.append((f"Finished.{held or ' These are the final results.'}", "[ replay  q quit", "good"))
    elif watched.status == "stopped":
        why = f": {watched.end.message}" if watched.end and watched.end.message else ""
        banners.append((f"Stopped{why}.", "" if readonly else "r resume", "warn"))
    return [
        [(text, f"{ink} reverse") for text, _ in apart([(f" {words}", "")], [(f"  {keys} ", "")], room.width)]
        for words, keys, ink in banners
    ]


def _replay_words(watched: WatchedRun) -> str:
    stops = moments(watched.now)
    moment = watched.moment or Moment(0, -1)
    tasks = watched.now.tasks
    if 0 <= moment.task < len(tasks):
        relation = "after" if moment.task in watched.shown.evaluations else "in"
        where = f"{relation} {shorten(tasks[moment.task], 16)}"
    else:
        where = "before training"
    number = sum(stop <= moment for stop in stops)
    return f"REPLAY {number}/{len(stops)}  {where}, step {moment.step}, {clock(watched.shown.last_time)}"
