import asyncio
import signal
from importlib import import_module
from pathlib import Path

import pytest

from picca_engine.contract import events
from picca_engine.errors import InputError
from picca_engine.host.resources import Gpu
from picca_engine.settings.loading import shipped_profiles
from picca_tui.dashboard.screens.launch import TYPING_PAUSE_SECONDS, split_overrides
from tests.support.forked import forking
from tests.support.recorded import append_events, record_run, write_profile
from tests.support.screens import opened
from tests.support.simulated import Simulation


def row_of(user, name):
    return next(line for line in user.text.splitlines() if f" {name} " in line)


async def test_runs_show_their_true_status_even_beside_a_damaged_one(logs):
    names = ("done", "dead", "live", "halted", "broken")
    runs = {
        name: Simulation(steps=4).record(logs, name, until=None if name == "done" else 6) for name in names
    }
    append_events(runs["halted"], events.End(status="stopped", exit_code=130))
    runs["broken"].record_file.write_text("{")
    statuses = dict(zip(names, ("finished", "crashed", "running", "stopped", "unreadable"), strict=True))
    async with opened(size=(120, 30)) as user:
        with runs["live"].liveness.held():
            await user.until(lambda: all(statuses[name] in row_of(user, name) for name in names))
            assert f"{runs['done'].summary()['metrics']['last']:.1f}" in row_of(user, "done")
        await user.look()
        assert "crashed" in row_of(user, "live")
        assert user.bells == 1


async def test_the_user_s_profiles_come_before_the_shipped_ones_and_each_once(logs):
    record_run(write_profile(Path("far/away")), logs)
    record_run(write_profile(Path(), name="mine.toml"), logs)
    write_profile(Path("photos"), name="picca.toml")
    write_profile(Path("profiles"), shipped_profiles()["xtail"].read_text(), "xtail.toml")
    async with opened() as user:
        names = [profile.name for profile in user.app.board.profiles]
    assert names[:4] == ["mine.toml", "far/away/profile.toml", "photos/picca.toml", "demo"]
    assert len(names) == 3 + len(shipped_profiles())


async def test_the_cursor_stays_on_its_run_when_a_newer_one_arrives(logs):
    Simulation(steps=2).record(logs, "old")
    async with opened() as user:
        Simulation(steps=2).record(logs, "young").update_record(created=2e9)
        await user.look()
        await user.press("enter")
        assert user.app.board.watched.run.name == "old"
        await user.press("escape")
        assert "Profiles" in user.text


async def test_the_form_refuses_a_bad_override_and_launches_on_the_chosen_gpu(logs, monkeypatch):
    started = []
    cards = [Gpu(index, "H100", 1.0, 80.0, 0.0, 70.0) for index in range(2)]
    monkeypatch.setattr("picca_tui.dashboard.screens.launch.visible_gpus", lambda: cards)
    monkeypatch.setattr(
        "picca_tui.dashboard.screens.launch.start_engine", lambda run, detach: started.append(run)
    )
    write_profile(Path(), name="mine.toml")
    async with opened(size=(100, 30)) as user:
        await user.press("enter")
        await user.paste("train.stps=7")
        await user.sees("Cannot run")
        assert "steps" in user.text.partition("Cannot run")[2]
        await user.press("ctrl+u")
        await user.paste("train.steps=7 method.name=lora")
        await user.press("tab", "tab", "tab", "down", "down", "enter")
        assert not logs.exists()
        await user.press("enter")
    profile = started[0].profile()
    assert (profile.train.steps, profile.method.name, profile.train.device) == (7, "lora", "cuda:1")


async def test_the_form_shows_what_a_check_says_and_ends_one_that_is_left():
    import_module("picca_engine.jobs.check")
    write_profile(Path(), name="mine.toml")
    async with opened(size=(100, 30)) as user:
        await user.press("enter", *["tab"] * 5)
        await user.sees("Valid")
        await asyncio.sleep(TYPING_PAUSE_SECONDS)
        form = user.app.screen
        # The second check is started afresh, so that it is still at work when the form is left.
        with forking():
            await user.press("enter")
        await user.sees("Check failed")
        assert "error: c: not a catalogue name" in form.verdict.text()
        await user.press("enter")
        process = form.check.job.process
        await user.press("escape")
        await user.until(lambda: process.returncode is not None)
        assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("typed", "items"),
    [
        ("", []),
        ("a.b=1  c=x", ["a.b=1", "c=x"]),
        ("a = 1, c=x; d=2", ["a = 1", "c=x", "d=2"]),
        ("--set a=1 --set='c=two words'", ["a=1", "c=two words"]),
        ('a="x y=1" b=[{n = 1, m = 2}] c=/my data', ['a="x y=1"', "b=[{n = 1, m = 2}]", "c=/my data"]),
    ],
)
def test_overrides_as_people_type_them(typed, items):
    assert split_overrides(typed) == items


def test_an_override_without_a_key_is_refused():
    with pytest.raises(InputError, match="lora: write key=value"):
        split_overrides("lora")
