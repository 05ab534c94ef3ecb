"""Several runs on one screen: results, the settings that differ, and overlaid curves."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from textual.geometry import Region

from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError, counted
from picca_tui.dashboard.keys import bindings
from picca_tui.dashboard.panels import compared
from picca_tui.dashboard.screens.board import Board
from picca_tui.dashboard.watched_run import READING_SECONDS, WatchedRun
from picca_tui.dashboard.widgets import Tile, columns, rows, top_and_rest
from picca_tui.drawing.lines import Line, Room, apart, join
from picca_tui.reports.comparison import Comparison, Member, Settings, stored_settings
from picca_tui.standings import QUANTITIES

LEAST_CHART = Room(50, 13)


class CompareScreen(Board):
    NAME = "compare"
    BINDINGS = bindings("compare")

    def __init__(self, runs: Sequence[RunFolder], *, group_seeds: bool = True) -> None:
        super().__init__()
        self.group_seeds = group_seeds
        self.comparison = Comparison([])
        self._unread = list(runs)
        self._read: list[tuple[WatchedRun, Settings]] = []
        self._problems: list[str] = []
        self._first_curve = 0
        self._stamp: Hashable = None

    def on_mount(self) -> None:
        self.poll()

    def poll(self) -> bool:
        deadline = time.monotonic() + READING_SECONDS
        was_reading = self._is_reading
        while self._unread and time.monotonic() < deadline:
            run = self._unread.pop(0)
            try:
                self._read.append((WatchedRun(run), stored_settings(run)))
            except InputError as error:
                self._problems.append(str(error))
        for watched, _ in self._read:
            if watched.status != "finished" and time.monotonic() < deadline:
                watched.poll()
        if self._is_reading:
            self.app.poll_soon()
        return was_reading and not self._is_reading

    @property
    def _is_reading(self) -> bool:
        return bool(self._unread) or not all(run.is_known or run.problem for run, _ in self._read)

    def paint(self) -> None:
        stamp = (self.group_seeds, *(watched.scores_stamp for watched, _ in self._read))
        if stamp != self._stamp:
            members = [
                Member(run.run, stored, replace(run.now, status=run.status)) for run, stored in self._read
            ]
            self.comparison = Comparison(members, group_seeds=self.group_seeds)
            self._stamp = stamp
        super().paint()

    def header(self, room: Room) -> list[Line]:
        members = self.comparison.members
        grouped = f" in {counted(len(self.comparison.groups), 'group')}" * self.group_seeds
        facts: list[Line] = [[(" Compare", "key")], [(counted(len(members), "run") + grouped, "")]]
        if any(member.settings.get("model.name") == "bridge" for member in members):
            facts.append([("bridge (not CLIP)", "")])
        title = apart(
            join(facts, gap=(" · ", "faint")), [("reading " * self._is_reading, "warn")], room.width
        )
        problems = [*self._problems, *(watched.problem for watched, _ in self._read if watched.problem)]
        return [title, *([(f" {problem}", "bad")] for problem in problems[:2])]

    def footer(self, room: Room) -> tuple[list[Line], list[Line]]:
        return self.hints("g", "v", "z", "h", "y", "tab", ":"), self.hints("q", "?")

    def tiles(self, area: Region) -> list[Tile]:
        comparison = self.comparison
        results_at, lower = top_and_rest(area, min(len(comparison.groups) + 3, area.height * 2 // 5))
        settings_width = min(max(lower.width // 4, 28), lower.width // 2)
        charts_at, settings_at = lower.split_vertical(lower.width - settings_width)
        across = min(max(charts_at.width // LEAST_CHART.width, 1), 3)
        down = min(max(charts_at.height // LEAST_CHART.height, 1), 2)
        regions = [region for row in rows(charts_at, *[1] * down) for region in columns(row, *[1] * across)]
        quantities = QUANTITIES[self._first_curve :] + QUANTITIES[: self._first_curve]
        charts = []
        for index, (region, quantity) in enumerate(zip(regions, quantities, strict=False)):
            painter = partial(compared.overlay, comparison, quantity)
            charts.append(Tile(f"curve{index}", region, painter, (self._stamp, quantity)))
        return [
            *charts,
            Tile("settings", settings_at, partial(compared.settings, comparison), self._stamp),
            Tile("results", results_at, partial(compared.results, comparison), self._stamp),
        ]

    def can(self, action: str) -> bool:
        return action != "filter"

    def leave(self) -> None:
        self.action_home()

    def action_group(self) -> None:
        self.group_seeds = not self.group_seeds
        self.paint()

    def action_curve(self) -> None:
        self._first_curve = (self._first_curve + 1) % len(QUANTITIES)
        self.paint()
