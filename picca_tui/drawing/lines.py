"""A line is a list of (text, ink). An ink names styles of the palette, so text is never markup."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len, chop_cells, set_cell_size

from picca_engine.errors import printable

Span = tuple[str, str]
Line = list[Span]
GAP: Span = ("  ", "")


@dataclass(frozen=True)
class Room:
    """The cells there are to draw in, and what the terminal can show."""

    width: int
    height: int
    ascii: bool = False
    colour: bool = True


@dataclass
class Drawing:
    """A panel's content. `head` stays put while `lines` scroll."""

    title: str = ""
    lines: list[Line] = field(default_factory=list)
    figures: list[Line] = field(default_factory=list)
    """Stand beside the title, as many as fit."""
    notes: list[Line] = field(default_factory=list)
    """Stand in the lower border, as many as fit."""
    head: list[Line] = field(default_factory=list)
    follow: int | None = None
    """The line kept in view until the user scrolls away."""
    selectable: bool = False
    source: str | None = None
    """What is copied, where that is not the text as drawn."""
    border: str | None = None


def width_of(line: Iterable[Span]) -> int:
    return sum(cell_len(printable(text)) for text, _ in line)


def text_of(line: Iterable[Span]) -> str:
    return "".join(printable(text) for text, _ in line)


def fit(line: Sequence[Span], width: int, align: str = "<") -> Line:
    """Exactly `width` cells of printable text, padded or cut with an ellipsis."""
    spans = [(printable(text), ink) for text, ink in line if text]
    spare = width - sum(cell_len(text) for text, _ in spans)
    if spare >= 0:
        before = {"<": 0, "^": spare // 2, ">": spare}[align]
        return [span for span in ((" " * before, ""), *spans, (" " * (spare - before), "")) if span[0]]
    kept: Line = []
    left = width - 1
    for text, ink in spans if width > 0 else ():
        if cell_len(text) > left:
            return [*kept, (set_cell_size(text, left) + "…", ink)]
        kept.append((text, ink))
        left -= cell_len(text)
    return kept


def shorten(name: str, width: int) -> str:
    """Cut from the middle, as tasks and runs often differ only in how their names end."""
    name = printable(name)
    if cell_len(name) <= width or width < 6:
        return name
    tail = (width - 1) // 2
    return set_cell_size(name, width - 1 - tail) + "…" + set_cell_size(name[::-1], tail)[::-1]


def join(parts: Iterable[Line], width: int = 1_000_000, gap: Span = GAP) -> Line:
    """As many whole parts as fit, from the front."""
    line: Line = []
    for part in filter(None, parts):
        longer = [*line, gap, *part] if line else part
        if width_of(longer) > width:
            break
        line = longer
    return line


def apart(left: Line, right: Line, width: int) -> Line:
    """One at each end; the left gives way."""
    return [*fit(left, max(0, width - width_of(right))), *right]


def wrap(text: str, width: int, ink: str = "") -> list[Line]:
    """Break between words, or inside one that is longer than a line."""
    width = max(width, 2)
    wrapped = []
    for rest in printable(text, keep_lines=True).split("\n"):
        while cell_len(rest) > width:
            head = chop_cells(rest[: 2 * width], width)[0]
            cut = head.rfind(" ") + 1
            cut = cut if cut > width // 2 else max(len(head), 1)
            wrapped.append(rest[:cut])
            rest = rest[cut:]
        wrapped.append(rest)
    return [[(piece, ink)] for piece in wrapped]


def beside(blocks: Sequence[Sequence[Line]], width: int, gap: int = 2) -> list[Line]:
    """Blocks side by side, each `width` wide."""
    height = max(map(len, blocks), default=0)
    padded = [[*block, *[[]] * (height - len(block))] for block in blocks]
    return [
        [span for line in row for span in (*fit(line, width), (" " * gap, ""))][:-1]
        for row in zip(*padded, strict=True)
    ]


def waiting(title: str, message: str, room: Room) -> Drawing:
    """A panel with nothing to show, and why."""
    words = [fit(line, room.width, "^") for line in wrap(message, room.width, "muted")]
    return Drawing(title, [*[[]] * ((room.height - len(words)) // 2), *words])


def labelled(label: str, value: str, ink: str = "") -> Line:
    return [(f"{label} ", "muted"), (value, ink)]


def key_hint(key: str, label: str) -> Line:
    return [(key, "key"), (f" {label}", "muted")]


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[Line]
    align: str = ">"
    rank: int = 0
    """When room is short, the highest rank goes first. Rank 0 stays."""

    @property
    def width(self) -> int:
        return max(width_of(cell) for cell in ([(self.title, "")], *self.cells))


def table(columns: Sequence[Column], width: int, least: int = 12, gap: int = 2) -> list[Line]:
    """The heading, then the rows. The first column shrinks to `least` before any other is dropped."""
    first, *others = columns
    wanted, sized = first.width, [(column, column.width) for column in others]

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
