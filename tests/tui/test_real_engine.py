"""The app against an engine process. The engine is forked, which spares it the import of torch."""

import asyncio
import os
import signal
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest

from picca_engine.contract.run_folder import list_runs
from tests.support.forked import forking
from tests.support.screens import opened
from tests.support.tiny import write_tiny_profile

LIVE_VIEWS = ("accuracy", "spectrum", "drift", "step")


@pytest.fixture(autouse=True)
def _no_engine_outlives_the_test(logs):
    import_module("picca_engine.process.set_up")
    with forking():
        yield
    for run in list_runs(logs):
        if run.liveness.is_locked() and (pid := run.record()["pid"]):
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


async def test_a_run_is_launched_controlled_watched_by_two_killed_and_resumed(logs):
    write_tiny_profile(Path.cwd(), tasks=("low", "mid"), monitor={"every": 10})
    async with opened(size=(100, 30), refresh=5) as user:
        await user.press("enter")
        await user.paste("train.steps=100000 alerts.drift=0.01")
        await user.press("shift+tab", "shift+tab", "shift+tab", "enter")
        [run] = list_runs(logs)

        await user.sees("ALERT")
        assert user.bells >= 1
        panels = [user.app.board.panels[name] for name in LIVE_VIEWS]
        for panel, before in [(panel, panel.drawing) for panel in panels]:
            await user.until(lambda panel=panel, before=before: panel.drawing != before)

        await user.press("p")
        await user.sees("● paused")
        step = run.state().step
        await user.press("e")
        await user.sees(f"Estimated at step {step}.")
        await user.press("w")
        await user.sees(f"Saved at step {step}.")
        assert (run.state().step, run.state().saved.step) == (step, step)

        async def second_viewer():
            async with opened(run, (100, 30), readonly=True) as other:
                return other.text

        shown = await asyncio.create_task(second_viewer())
        assert "read-only  ● paused" in shown and f"{step}/100000" in shown

        os.kill(run.record()["pid"], signal.SIGKILL)
        await user.sees("x crashed")
        await user.sees("The end of engine.log")
        await user.press("y")
        assert user.app.clipboard == run.resume_command()

        await user.press("r")
        await user.until(lambda: user.app.board.watched.now.step > step)
        await user.press("s", "y")
        await user.sees("Stopped: a stop was requested.")
    assert run.state().saved.step == run.state().step > step
