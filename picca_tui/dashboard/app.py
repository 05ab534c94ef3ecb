"""The full-screen app: its screens, the one timer that drives them, and the lines that it leaves behind."""

import os
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from rich.console import RenderableType
from textual.filter import LineFilter
from textual.screen import Screen
from textual.timer import Timer

from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import summarise
from picca_engine.contract.zero_shot import name_gaps, zero_shot_of
from picca_engine.errors import ExitCode, InputError
from picca_tui.dashboard.panels.status import headline
from picca_tui.dashboard.panels.texts import cause_of_end
from picca_tui.dashboard.screens.board import Board, Host
from picca_tui.dashboard.screens.dialogs import KeyCommands
from picca_tui.dashboard.screens.run import RunScreen, next_of
from picca_tui.dashboard.terminal import TerminalDriver
from picca_tui.dashboard.theme import AsciiFilter, textual_theme
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.dashboard.widgets import Sheet
from picca_tui.drawing.lines import join, text_of
from picca_tui.drawing.palette import Palette
from picca_tui.output import open_console, say
from picca_tui.view_options import Theme, ViewOptions

REFRESH_RATES = (0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0)


class PiccaApp(Host):
    CSS_PATH = "app.tcss"
    TITLE = "picca-tui"
    COMMANDS: ClassVar[Any] = {KeyCommands}

    def __init__(
        self, run: RunFolder | None, *, logs: Path, view: ViewOptions, readonly: bool = False
    ) -> None:
        # Textual draws on that stream.
        self.can_draw_unicode = "utf" in (sys.__stderr__ or sys.stderr).encoding.lower()
        self._ascii_filter = AsciiFilter(enabled=view.ascii or not self.can_draw_unicode)
        if not os.environ.get("NO_COLOR"):
            # The convention is that an empty value counts for nothing; Textual counts it.
            os.environ.pop("NO_COLOR", None)
        # The palette picks its own colours for each depth, so Textual must not turn them into RGB.
        super().__init__(driver_class=TerminalDriver, ansi_color=True)
        self.logs = logs
        self.readonly = readonly
        self.refresh_rate = view.refresh
        self.began_at_home = run is None
        self.first = WatchedRun(run) if run else None
        self.opened = {run.path: self.first} if run and self.first else {}
        self.first_screen: Board | None = RunScreen(self.first) if self.first else None
        self.animation_level = "none"
        self._painted_at = 0.0
        self._timer: Timer | None = None
        self._early_poll: Timer | None = None
        sixteen = self.console.color_system not in ("256", "truecolor")
        self.palette = Palette(Theme.TERMINAL if self.no_color else Theme(view.theme), sixteen)
        self._dress()

    @property
    def ascii(self) -> bool:
        return self._ascii_filter.enabled

    @property
    def board(self) -> Board | None:
        """The screen of panels, also when a dialog lies over it."""
        return next((screen for screen in reversed(self.screen_stack) if isinstance(screen, Board)), None)

    def get_line_filters(self) -> list[LineFilter]:
        return [*super().get_line_filters(), *([self._ascii_filter] if self.ascii else [])]

    def on_mount(self) -> None:
        if self.first_screen:
            self.push_screen(self.first_screen)
        else:
            self.go_home()
        self._start_timer()
        self.call_after_refresh(self.tick)

    def panic(self, *renderables: RenderableType) -> None:
        self.exit(return_code=ExitCode.FAILED)
        super().panic(*renderables)

    def exit(self, result: None = None, return_code: int = 0, message: RenderableType | None = None) -> None:
        # A key or a signal that comes just after a crash must not turn it into a clean end.
        super().exit(result, self.return_code or return_code, message)

    def _start_timer(self) -> None:
        if self._timer:
            self._timer.stop()
        # However seldom it paints, it looks every second, so that a crash or an alert shows at once.
        self._timer = self.set_interval(1 / max(self.refresh_rate, 1.0), self.tick)

    def tick(self) -> None:
        if (board := self.board) is None:
            return
        urgent = board.poll()
        if self.first and was_refused(self.first) and getattr(board, "watched", None) is self.first:
            self.exit()
        elif urgent or time.monotonic() - self._painted_at >= 0.9 / self.refresh_rate:
            self._painted_at = time.monotonic()
            board.paint()

    def poll_soon(self) -> None:
        """Polls a screen that has more to read before the timer would. Several calls bring one poll."""
        if self._early_poll:
            self._early_poll.stop()
        self._early_poll = self.set_timer(0.01, self.tick)

    def open_run(self, run: RunFolder) -> None:
        watched = self.opened[run.path] = self.opened.get(run.path) or WatchedRun(run)
        watched.poll()
        self.show(RunScreen(watched))

    def go_home(self) -> None:
        from picca_tui.dashboard.screens.home import HomeScreen

        if not self.is_screen_installed("home"):
            self.install_screen(HomeScreen(self.logs), "home")
        self.show("home")

    def compare(self, runs: Sequence[RunFolder]) -> None:
        from picca_tui.dashboard.screens.compare import CompareScreen

        self.show(CompareScreen(runs))

    def show(self, screen: Screen[Any] | str) -> None:
        if len(self.screen_stack) > 1:
            self.switch_screen(screen)
        else:
            self.push_screen(screen)

    def _dress(self) -> None:
        theme = textual_theme(self.palette)
        self.register_theme(theme)
        self.theme = theme.name

    def _redraw(self, message: str) -> None:
        for screen in self.screen_stack:
            for sheet in screen.query(Sheet):
                sheet.redraw()
                sheet.refresh()
        if self.board:
            self.board.flash(message)

    def action_next_theme(self) -> None:
        if self.no_color:
            return self._redraw("NO_COLOR is set, so there is only one theme.")
        self.palette = replace(self.palette, theme=next_of(list(Theme), self.palette.theme))
        self._dress()
        return self._redraw(f"Theme: {self.palette.theme}. PICCA_THEME={self.palette.theme} keeps it.")

    def action_toggle_ascii(self) -> None:
        if not self.can_draw_unicode:
            return self._redraw("This terminal's encoding is not UTF-8, so it stays ASCII only.")
        self._ascii_filter.enabled = not self.ascii
        return self._redraw("ASCII only. PICCA_ASCII=1 keeps it." if self.ascii else "Unicode.")

    def action_refresh_rate(self, direction: int) -> None:
        beyond = [rate for rate in REFRESH_RATES[::direction] if (rate - self.refresh_rate) * direction > 0]
        self.refresh_rate = next(iter(beyond), self.refresh_rate)
        self._start_timer()
        if self.board:
            self.board.flash(f"Painting every {1 / self.refresh_rate:g} s.")


