"""The main screens, as text. The runs are simulated, so that they never vary."""

import pytest

from picca_tui.dashboard.listings import OfferedProfile
from tests.support.screens import opened
from tests.support.simulated import Simulation

FIFTY = [f"task-{number:02}" for number in range(1, 51)]
PAGES = {"o": "overview", "m": "matrix", "g": "geometry", "t": "speed"}
CASES = {
    "3-tasks-80x24": ({}, (80, 24), False, "omgt"),
    "2-tasks-200x50": ({"tasks": FIFTY[:2]}, (200, 50), False, "om"),
    "50-tasks-80x24-ascii": ({"tasks": FIFTY, "steps": 4, "every": 2}, (80, 24), True, "omg"),
    "50-tasks-200x50": ({"tasks": FIFTY, "steps": 4, "every": 2}, (200, 50), False, "om"),
}


@pytest.mark.parametrize("case", CASES)
async def test_the_pages_of_a_live_run(case, logs):
    shape, size, ascii, keys = CASES[case]
    simulation = Simulation(**shape)
    run = simulation.record(logs, "live", until=simulation.steps * len(simulation.tasks) * 7 // 8)
    with run.liveness.held():
        async with opened(run, size, ascii=ascii) as user:
            for key in keys:
                await user.press(key)
                user.matches_snapshot(f"{PAGES[key]}-{case}")


async def test_a_finished_run_its_replay_and_the_help(logs):
    async with opened(Simulation().record(logs, "done")) as user:
        user.matches_snapshot("finished-80x24")
        await user.press("{")
        user.matches_snapshot("replay-80x24")
        await user.press("?")
        user.matches_snapshot("help-80x24")


async def test_home_and_compare(logs, monkeypatch):
    offered = [OfferedProfile("demo", "", shipped=True)]
    monkeypatch.setattr("picca_tui.dashboard.screens.home.offered_profiles", lambda runs: offered)
    for method in ("lora", "picca"):
        for seed in (0, 1):
            Simulation(method=method, seed=seed).record(logs, f"{method}-{seed}")
    async with opened() as user:
        await user.until(lambda: "reading" not in user.text)
        user.matches_snapshot("home-80x24")
        await user.press("c")
        await user.sees("4 runs in 2 groups")
        await user.look()
        user.matches_snapshot("compare-80x24")


async def test_a_screen_comes_back_the_same_from_any_size(logs):
    async with opened(Simulation().record(logs, "done")) as user:
        before = user.text
        for size in ((200, 50), (31, 9), (3, 2), (80, 24)):
            await user.resize(*size)
            assert {strip.cell_length for strip in user.strips} == {size[0]}
        assert user.text == before
