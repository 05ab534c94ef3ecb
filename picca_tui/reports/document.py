"""What a report says, apart from how any format shows it. Every string is plain text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import NamedTuple

from picca_engine.contract.metrics import Score
from picca_tui.headless import results
from picca_tui.reports.comparison import Spread

NOT_CLIP = results.NOT_CLIP.replace("`", "")


class Interval(NamedTuple):
    """An estimate, with its 95% confidence interval where there are data enough for one."""

    value: float
    low: float | None = None
    high: float | None = None


Cell = str | float | Spread | Interval | None


@dataclass(frozen=True)
class Column:
    key: str
    """Its name in CSV and JSON."""
    title: str
    digits: int | None = None
    """None for a column of words."""
    signed: bool = False


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its files. Never made from a user's text."""
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    folded: bool = False
    """The page shows it only when asked."""


@dataclass(frozen=True)
class Trace:
    label: str
    points: Sequence[tuple[float, float]]
    band: Sequence[tuple[float, float, float]] = ()
    """(x, low, high)"""
    line: bool = True
    markers: bool = False
    reference: bool = False
    """Drawn in grey: what the others are set against."""
    names: Sequence[str] = ()
    """Written beside the points."""


@dataclass(frozen=True)
class Plot:
    title: str
    x: str
    y: str
    traces: Sequence[Trace]
    stages: Sequence[tuple[str, float, float]] = ()
    """(task, first step, last step)"""
    floor: float | None = None
    whole_x: bool = False


@dataclass(frozen=True)
class Dots:
    """A row for each label, with an estimate and its interval, and the seeds behind it."""

    title: str
    x: str
    rows: Sequence[tuple[str, Interval | None, Sequence[float]]]
    line_at: float | None = None


@dataclass(frozen=True)
class Heatmap:
    title: str
    x: str
    y: str
    columns: Sequence[str]
    rows: Sequence[str]
    values: Sequence[Sequence[float | None]]
    limits: tuple[float, float] | None = None
    outlined: Sequence[tuple[int, int]] = ()
    """(row, column)"""


Panel = Plot | Dots | Heatmap


@dataclass(frozen=True)
class Figure:
    name: str
    """The stem of its files. Never made from a user's text."""
    caption: str
    panels: Sequence[Panel]
    across: int = 2


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Table | Figure]
    text: Sequence[str] = ()


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    sections: Sequence[Section]
    notes: Sequence[str] = field(default_factory=list)

    @property
    def tables(self) -> list[Table]:
        return [item for section in self.sections for item in section.items if isinstance(item, Table)]

    @property
    def figures(self) -> list[Figure]:
        return [item for section in self.sections for item in section.items if isinstance(item, Figure)]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spread_of(scores: Sequence[Score]) -> Spread | None:
    known = [score for score in scores if score is not None]
    return Spread(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


def ranked(values: Sequence[Score]) -> list[tuple[float, float]]:
    return [(rank, value) for rank, value in enumerate(values, 1) if value is not None]


def mean_trace(label: str, seeds: Sequence[Sequence[tuple[float, float]]], *, markers: bool = False) -> Trace:
    """Of curves that share their x values."""
    columns = [(points[0][0], [y for _, y in points]) for points in zip(*seeds, strict=False)]
    band = [(x, min(ys), max(ys)) for x, ys in columns] if len(seeds) > 1 else []
    return Trace(label, [(x, fmean(ys)) for x, ys in columns], band, markers=markers)