def watch(run: RunFolder | None, *, logs: Path, view: ViewOptions, readonly: bool = False) -> int:
    """Opens a run's dashboard, or with None the home screen, and returns the command's exit code."""
    return _run_to_the_end(PiccaApp(run, logs=logs, view=view, readonly=readonly))


def watch_compared(runs: Sequence[RunFolder], *, logs: Path, view: ViewOptions, group_seeds: bool) -> int:
    from picca_tui.dashboard.screens.compare import CompareScreen

    app = PiccaApp(None, logs=logs, view=view)
    app.first_screen = CompareScreen(runs, group_seeds=group_seeds)
    return _run_to_the_end(app)


def _run_to_the_end(app: PiccaApp) -> int:
    app.run()
    for watched in app.opened.values():
        watched.poll()
        if watched is app.first or watched.status == "running":
            say_how_it_stands(watched)
    return app.return_code or (app.first.exit_code if app.first else ExitCode.DONE)


LOG_LINES = 10


def was_refused(watched: WatchedRun) -> bool:
    """Returns whether the engine found bad input, so that there is no training to look at."""
    return watched.exit_code == ExitCode.BAD_INPUT and not watched.now.step


def say_how_it_stands(watched: WatchedRun) -> None:
    if was_refused(watched):
        InputError(*cause_of_end(watched).splitlines()).report()
    else:
        died = watched.status in ("failed", "crashed")
        say(open_console(sys.stderr if died else sys.stdout), "\n".join(_closing_lines(watched)))


def _closing_lines(watched: WatchedRun) -> list[str]:
    run = watched.run
    state = watched.now
    folder = shlex.quote(str(run.path))
    if watched.status == "running":
        doing = "is stopping" if watched.is_asked_to("stop") else "is paused" if state.paused else "goes on"
        return [
            f"{run.name} {doing}.",
            f"Watch it: picca-tui attach {folder}",
            f"Stop it:  picca-tui stop {folder}",
        ]
    if watched.status == "finished":
        stand_in = ["The model is bridge, a small stand-in: it is not CLIP."]
        return [
            f"{run.name} finished.",
            text_of(join(headline(summarise(state, run.path)["metrics"]))),
            *(stand_in if state.start and state.start.model == "bridge" else []),
            *filter(None, [name_gaps(zero_shot_of(run, state))]),
            f"Results: {run.summary_file}",
        ]
    log = ["The end of engine.log:", *(f"  {line}" for line in run.log_tail(LOG_LINES))]
    return [
        f"{run.name} {watched.status} at step {state.step}.",
        *([cause_of_end(watched)] if watched.end is None or watched.end.message else []),
        *(log if watched.status == "crashed" else []),
        f"Resume it: {run.resume_command()}",
    ]
