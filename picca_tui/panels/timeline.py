"""The axis of training steps that a run's charts share."""

from collections.abc import Iterable
from itertools import accumulate

from picca_engine.contract.metrics import Score
from picca_engine.contract.state import RunState, Series
from picca_tui.drawing.chart import Axes, Point, round_step


def step_axes(state: RunState) -> Axes:
    """It reaches the end of the present task, so curves grow into it and do not shift at every step."""
    ends = list(accumulate(state.plan.steps)) if state.plan else []
    reached = max(state.step, *(frame.step for frame in state.estimates[-1:]), 1)
    right = round_step(max(2 * reached, 100))
    return Axes(
        right=min([right, *(end for end in ends if end >= reached)]),
        dividers=[e for e in ends if e < reached],
    )


def means(series: Series) -> list[Point]:
    return [(bucket.step, bucket.total / bucket.count) for bucket in series.buckets]


def known(points: Iterable[tuple[float, Score]]) -> list[Point]:
    return [(x, y) for x, y in points if y is not None]
