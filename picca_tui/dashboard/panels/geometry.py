"""The probe's and the certificate's spectra and angles, what drift has cost, and how well estimates hold."""

import math
import statistics
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from picca_engine.contract.events import EstimatedScore, Movement
from picca_engine.contract.metrics import Score, difference, mean_of_known
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import drift_figures
from picca_tui import standings
from picca_tui.drawing.bars import bars, fits_pairs
from picca_tui.drawing.chart import Axes, Curve, chart_with_legend, legend, signed_bars
from picca_tui.drawing.lines import Drawing, Line, Room, labelled, muted, waiting
from picca_tui.drawing.numbers import compact, quantity, score
from picca_tui.drawing.palette import curve_ink
from picca_tui.drawing.table import table, text_column
from picca_tui.standings import by_step, known

Tower = Literal["image", "text"]
Source = Literal["probe", "certificate"]
TOWER_INKS: dict[Tower, str] = {"image": "curve0", "text": "curve3"}
LEAST_VISIBLE_CHANGE = 0.005
LEAST_SCATTER_HEIGHT = 5
LORA_DRIFT_HELD_OUT = {"image_angle": 41, "text_angle": 22, "spectral": 0.46}
LORA_DRIFT_ON_TASKS = {"image_angle": 50, "text_angle": 41, "spectral": 0.94}
"""The drift at which `lora` ends on CLIP, by docs/results.md. It shows the reader what is much."""


def _lora_drift(state: RunState) -> dict[str, float]:
    """Returns LoRA's drift on this run's kind of probe. One of the tasks also moves by what they teach."""
    return LORA_DRIFT_HELD_OUT if standings.held_out_names(state) else LORA_DRIFT_ON_TASKS


def movement_of(state: RunState, source: Source) -> Movement | None:
    if not state.drifts:
        return None
    return state.drifts[-1] if source == "probe" else state.drifts[-1].certificate


def _angles(movement: Movement, tower: Tower) -> list[Score]:
    return movement.image_angles if tower == "image" else movement.text_angles


def _not_measured(title: str, state: RunState, room: Room) -> Drawing:
    never = not state.drifts and (state.step > 0 or state.status == "finished")
    reason = "This run has no probe: see monitor.enabled." if never else "Not measured yet."
    return waiting(title, reason, room)


def _left_out(values: list[Score]) -> Line:
    return [(f"{values.count(None)} not finite", "warn")] if None in values else []


def _for_scale(figure: str, room: Room) -> Line:
    return [(f"lora {'on CLIP reaches' if room.width >= 50 else 'reaches'} {figure}", "muted")]


def spectrum(state: RunState, room: Room, source: Source = "probe") -> Drawing:
    """Draws the canonical correlations now, against the base model's or the certificate's own."""
    title = "Probe's spectrum" if source == "probe" else "Certificate's spectrum"
    title = title if room.width > len(title) else source.capitalize()
    if (movement := movement_of(state, source)) is None:
        return _not_measured(title, state, room)
    now, start = movement.spectrum, movement.start_spectrum
    both = [value for value in (*now, *start) if value is not None] or [0.0]
    top = next((top for top in (0.1, 0.2, 0.4, 0.6, 0.8) if max(both) <= top), 1.0)
    # A probe of few classes has only high correlations, whose changes would not show on an axis from 0.
    bottom = next((bottom for bottom in (0.8, 0.6, 0.4) if min(both) >= bottom + 0.03), 0.0)
    if fits_pairs(len(now), room):
        marks: list[Line] = [[(":", "muted") if room.ascii else ("█" if room.colour else "░", "faint")]]
    else:
        marks = [[("─", "warn")], [("+" if room.ascii else "▓", "good"), (" gained", "muted")]]
    marks[0].append((" base model" if source == "probe" else " as issued", "muted"))
    lines = bars(now, room, (bottom, top), "accent", against=start, caption=_short)
    return Drawing(title, lines, notes=[_left_out(now), [("█", "accent"), (" now", "muted")], *marks])


def _short(correlation: float) -> str:
    return f"{correlation:.2f}".removeprefix("0")


def spectrum_change(state: RunState, room: Room, source: Source = "probe") -> Drawing:
    """Draws the spectrum's change, which in a protected model is less than the spectrum's bars show."""
    title = "Change in spectrum" if room.width >= 33 else "Change"
    if (movement := movement_of(state, source)) is None:
        return _not_measured(title, state, room)
    changes = list(map(difference, movement.spectrum, movement.start_spectrum))
    scale = [_for_scale(compact(_lora_drift(state)["spectral"]), room)] if source == "probe" else []
    lines = signed_bars(changes, room, "accent", LEAST_VISIBLE_CHANGE)
    moved = labelled("moved", compact(round(drift_figures(movement)["spectral"] or 0.0, 3)))
    return Drawing(title, lines, [moved], [_left_out(changes), *scale])


def principal_angles(state: RunState, room: Room, source: Source = "probe") -> Drawing:
    title = "Principal angles" if room.width >= 46 else "Angles"
    if (movement := movement_of(state, source)) is None:
        return _not_measured(title, state, room)
    curves = [
        Curve(tower, ink, known(enumerate(_angles(movement, tower), 1))) for tower, ink in TOWER_INKS.items()
    ]
    axes = Axes(left=1, right=max(len(movement.image_angles), 2), floor=0, least_span=1, unit="°")
    lines, notes = chart_with_legend(curves, room, axes)
    origin = "from the base model's subspace" if source == "probe" else "from the certificate's subspace"
    notes += [_left_out([*movement.image_angles, *movement.text_angles]), muted(origin)]
    return Drawing(title, lines, _mean_angles(movement, room), notes)


