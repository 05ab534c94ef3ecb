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
    """The figures beside the title, of which as many show as fit."""
    notes: list[Line] = field(default_factory=list)
    """The notes in the lower border, of which as many show as fit."""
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
    """Returns exactly `width` cells of printable text, padded or cut with an ellipsis."""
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
    """Cuts a name in the middle, as tasks and runs often differ only in how their names end."""
    name = printable(name)
    if cell_len(name) <= width or width < 6:
        return name
    tail = (width - 1) // 2
    return set_cell_size(name, width - 1 - tail) + "…" + set_cell_size(name[::-1], tail)[::-1]


def join(parts: Iterable[Line], width: int = 1_000_000, gap: Span = GAP) -> Line:
    """Joins as many whole parts as fit, from the front."""
    line: Line = []
    for part in filter(None, parts):
        longer = [*line, gap, *part] if line else part
        if width_of(longer) > width:
            break
        line = longer
    return line


def apart(left: Line, right: Line, width: int) -> Line:
    """Puts one line at each end of the width; the left one gives way."""
    return [*fit(left, max(0, width - width_of(right))), *right]


def wrap(text: str, width: int, ink: str = "") -> list[Line]:
    """Breaks text between words, or inside one that is longer than a line."""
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
    """Sets blocks side by side, each `width` wide."""
    height = max(map(len, blocks), default=0)
    padded = [[*block, *[[]] * (height - len(block))] for block in blocks]
    return [
        [span for line in row for span in (*fit(line, width), (" " * gap, ""))][:-1]
        for row in zip(*padded, strict=True)
    ]


def tiled(blocks: Sequence[Sequence[Line]], columns: int, width: int) -> list[Line]:
    """Sets blocks in rows of `columns`, each block `width` wide."""
    return [
        line for first in range(0, len(blocks), columns) for line in beside(blocks[first:][:columns], width)
    ]


def waiting(title: str, message: str, room: Room) -> Drawing:
    """Returns a panel that has nothing to show, and says why."""
    words = [fit(line, room.width, "^") for line in wrap(message, room.width, "muted")]
    return Drawing(title, [*[[]] * ((room.height - len(words)) // 2), *words])


def muted(text: str, when: object = True) -> Line:
    """Returns a quiet remark, or nothing if it is empty or does not apply."""
    return [(text, "muted")] if text and when else []


def labelled(label: str, value: str, ink: str = "") -> Line:
    return [(f"{label} ", "muted"), (value, ink)]


def key_hint(key: str, label: str) -> Line:
    return [(key, "key"), (f" {label}", "muted")]
