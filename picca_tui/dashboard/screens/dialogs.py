"""A question, the help, and the command palette's entries."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.content import Content
from textual.screen import ModalScreen

from picca_tui.dashboard.keys import MOVES, Key
from picca_tui.dashboard.widgets import Panel
from picca_tui.drawing.lines import Drawing, Line, Room, beside, key_hint, wrap


class Confirm(ModalScreen[bool]):
    """A question to which only `y` says yes, so that a stray Enter stops nothing."""

    BINDINGS: ClassVar[list[BindingType]] = [("y", "dismiss(True)"), ("n,escape,enter,q", "dismiss(False)")]

    def __init__(self, title: str, question: str, *, asks: bool = True) -> None:
        super().__init__()
        self._title = title
        self._question = question
        self._asks = asks

    def compose(self) -> ComposeResult:
        panel = Panel()
        panel.styles.height = len(wrap(self._question, min(self.app.size.width, 68) - 4)) + 4
        panel.show(self._draw)
        yield panel

    def _draw(self, room: Room) -> Drawing:
        keys = [key_hint("y", "yes"), key_hint("n", "no")] if self._asks else [key_hint("esc", "close")]
        return Drawing(self._title, [[], *wrap(self._question, room.width)], notes=keys, border="warn")


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape,q,question_mark,enter", "dismiss"),
        *((keys, action) for keys, action in MOVES.items() if action.startswith("move")),
    ]

    def __init__(self, keys: Sequence[Key]) -> None:
        super().__init__()
        self._keys = keys
        self._panel = Panel()

    def compose(self) -> ComposeResult:
        self._panel.show(self._draw)
        yield self._panel

    def action_move(self, lines: int, pages: bool = False) -> None:
        self._panel.move(lines * (self._panel.page if pages else 1))

    def _draw(self, room: Room) -> Drawing:
        groups = [_group_lines(name, list(keys)) for name, keys in groupby(self._keys, lambda key: key.group)]
        left: list[Line] = []
        right: list[Line] = []
        for group in groups:
            is_past_the_middle = len(left) + len(group) / 2 > sum(map(len, groups)) / 2 + 2
            (right if right or is_past_the_middle else left).extend([*group, []])
        lines = beside([left[:-1], right[:-1]], room.width // 2 - 1) if room.width >= 74 else [*left, *right]
        notes = [key_hint("esc", "close"), key_hint("arrows", "scroll or move in a panel")]
        return Drawing("Keys", lines, notes=notes, border="accent")


def _group_lines(name: str, keys: Sequence[Key]) -> list[Line]:
    width = max(len(key.shown) for key in keys)
    return [[(name, "bold")], *([(f"{key.shown:>{width}} ", "key"), (key.help, "")] for key in keys)]


class KeyCommands(Provider):
    """Every key that works now, by its description."""

    def _commands(self) -> list[tuple[Key, Callable[[], object]]]:
        keys: list[Key] = getattr(self.screen, "usable_keys", list)()
        run = partial(self.app.run_action, default_namespace=self.screen)
        return [(key, partial(run, key.action)) for key in keys if key.shown != ":"]

    async def discover(self) -> Hits:
        for key, command in self._commands():
            yield DiscoveryHit(Content.assemble((f"{key.shown:>5}  ", "bold"), key.help), command, key.help)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for key, command in self._commands():
            if (score := matcher.match(key.help)) > 0:
                shown = Content.assemble((f"{key.shown:>5}  ", "bold"), matcher.highlight(key.help))
                yield Hit(score, shown, command, key.help)