def _mean_angles(movement: Movement, room: Room) -> list[Line]:
    unit = " deg" if room.ascii else "°"
    return [
        labelled(tower, quantity(mean_of_known(_angles(movement, tower)), unit), ink)
        for tower, ink in TOWER_INKS.items()
    ]


def subspace_drift(state: RunState, room: Room) -> Drawing:
    title = "Subspace drift" if room.width >= 46 else "Drift"
    if not state.drifts:
        return _not_measured(title, state, room)
    frames = standings.thinned(state.drifts, 2 * room.width)
    curves = [
        Curve(tower, ink, known((drift.step, mean_of_known(_angles(drift, tower))) for drift in frames))
        for tower, ink in TOWER_INKS.items()
    ]
    lines, notes = chart_with_legend(
        curves, room, replace(standings.step_axes(state), floor=0, least_span=1, unit="°")
    )
    unit = "" if room.ascii else "°"
    lora = _lora_drift(state)
    scale = f"{lora['image_angle']}{unit}" + f" and {lora['text_angle']}{unit}" * (room.width >= 42)
    notes += [_for_scale(scale, room), muted("mean principal angle")]
    return Drawing(title, lines, _mean_angles(frames[-1], room), notes)


def drift_against_loss(state: RunState, room: Room) -> Drawing:
    """Draws the points lost against the drift, for the merged model, as a head does not drift."""
    title = "Points lost by drift" if room.width >= 42 else "Lost by drift"
    if not state.drifts:
        return _not_measured(title, state, room)
    merged = state.without_head()
    angles = dict(by_step(state.drifts, standings.mean_angle))
    losses = [
        (angles.get(estimate.step), *lost) for estimate, *lost in standings.losses_on_samples(merged or state)
    ]
    curves = [
        Curve(name, ink, known((row[0], row[column]) for row in losses if row[0] is not None), joined=False)
        for column, name, ink in ((1, "earlier tasks", "curve1"), (2, "held out", "curve4"))
    ]
    curves = [curve for curve in curves if curve.points]
    lines, notes = chart_with_legend(curves, room, Axes(floor=0, least_span=1, whole_x=False))
    if not lines:
        return waiting(title, "No earlier task or held-out set has been scored yet.", room)
    figures = [
        _correlation(curve, entry[0]) for curve, entry in zip(curves, legend(curves, room), strict=True)
    ]
    notes += [muted("merged model", merged), muted("across: mean angle, degrees")]
    return Drawing(title, lines, figures, notes)


def _correlation(curve: Curve, mark: tuple[str, str]) -> Line:
    """Writes a curve's correlation after its mark in the legend, so that it needs no colour."""
    with suppress(statistics.StatisticsError, ValueError):
        if len(curve.points) > 2:
            correlation = statistics.correlation(*zip(*curve.points, strict=True))
            return [mark, *labelled(" r", f"{correlation:z.2f}", curve.ink)]
    return []


class Check(NamedTuple):
    """A score that was both estimated and measured, with the score that its estimates began at."""

    start: float
    estimate: EstimatedScore
    measured: float


def checks_of(state: RunState) -> list[Check]:
    """Returns the cells that test an estimate. A task's first estimate is a measurement, so it is none."""
    starts: dict[int, float] = {}
    checks = []
    for row in sorted(state.evaluations):
        for task, (estimate, measured) in enumerate(
            zip(state.estimated_row(row), state.row(row), strict=True)
        ):
            if estimate and task not in starts:
                starts[task] = estimate.score
            elif estimate and measured is not None:
                checks.append(Check(starts[task], estimate, measured))
    return checks


def estimate_against_measurement(state: RunState, room: Room) -> Drawing:
    title = "Estimate against measurement" if room.width >= 30 else "Estimate vs measured"
    models = {
        model or "model": checks for model, view in state.by_model().items() if (checks := checks_of(view))
    }
    if not models:
        return waiting(title, "No earlier task has been measured again yet.", room)
    errors, inside = [], []
    for checks in models.values():
        errors.append(score(statistics.fmean(abs(check.estimate.score - check.measured) for check in checks)))
        # An interval's ends are stored with two decimals.
        held = sum(estimate.low <= round(measured, 2) <= estimate.high for _, estimate, measured in checks)
        inside.append(f"{held}/{len(checks)}")
    headings = ("mean error", "intervals that hold") if room.width >= 40 else ("error", "inside")
    columns = [text_column("", models), *map(text_column, headings, (errors, inside))]
    lines = table(columns, room.width, least=6)
    room = replace(room, height=room.height - len(lines))
    if room.height < LEAST_SCATTER_HEIGHT:
        return Drawing(title, lines, notes=[muted("zoom in for a plot")])
    curves = [
        Curve(
            model,
            curve_ink(index),
            [(start - measured, start - estimate.score) for start, estimate, measured in checks],
            joined=False,
            spread=[
                (start - measured, start - each.high, start - each.low) for start, each, measured in checks
            ],
        )
        for index, (model, checks) in enumerate(models.items())
    ]
    losses = [0.0, 1.0, *(lost for curve in curves for lost, _ in curve.points)]
    least, most = math.floor(min(losses)), math.ceil(max(losses))
    diagonal = Curve("exact", "muted", [(least, least), (most, most)])
    plot, notes = chart_with_legend([diagonal, *curves], room, Axes(left=least, right=most))
    return Drawing(title, [*lines, *plot], [muted("points lost")], [*notes, muted("across: measured")])
