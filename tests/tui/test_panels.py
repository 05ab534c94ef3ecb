"""What a panel must show in little room, and without colour."""

import re

import pytest

from picca_engine.contract.state import RunState
from picca_tui.dashboard.panels import accuracy, breakdown, geometry
from picca_tui.drawing.lines import Room, join, text_of
from tests.support.screens import opened
from tests.support.simulated import Simulation


def state_of(simulation):
    state = RunState()
    for event in simulation.events():
        state.apply(event)
    return state


def shown(drawing, room):
    """With as many notes as its border has room for."""
    return "\n".join(map(text_of, [*drawing.lines[: room.height], join(drawing.notes, room.width)]))


@pytest.mark.parametrize("width", [28, 39, 100])
def test_the_legend_names_every_curve(width):
    tasks, room = ["demo-textures", "demo-science", "demo-digits"], Room(width, 9)
    drawn = shown(accuracy.accuracy_curves(state_of(Simulation(tasks, method="lora")), room), room)
    assert all(name in drawn for name in (*tasks, "held out"))


def test_without_colour_each_correlation_has_its_curve_s_mark():
    drawing = geometry.drift_against_loss(state_of(Simulation()), Room(36, 6, colour=False))
    assert [text_of(figure)[:4] for figure in drawing.figures] == ["* r ", "o r "]
    assert [text_of(note) for note in drawing.notes[:2]] == ["* earlier tasks", "o held out"]


@pytest.mark.parametrize("source", ["probe", "certificate"])
@pytest.mark.parametrize("change", [0.005, -0.005])
def test_a_change_of_five_thousandths_in_one_correlation_is_a_tall_bar(source, change):
    state = state_of(Simulation())
    movement = geometry.movement_of(state, source)
    movement.spectrum = [value + change * (rank == 20) for rank, value in enumerate(movement.start_spectrum)]
    rows = [text_of(line) for line in geometry.spectrum_change(state, Room(23, 5), source).lines[:-1]]
    assert all(re.search("[⠁-⣿]", row) for row in rows)


def test_a_held_out_set_counts_in_the_headline():
    state = state_of(Simulation(["only"]))
    line = breakdown.kind_of_forgetting(state, breakdown.most_forgotten(state), Room(80, 1))
    assert text_of(line).startswith(" kept ▼ 1.0")
    assert "held out ▼ 1.0" in map(text_of, accuracy.accuracy_table(state, Room(44, 8)).figures)


@pytest.mark.parametrize("method", ["picca", "lora"])
async def test_the_accuracy_curve_stays_at_80_by_24_beside_a_long_table(method, logs):
    simulation = Simulation([f"task-{number}" for number in range(8)], steps=4, every=2, method=method)
    async with opened(simulation.record(logs, "long")) as user:
        assert "ccuracy by step" in user.text
