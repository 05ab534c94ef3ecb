"""How far a score moved between two models on the same images, and whether chance could have moved it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

DOUBT = 0.05


class Change(NamedTuple):
    """Only the images that one model has right and the other wrong say anything about a change."""

    images: int
    broken: int
    fixed: int

    @property
    def points(self) -> float:
        return 100 * (self.fixed - self.broken) / self.images

    def interval(self, among: int = 1) -> tuple[float, float]:
        """Tango's 95% score interval in points, widened for a pick from `among` changes."""
        (images, broken, fixed), z = self, _critical(among)
        return _lowest(images, broken, fixed, z), -_lowest(images, fixed, broken, z)

    def is_beyond_chance(self, among: int = 1) -> bool:
        """McNemar's test, which holds just where `interval` leaves out 0."""
        return abs(self.fixed - self.broken) > _critical(among) * math.sqrt(self.fixed + self.broken)

    @property
    def can_tell(self) -> bool:
        """Whether there are images enough for any change to be beyond chance."""
        return Change(self.images, self.images, 0).is_beyond_chance()


def contenders(changes: Sequence[Change]) -> int:
    """How many of them chance could make stand out, by Tarone's rule.

    Plain Bonferroni would count them all, and a thousand classes that never moved would hide one that fell.
    """
    moved = sorted((one.broken + one.fixed for one in changes), reverse=True)
    among = 1
    while among < len(moved) and moved[among] > _critical(among) ** 2:
        among += 1
    return among


def _critical(among: int) -> float:
    return -NormalDist().inv_cdf(DOUBT / 2 / among)


@lru_cache(maxsize=4096)
def _lowest(images: int, broken: int, fixed: int, z: float) -> float:
    """By bisection: the lowest true change that these counts do not reject."""
    low, high = -1.0, (fixed - broken) / images
    for _ in range(40):
        change = (low + high) / 2
        linear = (2 * images - fixed + broken) * change - fixed - broken
        root = math.sqrt(max(linear**2 + 8 * images * broken * change * (1 - change), 0))
        variance = images * ((root - linear) / (2 * images) + change * (1 - change))
        if fixed - broken - images * change > z * math.sqrt(max(variance, 0)):
            low = change
        else:
            high = change
    return 100 * high
