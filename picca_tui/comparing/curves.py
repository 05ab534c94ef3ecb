"""The curves that runs are compared on, and their mean and range over seeds."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from picca_engine.contract.metrics import forgetting, mean_of_known
from picca_engine.contract.state import RunState
from picca_tui.drawing.chart import Point
from picca_tui.panels.accuracy import score_frames
from picca_tui.panels.timeline import known, means
from picca_tui.standings import losses_on_samples

MOST_POINTS = 200


@dataclass(frozen=True)
class Quantity:
    title: str
    points: Callable[[RunState], list[Point]]
    floor: float | None = None
    unit: str = ""


def _all_tasks(state: RunState) -> list[Point]:
    return known((frame.step, mean_of_known(frame.scores)) for frame in score_frames(state, MOST_POINTS))


def _first_task(state: RunState) -> list[Point]:
    return known((frame.step, mean_of_known(frame.scores[:1])) for frame in score_frames(state, MOST_POINTS))


def _held_out(state: RunState) -> list[Point]:
    frames = score_frames(state, MOST_POINTS)
    return known((frame.step, mean_of_known(frame.holdout.values())) for frame in frames)


def _forgetting(state: RunState) -> list[Point]:
    if not state.estimates:
        rows = sorted(state.evaluations)
        return known((state.evaluations[row].step, forgetting(state.matrix()[: row + 1])) for row in rows)
    return known((estimate.step, lost) for estimate, lost, _ in losses_on_samples(state))


def _drift(state: RunState) -> list[Point]:
    return known((one.step, mean_of_known([*one.image_angles, *one.text_angles])) for one in state.drifts)


def _task_loss(state: RunState) -> list[Point]:
    return means(state.losses["task"]) if "task" in state.losses else []


QUANTITIES = (
    Quantity("Mean of all tasks", _all_tasks),
    Quantity("Forgetting", _forgetting, floor=0),
    Quantity("Held out", _held_out),
    Quantity("Subspace drift", _drift, floor=0, unit="°"),
    Quantity("First task", _first_task),
    Quantity("Task loss", _task_loss, floor=0),
)


def over_seeds(curves: Sequence[list[Point]]) -> tuple[list[Point], list[tuple[float, float, float]]]:
    """The mean, and (step, lowest, highest). Seeds are measured at different steps, so each is
    interpolated, and only over the steps that all have reached: else the mean would jump where one ends.
    """
    curves = [curve for curve in curves if curve]
    if len(curves) < 2:
        return (curves[0] if curves else []), []
    first, last = max(curve[0][0] for curve in curves), min(curve[-1][0] for curve in curves)
    if first > last:
        return [], []
    steps = sorted({first + (last - first) * part / MOST_POINTS for part in range(MOST_POINTS + 1)})
    columns = [(step, [_value_at(curve, step) for curve in curves]) for step in steps]
    return [(step, fmean(ys)) for step, ys in columns], [(step, min(ys), max(ys)) for step, ys in columns]


def _value_at(curve: list[Point], step: float) -> float:
    after = min(bisect_left(curve, (step,)), len(curve) - 1)
    (x0, y0), (x1, y1) = curve[max(after - 1, 0)], curve[after]
    return y1 if x0 == x1 else y0 + (y1 - y0) * (step - x0) / (x1 - x0)
