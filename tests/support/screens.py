"""The full-screen app under a pilot: its keys, what it shows, and snapshots of that."""

import asyncio
import os
import time
from contextlib import asynccontextmanager
from pathlib import Path

from textual import events
from textual.geometry import Size

from picca_tui.dashboard.app import PiccaApp
from picca_tui.view_options import ViewOptions
from tests.support.commands import PATIENCE_SECONDS

SNAPSHOTS = Path(__file__).parents[1] / "tui" / "snapshots"


class User:
    def __init__(self, pilot):
        self.pilot, self.app, self.bells = pilot, pilot.app, 0
        self.app.bell = self._ring

    def _ring(self):
        self.bells += 1

    async def settle(self):
        """A new panel is mounted, then sized, then drawn."""
        for _ in range(3):
            await self.pilot.pause(0)

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.settle()

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self.settle()

    async def resize(self, width, height):
        await self.pilot.resize_terminal(width, height)
        await self.until(lambda: self.app.screen.size == Size(width, height))
        await self.settle()

    async def look(self):
        """What the app's timer does once a second."""
        self.app.tick()
        self.app.board.paint()
        await self.settle()
        return self.text

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"it never happened:\n{self.text}"
            await asyncio.sleep(0.1)

    async def sees(self, words):
        await self.until(lambda: words in self.text)

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "".join(f"{strip.text.rstrip()}\n" for strip in self.strips)

    def matches_snapshot(self, name):
        file = SNAPSHOTS / f"{name}.txt"
        if os.environ.get("PICCA_UPDATE_SNAPSHOTS"):
            file.write_text(self.text, encoding="utf-8")
        hint = "if the change is meant, run with PICCA_UPDATE_SNAPSHOTS=1 and read the diff"
        assert self.text == file.read_text(encoding="utf-8"), f"{file.name}: {hint}"


@asynccontextmanager
async def opened(run=None, size=(80, 24), *, logs=Path("logs"), readonly=False, **view):
    """A run's dashboard, or the home screen."""
    app = PiccaApp(run, logs=logs, view=ViewOptions(**view), readonly=readonly)
    async with app.run_test(size=size) as pilot:
        user = User(pilot)
        await user.look()
        yield user
