"""Each fault ends in a true status, a message with the way out, no stray process, and a run that resumes."""

import os
import signal
from contextlib import suppress
from functools import partial

import psutil
import pytest
import safetensors.torch

from picca_engine.process import monitor
from picca_engine.process.engine import run_engine
from picca_engine.settings.methods import BUILT_IN_METHODS
from tests.resume import mishaps
from tests.resume.streams import STEPS, assert_same_run, choosing, events, summary, write_stream
from tests.support.commands import wait_for
from tests.support.engine import new_run, resume, train
from tests.support.forked import exit_code, fork_engine

IN_THE_SECOND_TASK = STEPS + 2
# Augmented images are read anew at every step.
LOADERS = ("train.augment=true", "train.workers=2")


def processes_in(session):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def befall(run, mishap):
    """The engine's exit code, once nothing is left of it."""
    engine = fork_engine(run, mishap)
    code = exit_code(engine)
    assert not run.liveness.is_alive()
    wait_for(lambda: not processes_in(engine.pid), seconds=60)
    return code


def assert_failed(run, *told):
    stored = summary(run)
    assert (run.state().status, stored["status"]) == ("failed", "failed")
    for words in told:
        assert words in stored["message"]


@pytest.mark.parametrize(
    ("mishap", "told"),
    [
        (partial(mishaps.disk_fills, 100), ("the disk is full", "make room")),
        (partial(mishaps.disk_fills, 30_000), ("the disk is full", "make room")),
        (partial(mishaps.files_are_capped, 30_000), ("the disk is full", "make room")),
        (mishaps.memory_runs_out, ("out of memory", "--set cache.memory_gb")),
    ],
    ids=["full in an event", "full in a checkpoint", "quota", "memory"],
)
def test_a_machine_that_runs_out(mishap, told, stream, uninterrupted):
    run = new_run(stream, *choosing("lora", stream))
    assert befall(run, partial(mishap, IN_THE_SECOND_TASK)) == 1
    assert_failed(run, *told)
    assert resume(run) == 0
    assert_same_run(run, uninterrupted("lora"))


def test_a_stop_that_came_while_the_engine_started_needs_no_tick(stream, monkeypatch):
    monkeypatch.setattr(monitor, "POLL_SECONDS", 3600)
    run = new_run(stream, *choosing("lora", stream))
    run.request("stop")
    with run.liveness.held():
        assert (run_engine(run), run.has_progress()) == (130, False)


def test_the_way_out_of_a_lack_of_memory_works(stream, uninterrupted, picca):
    run = new_run(stream, *choosing("picca", stream))
    assert befall(run, partial(mishaps.memory_runs_out, IN_THE_SECOND_TASK)) == 1
    assert run.state().saved.step == IN_THE_SECOND_TASK - 1
    less = ("--set", "train.micro_batch=4", "--set", "train.gradient_checkpointing=true")
    assert picca("resume", run.path, *less).code == 0
    ours, theirs = (events(one, "step")[IN_THE_SECOND_TASK] for one in (run, uninterrupted("picca")))
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-2, abs=1e-4)


def test_loaders_that_are_killed_orphaned_or_signalled(stream, uninterrupted):
    longer = (*LOADERS, "benchmark.tasks.0.steps=12")
    run = new_run(stream, *choosing("lora", stream), *longer)
    assert befall(run, partial(mishaps.loader_is_killed, 2)) == 1
    assert_failed(run, "an image loader process died", "train.workers")
    assert befall(run, partial(mishaps.killed_in_a_step, 2)) == -signal.SIGKILL
    assert befall(run, partial(mishaps.signalled_in_a_step, signal.SIGTERM, 3)) == 130
    state = run.state()
    assert (state.status, state.saved.step, state.end.message) == (
        "stopped",
        state.step,
        "it received SIGTERM",
    )
    run.write_profile(
        run.profile().model_copy(update={"train": run.profile().train.model_copy(update={"workers": 0})})
    )
    assert resume(run) == 0
    assert_same_run(run, uninterrupted("lora", *longer, "train.workers=0"))


