"""The dashboard of one run."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from textual.geometry import Region

from picca_engine.contract.events import Estimate, Saved
from picca_engine.contract.run_folder import Request
from picca_tui.dashboard.keys import bindings, keys_of
from picca_tui.dashboard.panels import breakdown, status
from picca_tui.dashboard.panels.matrix import MEANINGS, MatrixView, choices_of_values
from picca_tui.dashboard.screens.board import Board
from picca_tui.dashboard.screens.pages import Pages
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.dashboard.widgets import Tile
from picca_tui.drawing.lines import Line, Room, join, key_hint, width_of
from picca_tui.standings import current_task, held_out_names, last_row, set_names

Choice = TypeVar("Choice")
REQUESTED = {
    "evaluate": "Asked for a fresh estimate; it is taken between two steps.",
    "save": "Asked for a checkpoint; it is saved between two steps.",
}
DONE = {"evaluate": "Estimated", "save": "Saved"}
Answer = Estimate | Saved


def next_of(choices: Sequence[Choice], current: Choice) -> Choice:
    return choices[(choices.index(current) + 1) % len(choices) if current in choices else 0]


class RunScreen(Board):
    NAME = "run"
    BINDINGS = bindings("run")

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__()
        self.watched = watched
        self.page = "overview"
        self.view = MatrixView()
        self._set: int | None = None
        """The index of the set that the user has chosen."""
        self._opened_from: tuple[str, int | None] = ("overview", None)
        self._dismissed_until = 0.0
        self._alarms = self._present_alarms()
        self._awaited: dict[Request, Answer | None] = {}
        """For each request under way, the answer that was the newest when it was made."""

    def header(self, room: Room) -> list[Line]:
        watched = self.watched
        readonly = self.app.readonly
        return [
            status.title_line(watched, room, readonly),
            status.progress_line(watched, room),
            *status.banners(watched, room, dismissed_until=self._dismissed_until, readonly=readonly),
            *self._forgetting(room),
        ]

    def _forgetting(self, room: Room) -> list[Line]:
        """Returns the line on forgetting from when a set can lose, so that panels do not jump with losses."""
        state = self.watched.shown
        holds_out = state.step and held_out_names(state)
        could_forget = (
            max(last_row(state), current_task(state) or 0) > 0 or holds_out or self._set is not None
        )
        if self.page != "overview" or not could_forget or self._chosen_set >= len(set_names(state)):
            return []
        return [breakdown.kind_of_forgetting(state, self._chosen_set, room)]

    @property
    def _chosen_set(self) -> int:
        return breakdown.most_forgotten(self.watched.shown) if self._set is None else self._set

    def tiles(self, area: Region) -> list[Tile]:
        row = self.view.row if self._opened_from[0] == "matrix" else None
        # The row of the task in training has no scores yet, but the live sample has.
        is_live = row == current_task(self.watched.shown) and row not in self.watched.shown.evaluations
        pages = Pages(self.watched, self.view, self.wanted, self._set, None if is_live else row)
        return list(getattr(pages, self.page)(area))

    def footer(self, room: Room) -> tuple[list[Line], list[Line]]:
        tabs: list[Line] = []
        for key in (key for key in keys_of("run") if key.action.startswith("page")):
            # Most pages are named after their key, and saying it once saves the room.
            label = key.label[1:] if room.width < 100 and key.label[0] == key.shown else f" {key.label}"
            inks = ("key bold underline", " bold underline") if key.label == self.page else ("key", "muted")
            tabs.append(list(zip((key.shown, label), inks, strict=True)))
        leave = key_hint("q", "detach" if self.watched.status == "running" else "quit")
        right = [*self.hints("s", "r"), leave, *self.hints("?")]
        pause = self.hints("p")
        if pause and self.watched.is_asked_to("pause"):
            pause = [key_hint("p", "go on")]
        for extra in (*pause, *self.hints("z"), key_hint("[", "replay"), *self.hints("h", "e", "w", ":")):
            if width_of(join([*tabs, extra, *right])) + 5 <= room.width:
                right.insert(-2, extra)
        return tabs, right

    def _present_alarms(self) -> set[Hashable]:
        watched = self.watched
        alarms: set[Hashable] = {alert.time for alert in watched.now.alerts}
        return alarms | ({watched.live_status} & {"frozen", "failed", "crashed"})

    def poll(self) -> bool:
        watched = self.watched
        before = (watched.status, watched.now.paused)
        was_known = watched.is_known
        watched.poll()
        alarms = self._present_alarms()
        ringing = bool(alarms - self._alarms) and was_known
        self._alarms = alarms
        if ringing:
            self.app.bell()
        if watched.status != before[0] and watched.status in ("failed", "crashed"):
            watched.go_to(None)
            self.page = "overview"
            self.zoomed = False
            self.choose("why")
        self._confirm_requests()
        if not watched.is_known:
            self.app.poll_soon()
        return ringing or before != (watched.status, watched.now.paused) or watched.is_known > was_known

    def _newest_answer(self, request: Request) -> Answer | None:
        state = self.watched.now
        return state.saved if request == "save" else state.estimates[-1] if state.estimates else None

    def _confirm_requests(self) -> None:
        for request, before in list(self._awaited.items()):
            answer = self._newest_answer(request)
            # A paused engine does not save the same step twice.
            if answer and (answer != before or (request == "save" and answer.step == self.watched.now.step)):
                del self._awaited[request]
                self.flash(f"{DONE[request]} at step {answer.step}.", "good")

    def can(self, action: str) -> bool:
        if action in ("pause", "request", "stop"):
            return self.watched.status == "running"
        return self.watched.can_resume if action == "resume" else True

    def action_page(self, page: str) -> None:
        if self.page == "breakdown" and self._opened_from[0] == "matrix":
            self._set = self._opened_from[1]
        self.page = page
        self.zoomed = False
        self.wanted = ""
        self.choose("")

    def action_explain(self) -> None:
        if self.page != "breakdown":
            self._opened_from = (self.page, self._set)
            self._set = self.view.column if self.page == "matrix" else self._chosen_set
            self.action_page("breakdown")

    def _choose_set(self, further: int) -> None:
        self._set = max(min(self._chosen_set + further, len(set_names(self.watched.shown)) - 1), 0)
        self.paint()

    async def action_filter(self) -> None:
        if self.page not in ("log", "config", "breakdown"):
            self.action_page("log")
        await super().action_filter()

    def action_travel(self, direction: int, by_task: bool) -> None:
        self.watched.travel(direction, by_task=by_task)
        self.paint()

    def action_now(self) -> None:
        self.watched.go_to(None)
        self.paint()

    def leave(self) -> None:
        if self.page == "breakdown":
            self.action_page(self._opened_from[0])
        elif self.watched.moment:
            self.action_now()
        elif self.page != "overview":
            self.action_page("overview")
        elif self.app.began_at_home:
            self.action_home()

    def action_behind(self) -> None:
        self._show_matrix(replace(self.view, metric=next_of([None, *MEANINGS], self.view.metric)))

    def action_values(self) -> None:
        choices = choices_of_values(self.watched.shown)
        self._show_matrix(replace(self.view, values=next_of(choices, self.view.values)))

    def _show_matrix(self, view: MatrixView) -> None:
        last = max(len(self.watched.shown.tasks) - 1, 0)
        self.view = replace(view, row=min(max(view.row, -1), last), column=min(max(view.column, 0), last))
        if self.page == "matrix":
            self.paint()
        else:
            self.action_page("matrix")

    def action_move(self, lines: int, pages: bool = False) -> None:
        if self.page == "matrix":
            self._show_matrix(replace(self.view, row=self.view.row + lines * (10 if pages else 1)))
        elif self.chosen and self.chosen.id == "accuracy":
            self._choose_set(lines * (self.chosen.page if pages else 1))
        else:
            super().action_move(lines, pages)

    def action_sideways(self, direction: int) -> None:
        if self.page == "matrix":
            self._show_matrix(replace(self.view, column=self.view.column + direction))
        elif self.page == "breakdown":
            self._choose_set(direction)
        else:
            self.action_travel(direction, False)

    def action_dismiss_alerts(self) -> None:
        self._dismissed_until = max((alert.time for alert in self.watched.now.alerts), default=0.0)
        self.paint()

    def action_pause(self) -> None:
        run = self.watched.run
        paused = self.watched.is_asked_to("pause")
        if self.attempt(lambda: run.withdraw("pause") if paused else run.request("pause")):
            self.flash("Going on." if paused else "Pausing; p goes on. The engine keeps its memory.")

    def action_request(self, request: Request) -> None:
        if self.attempt(lambda: self.watched.run.request(request)):
            self._awaited[request] = self._newest_answer(request)
            self.flash(REQUESTED[request])

    def action_stop(self) -> None:
        self.ask_to_stop(self.watched.run)

    def action_resume(self) -> None:
        if self.resume(self.watched.run):
            self.poll()
            self.flash("Resuming from the last checkpoint.")
