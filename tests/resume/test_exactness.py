"""However a run is cut up, by kills or by --from, it ends as if it had not been."""

import os
import random
import shutil
import signal
from functools import partial

import pytest

from picca_engine.contract.run_folder import RunFolder
from picca_engine.settings.methods import BUILT_IN_METHODS
from tests.resume import mishaps
from tests.resume.streams import STEPS, assert_same_run, choosing, events, summary, weights, write_stream
from tests.support.engine import new_run, resume, train
from tests.support.forked import exit_code, fork_engine

# For a longer search: PICCA_TEST_KILL_SEEDS=20 pytest tests/resume/test_exactness.py -k killed
SEEDS = range(int(os.environ.get("PICCA_TEST_KILL_SEEDS", 1)))


def kills(method, seed):
    """None lets the run get further than one task, so each finds work left to interrupt."""
    rng = random.Random(f"{method} {seed}")
    in_a_checkpoint = rng.choice([mishaps.killed_writing_a_checkpoint, mishaps.killed_syncing_or_pruning])
    elsewhere = [partial(mishaps.killed_writing_an_event, rng.randint(3, 6))]
    if method not in ("zero-shot", "rail"):
        elsewhere.append(partial(mishaps.killed_in_a_step, rng.randint(2, STEPS)))
    in_an_evaluation = partial(mishaps.killed_in_an_evaluation, rng.randint(1, 2))
    return rng.sample(
        [partial(in_a_checkpoint, rng.randint(2, 7)), in_an_evaluation, rng.choice(elsewhere)], 3
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_a_run_that_is_killed_again_and_again_ends_as_an_uninterrupted_one(
    method, seed, stream, uninterrupted
):
    run = new_run(stream, *choosing(method, stream), "checkpoint.every_seconds=0")
    for kill in kills(method, seed):
        assert exit_code(fork_engine(run, kill)) == -signal.SIGKILL, run.log_file.read_text()
        assert run.state().status == "crashed"
    assert resume(run) == 0
    assert_same_run(run, uninterrupted(method))


@pytest.mark.parametrize("seed", SEEDS)
def test_killed_by_the_clock_with_augmentation_a_head_and_steps_to_repeat(seed, stream, uninterrupted):
    harder = ("train.augment=true", "head.name=ridge", "head.features=64", "benchmark.protocol=xtail")
    harder += ("lora.blocks=0", "method.alpha=0.01")
    run, rng = new_run(stream, *choosing("picca", stream), *harder), random.Random(seed)
    assert exit_code(fork_engine(run, partial(mishaps.killed_in_a_step, 2 * STEPS))) == -signal.SIGKILL
    assert run.state().saved.step < run.state().step
    for _ in range(2):
        assert exit_code(fork_engine(run, partial(mishaps.killed_after, rng.uniform(0.3, 1.2)))) in (0, -9)
    assert resume(run) == 0
    assert_same_run(run, uninterrupted("picca", *harder))


def test_watching_changes_nothing(stream, uninterrupted):
    watched, unwatched = uninterrupted("picca"), uninterrupted("picca", "monitor.enabled=false")
    assert len(events(watched, "estimate")) > len(events(unwatched, "estimate"))
    assert_same_run(unwatched, watched)


def test_another_seed_gives_another_result(uninterrupted):
    assert weights(uninterrupted("lora", "train.seed=1")) != weights(uninterrupted("lora"))


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_two_tasks_and_then_one_end_as_three(method, tmp_path, uninterrupted):
    """From a copy of the parent, whose training images are gone."""
    profile = write_stream(tmp_path, ("low", "mid"))
    parent = train(profile, *choosing(method, profile))
    copy = shutil.move(parent.path, tmp_path / "archive")
    for task in ("low", "mid"):
        shutil.rmtree(tmp_path / "data" / task / "train")
    whole = uninterrupted(method)
    later = tmp_path / "later.toml"
    later.write_text(
        f"[[benchmark.tasks]]\nname = 'high'\npath = '{whole.profile().benchmark.tasks[2].path}'"
    )
    child = train(later, parent=copy)
    assert weights(child) == weights(whole)
    ours, theirs = summary(child), summary(whole)
    assert (ours["matrix"][-1], ours["drift"]) == (theirs["matrix"][-1], theirs["drift"])
    assert [ours["metrics"][key] for key in ("last", "forgetting", "holdout")] == [
        theirs["metrics"][key] for key in ("last", "forgetting", "holdout")
    ]
    assert (ours["parent"], ours["unscored"]) == (str(RunFolder(copy).path), [])
