"""Line and scatter charts, in braille or in plain marks.

Axes move in round jumps, so a new point changes a line or two and little goes down the link.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from picca_tui.drawing.lines import Line, Room, join, width_of
from picca_tui.drawing.numbers import compact

Point = tuple[float, float]
Range = tuple[float, float]
MARKS = "*o+x#%@&"
BRAILLE_BITS = ((1, 2, 4, 64), (8, 16, 32, 128))
LARGEST = 1e30


@dataclass(frozen=True)
class Curve:
    name: str
    ink: str
    points: Sequence[Point]
    joined: bool = True
    spread: Sequence[tuple[float, float, float]] = ()
    """(x, low, high), drawn as upright strokes behind the curve."""
    spread_ink: str = "faint"


@dataclass(frozen=True)
class Axes:
    right: float | None = None
    left: float = 0.0
    floor: float | None = None
    """A value that stays in view, as zero does for an angle."""
    ceiling: float | None = None
    """The value at which points are clipped, so that one slow step does not flatten the rest."""
    least_span: float = 1e-9
    dividers: Sequence[float] = ()
    unit: str = ""
    whole_x: bool = True


@dataclass
class Canvas:
    """A grid of dots, counted from the lower left. With marks, a cell is one dot."""

    width: int
    height: int
    marks: bool
    cells: dict[tuple[int, int], tuple[str, str]] = field(default_factory=dict)

    @property
    def dots(self) -> tuple[int, int]:
        return (self.width, self.height) if self.marks else (2 * self.width, 4 * self.height)

    def dot(self, x: int, y: int, mark: str, ink: str) -> None:
        if self.marks:
            self.cells[x, self.height - 1 - y] = (mark, ink)
            return
        cell = (x // 2, self.height - 1 - y // 4)
        bits = max(ord(self.cells.get(cell, " ")[0]) - 0x2800, 0)
        self.cells[cell] = (chr(0x2800 + (bits | BRAILLE_BITS[x % 2][3 - y % 4])), ink)

    def lines(self) -> Iterator[Line]:
        rows: list[Line] = [[] for _ in range(self.height)]
        ends = [0] * self.height
        for (x, y), (glyph, ink) in sorted(self.cells.items()):
            # Blanks join the span before them, since every span costs an escape sequence.
            row = rows[y]
            text = " " * (x - ends[y]) + glyph
            if row and row[-1][1] == ink:
                text = row.pop()[0] + text
            row.append((text, ink))
            ends[y] = x + 1
        return iter(rows)


def needs_marks(room: Room, curves: int) -> bool:
    """Returns whether curves are drawn in marks, which alone tell them apart without colour."""
    return room.ascii or (not room.colour and curves > 1)


def legend(curves: Sequence[Curve], room: Room) -> list[Line]:
    marks = needs_marks(room, len(curves))
    return [
        [(MARKS[index % len(MARKS)] if marks else "━", curve.ink), (f" {curve.name}", "muted")]
        for index, curve in enumerate(curves)
    ]


def place_legend(curves: Sequence[Curve], room: Room) -> tuple[list[Line], list[Line]]:
    """Returns the legend as (notes, lines below the chart): the latter where the border would cut it."""
    entries = legend(curves, room)
    if width_of(join(entries)) <= room.width:
        return entries, []
    lines: list[Line] = []
    for entry in entries:
        if lines and width_of(longer := join([lines[-1], entry])) <= room.width:
            lines[-1] = longer
        else:
            lines.append(entry)
    return [], lines


def chart_with_legend(curves: Sequence[Curve], room: Room, axes: Axes) -> tuple[list[Line], list[Line]]:
    """Returns the lines, which are none if there is nothing to draw, and the notes."""
    notes, below = place_legend(curves, room)
    lines = chart(curves, replace(room, height=room.height - len(below)), axes)
    return [*lines, *below] if lines else [], notes


def signed_bars(values: Sequence[float | None], room: Room, ink: str, least_span: float) -> list[Line]:
    """Draws bars that rise or hang from zero, on a scale that fits them."""
    dots = 2 * room.width
    positions = (len(values) * dot / dots for dot in range(dots))
    has_gaps = dots >= 6 * len(values)
    strokes = [
        (x, min(value, 0), max(value, 0))
        for x in positions
        if values and (value := values[int(x)]) is not None and not (has_gaps and x % 1 > 0.6)
    ]
    curve = Curve("", ink, (), spread=strokes, spread_ink=ink)
    return chart([curve], room, Axes(right=len(values), least_span=least_span))


def round_step(least: float) -> float:
    """Returns the smallest of 1, 2 or 5 times a power of ten that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(max(least, 1e-12)))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * (1 - 1e-9))


