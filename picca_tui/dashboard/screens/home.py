"""The home screen: every run with its true status, and the profiles to start one from."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from textual import events
from textual.geometry import Region

from picca_tui.dashboard.keys import bindings
from picca_tui.dashboard.listings import OfferedProfile, RunList, RunRow, offered_profiles
from picca_tui.dashboard.panels import accuracy, home, texts
from picca_tui.dashboard.screens.board import Board
from picca_tui.dashboard.screens.pages import LEAST_CHART_HEIGHT, WIDE, post_mortem_above
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.dashboard.widgets import Tile, columns, top_and_rest
from picca_tui.drawing.lines import Line, Room, waiting

Item = TypeVar("Item")
ENDED_EARLY = ("stopped", "failed", "crashed")
LIVE = ("running", "paused", "pausing", "frozen")


class HomeScreen(Board):
    NAME = "home"
    BINDINGS = bindings("home")

    def __init__(self, logs: Path) -> None:
        super().__init__()
        self.runs = RunList(logs)
        self.runs.poll()
        self.profiles = offered_profiles(self.runs.rows)
        self.marked: set[Path] = set()
        self._listed: list[RunRow] = []
        self._previewed: WatchedRun | None = None
        self._on_profiles = not self.runs.rows
        self._chosen = "profiles" if self._on_profiles else "runs"

    def on_screen_resume(self) -> None:
        self.profiles = offered_profiles(self.runs.rows)
        self.poll()

    def poll(self) -> bool:
        before = {row.run.path: (row.status, row.alerts) for row in self.runs.rows}
        unread = self.runs.poll()
        after = {row.run.path: (row.status, row.alerts) for row in self.runs.rows}
        if any(_is_alarm(before[path], now) for path, now in after.items() if path in before):
            self.app.bell()
        if self._previewed:
            self._previewed.poll()
        if unread:
            self.app.poll_soon()
        return before != after

    @property
    def run_row(self) -> RunRow | None:
        return self._under_cursor("runs", self._listed)

    @property
    def profile(self) -> OfferedProfile:
        return self._under_cursor("profiles", self.profiles) or OfferedProfile("", "", shipped=True)

    def _under_cursor(self, panel: str, items: Sequence[Item]) -> Item | None:
        cursor = self.panels[panel].cursor if panel in self.panels else 0
        return items[min(cursor, len(items) - 1)] if items else None

    def paint(self) -> None:
        row = self.run_row
        self._listed = [listed for listed in self.runs.rows if texts.matches(listed.words, self.wanted)]
        paths = [listed.run.path for listed in self._listed]
        if row and row.run.path in paths and "runs" in self.panels:
            # The cursor stays on its run when a new one pushes the list down, or `s` would stop another.
            self.panels["runs"].cursor = paths.index(row.run.path)
        if self._chosen in ("runs", "profiles"):
            self._on_profiles = self._chosen == "profiles"
        super().paint()

    def header(self, room: Room) -> list[Line]:
        title = home.home_title(self.runs.logs, self.runs.rows, room, self.app.readonly)
        return [title, [(f" {self.runs.problem}", "bad")]] if self.runs.problem else [title]

    def footer(self, room: Room) -> tuple[list[Line], list[Line]]:
        return self.hints("enter", "n", "space", "c", "s", "r", "/", "tab", "z", ":"), self.hints("q", "?")

    def tiles(self, area: Region) -> list[Tile]:
        runs_at, lower = top_and_rest(area, min(max(len(self._listed) + 3, 6), area.height * 3 // 5))
        profiles_at, preview_at = lower.split_vertical(min(max(area.width // 5, 26), 40, area.width // 2))
        count = len(self.runs.rows)
        listing = partial(home.run_table, self._listed, marked=self.marked, wanted=self.wanted, count=count)
        offer = partial(home.profile_table, self.profiles, readonly=self.app.readonly)
        return [
            Tile("runs", runs_at, listing, (*self._listed, self.wanted, count, *self.marked)),
            Tile("profiles", profiles_at, offer, tuple(self.profiles)),
            *self._preview(preview_at),
        ]

    def _preview(self, area: Region) -> list[Tile]:
        if self._on_profiles or (row := self.run_row) is None:
            profile = self.profile
            return [Tile("preview", area, partial(texts.toml_text, profile.name, profile.text), (profile,))]
        if row.status in ("unreadable", "reading"):
            return [Tile("preview", area, partial(waiting, row.status.capitalize(), row.problem))]
        if self._previewed is None or self._previewed.run.path != row.run.path:
            self._previewed = WatchedRun(row.run)
        watched = self._previewed
        if watched.status in ("failed", "crashed"):
            why, area = post_mortem_above(watched, area)
            return [why, *self._scores(watched, area)]
        return self._scores(watched, area)

    def _scores(self, watched: WatchedRun, area: Region) -> list[Tile]:
        stamp = (watched.run.path, watched.scores_stamp)
        scores = partial(accuracy.accuracy_table, watched.now, training=watched.status == "running")
        height = accuracy.table_height(watched.now)
        if height + LEAST_CHART_HEIGHT <= area.height:
            table_at, curves_at = top_and_rest(area, height)
        elif area.width >= WIDE:
            table_at, curves_at = columns(area, 1, 1)
        else:
            return [Tile("preview", area, scores, stamp)]
        curves = partial(accuracy.accuracy_curves, watched.now)
        return [Tile("preview", table_at, scores, stamp), Tile("curves", curves_at, curves, stamp)]

    def can(self, action: str) -> bool:
        row = None if self._on_profiles else self.run_row
        if action == "stop":
            return row is not None and row.status in LIVE
        if action == "resume":
            return row is not None and row.status in ENDED_EARLY
        if action == "mark":
            return row is not None
        if action == "open":
            return not self.app.readonly if self._on_profiles else row is not None
        return bool(self._listed) if action == "compare" else True

    def on_click(self, event: events.Click) -> None:
        if event.chain == 2 and event.widget in (self.panels.get("runs"), self.panels.get("profiles")):
            # Here a double click opens, and does not zoom as it does elsewhere.
            event.prevent_default()
            if self.can("open"):
                self.action_open()

    def action_open(self) -> None:
        if self._on_profiles:
            self.action_launch()
        elif row := self.run_row:
            self.app.open_run(row.run)

    def action_launch(self) -> None:
        from picca_tui.dashboard.screens.launch import LaunchScreen

        self.app.push_screen(LaunchScreen(self.profile.name))

    def action_mark(self) -> None:
        if row := self.run_row:
            self.marked ^= {row.run.path}
            self.panels["runs"].move(1)

    def action_compare(self) -> None:
        marked = [row for row in self.runs.rows if row.run.path in self.marked]
        self.app.compare([row.run for row in reversed(marked or self._listed)])

    def action_stop(self) -> None:
        if row := self.run_row:
            self.ask_to_stop(row.run)

    def action_resume(self) -> None:
        if (row := self.run_row) and self.resume(row.run):
            self.app.open_run(row.run)


def _is_alarm(before: tuple[str, int], now: tuple[str, int]) -> bool:
    died = now[0] != before[0] and now[0] in ("failed", "crashed", "frozen")
    return before[0] in LIVE and (died or now[1] > before[1])
