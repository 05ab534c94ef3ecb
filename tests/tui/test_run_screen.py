import time

import pytest
from rich.color import ColorType

from picca_engine.contract import events
from picca_engine.stored import read_json, seal, write_json
from picca_tui.dashboard.app import say_how_it_stands
from picca_tui.dashboard.keys import KEYS
from picca_tui.drawing.palette import Palette
from picca_tui.view_options import Theme
from tests.support.recorded import append_events
from tests.support.screens import opened
from tests.support.simulated import BEGAN, Simulation

ODD_NAMES = ["[bold red]a[/b]", "\x1b[31mred\x1b]0;x\x07", "猫と犬🐈"]


@pytest.fixture
def live(logs):
    """A run at step 55 of 120, whose lock the test holds in place of an engine."""
    run = Simulation().record(logs, "live", until=55)
    with run.liveness.held():
        yield run


def requests_to(run):
    return {file.name for file in run.requests.iterdir()}


async def test_keys_become_requests_and_stop_asks_first(live):
    async with opened(live) as user:
        await user.press("p", "e", "w")
        assert requests_to(live) == {"pause", "evaluate", "save"}
        await user.press("p", "s", "enter")
        assert requests_to(live) == {"evaluate", "save"}
        await user.press("s", "y")
        assert "stop" in requests_to(live)
        assert "stopping" in user.text


async def test_readonly_has_no_control_by_key_help_or_palette(live):
    async with opened(live, readonly=True) as user:
        await user.press("p", "e", "w", "s", "y", "?")
        assert "Overview" in user.text and "Pause" not in user.text
        await user.press("escape", ":")
        await user.sees("Overview")
        await user.paste("pause")
        await user.sees("No matches")
        await user.press("escape", "h", "s", "y", "n")
        assert "Profiles" in user.text and "New run" not in user.text
    assert requests_to(live) == set()


async def test_the_palette_runs_what_the_key_would(live):
    async with opened(live) as user:
        await user.press(":")
        await user.paste("checkpoint")
        await user.until(lambda: "Save a checkpoint" in user.text and "Overview" not in user.text)
        await user.press("enter")
        await user.until(lambda: requests_to(live) == {"save"})


@pytest.mark.parametrize("screen", ["home", "run", "compare"])
def test_no_key_has_two_meanings_on_a_screen(screen):
    names = [
        name
        for key in KEYS
        if key.screen in (screen, "everywhere")
        for name in (key.keys or key.shown).split(",")
    ]
    assert len(names) == len(set(names))


async def test_an_alert_rings_once_and_stays_until_dismissed(live):
    async with opened(live) as user:
        append_events(live, events.Alert(time=BEGAN + 55, step=55, kind="drift", message="it has turned"))
        assert "ALERT  it has turned" in await user.look()
        assert "ALERT" in await user.look()
        assert user.bells == 1
        await user.press("x")
        assert "ALERT" not in user.text
        await user.press("l")
        assert "alert at step 55: it has turned" in user.text


async def test_an_engine_that_holds_the_run_in_silence_shows_as_frozen(live):
    async with opened(live) as user:
        beat = read_json(live.liveness.heartbeat_file)
        write_json(live.liveness.heartbeat_file, beat | {"time": time.time() - 60})
        assert "FROZEN" in await user.look()
        assert user.bells == 1


async def test_replay_stays_put_while_the_run_goes_on(live):
    async with opened(live) as user:
        await user.press("[")
        assert "in eurosat, step 50" in user.text
        await user.press("{")
        then = user.text.splitlines()[3:]
        assert "after aircraft, step 40" in user.text
        append_events(live, *(event for step in range(56, 71) for event in Simulation().events_of_step(step)))
        assert (await user.look()).splitlines()[3:] == then
        await user.press("n")
        assert "REPLAY" not in user.text and "30/40" in user.text


async def test_the_log_is_filtered_and_copied(live):
    live.log_file.write_text("alpha one\n\x1b[1mbeta\x1b[0m [two]\nAlpha three\n")
    async with opened(live) as user:
        await user.press("l")
        assert "beta [two]" in user.text
        await user.press("/")
        await user.paste("alpha")
        await user.press("enter", "y")
        assert "beta" not in user.text
        assert user.app.clipboard == "alpha one\nAlpha three"


async def test_the_profile_is_shown_and_any_panel_fills_the_screen(live):
    async with opened(live) as user:
        await user.press("tab", "tab", "z")
        assert user.text.count("╭") == 1
        await user.press("c", "/")
        await user.paste("train steps")
        assert "[train]" in user.text and "steps = 40" in user.text and "[model]" not in user.text


async def test_half_written_and_unknown_events_and_nan_are_survived(live):
    step = '{"type":"step","time":1,"step":56,"task":1,"task_step":16,"losses":{"task":NaN},"ms":Infinity}'
    unknown, step = (
        seal(line.encode(), live.id).decode() + "\n" for line in ('{"type": "hologram", "time": 1}', step)
    )
    async with opened(live) as user:
        with live.events_file.open("a") as file:
            file.write(unknown + step[:40])
        assert "15/40" in await user.look()
        with live.events_file.open("a") as file:
            file.write(step[40:])
        shown = await user.look()
        assert "16/40" in shown and "not finite" in shown
        await user.press("l")
        assert "1 damaged or unknown" in user.text


async def test_odd_names_stay_text_and_keep_the_frames_straight(logs):
    run = Simulation().new_run(logs, "[red]run")
    append_events(run, *Simulation(ODD_NAMES).events(until=100))
    append_events(run, events.Alert(step=100, kind="forgetting", message=" ".join(ODD_NAMES)))
    async with opened(run, (120, 40)) as user:
        for key in "omlh":
            await user.press(key)
            assert "\x1b" not in user.text and "\x07" not in user.text
            assert {strip.cell_length for strip in user.strips} == {120}
            if key != "h":
                assert all(name in user.text for name in ("[bold red]a[/b]", "?[31mred", "猫と犬🐈"))
        assert "[red]run" in user.text


async def test_ascii_mode_covers_every_page_and_dialog(live):
    async with opened(live, ascii=True) as user:
        for key in (*"tlc?", "escape", "s", "n", ":", "escape", *"hc", "h", "n"):
            await user.press(key)
            assert user.text.isascii(), key


def colours_on(user):
    styles = {segment.style for strip in user.strips for segment in strip if segment.style}
    return {colour for style in styles for colour in (style.color, style.bgcolor) if colour}


@pytest.mark.parametrize("theme", Theme)
async def test_a_terminal_of_16_colours_is_sent_no_others(theme, live):
    async with opened(live) as user:
        user.app.palette = Palette(theme, sixteen=True)
        await user.press("d", "m")
        assert {colour.type for colour in colours_on(user)} <= {ColorType.STANDARD, ColorType.DEFAULT}
        assert len(colours_on(user)) > 3


async def test_no_color_leaves_none_and_tells_curves_apart_by_marks(live, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with opened(live) as user:
        assert {colour.type for colour in colours_on(user)} <= {ColorType.DEFAULT}
        assert "* served  o merged" in user.text


async def test_leaving_a_live_run_says_how_to_come_back(live, capsys):
    async with opened(live) as user:
        await user.press("q")
    say_how_it_stands(user.app.first)
    assert f"picca-tui attach {live.path}" in capsys.readouterr().out
    assert requests_to(live) == set()


async def test_quitting_just_after_a_crash_is_no_clean_end(live):
    async with opened(live) as user:
        user.app.panic("a fault")
        await user.app.action_quit()
    assert user.app.return_code == 1
