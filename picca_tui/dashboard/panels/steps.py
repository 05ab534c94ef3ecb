"""What each step reports: the terms of its loss, its time, and the machine's load."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from picca_engine.contract.metrics import Score
from picca_engine.contract.state import RunState, Series
from picca_tui.drawing.bars import bars, sparkline
from picca_tui.drawing.chart import Curve, chart, legend, round_step
from picca_tui.drawing.lines import (
    Drawing,
    Line,
    Room,
    fit,
    labelled,
    muted,
    shorten,
    tiled,
    waiting,
    width_of,
)
from picca_tui.drawing.numbers import MISSING, compact, percentile, quantity
from picca_tui.standings import known, means, step_axes

LEAST_CHART = Room(24, 4)


class _Plot(NamedTuple):
    name: str
    series: Series
    value: Line
    ink: str
    floor: float | None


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
    # Figures come first, or a small panel would have no room for what the user asked to see.
    plots = [
        _Plot(name, series, _figure(state, name), "curve2", None) for name, series in state.figures.items()
    ]
    plots += [
        _Plot(name, series, _value(newest.losses, name), "curve4" if index else "accent", 0)
        for index, (name, series) in enumerate(state.losses.items())
    ]
    grid = _best_grid(len(plots), room)
    lines = _charts(state, plots, room, *grid) if grid else _sparklines(state, plots, room)
    below = [] if grid else plots[room.height :]
    notes = [
        skipped,
        muted(f"not in the total: {shorten(', '.join(state.figures), 16)}", state.figures),
        *([(f"{plot.name} ", "muted"), *plot.value] for plot in below),
    ]
    return Drawing("Loss", lines, figures=figures, notes=notes)


def no_steps(state: RunState) -> str:
    return "This run took no training steps." if state.status == "finished" else "No training steps yet."


def _best_grid(count: int, room: Room) -> tuple[int, int] | None:
    """Returns the (columns, rows) with the largest charts, or None where they would be too small to read."""

    def size(grid: tuple[int, int]) -> float:
        columns, rows = grid
        return min((room.width + 2) // columns / LEAST_CHART.width, room.height // rows / LEAST_CHART.height)

    best = max(((columns, math.ceil(count / columns)) for columns in range(1, count + 1)), key=size)
    return best if size(best) >= 1 else None


def _value(values: dict[str, Score], name: str) -> Line:
    return [("NaN", "bad")] if values.get(name, 0) is None else [(compact(values.get(name)), "")]


def _figure(state: RunState, name: str) -> Line:
    """Writes a figure's latest value, as a method need not log it at every step."""
    return _value(next((step.figures for step in state.recent_steps[::-1] if name in step.figures), {}), name)


def _charts(state: RunState, plots: list[_Plot], room: Room, columns: int, rows: int) -> list[Line]:
    width, height = (room.width + 2) // columns - 2, room.height // rows
    blocks = []
    for name, series, value, ink, floor in plots:
        axes = replace(step_axes(state), floor=floor, least_span=1e-3)
        curve = Curve(name, ink, means(series))
        plot = chart([curve], replace(room, width=width, height=height - 1), axes, x_axis=height >= 8)
        blocks.append([[(f"{name} ", "bold"), *value], *plot, *[[]] * height][:height])
    return tiled(blocks, columns, width)


def _sparklines(state: RunState, plots: list[_Plot], room: Room) -> list[Line]:
    label = min(max(width_of([(plot.name, "")]) for plot in plots), 12)
    spark = replace(room, width=room.width - label - 9)
    right = step_axes(state).right or 1
    return [
        [
            *fit([(name, "muted")], label),
            *fit(value, 8, ">"),
            (" " + sparkline(means(series), right, spark), ink),
        ]
        for name, series, value, ink, _ in plots
    ]


GAUGES = {
    "gpu_percent": ("GPU load", "%", "curve2"),
    "gpu_memory_gb": ("GPU memory", " GB", "curve3"),
    "gpu_watts": ("GPU power", " W", "curve1"),
    "host_memory_gb": ("Host memory", " GB", "curve4"),
}


@dataclass(frozen=True)
class Pace:
    """The pace of the recent steps, with times in milliseconds."""

    median: Score
    p95: Score
    data_wait: Score
    images_a_second: Score


def pace(state: RunState) -> Pace:
    timed = [step for step in state.recent_steps if step.ms is not None]
    times = [step.ms or 0.0 for step in timed]
    waits = [step.data_ms for step in timed if step.data_ms is not None]
    spent = sum(times) + sum(waits)
    rate = 1000 * sum(step.images for step in timed) / spent if spent > 0 else None
    return Pace(percentile(times, 0.5), percentile(times, 0.95), percentile(waits, 0.5), rate)


