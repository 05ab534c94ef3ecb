"""Each task's score: as a table, and as curves over the run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from picca_engine.contract.metrics import Score, difference, mean_of_known
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import metric_names, task_metrics
from picca_engine.protocols import METRICS
from picca_tui.drawing import numbers
from picca_tui.drawing.bars import sparkline
from picca_tui.drawing.chart import Curve, Point, chart, legend
from picca_tui.drawing.lines import Column, Drawing, Line, Room, labelled, shorten, table, waiting, width_of
from picca_tui.drawing.palette import CURVE_INKS, curve_ink
from picca_tui.standings import (
    Frame,
    Standing,
    at,
    current_task,
    holdout_standings,
    known,
    last_row,
    row_of,
    score_frames,
    step_axes,
    task_standings,
)

LEAST_TREND = 10


def metric_name(state: RunState) -> str:
    first, *others = task_metrics(state) or ["Accuracy"]
    return "Score" if others else first


def metric_mark(state: RunState, name: str) -> str:
    """Short, for a set that is not scored by accuracy among sets that are, or the other way round."""
    names = metric_names(state)
    if name not in names or names[name] == metric_name(state):
        return ""
    return {METRICS["captions"]: "R@1", METRICS["concepts"]: "pairs"}.get(names[name], "acc")


def table_height(state: RunState) -> int:
    """With its frame and headings."""
    held_out = len(state.start.holdout) if state.start else 0
    return max(3 + len(state.tasks) + held_out + bool(held_out), 5)


def accuracy_table(
    state: RunState, room: Room, *, training: bool = False, chosen: int | None = None
) -> Drawing:
    """`chosen` is the set under the cursor, once the user has moved that."""
    if not state.tasks:
        return waiting(metric_name(state), "Waiting for the engine.", room)
    tasks, held_out = task_standings(state), holdout_standings(state)
    current = current_task(state) if training else None
    reached = max(last_row(state), current_task(state) or 0)
    names: list[Line] = [
        [
            ("▶" if task == current else " ", "accent"),
            (one.name, _name_ink(task, current, reached, len(tasks))),
        ]
        for task, one in enumerate(tasks)
    ]
    names += [[(" ", ""), (one.name, "")] for one in held_out]
    first, *others = _columns(names, [*tasks, *held_out])
    marks = [[(metric_mark(state, one.name), "muted")] for one in (*tasks, *held_out)]
    marked = [Column("", marks, "<")] * any(mark[0][0] for mark in marks)
    head, *rows = table([first, *marked, *others], room.width, least=18 - 6 * len(marked))
    if (spare := room.width - width_of(head) - 2) >= LEAST_TREND:
        head.append(("  trend", "muted"))
        for row, trend in zip(rows, _trends(state, replace(room, width=spare)), strict=True):
            row += trend
    if chosen is not None and chosen < len(rows):
        rows[chosen] = [(text, "reverse") for text, _ in rows[chosen]]
    if held_out:
        rows.insert(len(tasks), [(" held out", "muted italic")])
    estimated = any(one.estimated for one in tasks)
    lost = numbers.loss_of_points(mean_of_known(one.lost for one in tasks))
    trained = mean_of_known(one.now for one in tasks[: reached + 1]) if state.step else None
    figures = [labelled("trained", numbers.score(trained, estimated))] if trained is not None else []
    return Drawing(
        metric_name(state),
        rows,
        figures=[*figures, [("forgot ", "muted"), *lost] if lost else []],
        notes=[[("~ on a sample of the test set", "muted")]] if estimated else [],
        head=[head],
        follow=current if chosen is None else chosen + (chosen >= len(tasks)),
    )


def _name_ink(task: int, current: int | None, reached: int, count: int) -> str:
    if count <= CURVE_INKS:
        # The names are then the curves' legend, for which a narrow chart has no room.
        return curve_ink(task) + " bold" * (task == current)
    return "bold" if task == current else "muted" if task > reached else ""


def _columns(names: list[Line], standings: Sequence[Standing]) -> list[Column]:
    def column(title: str, text: Callable[[Standing], str], ink: str = "", rank: int = 0) -> Column:
        # A steady width, or the whole table would shift whenever a ~ comes or goes.
        return Column(f"{title:>5}", [[(text(one), ink)] for one in standings], rank=rank)

    def gain(one: Standing) -> str:
        change = difference(one.scored, one.start)
        return f"{change:+.1f}" if change and abs(change) < 1e4 else ""

    return [
        Column("", names),
        column("start", lambda one: numbers.score(one.start), "muted", rank=1),
        column("scored", lambda one: numbers.score(one.scored), "muted", rank=4),
        column("gain", gain, "muted", rank=3),
        column(
            "best", lambda one: "" if one.best is None else numbers.score(one.best, one.estimated), rank=2
        ),
        column("now", lambda one: numbers.score(one.now, one.estimated), "bold"),
        Column("forgot", [numbers.loss_of_points(one.lost) for one in standings]),
    ]


def _histories(state: RunState, frames: Sequence[Frame]) -> list[list[Point]]:
    """Of the tasks, then of the held-out sets."""
    return [
        *(
            known((frame.step, at(frame.scores, task)) for frame in frames)
            for task in range(len(state.tasks))
        ),
        *(
            known((frame.step, frame.holdout.get(name)) for frame in frames)
            for name in (state.start.holdout if state.start else ())
        ),
    ]


def _trends(state: RunState, room: Room) -> list[Line]:
    # The whole run's width, so that a new estimate changes one cell of a row at most.
    right = max(state.total_steps, state.step, 1)
    reached = list(accumulate(state.plan.steps)) if state.plan else []
    frames = score_frames(state, 1 + 3 * room.width * state.step // right) if reached else []
    histories = _histories(state, frames)
    few = len(state.tasks) <= CURVE_INKS
    return [
        [
            ("  ", ""),
            (
                sparkline(points, right, room, (0, 100)),
                "muted" if number >= len(state.tasks) else curve_ink(number if few else 0),
            ),
        ]
        for number, points in enumerate(histories)
    ]


def accuracy_curves(state: RunState, room: Room) -> Drawing:
    title = f"{metric_name(state)} by step"
    frames = score_frames(state, 2 * room.width)
    curves = _curve_for_each(state, frames) if len(state.tasks) <= CURVE_INKS else _mean_curves(state, frames)
    held_out = known((frame.step, mean_of_known(frame.holdout.values())) for frame in frames)
    curves = [curve for curve in (*curves, Curve("held out", "muted", held_out)) if curve.points]
    lines = chart(curves, room, replace(step_axes(state), least_span=10))
    if not lines:
        return waiting(title, "No scores yet.", room)
    source = "on samples" if state.estimates else "at task ends"
    return Drawing(title, lines, figures=[[(source, "muted")]], notes=legend(curves, room))


def _curve_for_each(state: RunState, frames: Sequence[Frame]) -> list[Curve]:
    named = zip(state.tasks, _histories(state, frames), strict=False)
    return [Curve(shorten(name, 14), curve_ink(task), points) for task, (name, points) in enumerate(named)]


def _mean_curves(state: RunState, frames: Sequence[Frame]) -> list[Curve]:
    def mean_curve(name: str, ink: str, part: Callable[[list[Score], int], list[Score]]) -> Curve:
        return Curve(
            name,
            ink,
            known((frame.step, mean_of_known(part(frame.scores, row_of(frame)))) for frame in frames),
        )

    return [
        mean_curve("earlier tasks", curve_ink(0), lambda scores, task: scores[: max(task, 0)]),
        mean_curve("later tasks", curve_ink(1), lambda scores, task: scores[task + 1 :]),
        mean_curve("first task", curve_ink(2), lambda scores, _: scores[:1]),
    ]
