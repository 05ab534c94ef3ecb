"""Puts drawings on the screen: in tiled panels, which repaint only the lines that changed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest
from typing import Any

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input

from picca_tui.drawing.lines import Drawing, Line, Room, fit, join, muted, text_of, waiting, width_of
from picca_tui.drawing.palette import Palette

Painter = Callable[[Room], Drawing]


class Sheet(Widget):
    """Lines with no frame. `show` gives it a painter, which it calls again when its size changes."""

    ALLOW_SELECT = False
    FRAME = (0, 0)

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.drawing = Drawing()
        self._painter: Painter | None = None
        self._stamp: Hashable = None
        self._drawn_for: Hashable = None
        self._rows: list[Line] = []
        self._palette = Palette()

    def show(self, painter: Painter, stamp: Hashable = None) -> None:
        """Shows what the painter draws. With a stamp, it is spared until the stamp or the room changes."""
        self._painter = painter
        self._stamp = stamp
        self.redraw()

    def redraw(self) -> None:
        if self._painter is None or not self.size:
            return
        app: Any = self.app
        width, height = (max(size - frame, 0) for size, frame in zip(self.size, self.FRAME, strict=True))
        room = Room(width, height, app.ascii, not app.no_color)
        if self._stamp is None or self._drawn_for != (self._stamp, room):
            try:
                self.drawing = self._painter(room)
            except OverflowError:
                self.drawing = waiting(self.drawing.title, "These values are too large to draw.", room)
            self._drawn_for = (self._stamp, room)
        elif app.palette == self._palette:
            return
        if app.palette != self._palette:
            self._palette = app.palette
            self._rows = []
        self.lay_out()

    def on_resize(self) -> None:
        self.redraw()

    def rows(self) -> list[Line]:
        return self.drawing.lines

    def lay_out(self) -> None:
        if not self.size:
            return
        before = self._rows
        self._rows = [fit(row, self.size.width) for row in self.rows()]
        changed = [
            Region(0, y, self._changed_width(old or [], new or []), 1)
            for y, (old, new) in enumerate(zip_longest(before, self._rows))
            if old != new
        ]
        if changed:
            self.refresh(*changed)

    def _changed_width(self, old: Line, new: Line) -> int:
        """Returns how much of a line to repaint. Textual sends it from the left, so only its end is saved."""
        same = 0
        for (old_text, old_ink), (new_text, new_ink) in zip(reversed(old), reversed(new), strict=False):
            if (old_text, old_ink) != (new_text, new_ink):
                both_blank = not (old_ink or new_ink or old_text.strip() or new_text.strip())
                same += min(len(old_text), len(new_text)) if both_blank else 0
                break
            same += cell_len(new_text)
        return max(self.size.width - same, 1)

    def render_line(self, y: int) -> Strip:
        style = self._palette.style
        if y >= len(self._rows):
            return Strip.blank(self.size.width, style(""))
        return Strip([Segment(text, style(ink)) for text, ink in self._rows[y]]).simplify()


class Panel(Sheet):
    """A sheet in a titled frame, which scrolls or has a cursor.

    It draws the frame itself: a new figure in one of Textual's border titles repaints the whole widget.
    """

    FRAME = (4, 2)

    class Moved(Message):
        """The cursor is on another line."""

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.cursor = 0
        self._top = 0
        self._following = True
        self._chosen = False

    @property
    def page(self) -> int:
        return max(self.size.height - 2 - len(self.drawing.head), 1)

    def move(self, lines: int) -> None:
        count = len(self.drawing.lines)
        if self.drawing.selectable:
            self.cursor = max(min(self.cursor + lines, count - 1), 0)
            self.post_message(self.Moved())
        else:
            self._top = max(min(self._top + lines, count - self.page), 0)
            follow = self.drawing.follow
            self._following = follow is None or self._top <= follow < self._top + self.page
        self.lay_out()

    def text(self) -> str:
        drawing = self.drawing
        drawn = "\n".join(text_of(line).rstrip() for line in (*drawing.head, *drawing.lines))
        return drawn if drawing.source is None else drawing.source

    def rows(self) -> list[Line]:
        drawing = self.drawing
        width, height = self.size
        self.cursor = max(min(self.cursor, len(drawing.lines) - 1), 0)
        follow = self.cursor if drawing.selectable else drawing.follow if self._following else None
        if follow is not None:
            self._top = min(max(self._top, follow - self.page + 2), follow)
        self._top = max(min(self._top, len(drawing.lines) - self.page), 0)
        body = [fit(line, width - 4) for line in (*drawing.head, *drawing.lines[self._top :][: self.page])]
        if drawing.selectable and drawing.lines and self._chosen:
            index = len(drawing.head) + self.cursor - self._top
            uncoloured = self._palette.named_colours
            body[index] = [
                (text, "selected" if uncoloured else f"{ink} selected") for text, ink in body[index]
            ]
        body = [*body, *[fit([], width - 4)] * height][: max(height - 2, 0)]
        edge = drawing.border or ("accent" if self._chosen else "faint")
        framed = [[("│ ", edge), *line, (" │", edge)] for line in body]
        return [self._top_edge(edge), *framed, self._foot(edge)]

    def _top_edge(self, edge: str) -> Line:
        width = self.size.width - 4
        title: Line = [(self.drawing.title, f"{'' if edge == 'faint' else edge} bold")]
        if self._chosen and self.app.no_color:
            title = [(self.drawing.title, "bold reverse")]
        title = fit(title, min(width_of(title), width - 1))
        figures = join(self.drawing.figures, width - width_of(title) - 3)
        return self._edge("╭╮", title, figures, edge)

    def _foot(self, edge: str) -> Line:
        above, below = self._top, len(self.drawing.lines) - self._top - self.page
        hidden = join([muted(f"↑{above}", above > 0), muted(f"↓{below}", below > 0)])
        notes = join(self.drawing.notes, self.size.width - 4 - (width_of(hidden) + 3 if hidden else 0))
        return self._edge("╰╯", notes, hidden, edge)

    def _edge(self, corners: str, left: Line, right: Line, edge: str) -> Line:
        left, right = ([(" ", edge), *part, (" ", edge)] if part else [] for part in (left, right))
        rule = "─" * (self.size.width - 2 - width_of(left) - width_of(right))
        return [(corners[0], edge), *left, (rule, edge), *right, (corners[1], edge)]

    def choose(self, chosen: bool) -> None:
        """Sets whether this is the panel that keys move in, zoom and copy."""
        if chosen != self._chosen:
            self._chosen = chosen
            self.lay_out()

    def on_mouse_scroll_down(self) -> None:
        self.move(1 if self.drawing.selectable else 3)

    def on_mouse_scroll_up(self) -> None:
        self.move(-1 if self.drawing.selectable else -3)

    def on_click(self, event: events.Click) -> None:
        if self.drawing.selectable:
            self.move(self._top + event.y - 1 - len(self.drawing.head) - self.cursor)


def text_input(id: str, value: str, placeholder: str = "") -> Input:
    field = Input(value, placeholder, id=id, compact=True, select_on_focus=False)
    field.cursor_blink = False
    return field


@dataclass(frozen=True)
class Tile:
    """A panel's region and content. It is drawn again when its stamp changes."""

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
