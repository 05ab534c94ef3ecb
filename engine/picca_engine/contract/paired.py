"""How far a score moved between two models on the same images, and how sure that figure is."""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple, Self

Z_95 = NormalDist().inv_cdf(0.975)


class Change(NamedTuple):
    """Counts of paired answers. Only images that one model has right and the other wrong show a change."""

    images: int
    broken: int
    fixed: int

    @classmethod
    def unpaired(cls, images: int, hits_before: int, hits: int) -> Self:
        """Returns the pairing with the widest interval, of those that these counts allow."""
        broken = min(hits_before, images - hits)
        return cls(images, broken, broken + hits - hits_before)

    @property
    def points(self) -> float:
        return 100 * (self.fixed - self.broken) / self.images

    def interval(self) -> tuple[float, float]:
        """Tango's 95% score interval, in points."""
        images, broken, fixed = self
        return _lowest(images, broken, fixed), -_lowest(images, fixed, broken)


@lru_cache(maxsize=4096)
def _lowest(images: int, broken: int, fixed: int) -> float:
    """Returns the lowest true change that these counts do not reject, by bisection."""
    low, high = -1.0, (fixed - broken) / images
    for _ in range(40):
        change = (low + high) / 2
        linear = (2 * images - fixed + broken) * change - fixed - broken
        root = math.sqrt(max(linear**2 + 8 * images * broken * change * (1 - change), 0))
        variance = images * ((root - linear) / (2 * images) + change * (1 - change))
        if fixed - broken - images * change > Z_95 * math.sqrt(max(variance, 0)):
            low = change
        else:
            high = change
    return 100 * high
