"""Each task's score: as a table, and as curves over the run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, chain

from picca_engine.contract.metrics import Score, difference, mean_of_known
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import metric_names, task_metrics
from picca_engine.protocols import METRICS
from picca_tui.drawing import numbers
from picca_tui.drawing.bars import sparkline
from picca_tui.drawing.chart import Axes, Curve, Point, chart, chart_with_legend, place_legend
from picca_tui.drawing.lines import (
    Column,
    Drawing,
    Line,
    Room,
    beside,
    labelled,
    shorten,
    table,
    waiting,
    width_of,
)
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
    set_standings,
    step_axes,
    task_standings,
)

LEAST_TREND = 10
LEAST_CHART = Room(32, 8)
MODEL_HEADINGS: dict[str, Line] = {
    "served": [("served", "bold"), (" with the head", "muted")],
    "merged": [("merged", "bold"), (" without it", "muted")],
}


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
    merged = state.without_head()
    first, *others = _columns(names, [*tasks, *held_out], set_standings(merged) if merged else None)
    marks = [[(metric_mark(state, one.name), "muted")] for one in (*tasks, *held_out)]
    marked = [Column("", marks, "<")] * any(mark[0][0] for mark in marks)
    head, *rows = table([first, *marked, *others], room.width, least=18 - 6 * len(marked) - 6 * bool(merged))
    if (spare := room.width - width_of(head) - 2) >= LEAST_TREND:
        head.append(("  trend", "muted"))
        for row, trend in zip(rows, _trends(state, replace(room, width=spare)), strict=True):
            row += trend
    if chosen is not None and chosen < len(rows):
        rows[chosen] = [(text, "reverse") for text, _ in rows[chosen]]
    if held_out:
        rows.insert(len(tasks), [(" held out", "muted italic")])
    estimated = any(one.estimated for one in tasks)
    figures = [
        [(f"{label} ", "muted"), *lost]
        for label, standings in (("forgot", tasks), ("held out", held_out))
        if (lost := numbers.loss_of_points(mean_of_known(standing.lost for standing in standings)))
    ]
    if state.step and (trained := mean_of_known(task.now for task in tasks[: reached + 1])) is not None:
        figures.append(labelled("trained", numbers.score(trained, estimated)))
    return Drawing(
        metric_name(state),
        rows,
        figures=figures,
        notes=[
            [("~ on a sample" + " of the test set" * (not merged), "muted")] * estimated,
            [("merged: without the head", "muted")] * bool(merged),
        ],
        head=[head],
        follow=current if chosen is None else chosen + (chosen >= len(tasks)),
    )


def _name_ink(task: int, current: int | None, reached: int, count: int) -> str:
    if count <= CURVE_INKS:
        # The names are then the curves' legend, for which a narrow chart has no room.
        return curve_ink(task) + " bold" * (task == current)
    return "bold" if task == current else "muted" if task > reached else ""


def _columns(
    names: list[Line], standings: Sequence[Standing], merged: Sequence[Standing] | None
) -> list[Column]:
    """`merged` are the standings of the model without its head, if it has one."""

    def column(title: str, text: Callable[[Standing], str], ink: str = "", rank: int = 0) -> Column:
        # A steady width, or the whole table would shift whenever a ~ comes or goes.
        return Column(f"{title:>5}", [[(text(one), ink)] for one in standings], rank=rank)

    def gain(one: Standing) -> str:
        change = difference(one.scored, one.start)
        return f"{change:+.1f}" if change and abs(change) < 1e4 else ""

    def newest(title: str, of_model: Sequence[Standing]) -> list[Column]:
        return [
            Column(f"{title:>5}", [[(numbers.score(one.now, one.estimated), "bold")] for one in of_model]),
            Column("forgot", [numbers.loss_of_points(one.lost) for one in of_model]),
        ]

    return [
        Column("", names),
        column("start", lambda one: numbers.score(one.start), "muted", rank=1),
        column("scored", lambda one: numbers.score(one.scored), "muted", rank=4),
        column("gain", gain, "muted", rank=3),
        column(
            "best", lambda one: "" if one.best is None else numbers.score(one.best, one.estimated), rank=2
        ),
        *(
            newest("now", standings)
            if merged is None
            else newest("served", standings) + newest("merged", merged)
        ),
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
    """With a head, a chart for the served and one for the merged model, or both means in a small room."""
    title, models = f"{metric_name(state)} by step", state.by_model()
    axes = replace(step_axes(state), least_span=10)
    if len(models) == 1:
        lines, notes = chart_with_legend(_set_curves(state, room), room, axes)
    elif room.width >= 2 * LEAST_CHART.width or room.height >= 2 * LEAST_CHART.height:
        lines, notes = _chart_for_each_model(models, room, axes)
    else:
        title = f"Mean {title[0].lower()}{title[1:]}"
        lines, notes = chart_with_legend(_model_curves(models, room), room, axes)
    if not lines:
        return waiting(title, "No scores yet.", room)
    source = "on samples" if state.estimates else "at task ends"
    return Drawing(title, lines, figures=[[(source, "muted")]], notes=notes)


def _chart_for_each_model(
    models: dict[str, RunState], room: Room, axes: Axes
) -> tuple[list[Line], list[Line]]:
    curves = {model: _set_curves(state, room) for model, state in models.items()}
    scores = [score for of_model in curves.values() for curve in of_model for _, score in curve.points]
    if not scores:
        return [], []
    # One scale, so that the two charts can be compared.
    axes = replace(axes, floor=min(scores), least_span=max(max(scores) - min(scores), axes.least_span))
    notes, below = place_legend(curves["served"], room)
    across, height = room.width >= 2 * LEAST_CHART.width, room.height - len(below)
    width, height = ((room.width - 2) // 2, height) if across else (room.width, height // 2)
    blocks = [
        [MODEL_HEADINGS[model], *chart(of_model, replace(room, width=width, height=height - 1), axes)]
        for model, of_model in curves.items()
    ]
    return [*(beside(blocks, width) if across else chain(*blocks)), *below], notes


def _model_curves(models: dict[str, RunState], room: Room) -> list[Curve]:
    """Each model's mean over all tasks, and the merged model's over the held-out sets."""
    frames = {model: score_frames(state, 2 * room.width) for model, state in models.items()}
    curves = [
        Curve(
            model,
            curve_ink(number),
            known((frame.step, mean_of_known(frame.scores)) for frame in frames[model]),
        )
        for number, model in enumerate(models)
    ]
    curves.append(Curve("held out, merged", curve_ink(2), _held_out_means(frames["merged"])))
    return [curve for curve in curves if curve.points]


def _set_curves(state: RunState, room: Room) -> list[Curve]:
    frames = score_frames(state, 2 * room.width)
    curves = _curve_for_each(state, frames) if len(state.tasks) <= CURVE_INKS else _mean_curves(state, frames)
    return [curve for curve in (*curves, Curve("held out", "muted", _held_out_means(frames))) if curve.points]


def _held_out_means(frames: Sequence[Frame]) -> list[Point]:
    return known((frame.step, mean_of_known(frame.holdout.values())) for frame in frames)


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
        mean_curve("in training", curve_ink(2), lambda scores, task: [at(scores, max(task, 0))]),
        mean_curve("later tasks", curve_ink(1), lambda scores, task: scores[max(task, 0) + 1 :]),
    ]
