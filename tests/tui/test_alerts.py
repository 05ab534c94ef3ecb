import pytest

from picca_engine.contract import events
from picca_engine.process.monitor import Alerts
from picca_engine.settings.profile import AlertSettings
from picca_engine.training.controls import Controls, StopSignal
from picca_engine.training.journal import Journal
from tests.support.simulated import Simulation


@pytest.fixture
def run(logs):
    return Simulation().new_run(logs, "run")


def alerts_on(run, happened, **limits):
    controls = Controls(Journal(run), StopSignal())
    alerts = Alerts(AlertSettings(**limits), controls)
    controls.journal.listeners.append(alerts.on_event)
    for event in happened:
        controls.journal.write(event)
    return alerts


def raised(run):
    return [(alert.kind, alert.subject) for alert in run.state().alerts]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, []),
        ({"forgetting": 20, "drift": 45, "holdout_loss": 13}, []),
        ({"forgetting": 12}, [("forgetting", "aircraft")]),
        ({"drift": 20}, [("drift", "image")]),
        ({"holdout_loss": 5}, [("holdout_loss", "kept")]),
    ],
)
def test_each_limit_that_is_passed_raises_one_alert(limits, expected, run):
    """The first task ends 16 points down, the held-out set 12, and the towers turn 37° and 16°."""
    alerts = alerts_on(run, Simulation(method="lora").events(), **limits)
    assert raised(run) == expected
    assert not alerts.controls.stop.reason


def test_an_alert_stops_the_run_if_asked_but_not_again_after_a_resume(run):
    first = alerts_on(run, Simulation(method="lora").events(until=80), drift=20, stop=True)
    assert "the image tower has turned" in first.controls.stop.reason
    resumed = alerts_on(run, Simulation(method="lora").events(), drift=20, stop=True)
    assert not resumed.controls.stop.reason


def test_silence_is_a_stall_unless_the_run_is_paused(run):
    alerts = alerts_on(run, [events.Pause(paused=True)], stalled_seconds=10)
    alerts.on_silence(11)
    alerts.controls.journal.write(events.Pause(paused=False))
    alerts.on_silence(9)
    assert raised(run) == []
    alerts.on_silence(11)
    alerts.on_silence(12)
    assert raised(run) == [("stalled", "step 0")]


def test_what_the_parent_forgot_raises_nothing_in_a_continued_run(run):
    start = events.Start(
        protocol="mtil", method="lora", model="m", seed=0, tasks=["a", "b", "c"], inherited=2
    )
    rows = [events.Evaluation(step=0, row=row, scores=[90 - 30 * row, 50, 10]) for row in range(2)]
    alerts_on(run, [start, *rows], forgetting=5)
    assert raised(run) == []


def test_a_loss_that_the_head_hides_raises_an_alert(run):
    """The first task ends 4 points down as served, and 6 in the merged model."""
    alerts_on(run, Simulation().events(), forgetting=5.5)
    (alert,) = run.state().alerts
    assert alert.subject == "aircraft" and "in the merged model" in alert.message
