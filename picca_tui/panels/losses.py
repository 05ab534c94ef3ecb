"""Each term of the loss, on a scale of its own: they differ by orders of magnitude."""

import math
from dataclasses import replace

from picca_engine.contract.state import RunState
from picca_tui.drawing.bars import sparkline
from picca_tui.drawing.chart import Curve, chart
from picca_tui.drawing.lines import Drawing, Line, Room, beside, fit, labelled, waiting, width_of
from picca_tui.drawing.numbers import compact
from picca_tui.panels.timeline import means, step_axes

LEAST_CHART = Room(24, 4)


def losses(state: RunState, room: Room) -> Drawing:
    if not state.losses or not state.recent_steps:
        return waiting("Loss", no_steps(state), room)
    newest = state.recent_steps[-1]
    terms = list(newest.losses.values())
    total = "not finite" if None in terms else compact(sum(term or 0.0 for term in terms))
    figures = [labelled("total", total, "bad" if None in terms else "")]
    if newest.learning_rate is not None:
        figures.append(labelled("lr", compact(newest.learning_rate)))
    skipped = [(f"{state.skipped_steps} skipped as not finite", "warn")] if state.skipped_steps else []
    grid = _best_grid(len(state.losses), room)
    lines = _charts(state, room, *grid) if grid else _sparklines(state, room)
    below = [] if grid else list(state.losses)[room.height :]
    notes = [skipped, *([(f"{name} ", "muted"), *_value(state, name)] for name in below)]
    return Drawing("Loss", lines, figures=figures, notes=notes)


def no_steps(state: RunState) -> str:
    return "This run took no training steps." if state.status == "finished" else "No training steps yet."


def _best_grid(count: int, room: Room) -> tuple[int, int] | None:
    """(columns, rows) with the largest charts, or None where they would be too small to read."""
    grids = [(columns, math.ceil(count / columns)) for columns in range(1, count + 1)]
    size = {
        (columns, rows): min(
            (room.width + 2) // columns / LEAST_CHART.width, room.height // rows / LEAST_CHART.height
        )
        for columns, rows in grids
    }
    best = max(size, key=lambda grid: size[grid])
    return best if size[best] >= 1 else None


def _value(state: RunState, name: str) -> Line:
    newest = state.recent_steps[-1].losses
    return [("NaN", "bad")] if newest.get(name, 0) is None else [(compact(newest.get(name)), "")]


def _ink(state: RunState, name: str) -> str:
    return "accent" if name == next(iter(state.losses)) else "curve4"


def _charts(state: RunState, room: Room, columns: int, rows: int) -> list[Line]:
    width, height = (room.width + 2) // columns - 2, room.height // rows
    axes = replace(step_axes(state), floor=0, least_span=1e-3)
    blocks = []
    for name, series in state.losses.items():
        curve = Curve(name, _ink(state, name), means(series))
        plot = chart([curve], replace(room, width=width, height=height - 1), axes, x_axis=height >= 8)
        blocks.append([[(f"{name} ", "bold"), *_value(state, name)], *plot, *[[]] * height][:height])
    return [line for row in range(rows) for line in beside(blocks[row * columns :][:columns], width)]


def _sparklines(state: RunState, room: Room) -> list[Line]:
    label = min(max(width_of([(name, "")]) for name in state.losses), 12)
    spark = replace(room, width=room.width - label - 9)
    right = step_axes(state).right or 1
    return [
        [
            *fit([(name, "muted")], label),
            *fit(_value(state, name), 8, ">"),
            (" " + sparkline(means(series), right, spark), _ink(state, name)),
        ]
        for name, series in state.losses.items()
    ]
