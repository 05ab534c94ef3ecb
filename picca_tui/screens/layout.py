"""Cuts a screen into the regions of its panels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from textual.geometry import Region

from picca_tui.widgets.panel import Painter


@dataclass(frozen=True)
class Tile:
    """A panel's place and content. It is drawn again when its stamp changes."""

    name: str
    region: Region
    painter: Painter
    stamp: Hashable = None

    @property
    def is_legible(self) -> bool:
        return self.region.height >= 3 and self.region.width >= 8


def _cuts(length: int, weights: Sequence[float]) -> list[tuple[int, int]]:
    edges = [0, *(round(length * reached / sum(weights)) for reached in accumulate(weights))]
    return [(start, end - start) for start, end in pairwise(edges)]


def columns(area: Region, *weights: float) -> list[Region]:
    return [Region(area.x + x, area.y, width, area.height) for x, width in _cuts(area.width, weights)]


def rows(area: Region, *weights: float) -> list[Region]:
    return [Region(area.x, area.y + y, area.width, height) for y, height in _cuts(area.height, weights)]


def top_and_rest(area: Region, height: int) -> tuple[Region, Region]:
    return area.split_horizontal(max(min(height, area.height), 0))
