"""A table that drops its lesser columns to fit a panel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from picca_tui.drawing.lines import Line, fit, shorten, width_of


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[Line]
    align: str = ">"
    rank: int = 0
    """The order of dropping when room is short: the highest goes first. Rank 0 stays."""

    @property
    def width(self) -> int:
        return max(width_of(cell) for cell in ([(self.title, "")], *self.cells))


def text_column(title: str, texts: Iterable[str], ink: str = "", align: str = ">", rank: int = 0) -> Column:
    return Column(title, [[(text, ink)] for text in texts], align, rank)


def table(columns: Sequence[Column], width: int, least: int = 12, gap: int = 2) -> list[Line]:
    """Returns the heading, then the rows. The first column shrinks to `least` before any other is dropped."""
    first, *others = columns
    wanted = first.width
    sized = [(column, column.width) for column in others]

    def left_over() -> int:
        return width - sum(size + gap for _, size in sized)

    while left_over() < min(wanted, least) and any(column.rank for column, _ in sized):
        sized.remove(max(reversed(sized), key=lambda entry: entry[0].rank))
    lead = max(min(wanted, left_over()), 4)
    rows = [fit([(first.title, "muted")], lead), *(fit(_shortened(cell, lead), lead) for cell in first.cells)]
    for column, size in sized:
        for row, cell in zip(rows, [[(column.title, "muted")], *column.cells], strict=True):
            row += [(" " * gap, ""), *fit(cell, size, column.align)]
    return rows


def _shortened(cell: Line, width: int) -> Line:
    return [*cell[:-1], (shorten(cell[-1][0], width - width_of(cell[:-1])), cell[-1][1])] if cell else cell
