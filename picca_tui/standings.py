"""Where each task stands, and what has been lost, from the newest estimate or evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from picca_engine.contract import events, metrics
from picca_engine.contract.metrics import Score, difference, mean_of_known
from picca_engine.contract.state import RunState


@dataclass(frozen=True)
class Standing:
    name: str
    start: Score
    best: Score
    now: Score
    lost: Score
    estimated: bool
    """Then `best`, `now` and `lost` are all on the sample, so that they add up."""
    scored: Score
    """The newest score on the whole test set."""


def at(scores: Sequence[Score], task: int) -> Score:
    return scores[task] if 0 <= task < len(scores) else None


def current_task(state: RunState) -> int | None:
    task = state.recent_steps[-1].task if state.recent_steps else -1
    return task if 0 <= task < len(state.tasks) else None


def last_row(state: RunState) -> int:
    """The newest evaluation's row, or -1."""
    return max((row for row in state.evaluations if row < len(state.tasks)), default=-1)


def _fresh_estimate(state: RunState) -> events.Estimate | None:
    """The newest estimate, unless a full evaluation is as new."""
    evaluation = state.evaluations.get(last_row(state))
    if state.estimates and (evaluation is None or state.estimates[-1].step > evaluation.step):
        return state.estimates[-1]
    return None


def task_standings(state: RunState) -> list[Standing]:
    row, estimate, zero_shot = last_row(state), _fresh_estimate(state), state.row(-1)
    matrix = [state.row(after) for after in range(row + 1)]
    newest = state.row(row)
    drops = metrics.forgetting_by_task(matrix)
    standings = []
    for task, name in enumerate(state.tasks):
        sampled = at(estimate.scores, task) if estimate else None
        now: float | None
        if sampled is not None:
            best = state.best_estimates.get(task)
            now, lost = sampled, difference(best, sampled)
        else:
            now, lost = newest[task], at(drops, task)
            best = None if now is None or task > row else now + (lost or 0.0)
        standings.append(Standing(name, zero_shot[task], best, now, lost, sampled is not None, newest[task]))
    return standings


def holdout_standings(state: RunState) -> list[Standing]:
    if state.start is None:
        return []
    first, newest = (state.evaluations.get(row) for row in (state.start.inherited - 1, last_row(state)))
    estimate = _fresh_estimate(state)
    standings = []
    for name in state.start.holdout:
        start, scored = (
            evaluation.holdout.get(name) if evaluation else None for evaluation in (first, newest)
        )
        sampled = estimate.holdout.get(name) if estimate else None
        before, now = (start, scored) if sampled is None else (state.estimates[0].holdout.get(name), sampled)
        lost = difference(before, now) if state.step or newest is not first else None
        standings.append(Standing(name, start, None, now, lost, sampled is not None, scored))
    return standings


def metrics_so_far(state: RunState, further: str | None = None) -> dict[str, Score]:
    """As if the stream ended with the last task that was evaluated."""
    done = last_row(state) + 1
    return metrics.matrix_metrics([state.row(after, further)[:done] for after in range(done)])


def losses_on_samples(state: RunState) -> Iterator[tuple[events.Estimate, Score, Score]]:
    """Each estimate, with the mean points lost on earlier tasks and on the held-out sets."""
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
