"""What the home, run and compare screens share: header lines, tiled panels, a footer and a filter."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.geometry import Region
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Input

from picca_engine.contract.launching import start_engine
from picca_engine.contract.method_code import admit_code
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_tui.dashboard.keys import CONTROL, Key, ScreenName, keys_of
from picca_tui.dashboard.screens.dialogs import Confirm, Help
from picca_tui.dashboard.widgets import Panel, Sheet, Tile, text_input
from picca_tui.drawing.lines import Drawing, Line, Room, apart, join, key_hint, width_of

FLASH_SECONDS = 4.0


class Host(App[None]):
    """What screens may ask of the app, which imports them."""

    logs: Path
    readonly: bool
    began_at_home: bool
    poll_soon: Callable[[], None]
    open_run: Callable[[RunFolder], None]
    go_home: Callable[[], None]
    compare: Callable[[Sequence[RunFolder]], None]

    @property
    def ascii(self) -> bool:
        raise NotImplementedError


class Board(Screen[None]):
    NAME: ClassVar[ScreenName]
    AUTO_FOCUS = ""
    ALLOW_SELECT = False
    app: Host

    def __init__(self) -> None:
        super().__init__()
        self.panels: dict[str, Panel] = {}
        self.wanted = ""
        """The filter's words."""
        self.zoomed = False
        self._header, self._footer = Sheet("header"), Sheet("footer")
        self._filter: Input | None = None
        self._regions: dict[Widget, Region] = {}
        self._tiles: list[str] = []
        self._chosen = ""
        self._flash: Line = []
        self._flash_until = 0.0

    def header(self, room: Room) -> list[Line]:
        raise NotImplementedError

    def tiles(self, area: Region) -> list[Tile]:
        raise NotImplementedError

    def footer(self, room: Room) -> tuple[list[Line], list[Line]]:
        """Returns the hints for the left, of which as many show as fit, and those for the right."""
        raise NotImplementedError

    def poll(self) -> bool:
        """Looks for news, and returns whether to paint now, whatever the refresh rate."""
        return False

    def compose(self) -> ComposeResult:
        yield from (self._header, self._footer)

    def on_resize(self) -> None:
        self.paint()

    def on_screen_resume(self) -> None:
        self.paint()

    def paint(self) -> None:
        width, height = self.app.size
        room = Room(width, 1, self.app.ascii, not self.app.no_color)
        lines = self.header(room)
        self._place(self._header, Region(0, 0, width, len(lines)))
        self._header.show(lambda _: Drawing(lines=lines))
        self._place(self._footer, Region(0, height - 1, width, 1))
        self._footer.show(lambda _: Drawing(lines=[self._footer_line(room)]))
        if self._filter:
            self._place(self._filter, Region(8, height - 1, max(width - 8, 1), 1))
        self._show_tiles(Region(0, len(lines), width, max(height - len(lines) - 1, 0)))

    def _show_tiles(self, area: Region) -> None:
        tiles = [tile for tile in self.tiles(area) if tile.is_legible]
        self._tiles = [tile.name for tile in tiles]
        if self._chosen not in self._tiles:
            self._chosen = next(iter(self._tiles), "")
        shown = {tile.name: tile for tile in tiles if not self.zoomed or tile.name == self._chosen}
        for name, tile in shown.items():
            if name not in self.panels:
                self.panels[name] = Panel(name)
                self.mount(self.panels[name])
            self._place(self.panels[name], area if self.zoomed else tile.region)
            self.panels[name].show(tile.painter, tile.stamp)
        for name, panel in self.panels.items():
            if panel.display != (name in shown):
                panel.display = name in shown
            panel.choose(name == self._chosen)

    def _place(self, widget: Widget, region: Region) -> None:
        if self._regions.get(widget) != region:
            self._regions[widget] = region
            widget.styles.offset = region.offset
            widget.styles.width, widget.styles.height = region.size

    def _footer_line(self, room: Room) -> Line:
        if self._filter:
            return [(" filter ", "key")]
        if time.monotonic() < self._flash_until:
            return self._flash
        left, right = self.footer(room)
        ending = [*join(right), (" ", "")]
        return apart([(" ", ""), *join(left, room.width - width_of(ending) - 3)], ending, room.width)

    def hints(self, *shown: str) -> list[Line]:
        """Returns hints for those of these keys that work now."""
        usable = {key.shown: key for key in self.usable_keys()}
        return [key_hint(name, usable[name].label) for name in shown if name in usable]

    def usable_keys(self) -> list[Key]:
        keys = keys_of(self.NAME, readonly=self.app.readonly)
        return [key for key in keys if self.can(key.action.partition("(")[0])]

    def can(self, action: str) -> bool:
        return True

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        controls = {key.action.partition("(")[0] for key in keys_of(self.NAME) if key.group == CONTROL}
        return self.can(action) and not (self.app.readonly and action in controls)

    def flash(self, message: str, ink: str = "accent") -> None:
        self._flash = [(f" {message}", ink)]
        self._flash_until = time.monotonic() + FLASH_SECONDS
        self.set_timer(FLASH_SECONDS + 0.05, self.paint)
        self.paint()

    @property
    def chosen(self) -> Panel | None:
        return self.panels.get(self._chosen)

    def choose(self, name: str) -> None:
        self._chosen = name
        self.paint()

    def on_click(self, event: events.Click) -> None:
        if isinstance(event.widget, Panel):
            self.zoomed ^= event.chain == 2
            self.choose(event.widget.id or "")

    def on_panel_moved(self) -> None:
        self.paint()

    def action_next_panel(self, direction: int) -> None:
        if self._tiles:
            self.choose(self._tiles[(self._tiles.index(self._chosen) + direction) % len(self._tiles)])

    def action_move(self, lines: int, pages: bool = False) -> None:
        if self.chosen:
            self.chosen.move(lines * (self.chosen.page if pages else 1))

    def action_sideways(self, direction: int) -> None:
        self.action_next_panel(direction)

    def action_zoom(self) -> None:
        self.zoomed = not self.zoomed
        self.paint()

    def action_copy(self) -> None:
        if self.chosen:
            text = self.chosen.text()
            self.app.copy_to_clipboard(text)
            self.flash(f"Sent {len(text.splitlines())} line(s) to the terminal's clipboard.")

    def action_help(self) -> None:
        self.app.push_screen(Help(keys_of(self.NAME, readonly=self.app.readonly)))

    def action_home(self) -> None:
        self.app.go_home()

    def action_back(self) -> None:
        if self._filter or self.wanted:
            self.wanted = ""
            self._close_filter()
        elif self.zoomed:
            self.action_zoom()
        else:
            self.leave()

    def leave(self) -> None:
        """Handles escape when there is no filter or zoom to leave."""

    async def action_filter(self) -> None:
        self._filter = text_input("filter", self.wanted)
        await self.mount(self._filter)
        self.set_focus(self._filter)
        self.paint()

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._filter:
            self.wanted = event.value.strip()
            self.paint()

    def on_input_submitted(self) -> None:
        self._close_filter()

    def _close_filter(self) -> None:
        if self._filter:
            self.set_focus(None)
            self._regions.pop(self._filter, None)
            self._filter.remove()
            self._filter = None
        self.paint()

    def ask_to_stop(self, run: RunFolder) -> None:
        def stop(sure: bool | None) -> None:
            if sure and self.attempt(lambda: run.request("stop")):
                self.flash("Asked the engine to save and stop.")

        self.app.push_screen(Confirm("Stop", f"Save and stop {run.name}? You can resume it later."), stop)

    def resume(self, run: RunFolder) -> bool:
        return self.attempt(lambda: admit_code(run)) and self.attempt(lambda: start_engine(run, detach=True))

    def attempt(self, work: Callable[[], object]) -> bool:
        """Does the work and returns True, or tells the user why it failed."""
        try:
            work()
        except (InputError, OSError) as error:
            self.app.push_screen(Confirm("That did not work", str(error), asks=False))
            return False
        return True