def test_data_that_vanishes(tmp_path):
    profile = write_stream(tmp_path, ("low", "mid"))
    overrides, mid = ("method.name=lora", "train.augment=true"), tmp_path / "data" / "mid"
    run = new_run(profile, *overrides)
    assert befall(run, partial(mishaps.data_vanishes, mid, IN_THE_SECOND_TASK)) == 1
    assert_failed(run, str(mid), "put it back")
    assert run.state().saved.step == IN_THE_SECOND_TASK
    assert resume(run) == 2
    assert_failed(run, str(mid))
    mid.with_name("elsewhere").rename(mid)
    assert resume(run) == 0
    assert_same_run(run, train(profile, *overrides))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage", "goes_back_to"),
    [
        ("task-001-step-000002.safetensors", flip_a_bit, STEPS + 1),
        ("task-001-step-000002.json", lambda file: file.write_bytes(b""), STEPS + 1),
        ("carried-001.safetensors", lambda file: file.unlink(), STEPS),
    ],
    ids=["a flipped bit", "an empty record", "a lost file that two share"],
)
def test_a_damaged_newest_checkpoint(file, damage, goes_back_to, stopped, uninterrupted):
    damage(stopped.checkpoints / file)
    saves = len(events(stopped, "checkpoint"))
    assert resume(stopped) == 0
    warning = events(stopped, "notice")[0]["message"]
    assert file in warning and "going back to what was saved before it" in warning
    assert events(stopped, "checkpoint")[saves]["step"] in (goes_back_to, goes_back_to + 1)
    assert_same_run(stopped, uninterrupted("picca"))


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_given_up(stopped):
    file = stopped.checkpoints / "carried-001.safetensors"
    file.unlink()
    file.symlink_to(file.name)
    before = sorted(stopped.checkpoints.iterdir())
    assert resume(stopped) == 1
    assert_failed(stopped, file.name, "cannot be read")
    assert sorted(stopped.checkpoints.iterdir()) == before


POISONED = """
from dataclasses import replace

from picca_engine.methods.{module} import {parent}

class Poisoned({parent}):
    def losses(self, batch):
        if batch.step in {steps}:
            batch = replace(batch, images=batch.images * float("nan"))
        return super().losses(batch)
"""


@pytest.fixture
def poisoned(tmp_path):
    """A run of one task, in whose chosen steps the images turn to NaN."""
    profile = write_stream(tmp_path, ("low",))

    def poison(method, steps):
        module, _, parent = BUILT_IN_METHODS[method].implementation.partition(":")
        text = POISONED.format(module=module, parent=parent, steps=list(steps))
        (tmp_path / "poisoned.py").write_text(f"{text}# {'-' * len(steps)}\n")
        name = f"method.name={tmp_path / 'poisoned.py'}:Poisoned"
        return profile, name, *choosing(method, profile)[1:], "train.steps=8", "train.schedule=constant"

    return poison


def newest_state(run):
    return safetensors.torch.load_file(max(run.checkpoints.glob("task-*.safetensors")))


@pytest.mark.parametrize("method", ["picca", "picca-paper"])
def test_a_step_that_is_not_finite_is_skipped_counted_and_named(method, poisoned):
    run = train(*poisoned(method, [0, 2, 3]))
    assert [step["step"] for step in events(run, "step") if step["skipped"]] == [1, 3, 4]
    assert summary(run)["skipped_steps"] == 3
    assert "step 1 was skipped: the loss term task" in events(run, "notice")[0]["message"]
    assert all(tensor.isfinite().all() for tensor in newest_state(run).values())


def test_a_loss_that_stays_not_finite_ends_the_run_with_its_state_clean(poisoned):
    arguments = poisoned("picca", range(2, 8))
    run = new_run(*arguments, "train.max_skipped_steps=3", "checkpoint.every_seconds=0", "checkpoint.keep=9")
    assert resume(run) == 1
    assert_failed(run, "3 steps in a row were skipped", "the loss term task", "resume")
    good, last = (
        safetensors.torch.load_file(run.checkpoints / f"task-000-step-{step:06d}.safetensors")
        for step in (2, 5)
    )
    assert any(name.startswith("running.") for name in good)
    assert good.keys() == last.keys() and all(good[name].equal(last[name]) for name in good)
    poisoned("picca", [])
    assert resume(run) == 0
    assert summary(run)["skipped_steps"] == 3
    assert "the code has changed" in events(run, "notice")[-1]["message"]
    assert len(run.record()["earlier_code"]) == 1