def chart(curves: Sequence[Curve], room: Room, axes: Axes, *, x_axis: bool = True) -> list[Line]:
    x_axis = x_axis and room.height >= 5
    rows = room.height - x_axis
    right = axes.right if axes.right is not None else _round_right(curves)
    across = (axes.left, max(right, axes.left + 1e-9))
    marks = needs_marks(room, len(curves))
    columns = max(room.width - 5, 1) * (1 if marks else 2)
    thinned = [_thin(curve.points, across, columns) if curve.joined else curve.points for curve in curves]
    values = [y for points in thinned for _, y in points]
    values += [y for curve in curves for _, *ys in curve.spread for y in ys]
    values = [y for y in values if abs(y) < LARGEST]
    if not values or rows < 1 or room.width < 10:
        return []
    upward, tick = _round_range(values, axes, rows)
    labels = _y_labels(upward, tick, rows, axes.unit)
    margin = max(3, *map(len, labels.values()))
    canvas = Canvas(max(room.width - margin - 1, 1), rows, marks)
    if len(axes.dividers) * 6 <= canvas.width:
        for x in (_scaled(x, across, canvas.width) for x in axes.dividers if across[0] < x < across[1]):
            canvas.cells |= {(x, y): ("┊", "faint") for y in range(rows)}
    for curve in curves:
        _plot_spread(canvas, curve, across, upward)
    for index, (curve, points) in enumerate(zip(curves, thinned, strict=True)):
        _plot(canvas, curve, points, MARKS[index % len(MARKS)], across, upward)
    lines: list[Line] = [
        [(f"{labels.get(row, ''):>{margin}} ", "muted"), *line] for row, line in enumerate(canvas.lines())
    ]
    if x_axis:
        lines.append([(" " * (margin + 1) + _x_labels(across, canvas.width, axes.whole_x), "muted")])
    return lines


def _scaled(value: float, span: Range, steps: int) -> int:
    return round(min(max((value - span[0]) / (span[1] - span[0]), 0.0), 1.0) * (steps - 1))


def _thin(points: Sequence[Point], across: Range, columns: int) -> list[Point]:
    """Returns one point for each column of dots: the mean of those that fall in it."""
    scale = columns / (across[1] - across[0])
    groups: dict[int, list[Point]] = {}
    for point in points:
        groups.setdefault(int(point[0] * scale), []).append(point)
    return [(group[-1][0], sum([y for _, y in group]) / len(group)) for group in groups.values()]


def _round_right(curves: Sequence[Curve]) -> float:
    furthest = max((x for curve in curves for x, _ in curve.points if x < LARGEST), default=0) or 1
    step = round_step(furthest / 6)
    return math.ceil(furthest / step) * step


def _round_range(values: Sequence[float], axes: Axes, rows: int) -> tuple[Range, float]:
    low = min(values) if axes.floor is None else min(axes.floor, *values)
    high = max(values) if axes.ceiling is None else min(max(values), axes.ceiling)
    high = max(high, low + max(axes.least_span, abs(low) * 1e-3))
    step = round_step((high - low) / 6)
    span = (math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step)
    return span, max(step, round_step((span[1] - span[0]) / max(rows / 3, 1)))


def _y_labels(upward: Range, tick: float, rows: int, unit: str) -> dict[int, str]:
    """Labels both ends, and the round values between that have a free row on each side."""
    labels = {rows - 1: compact(upward[0]) + unit, 0: compact(upward[1]) + unit}
    for multiple in range(math.ceil(upward[0] / tick), math.floor(upward[1] / tick) + 1):
        row = rows - 1 - _scaled(multiple * tick, upward, 4 * rows) // 4
        if not labels.keys() & {row - 1, row, row + 1}:
            labels[row] = compact(multiple * tick) + unit
    return labels


def _x_labels(across: Range, width: int, whole: bool) -> str:
    tick = max(round_step((across[1] - across[0]) / max(width / 10, 1)), 1 if whole else 0)
    last = compact(across[1])
    text = ""
    for multiple in range(math.ceil(across[0] / tick), math.ceil(across[1] / tick)):
        label = compact(multiple * tick)
        at = max(_scaled(multiple * tick, across, width) - len(label) // 2, 0)
        if (not text or at > len(text)) and at + len(label) + 1 < width - len(last):
            text = text.ljust(at) + label
    return text.ljust(width - len(last)) + last


def _plot_spread(canvas: Canvas, curve: Curve, across: Range, upward: Range) -> None:
    columns, rows = canvas.dots
    extremes: dict[int, Range] = {}
    for x, low, high in curve.spread:
        column = _scaled(x, across, columns)
        lowest, highest = extremes.get(column, (low, high))
        extremes[column] = (min(low, lowest), max(high, highest))
    for column, (low, high) in extremes.items():
        for y in range(_scaled(low, upward, rows), _scaled(high, upward, rows) + 1):
            canvas.dot(column, y, "|", curve.spread_ink)


def _plot(canvas: Canvas, curve: Curve, points: Sequence[Point], mark: str, across: Range, up: Range) -> None:
    columns, rows = canvas.dots
    dots = [(_scaled(x, across, columns), _scaled(y, up, rows)) for x, y in points if abs(y) < LARGEST]
    if not curve.joined and not canvas.marks:
        canvas.cells |= {(x // 2, canvas.height - 1 - y // 4): ("•", curve.ink) for x, y in dots}
        return
    for (x0, y0), (x1, y1) in pairwise(dots if curve.joined else ()):
        length = max(abs(x1 - x0), abs(y1 - y0))
        for part in range(1, length):
            across_by, up_by = round((x1 - x0) * part / length), round((y1 - y0) * part / length)
            canvas.dot(x0 + across_by, y0 + up_by, mark, curve.ink)
    for x, y in dots:
        canvas.dot(x, y, mark, curve.ink)