def gauges_of(state: RunState) -> list[str]:
    """Returns the gauges that this run's device reports."""
    return [name for name in GAUGES if any(getattr(system, name) is not None for system in state.systems)]


def _reading(state: RunState, gauge: str) -> str:
    value = getattr(state.systems[-1], gauge) if state.systems else None
    if value is not None and gauge == "gpu_percent":
        return f"{compact(round(value))}%"
    total = state.systems[-1].gpu_memory_total_gb if value is not None and gauge == "gpu_memory_gb" else None
    return f"{quantity(value, '')}/{compact(round(total))} GB" if total else quantity(value, GAUGES[gauge][1])


def _usual_ceiling(series: Series) -> float | None:
    usual = percentile([bucket.mean for bucket in series.buckets], 0.9)
    return round_step(1.5 * usual) if usual and usual < 1e30 else None


def step_time(state: RunState, room: Room) -> Drawing:
    if not state.step_ms.buckets:
        return waiting("Step", no_steps(state), room)
    now = pace(state)
    curves = [
        Curve("step", "accent", means(state.step_ms)),
        Curve("data wait", "curve1", means(state.data_ms)),
    ]
    ceilings = [_usual_ceiling(series) or 0.0 for series in (state.step_ms, state.data_ms)]
    axes = replace(step_axes(state), floor=0, ceiling=max(ceilings) or None)
    figures: list[Line] = [
        [(quantity(now.median, " ms"), "")],
        labelled("p95", quantity(now.p95, "")),
        labelled("data", quantity(now.data_wait, "")),
        labelled("img/s", compact(now.images_a_second)),
    ]
    # The data wait's comes first, since the title says what the other curve is.
    notes = legend(curves, room)[::-1]
    if "gpu_percent" in gauges_of(state):
        load = labelled("GPU", f"{_reading(state, 'gpu_percent')} {_reading(state, 'gpu_memory_gb')}")
        notes = [load, *notes]
    return Drawing("Step", chart(curves, room, axes), figures=figures, notes=notes)


def step_spread(state: RunState, room: Room) -> Drawing:
    """Draws a histogram of step times, whose last bar holds all that are slower."""
    title = "Recent steps by time"
    times = [step.ms for step in state.recent_steps if step.ms is not None and 0 <= step.ms < 1e30]
    if not times:
        return waiting(title, no_steps(state), room)
    slow = percentile(times, 0.98) or 0.0
    count = max(min((room.width - 4) // 2, 40), 2)
    size = round_step(max(slow - min(times), 0.01) / (count - 1))
    low = min(times) // size
    tally = Counter(min(int(time // size - low), count - 1) for time in times)
    counts: list[Score] = [tally[index] for index in range(max(tally) + 1)]
    ends = (quantity(low * size, " ms"), quantity((low + len(counts)) * size, " ms"))
    lines = bars(counts, room, (0, round_step(max(tally.values()))), "accent", ends=ends)
    return Drawing(title, lines, figures=[labelled("last", str(len(times)))])


def gauge(state: RunState, room: Room, name: str) -> Drawing:
    title, _, ink = GAUGES[name]
    curve = Curve(title, ink, known((system.step, getattr(system, name)) for system in state.systems))
    memory = state.systems[-1].gpu_memory_total_gb if state.systems else None
    full = {"gpu_percent": 100.0, "gpu_memory_gb": memory}.get(name)
    lines = chart([curve], room, replace(step_axes(state), floor=0, least_span=full or 1.0))
    if not lines:
        return waiting(title, "Not measured yet.", room)
    return Drawing(title, lines, figures=[[(_reading(state, name), "")]])


def speed_figures(state: RunState, room: Room) -> Drawing:
    now = pace(state)
    readings = {
        "median step": quantity(now.median, " ms"),
        "p95": quantity(now.p95, " ms"),
        "data wait": quantity(now.data_wait, " ms"),
        "images/s": quantity(now.images_a_second, ""),
        **{GAUGES[name][0]: _reading(state, name) for name in gauges_of(state)},
    }
    if room.width >= 130:
        readings["skipped steps"] = str(state.skipped_steps)
        readings["last saved"] = f"step {state.saved.step}" if state.saved else MISSING
    columns = len(readings) if room.height < 4 else (len(readings) + 1) // 2
    blocks: list[list[Line]] = [[[(label, "muted")], [(value, "bold")]] for label, value in readings.items()]
    lines = tiled(blocks, columns, (room.width + 2) // columns - 2)
    device = labelled("on", state.plan.device) if state.plan else []
    return Drawing("Speed", lines, [device, labelled("over the last", f"{len(state.recent_steps)} steps")])
