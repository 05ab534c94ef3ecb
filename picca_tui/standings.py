"""Where each task stands and the curves that led there, for the dashboard and for reports."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import TypeVar

from picca_engine.contract import events, metrics
from picca_engine.contract.metrics import Score, difference, forgetting, mean_of_known
from picca_engine.contract.state import RunState, Series
from picca_tui.drawing.chart import Axes, Point, round_step
from picca_tui.drawing.numbers import ESTIMATE_MARK, SAMPLE_MARK

Frame = events.Estimate | events.Evaluation
Band = list[tuple[float, float, float]]
Timed = TypeVar("Timed", bound=Frame | events.Drift | events.System)


@dataclass(frozen=True)
class Standing:
    name: str
    start: Score
    best: Score
    now: Score
    lost: Score
    sampled: bool
    """Whether `best`, `now` and `lost` are on the live sample. All or none are, so that they add up."""
    scored: Score
    """The newest score on the whole test set."""
    estimate: events.EstimatedScore | None = None
    """Set if the three are estimated with no image instead. They then enter no mean with measured ones."""

    @property
    def mark(self) -> str:
        return ESTIMATE_MARK if self.estimate else SAMPLE_MARK * self.sampled

    @property
    def loss_mark(self) -> str:
        return ESTIMATE_MARK if self.estimate else ""


def at(scores: Sequence[Score], task: int) -> Score:
    return scores[task] if 0 <= task < len(scores) else None


def row_of(frame: Frame) -> int:
    """Returns the task that a frame was taken during or after."""
    return frame.task if isinstance(frame, events.Estimate) else frame.row


def held_out_names(state: RunState) -> list[str]:
    return state.start.holdout if state.start else []


def set_names(state: RunState) -> list[str]:
    """Returns the tasks and then the held-out sets. A set's index counts among these."""
    return [*state.tasks, *held_out_names(state)]


def set_score(state: RunState, index: int, frame: Frame) -> Score:
    return at(frame.scores, index) if index < len(state.tasks) else frame.holdout.get(set_names(state)[index])


def start_row(state: RunState) -> int:
    """Returns the row of the model that the run began with: -1, or its parent's last."""
    return (state.start.inherited if state.start else 0) - 1


def mean_score(frame: Frame) -> Score:
    return mean_of_known(frame.scores)


def mean_held_out(frame: Frame) -> Score:
    return mean_of_known(frame.holdout.values())


def mean_angle(drift: events.Drift) -> Score:
    return mean_of_known([*drift.image_angles, *drift.text_angles])


def current_task(state: RunState) -> int | None:
    task = state.recent_steps[-1].task if state.recent_steps else -1
    return task if 0 <= task < len(state.tasks) else None


def last_row(state: RunState) -> int:
    """Returns the newest evaluation's row, or -1."""
    return max((row for row in state.evaluations if row < len(state.tasks)), default=-1)


def fresh_estimate(state: RunState) -> events.Estimate | None:
    """Returns the newest estimate, unless a full evaluation is as new."""
    evaluation = state.evaluations.get(last_row(state))
    if state.estimates and (evaluation is None or state.estimates[-1].step > evaluation.step):
        return state.estimates[-1]
    return None


def task_standings(state: RunState) -> list[Standing]:
    row = last_row(state)
    estimate = fresh_estimate(state)
    zero_shot, newest = state.row(-1), state.row(row)
    drops = metrics.forgetting_by_task([state.row(after) for after in range(row + 1)])
    frame = estimate or state.evaluations.get(row)
    unmeasured, estimated_losses = state.unmeasured(frame), state.estimated_losses(frame)
    standings = []
    for task, name in enumerate(state.tasks):
        sampled = at(estimate.scores, task) if estimate else None
        now: float | None
        if sampled is not None:
            best = state.best_estimates.get(task)
            now, lost = sampled, difference(best, sampled)
        else:
            now, lost = newest[task], at(drops, task)
            if task in unmeasured:
                now, lost = unmeasured[task].score, estimated_losses.get(task)
            best = None if now is None or task > row else now + (lost or 0.0)
        standings.append(
            Standing(
                name,
                zero_shot[task],
                best,
                now,
                lost,
                sampled is not None,
                newest[task],
                unmeasured.get(task),
            )
        )
    return standings


def mean_loss(standings: Iterable[Standing], *, estimated: bool = False) -> Score:
    """Returns the mean loss of the measured sets, or of the estimated ones."""
    return mean_of_known(standing.lost for standing in standings if bool(standing.estimate) == estimated)


def holdout_standings(state: RunState) -> list[Standing]:
    first, newest = map(state.evaluations.get, (start_row(state), last_row(state)))
    estimate = fresh_estimate(state)
    standings = []
    for name in held_out_names(state):
        start, scored = (frame.holdout.get(name) if frame else None for frame in (first, newest))
        sampled = estimate.holdout.get(name) if estimate else None
        before, now = (start, scored) if sampled is None else (state.estimates[0].holdout.get(name), sampled)
        lost = difference(before, now) if state.step or newest is not first else None
        standings.append(Standing(name, start, None, now, lost, sampled is not None, scored))
    return standings


