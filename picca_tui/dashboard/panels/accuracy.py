"""Each task's score: as a table, and as curves over the run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from picca_engine.contract.events import Serving
from picca_engine.contract.metrics import Score, difference, mean_of_known
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import metric_names, task_metrics
from picca_engine.protocols import METRICS
from picca_tui import standings
from picca_tui.drawing import numbers
from picca_tui.drawing.bars import sparkline
from picca_tui.drawing.chart import Axes, Curve, Point, chart, chart_with_legend, place_legend
from picca_tui.drawing.lines import (
    Drawing,
    Line,
    Room,
    apart,
    beside,
    labelled,
    muted,
    shorten,
    waiting,
    width_of,
)
from picca_tui.drawing.numbers import ESTIMATE_KEY, ESTIMATE_MARK, SAMPLE_MARK
from picca_tui.drawing.palette import CURVE_INKS, curve_ink
from picca_tui.drawing.table import Column, table, text_column
from picca_tui.standings import Frame, Standing, by_step, current_task, mean_held_out, score_frames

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
    """Returns a short name for a set's metric, where that is not the metric of the run's tasks."""
    names = metric_names(state)
    if name not in names or names[name] == metric_name(state):
        return ""
    return {METRICS["captions"]: "R@1", METRICS["concepts"]: "pairs"}.get(names[name], "acc")


def table_height(state: RunState) -> int:
    """Returns the lines that the accuracy table needs, with its frame and headings."""
    held_out = len(standings.held_out_names(state))
    return max(3 + len(state.tasks) + held_out + bool(held_out), 5)


def accuracy_table(
    state: RunState, room: Room, *, training: bool = False, chosen: int | None = None
) -> Drawing:
    """Draws each set's scores. `chosen` is the set under the cursor, once the user has moved that."""
    if not state.tasks:
        return waiting(metric_name(state), "Waiting for the engine.", room)
    sets = standings.set_standings(state)
    tasks, held_out = sets[: len(state.tasks)], sets[len(state.tasks) :]
    current = current_task(state) if training else None
    reached = max(standings.last_row(state), current_task(state) or 0)
    names: list[Line] = [
        [("▶" if task == current else " ", "accent"), (name, _name_ink(task, current, reached, len(tasks)))]
        for task, name in enumerate(state.tasks)
    ]
    names += [[(" ", ""), (standing.name, "")] for standing in held_out]
    merged = state.without_head()
    marks = [metric_mark(state, standing.name) for standing in sets]
    columns = [Column("", names), *[text_column("", marks, "muted", "<")] * any(marks)]
    columns += _score_columns(sets, standings.set_standings(merged) if merged else None)
    serving = state.serving(standings.last_row(state))
    refused = {name: numbers.score(share) for name, share in serving.refused_of.items()}
    if any(serving.refused_of.values()):
        columns.append(text_column("refused", (refused.get(each.name, "") for each in sets), "muted", rank=3))
    head, *rows = table(columns, room.width, least=18 - 6 * any(marks) - 6 * bool(merged))
    for index, standing in enumerate(sets):
        if standing.name in state.no_accuracy and standing.name in state.holdout:
            share = labelled("refused", refused.get(standing.name, "not known yet"), "bold")
            rows[index] = apart(names[index], share, width_of(head))
    if (spare := room.width - width_of(head) - 2) >= LEAST_TREND:
        head.append(("  trend", "muted"))
        for row, trend in zip(rows, _trends(state, replace(room, width=spare)), strict=True):
            row += trend
    if chosen is not None and chosen < len(rows):
        rows[chosen] = [(text, "reverse") for text, _ in rows[chosen]]
    if held_out:
        rows.insert(len(tasks), [(" held out", "muted italic")])
    sampled = any(task.sampled for task in tasks)
    estimated = any(task.estimate for task in tasks)
    losses = [
        ("forgot", numbers.loss_of_points(standings.mean_loss(tasks))),
        ("forgot", numbers.loss_of_points(standings.mean_loss(tasks, estimated=True), ESTIMATE_MARK)),
        ("held out", numbers.loss_of_points(standings.mean_loss(held_out))),
    ]
    figures = [[(f"{label} ", "muted"), *lost] for label, lost in losses if lost]
    trained = mean_of_known(task.now for task in tasks[: reached + 1] if not task.estimate)
    if state.step and trained is not None:
        figures.append(
            labelled("measured" if estimated else "trained", numbers.score(trained, SAMPLE_MARK * sampled))
        )
    figures += serving_words(serving)
    sample = "~ on a sample" + " of the test set" * (not merged and not estimated)
    notes = [
        muted(ESTIMATE_KEY, estimated),
        muted(sample, sampled),
        muted("merged: without the head", merged),
    ]
    follow = current if chosen is None else chosen + (chosen >= len(tasks))
    return Drawing(metric_name(state), rows, figures, notes, head=[head], follow=follow)


