"""Whatever the event schema lets through, every page can draw at any size."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from textual.geometry import Region

from picca_engine.contract import events
from picca_engine.contract.state import RunState
from picca_tui.dashboard.panels import status
from picca_tui.dashboard.panels.matrix import CHANGE, MEANINGS, MatrixView
from picca_tui.dashboard.screens.pages import Pages
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.drawing.lines import Room, fit, text_of, width_of
from picca_tui.drawing.palette import Palette
from tests.support.simulated import Simulation

numbers = st.sampled_from([float("nan"), float("inf"), None, 0.0, -3.0, 1e-30, 0.5, 55.5, 100.0, 1e300])
rows = st.lists(numbers, max_size=4)
counts = st.sampled_from([-1, 0, 1, 2, 3, 7, 10**9])
names = st.sampled_from(["", "a", "kept", "[/]", "\x1b[2J", "猫🐈" * 30, "two\nlines"])
named = st.dictionaries(names, numbers, max_size=3)
at = {"time": st.sampled_from([0.0, 5.0, 1e18]), "step": counts}
odd_events = st.one_of(
    st.builds(
        events.Start,
        protocol=names,
        method=names,
        model=names,
        seed=counts,
        tasks=st.lists(names, max_size=3),
    ),
    st.builds(events.Plan, steps=st.lists(counts, max_size=4), metric=names, device=names),
    st.builds(events.Phase, name=names, done=counts, total=counts),
    st.builds(events.Step, task=counts, task_step=counts, losses=named, ms=numbers, data_ms=numbers, **at),
    st.builds(events.Estimate, task=counts, scores=rows, holdout=named, **at),
    st.builds(events.Evaluation, row=counts, scores=rows, holdout=named, **at),
    st.builds(
        events.Drift,
        task=counts,
        spectrum=rows,
        start_spectrum=rows,
        image_angles=rows,
        text_angles=rows,
        **at,
    ),
    st.builds(events.System, gpu_percent=numbers, gpu_memory_gb=numbers, gpu_memory_total_gb=numbers, **at),
    st.builds(events.Alert, kind=names, message=names, **at),
)
views = st.builds(
    MatrixView, metric=st.sampled_from([None, *MEANINGS]), values=st.sampled_from([None, CHANGE])
)
sizes = st.sampled_from([(80, 21), (200, 47), (40, 12), (17, 30), (300, 5)])


@pytest.fixture
def watched(logs):
    run = Simulation().record(logs, "run", until=0)
    with run.liveness.held():
        yield WatchedRun(run)


@settings(suppress_health_check=list(HealthCheck))
@given(st.integers(0, 3), st.lists(odd_events, min_size=4, max_size=12), views, sizes, st.booleans())
def test_every_panel_draws_printable_lines_in_known_inks(watched, steps, happened, view, size, ascii):
    watched.reader.state = RunState()
    for event in (*Simulation(steps=1).events(until=steps), *happened):
        watched.now.apply(event)
    watched.go_to(None)
    for _ in ("the present", "a replay"):
        room, pages = Room(size[0], 1, ascii), Pages(watched, view, "")
        lines = [status.title_line(watched, room, False), status.progress_line(watched, room)]
        lines += status.banners(watched, room, dismissed_until=0, readonly=False)
        for page in (pages.overview, pages.matrix, pages.geometry, pages.speed, pages.log):
            for tile in page(Region(0, 0, *size)):
                if tile.is_legible:
                    drawing = tile.painter(Room(tile.region.width - 4, tile.region.height - 2, ascii))
                    lines += [*drawing.head, *drawing.lines, *drawing.figures, *drawing.notes]
        for line in (fit(line, size[0]) for line in lines):
            assert width_of(line) == size[0] and text_of(line).isprintable()
            assert all(Palette().style(ink) for _, ink in line)
        watched.travel(-1, by_task=False)
