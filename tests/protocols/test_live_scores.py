"""Live scores move with training, for the served and the merged model, and their alerts stop a run."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from picca_engine.training.evaluations import is_paced
from picca_tui.headless.progress import activity
from tests.support.engine import new_run, resume, train
from tests.support.steps import quickly
from tests.support.tiny import write_digit_task, write_tiny_profile

STEPS, EVERY = 40, 2
STOPPING = ("alerts.forgetting=10", "alerts.stop=true")
HEADS = ["gaussian", "none"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """February has January's classes, each under the next one's name."""
    folder = tmp_path_factory.mktemp("months")
    write_tiny_profile(folder, ("low",), train={"steps": STEPS}, monitor={"every": EVERY})
    write_digit_task(folder / "data" / "low", (0, 1, 2), train=8, test=20)
    right = write_digit_task(folder / "right", (0, 1, 2), train=44, test=6)
    for name, wrong in (("zero", "one"), ("one", "two"), ("two", "zero")):
        for image in right.glob(f"*/{name}/*.png"):
            if int(image.stem) >= 28:
                moved = folder / "february" / image.parents[1].name / wrong / image.name
                moved.parent.mkdir(parents=True, exist_ok=True)
                image.rename(moved)
    (folder / "february.toml").write_text(
        f"[monitor]\nevery = {EVERY}\n[[benchmark.tasks]]\nname = 'february'\npath = 'february'"
    )
    return folder


@pytest.fixture(scope="module")
def january(folder):
    profile = folder / "tiny.toml"
    return {
        head: train(profile, *quickly(profile), f"head.name={head}", "logging.tensorboard=true")
        for head in HEADS
    }


@pytest.fixture(scope="module")
def fall(folder, january):
    """The step by which an unwatched February has cost January's merged model more than ten points."""
    start, *later = train(folder / "february.toml", parent=january["none"].path).state().estimates
    return next(estimate.step for estimate in later if start.scores[0] - estimate.scores[0] > 10)


def test_an_estimate_has_the_head_from_the_first_step_and_the_merged_model_beside_it(january):
    served, merged = (january[head].state().estimates for head in HEADS)
    assert [estimate.without_head for estimate in served] == [estimate.scores for estimate in merged]
    assert len({estimate.scores[0] for estimate in merged}) > 3
    assert served[1].step == EVERY and served[1].scores[0] > served[0].scores[0] + 30
    assert served[-1].scores == january["gaussian"].summary()["matrix"][-1]


def test_lada_s_estimates_have_the_task_in_training(folder):
    _, *during, last = train(folder / "tiny.toml", "method.name=lada").state().estimates
    # It leaves the model as it is, so only its head can move the score.
    assert len({estimate.without_head[0] for estimate in during}) == 1
    assert during[-1].step < STEPS and len({estimate.scores[0] for estimate in during}) > 3
    # The rate is all but zero by then.
    assert during[-1].scores[0] == pytest.approx(last.scores[0], abs=2)


def test_tensorboard_and_batch_say_which_model_a_score_is_of(january):
    run = january["gaussian"]
    state, mirror = run.state(), EventAccumulator(str(run.path / "tensorboard")).Reload()
    for tag, field in (("estimate/low", "scores"), ("estimate_without_head/low", "without_head")):
        wanted = [getattr(estimate, field)[0] for estimate in state.estimates]
        assert [scalar.value for scalar in mirror.Scalars(tag)] == pytest.approx(wanted)
    state.end, state.estimates = None, state.estimates[:2]
    del state.evaluations[0]
    estimate = state.estimates[-1]
    assert f"served model: this task ~{estimate.scores[0]:.1f}" in activity(state)
    assert f"merged model: this task ~{estimate.without_head[0]:.1f}" in activity(state)


@pytest.mark.parametrize("head", HEADS)
def test_a_month_of_wrong_labels_stops_within_three_estimates_of_the_fall(head, folder, january, fall):
    run = new_run(folder / "february.toml", *STOPPING, parent=january[head].path)
    assert resume(run) == 130
    state = run.state()
    assert state.status == "stopped" and "low has lost" in state.end.message
    assert state.step <= fall + 3 * EVERY < STEPS


def test_an_alert_after_the_last_step_stops_the_run_and_a_resume_finishes_it(folder, january):
    run = new_run(folder / "february.toml", *STOPPING, "monitor.enabled=false", parent=january["none"].path)
    assert resume(run) == 130
    assert run.state().step == STEPS and "an alert was raised: low has lost" in run.summary()["message"]
    assert resume(run) == 0 and len(run.state().alerts) == 1


@pytest.mark.parametrize(("saved", "earned"), [(0, 0.05), (20, 0.01), (5, 0.1), (1, 0.02)])
def test_the_estimates_that_the_budget_allows_are_spread_over_a_task(saved, earned):
    steps, taken = 200, [0]
    for step in range(1, steps):
        affordable = saved + earned * step - len(taken[1:])
        if is_paced(affordable, earned, step - taken[-1], steps - step):
            taken.append(step)
    allowed = saved + earned * steps
    assert allowed - 2 <= len(taken[1:]) <= allowed
    assert np.diff([*taken, steps]).max() <= 2 * steps / allowed
