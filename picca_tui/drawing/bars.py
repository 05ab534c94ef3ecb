"""Bar charts, sparklines and progress bars."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise

from picca_engine.contract.metrics import Score, mean_of_known
from picca_tui.drawing.lines import Line, Room, Span
from picca_tui.drawing.numbers import compact

EIGHTHS = " ▁▂▃▄▅▆▇█"
ASCII_EIGHTHS = " __..==##"
ASCII_LEVELS = " __.--~''"
SHADED = str.maketrans("█#", "░:")
LEAST_PAIR = 4


def merged(spans: Iterable[Span]) -> Line:
    return [("".join(text for text, _ in run), ink) for ink, run in groupby(spans, key=lambda span: span[1])]


def _share(value: float, top: float) -> float:
    return min(max(value / top, 0.0), 1.0) if top > 0 else 0.0


def _pooled(values: Sequence[Score], count: int) -> list[Score]:
    """Averages neighbours until at most `count` values are left."""
    if len(values) <= count:
        return list(values)
    edges = [len(values) * part // count for part in range(count + 1)]
    return [mean_of_known(values[first:last]) for first, last in pairwise(edges)]


def fits_pairs(count: int, room: Room) -> bool:
    """Returns whether each of so many bars has room for a second one beside it."""
    return (room.width - 3) // max(count, 1) >= LEAST_PAIR


def bars(
    values: Sequence[Score],
    room: Room,
    span: tuple[float, float],
    ink: str,
    *,
    against: Sequence[Score] = (),
    unit: str = "",
    ends: tuple[str, str] | None = None,
    caption: Callable[[float], str] | None = None,
) -> list[Line]:
    """Draws upright bars, with captions under wide ones.

    Where there is room, each value of `against` is a shaded bar beside that of `values`. Otherwise a rule
    marks it, and what a bar gained is tinted.
    """
    bottom, top = span
    rows = room.height - (room.height >= 5)
    labels = {rows - 1: compact(bottom) + unit, 0: compact(top) + unit}
    if rows >= 7:
        labels[rows // 2] = compact((bottom + top) / 2) + unit
    margin = max(3, *map(len, labels.values()))
    width = room.width - margin - 1
    if rows < 1 or width < 1 or not values:
        return []
    shown = _pooled(values, width)
    marks = _pooled([*against, *[None] * len(values)][: len(values)], width)
    pitch = min((width + 1) // len(shown), 16)
    gap = max(pitch // 4, int(pitch >= 3))
    # Bars that touch may differ in width by a cell unnoticed, and so fill the room.
    filled = pitch * len(shown) if gap else width
    lines: list[Line] = [[(f"{labels.get(row, ''):>{margin}} ", "muted")] for row in range(rows)]
    colourless = room.ascii or not room.colour
    for index, pair in enumerate(zip(shown, marks, strict=True)):
        wide = filled * (index + 1) // len(shown) - filled * index // len(shown) - gap
        value, mark = (None if height is None else height - bottom for height in pair)
        shaded = max(wide // 3, 1) if against and fits_pairs(len(values), room) else 0
        cells = _bar(value, None if shaded else mark, top - bottom, rows, ink, room.ascii)
        beside = _bar(mark, None, top - bottom, rows, "muted" if colourless else "faint", room.ascii)
        for line, (glyph, glyph_ink), (other, other_ink) in zip(lines, cells, beside, strict=True):
            line += [((other.translate(SHADED) if colourless else other) * shaded, other_ink)] * bool(shaded)
            line.append((glyph * (wide - shaded) + " " * gap * (index + 1 < len(shown)), glyph_ink))
    captions = ["" if value is None or caption is None else caption(value) for value in shown]
    if 0 < max(map(len, captions)) < pitch:
        foot = "".join(text.center(pitch - gap).ljust(pitch) for text in captions).rstrip()
    else:
        first, last = ends or ("1", str(len(values)))
        foot = first + " " * max(filled - gap - len(first) - len(last), 1) + last
    return [*map(merged, lines), [(" " * (margin + 1) + foot, "muted")]][: room.height]


def _bar(value: Score, mark: Score, top: float, rows: int, ink: str, ascii: bool) -> list[Span]:
    """Returns a bar's cells, from the top."""
    glyphs = ASCII_EIGHTHS if ascii else EIGHTHS
    height = 0 if value is None else round(_share(value, top) * 8 * rows)
    cells = [(glyphs[min(max(height - 8 * row, 0), 8)], ink) for row in range(rows)]
    if mark is not None:
        marked = round(_share(mark, top) * 8 * rows)
        row = max(marked - 1, 0) // 8
        if height <= 8 * row:
            cells[row] = ("-" if ascii else "▁─▔"[min((marked - 8 * row) // 3, 2)], "warn")
        elif marked - height >= 2:
            cells[row] = (cells[row][0], "warn")
        elif height - marked >= 2:
            cells[row:] = [(glyph.replace("█", "▓").replace("#", "+"), "good") for glyph, _ in cells[row:]]
    return cells[::-1]


def sparkline(
    points: Sequence[tuple[float, float]], right: float, room: Room, span: tuple[float, float] | None = None
) -> str:
    """Draws steps 0 to `right` in one row. A value holds until the next, and the future stays blank."""
    cells: dict[int, list[float]] = {}
    for x, y in points:
        cells.setdefault(min(int(_share(x, right) * room.width), room.width - 1), []).append(y)
    means = {column: sum(values) / len(values) for column, values in cells.items()}
    if not means or room.width < 1:
        return ""
    low, high = span or (min(0.0, *means.values()), max(means.values()))
    glyphs = ASCII_LEVELS if room.ascii else EIGHTHS
    glyph = " "
    text = ""
    for column in range(max(means) + 1):
        if column in means and abs(means[column]) < 1e30:
            # Full blocks would run into the row above.
            glyph = glyphs[1 + round(6 * _share(means[column] - low, high - low))]
        text += glyph
    return text


def progress(done: float, total: float, room: Room, ink: str = "accent") -> Line:
    filled = round(_share(done, total) * room.width)
    full, empty = ("=", "-") if room.ascii else ("━", "─")
    return [(full * filled, ink), (empty * (room.width - filled), "faint")]
