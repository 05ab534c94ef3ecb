"""Means, spreads and intervals over seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from picca_engine.contract.metrics import Score
from picca_tui.comparing.groups import Spread
from picca_tui.reporting.document import Interval, Trace


def spread_of(scores: Sequence[Score]) -> Spread | None:
    known = [score for score in scores if score is not None]
    return Spread(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's 95% interval of the mean."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return Interval(values[0]) if values else None
    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return Interval(fmean(values), fmean(values) - margin, fmean(values) + margin)


def ranked(values: Sequence[Score]) -> list[tuple[float, float]]:
    return [(rank, value) for rank, value in enumerate(values, 1) if value is not None]


def mean_trace(label: str, seeds: Sequence[Sequence[tuple[float, float]]], *, markers: bool = False) -> Trace:
    """Of curves that share their x values."""
    columns = [(points[0][0], [y for _, y in points]) for points in zip(*seeds, strict=False)]
    band = [(x, min(ys), max(ys)) for x, ys in columns] if len(seeds) > 1 else []
    return Trace(label, [(x, fmean(ys)) for x, ys in columns], band, markers=markers)
