"""Replay, snapshots and reading in slices must each agree with reading every event."""

import pytest

from picca_engine.contract import event_reader as replay
from picca_engine.contract import events
from picca_engine.contract.state import MOST_BUCKETS, MOST_FRAMES, RunState, Series
from picca_tui.dashboard import watched_run
from picca_tui.dashboard.panels import accuracy, geometry, matrix, steps
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.drawing.lines import Room
from picca_tui.standings import task_standings
from tests.support.simulated import Simulation, write_snapshot

PAINTERS = (
    accuracy.accuracy_table,
    accuracy.accuracy_curves,
    geometry.spectrum,
    geometry.subspace_drift,
    geometry.drift_against_loss,
    steps.losses,
    steps.step_time,
    steps.step_spread,
    steps.speed_figures,
    lambda state, room: matrix.heat_map(state, room, matrix.MatrixView()),
)


def folded(happened):
    state = RunState()
    for event in happened:
        state.apply(event)
    return state


def drawn(state):
    return [painter(state, Room(140, 8)) for painter in PAINTERS]


def test_replay_shows_every_panel_as_it_was_then(logs):
    watched = WatchedRun(Simulation(steps=20).record(logs, "done"))
    moments = replay.moments(watched.now)
    assert len(moments) == 7
    for moment in moments:
        watched.go_to(moment)
        assert drawn(watched.shown) == drawn(folded(Simulation(steps=20).events(until=moment.step))), moment


@pytest.mark.parametrize(
    ("until", "by_task", "stops"),
    [
        (None, True, [80, 40, 0, 0]),
        (None, False, [110, 100, 90, 80]),
        (85, True, [80, 40, 0, 0]),
        (95, True, [80, 40, 0, 0]),
        (95, False, [90, 80, 70, 60]),
    ],
)
def test_going_back_misses_no_stop(until, by_task, stops, logs):
    watched = WatchedRun(Simulation().record(logs, "run", until=until))
    for step in stops:
        watched.travel(-1, by_task=by_task)
        assert watched.moment.step == step


def test_a_snapshot_and_the_rest_give_the_whole(logs):
    run = Simulation().record(logs, "run")
    whole, lines = run.reader().catch_up(), run.events_file.read_bytes().splitlines(keepends=True)
    run.events_file.write_bytes(b"".join(lines[:70]))
    write_snapshot(run)
    run.events_file.write_bytes(b"".join(lines))
    assert run.reader().offset > 0
    assert run.reader().catch_up() == whole


def test_a_long_history_is_read_in_slices_and_is_not_called_the_present_before_its_end(logs, monkeypatch):
    monkeypatch.setattr(watched_run, "READING_SECONDS", -1)
    run = Simulation(steps=5).record(logs, "run")
    watched, shares = WatchedRun(run), []
    while not watched.is_known:
        shares.append(watched.read_share)
        watched.poll()
    assert len(shares) > 15 and shares == sorted(set(shares))
    assert (watched.status, watched.now) == ("finished", run.reader().catch_up())


def test_thinning_bounds_a_curve_and_keeps_its_extremes():
    series = Series()
    for step in range(1, 10_001):
        series.add(step, 99.0 if step == 1234 else 1.0)
    assert len(series.buckets) <= MOST_BUCKETS
    assert max(bucket.high for bucket in series.buckets) == 99
    assert sum(bucket.count for bucket in series.buckets) == series.buckets[-1].step == 10_000


def test_thinning_keeps_the_first_estimate_and_the_last_of_each_task():
    state = folded(events.Estimate(step=step, task=(step - 1) // 777, scores=[]) for step in range(3000))
    assert len(state.estimates) <= MOST_FRAMES + 3
    assert {0, 777, 1554, 2331, 2999} <= {estimate.step for estimate in state.estimates}


def test_forgetting_on_an_estimate_is_measured_against_that_samples_best():
    state = folded(
        [
            events.Start(protocol="mtil", method="lora", model="m", seed=0, tasks=["a", "b"]),
            events.Estimate(step=5, task=0, scores=[95, 10]),
            events.Estimate(step=10, task=0, scores=[80, 10]),
            events.Evaluation(step=10, row=0, scores=[90, 12]),
            events.Estimate(step=15, task=1, scores=[77, 50]),
        ]
    )
    assert [(one.lost, one.sampled) for one in task_standings(state)] == [(3, True), (None, True)]


@pytest.mark.parametrize("metric", matrix.MEANINGS)
def test_the_cells_behind_a_metric_are_exactly_those_that_move_it(metric):
    state = folded(Simulation(["a", "b", "c", "d"], steps=1).events())
    before, moving = matrix.metrics_so_far(state)[metric], set()
    for row in range(4):
        for column in range(4):
            state.evaluations[row].scores[column] += 1e-3
            if abs(matrix.metrics_so_far(state)[metric] - before) > 1e-9:
                moving.add((row, column))
            state.evaluations[row].scores[column] -= 1e-3
    assert matrix.cells_behind(metric, state) == moving