def serving_words(serving: Serving) -> list[Line]:
    """Writes the calibration error, and the share of known images refused if the model refuses any."""
    figures = {"calibration error": serving.calibration_error}
    figures |= {"refused": serving.refused} if any(serving.refused_of.values()) else {}
    return [labelled(label, numbers.score(value)) for label, value in figures.items() if value is not None]


def _name_ink(task: int, current: int | None, reached: int, count: int) -> str:
    if count <= CURVE_INKS:
        # The names are then the curves' legend, for which a narrow chart has no room.
        return curve_ink(task) + " bold" * (task == current)
    return "bold" if task == current else "muted" if task > reached else ""


def _score_columns(sets: Sequence[Standing], merged: Sequence[Standing] | None) -> list[Column]:
    """Returns the table's figures. `merged` holds the merged model's standings, in a run with a head."""

    def column(title: str, text: Callable[[Standing], str], ink: str = "", rank: int = 0) -> Column:
        # A steady width, or the whole table would shift whenever a ~ comes or goes.
        return text_column(f"{title:>5}", map(text, sets), ink, rank=rank)

    def gain(standing: Standing) -> str:
        change = difference(standing.scored, standing.start)
        return f"{change:+.1f}" if change and abs(change) < 1e4 else ""

    def best(standing: Standing) -> str:
        return "" if standing.best is None else numbers.score(standing.best, standing.mark)

    columns = [
        column("start", lambda standing: numbers.score(standing.start), "muted", rank=2),
        column("scored", lambda standing: numbers.score(standing.scored), "muted", rank=5),
        column("gain", gain, "muted", rank=4),
        column("best", best, rank=3),
    ]
    for title, of_model in [("now", sets)] if merged is None else [("served", sets), ("merged", merged)]:
        scores = [numbers.score(standing.now, standing.mark) for standing in of_model]
        columns.append(text_column(f"{title:>5}", scores, "bold"))
        estimates = [standing.estimate for standing in of_model]
        if any(estimates):
            intervals = [numbers.interval(each.low, each.high) if each else "" for each in estimates]
            columns.append(text_column("interval", intervals, "muted", rank=1))
        losses = [numbers.loss_of_points(standing.lost, standing.loss_mark) for standing in of_model]
        columns.append(Column("forgot", losses))
    return columns


def _history(state: RunState, index: int, frames: Sequence[Frame]) -> list[Point]:
    return by_step(frames, partial(standings.set_score, state, index))


