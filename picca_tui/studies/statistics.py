"""Whether a difference is more than noise, what correlates, and what is on a Pareto front."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, stdev
from typing import TypeVar

from picca_tui.reports.tables import Interval

RESAMPLES = 2_000
FEWEST_CLUSTERS = 4
# Equal scores that were summed in another order differ past this digit, and must still tie.
DIGITS = 9
Key = TypeVar("Key", bound=Hashable)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Returns Student's 95% interval of the mean."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return Interval(values[0]) if values else None
    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return Interval(fmean(values), fmean(values) - margin, fmean(values) + margin)


def paired(scores: Mapping[Key, float], reference: Mapping[Key, float]) -> list[float]:
    """Returns the differences seed by seed, as runs of one seed share their start and their batches."""
    return [round(score - reference[seed], DIGITS) for seed, score in scores.items() if seed in reference]


def verdict(differences: Sequence[float], sign: int = 1) -> str | None:
    interval = mean_interval(differences)
    if interval is None:
        return None
    if interval.low is None or interval.high is None:
        return "needs more seeds"
    if interval.low <= 0 <= interval.high:
        return "within noise"
    return "better" if sign * interval.value > 0 else "worse"


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """Returns for each (cost, gain) pair whether no other is as good in both and better in one."""
    points = [(round(cost, DIGITS), round(gain, DIGITS)) for cost, gain in points]
    return [
        not any(other != point and other[0] <= point[0] and other[1] >= point[1] for other in points)
        for point in points
    ]


def correlation(clusters: Sequence[Sequence[tuple[float, float]]], *, ranks: bool) -> Interval | None:
    """Returns Pearson's coefficient over all points, or Spearman's; None where it has no meaning.

    The interval is a percentile bootstrap that draws whole clusters: more seeds of one variant
    say little that is new about the line through the variants.
    """
    import numpy as np
    from scipy.stats import rankdata

    arrays = [np.array(cluster, dtype=float).round(DIGITS) for cluster in clusters if cluster]

    def coefficient(chosen: Sequence[int]) -> float | None:
        points = np.concatenate([arrays[index] for index in chosen])
        if len(points) < 3 or not np.ptp(points, axis=0).all():
            return None
        return float(np.corrcoef((rankdata(points, axis=0) if ranks else points).T)[0, 1])

    whole = coefficient(range(len(arrays))) if arrays else None
    if whole is None or len(arrays) < FEWEST_CLUSTERS:
        return None if whole is None else Interval(whole)
    draws = np.random.default_rng(0).integers(len(arrays), size=(RESAMPLES, len(arrays)))
    resampled = [value for chosen in draws if (value := coefficient(chosen)) is not None]
    return Interval(whole, *np.percentile(resampled, [2.5, 97.5]).tolist())