def set_standings(state: RunState) -> list[Standing]:
    """Returns the standings of the tasks, then of the held-out sets."""
    return [*task_standings(state), *holdout_standings(state)]


def metrics_so_far(state: RunState, further: str | None = None) -> dict[str, Score]:
    """Returns the metrics as if the stream ended with the last task that was evaluated."""
    done = last_row(state) + 1
    return metrics.matrix_metrics([state.row(after, further)[:done] for after in range(done)])


def losses_on_samples(state: RunState) -> Iterator[tuple[events.Estimate, Score, Score]]:
    """Yields each estimate, with the mean points lost on earlier tasks and on the held-out sets."""
    best: dict[int, float] = {}
    for before, estimate in zip([None, *state.estimates], state.estimates, strict=False):
        earlier = max(estimate.task, 0)
        for frame in (before, estimate):
            for task, score in enumerate(frame.scores[:earlier] if frame else ()):
                if score is not None and score > best.get(task, -1.0):
                    best[task] = score
        first = state.estimates[0].holdout
        yield (
            estimate,
            mean_of_known(difference(top, at(estimate.scores, task)) for task, top in best.items()),
            mean_of_known(difference(first.get(name), score) for name, score in estimate.holdout.items()),
        )


def score_frames(state: RunState, most: int) -> Sequence[Frame]:
    """Returns the run's estimates, which make the finer curve, or else its evaluations."""
    frames: Sequence[Frame] = state.estimates or [state.evaluations[row] for row in sorted(state.evaluations)]
    return thinned(frames, most)


def estimated_curves(state: RunState, frames: Iterable[Frame]) -> dict[int, tuple[list[Point], Band]]:
    """Returns each unmeasured task's estimates by step, and their (step, low, high), by its index."""
    curves: dict[int, tuple[list[Point], Band]] = {}
    for frame in frames:
        for task, estimate in state.unmeasured(frame).items():
            points, band = curves.setdefault(task, ([], []))
            points.append((frame.step, estimate.score))
            band.append((frame.step, estimate.low, estimate.high))
    return curves


def thinned(frames: Sequence[Timed], most: int) -> list[Timed]:
    """Returns about `most` of the frames, evenly spaced, with the newest."""
    return [*frames[: -1 : len(frames) // max(most, 1) + 1], *frames[-1:]]


def step_axes(state: RunState) -> Axes:
    """Returns axes that reach the present task's end, so that curves do not shift at every step."""
    ends = list(accumulate(state.plan.steps)) if state.plan else []
    reached = max(state.step, *(frame.step for frame in state.estimates[-1:]), 1)
    right = min([round_step(max(2 * reached, 100)), *(end for end in ends if end >= reached)])
    return Axes(right=right, dividers=[end for end in ends if end < reached])


def means(series: Series) -> list[Point]:
    return [(bucket.step, bucket.mean) for bucket in series.buckets]


def known(points: Iterable[tuple[float, Score]]) -> list[Point]:
    return [(x, y) for x, y in points if y is not None]


def by_step(frames: Iterable[Timed], value: Callable[[Timed], Score]) -> list[Point]:
    return known((frame.step, value(frame)) for frame in frames)


MOST_POINTS = 200


@dataclass(frozen=True)
class Quantity:
    title: str
    points: Callable[[RunState], list[Point]]
    is_score: bool = True
    """Whether the curve is of scores, which are estimates in a run that takes any."""
    floor: float | None = None
    unit: str = ""


def _of_scores(score: Callable[[Frame], Score]) -> Callable[[RunState], list[Point]]:
    return lambda state: by_step(score_frames(state, MOST_POINTS), score)


def _forgetting(state: RunState) -> list[Point]:
    if not state.estimates:
        rows = sorted(state.evaluations)
        return known((state.evaluations[row].step, forgetting(state.matrix()[: row + 1])) for row in rows)
    return known((estimate.step, lost) for estimate, lost, _ in losses_on_samples(state))


QUANTITIES = (
    Quantity("Mean of all tasks", _of_scores(mean_score)),
    Quantity("Forgetting", _forgetting, floor=0),
    Quantity("Held out", _of_scores(mean_held_out)),
    Quantity(
        "Subspace drift", lambda state: by_step(state.drifts, mean_angle), is_score=False, floor=0, unit="°"
    ),
    Quantity("First task", _of_scores(lambda frame: at(frame.scores, 0))),
    Quantity("Task loss", lambda state: means(state.losses.get("task", Series())), is_score=False, floor=0),
)


def over_seeds(curves: Sequence[list[Point]]) -> tuple[list[Point], Band]:
    """Returns the curves' mean, and their (step, lowest, highest).

    Seeds are measured at different steps, so each is interpolated. Only the steps that all have reached
    count, or the mean would jump where one ends.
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
