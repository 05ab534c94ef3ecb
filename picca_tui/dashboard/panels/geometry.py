"""The probe's canonical spectrum and principal angles, and what their drift has cost."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from picca_engine.contract.events import Drift
from picca_engine.contract.metrics import Score, mean_of_known
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import drift_figures
from picca_tui.drawing.bars import bars, fits_pairs
from picca_tui.drawing.chart import Axes, Curve, Point, chart, legend
from picca_tui.drawing.lines import Drawing, Line, Room, labelled, waiting
from picca_tui.drawing.numbers import compact, quantity, score
from picca_tui.standings import known, losses_on_samples, step_axes

Tower = Literal["image", "text"]
TOWER_INKS: dict[Tower, str] = {"image": "curve0", "text": "curve3"}
ANGLE_SCALES = (1, 2, 5, 10, 20, 30, 60, 90)


def _angles(drift: Drift, tower: Tower) -> list[Score]:
    return drift.image_angles if tower == "image" else drift.text_angles


def _no_probe(title: str, state: RunState, room: Room) -> Drawing:
    never = state.step > 0 or state.status == "finished"
    return waiting(
        title, "This run has no probe: see monitor.enabled." if never else "Not measured yet.", room
    )


def _degrees(angle: Score, room: Room) -> str:
    return quantity(angle, " deg" if room.ascii else "°")


def _left_out(values: list[Score]) -> Line:
    return [(f"{values.count(None)} not finite", "warn")] if None in values else []


def spectrum(state: RunState, room: Room) -> Drawing:
    title = "Canonical spectrum"
    if not state.drifts:
        return _no_probe(title, state, room)
    drift = state.drifts[-1]
    both = [value for value in (*drift.spectrum, *drift.start_spectrum) if value is not None] or [0.0]
    top = next((top for top in (0.1, 0.2, 0.4, 0.6, 0.8) if max(both) <= top), 1.0)
    # A probe of few classes has only high correlations, whose changes would not show on an axis from 0.
    bottom = next((bottom for bottom in (0.8, 0.6, 0.4) if min(both) >= bottom + 0.03), 0.0)
    if fits_pairs(len(drift.spectrum), room):
        start: list[Line] = [[(":", "muted") if room.ascii else ("█" if room.colour else "░", "faint")]]
    else:
        start = [[("─", "warn")], [("+" if room.ascii else "▓", "good"), (" gained", "muted")]]
    start[0].append((" at the start", "muted"))
    return Drawing(
        title,
        bars(drift.spectrum, room, (bottom, top), "accent", against=drift.start_spectrum, caption=_short),
        figures=[labelled("moved", compact(round(drift_figures(drift)["spectral"] or 0.0, 3)))],
        notes=[_left_out(drift.spectrum), [("█", "accent"), (" now", "muted")], *start],
    )


def _short(correlation: float) -> str:
    return f"{correlation:.2f}".removeprefix("0")


def principal_angles(state: RunState, room: Room, tower: Tower) -> Drawing:
    title = f"{tower.capitalize()} angles"
    if not state.drifts:
        return _no_probe(title, state, room)
    drift = state.drifts[-1]
    angles = _angles(drift, tower)
    # One scale for both towers, so that their bars can be compared.
    peak = max((angle or 0.0 for angle in (*drift.image_angles, *drift.text_angles)), default=0.0)
    top = next((top for top in ANGLE_SCALES if peak <= top), 90)
    largest = max((angle for angle in angles if angle is not None), default=None)
    return Drawing(
        title,
        bars(angles, room, (0, top), TOWER_INKS[tower], unit="°", caption=score),
        figures=[
            labelled("mean", _degrees(mean_of_known(angles), room)),
            labelled("max", _degrees(largest, room)),
        ],
        notes=[_left_out(angles), [("from the untrained subspace", "muted")]],
    )


def subspace_drift(state: RunState, room: Room) -> Drawing:
    title = "Subspace drift"
    if not state.drifts:
        return _no_probe(title, state, room)
    frames = [*state.drifts[: -1 : len(state.drifts) // max(2 * room.width, 1) + 1], state.drifts[-1]]
    curves = [
        Curve(tower, ink, known((drift.step, mean_of_known(_angles(drift, tower))) for drift in frames))
        for tower, ink in TOWER_INKS.items()
    ]
    figures = [
        labelled(tower, _degrees(mean_of_known(_angles(frames[-1], tower)), room), ink)
        for tower, ink in TOWER_INKS.items()
    ]
    return Drawing(
        title if room.width >= 46 else "Drift",
        chart(curves, room, replace(step_axes(state), floor=0, least_span=1, unit="°")),
        figures=figures,
        notes=[*legend(curves, room), [("mean principal angle", "muted")]],
    )


def drift_against_loss(state: RunState, room: Room) -> Drawing:
    title = "Points lost by drift"
    if not state.drifts:
        return _no_probe(title, state, room)
    angles = {drift.step: mean_of_known([*drift.image_angles, *drift.text_angles]) for drift in state.drifts}
    losses = [(angles.get(estimate.step), *lost) for estimate, *lost in losses_on_samples(state)]
    curves = [
        Curve(name, ink, known((row[0], row[column]) for row in losses if row[0] is not None), joined=False)
        for column, name, ink in ((1, "earlier tasks", "curve1"), (2, "held out", "curve4"))
    ]
    curves = [curve for curve in curves if curve.points]
    lines = chart(curves, room, Axes(floor=0, least_span=1, whole_x=False))
    if not lines:
        return waiting(title, "No earlier task or held-out set has been scored yet.", room)
    return Drawing(
        title,
        lines,
        figures=[_correlation(curve.points, curve.ink) for curve in curves],
        notes=[*legend(curves, room), [("across: mean angle, degrees", "muted")]],
    )


def _correlation(points: Sequence[Point], ink: str) -> Line:
    with suppress(statistics.StatisticsError, ValueError):
        if len(points) > 2:
            return labelled("r", f"{statistics.correlation(*zip(*points, strict=True)):z.2f}", ink)
    return []