def _trends(state: RunState, room: Room) -> Iterator[Line]:
    # The whole run's width, so that a new estimate changes one cell of a row at most.
    right = max(state.total_steps, state.step, 1)
    is_planned = state.plan and state.plan.steps
    frames = score_frames(state, 1 + 3 * room.width * state.step // right) if is_planned else []
    few = len(state.tasks) <= CURVE_INKS
    estimated = standings.estimated_curves(state, frames)
    for index in range(len(standings.set_names(state))):
        points = estimated[index][0] if index in estimated else _history(state, index, frames)
        ink = "muted" if index >= len(state.tasks) else curve_ink(index if few else 0)
        yield [("  ", ""), (sparkline(points, right, room, (0, 100)), ink)]


def accuracy_curves(state: RunState, room: Room) -> Drawing:
    """Draws the scores by step. With a head, each model has a chart, or in a small room a curve."""
    title = f"{metric_name(state)} by step"
    models = state.by_model()
    axes = replace(standings.step_axes(state), least_span=10)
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
    estimated = any(map(state.unmeasured, score_frames(state, 1)))
    return Drawing(title, lines, figures=[muted(source), muted(ESTIMATE_KEY, estimated)], notes=notes)


def _chart_for_each_model(
    models: dict[str, RunState], room: Room, axes: Axes
) -> tuple[list[Line], list[Line]]:
    curves = {model: _set_curves(state, room) for model, state in models.items()}
    scores = [score for of_model in curves.values() for curve in of_model for _, score in curve.points]
    scores += [
        end for of_model in curves.values() for curve in of_model for _, *ends in curve.spread for end in ends
    ]
    if not scores:
        return [], []
    # One scale, so that the two charts can be compared.
    axes = replace(axes, floor=min(scores), least_span=max(max(scores) - min(scores), axes.least_span))
    notes, below = place_legend(curves["served"], room)
    across = room.width >= 2 * LEAST_CHART.width
    height = room.height - len(below)
    width, height = ((room.width - 2) // 2, height) if across else (room.width, height // 2)
    blocks = [
        [MODEL_HEADINGS[model], *chart(of_model, replace(room, width=width, height=height - 1), axes)]
        for model, of_model in curves.items()
    ]
    return [*(beside(blocks, width) if across else chain(*blocks)), *below], notes


def _model_curves(models: dict[str, RunState], room: Room) -> list[Curve]:
    """Returns each model's means over the measured and the estimated tasks, and one of the held-out sets."""
    frames = {model: score_frames(state, 2 * room.width) for model, state in models.items()}
    means = {model: by_step(frames[model], standings.mean_score) for model in models}
    means["held out, merged"] = by_step(frames["merged"], mean_held_out)
    means |= {
        f"{ESTIMATE_MARK} {model}": _mean_estimates(state, frames[model]) for model, state in models.items()
    }
    return [Curve(name, curve_ink(index), means[name]) for index, name in enumerate(means) if means[name]]


def _mean_estimates(state: RunState, frames: Sequence[Frame]) -> list[Point]:
    return by_step(
        frames, lambda frame: mean_of_known(each.score for each in state.unmeasured(frame).values())
    )


def _set_curves(state: RunState, room: Room) -> list[Curve]:
    """Returns a curve for each of a few tasks, or three means of many, and the held-out sets' mean."""
    frames = score_frames(state, 2 * room.width)

    def mean_curve(name: str, ink: int, part: Callable[[list[Score], int], list[Score]]) -> Curve:
        means = by_step(
            frames, lambda frame: mean_of_known(part(frame.scores, max(standings.row_of(frame), 0)))
        )
        return Curve(name, curve_ink(ink), means)

    if len(state.tasks) <= CURVE_INKS:
        names = [shorten(name, 14) for name in state.tasks]
        curves = [
            Curve(name, curve_ink(task), _history(state, task, frames)) for task, name in enumerate(names)
        ]
        estimated = standings.estimated_curves(state, frames)
        # The intervals of several curves could not be told apart.
        curves += [
            Curve(
                f"{ESTIMATE_MARK} {names[task]}", curve_ink(task), points, spread=band * (len(estimated) == 1)
            )
            for task, (points, band) in estimated.items()
        ]
    else:
        curves = [
            mean_curve("earlier tasks", 0, lambda scores, task: scores[:task]),
            mean_curve("in training", 2, lambda scores, task: scores[task : task + 1]),
            mean_curve("later tasks", 1, lambda scores, task: scores[task + 1 :]),
            Curve(f"{ESTIMATE_MARK} earlier tasks", curve_ink(3), _mean_estimates(state, frames)),
        ]
    curves.append(Curve("held out", "muted", by_step(frames, mean_held_out)))
    return [curve for curve in curves if curve.points]
