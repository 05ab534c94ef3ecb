"""Real gloo ranks, on the loopback interface."""

import os
import runpy
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch

from picca_engine.contract import events
from picca_engine.contract.run_folder import RunFolder
from picca_engine.training.controls import StopSignal
from tests.support.commands import wait_for
from tests.support.engine import adapter_of, new_run, resume, train
from tests.support.forked import exit_code, fork
from tests.support.steps import distance, quickly

ENDLESS = ("train.steps=1000000", "monitor.enabled=false")
# With its usual epsilon, Adam's first step is the gradient's sign. That hides a gradient of the wrong
# size, and turns the rounding of one near zero into a whole step.
SMOOTH_ADAMW = partial(torch.optim.AdamW, eps=1e-3)


def _rank(arguments, mishap):
    from picca_engine.batches import images

    # So that each rank has a share of these small test sets.
    images.CPU_CHUNK = 4
    torch.optim.AdamW = SMOOTH_ADAMW
    if mishap:
        mishap()
    sys.argv = ["picca_engine", *map(str, arguments)]
    runpy.run_module("picca_engine", run_name="__main__")


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Ranks as torchrun would start them, each as if on a node of its own."""
    monkeypatch.setattr(torch.optim, "AdamW", SMOOTH_ADAMW)
    started = []

    def launch(*arguments, size=2, mishaps=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
        shared |= {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        for rank in range(size):
            work, log = (arguments, (mishaps or {}).get(rank)), tmp_path / "ranks.log"
            started.append(fork(_rank, *work, cwd=tmp_path, output=log, RANK=str(rank), **shared))
        return started[-size:]

    yield launch
    for process in started:
        process.kill()


def from_profile(run, profile, overrides):
    return [run.path, "--profile", profile, *(f"--set={override}" for override in overrides)]


def steps_of(run):
    found = map(events.parse_event, run.events_file.read_bytes().splitlines())
    return [event for event in found if isinstance(event, events.Step)]


def assert_same_training(shared, alone):
    ours, theirs = steps_of(shared), steps_of(alone)
    assert [event.step for event in ours] == [event.step for event in theirs]
    for found, wanted in zip(ours, theirs, strict=True):
        assert found.losses == pytest.approx(wanted.losses, rel=5e-3, abs=1e-4)
    weights = [torch.cat([one.flatten() for one in adapter_of(run).values()]) for run in (shared, alone)]
    assert distance(*weights) < 3e-4
    for key in ("zero_shot", "matrix", "holdout"):
        assert shared.summary()[key] == alone.summary()[key]


@pytest.mark.parametrize(
    ("method", "size", "overrides"),
    [
        # Clipping would hide gradients that are all too large or small alike.
        ("picca", 2, ["train.clip_norm=1e9", "monitor.every=3"]),
        (
            "picca-paper",
            2,
            ["train.augment=true", "benchmark.protocol=xtail", "head.name=ridge", "head.features=64"],
        ),
        ("c-clip", 3, ["train.micro_batch=2", "lora.blocks=0", "benchmark.protocol=mtil"]),
        ("zscl", 2, ["train.batch_size=7"]),
        ("gift", 2, ["train.batch_size=7"]),
        ("apr", 2, ["train.batch_size=7", "method.attack_steps=2"]),
    ],
)
def test_ranks_match_one_process_with_the_same_global_batch(tiny, tmp_path, launch, method, size, overrides):
    overrides, shared = [*quickly(tiny, method), *overrides], RunFolder(tmp_path / "shared")
    ranks = launch(*from_profile(shared, tiny, overrides), size=size)
    assert [exit_code(rank) for rank in ranks] == [0] * size, (tmp_path / "ranks.log").read_text()
    assert shared.state().plan.device == f"{size} × cpu, fp32"
    assert_same_training(shared, train(tiny, *overrides, logs=tmp_path))


def _fail_at(step, fail):
    from picca_engine.training.step_log import StepLog

    original = StepLog.timed

    def failing(self, batches, task, steps_before):
        for batch in original(self, batches, task, steps_before):
            yield fail() if (task, batch.step) == (1, step) else batch

    StepLog.timed = failing


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("fail", "message"), [(_die, "rank 1 died"), (_run_out_of_memory, "rank 1: out of memory")]
)
def test_a_lost_rank_is_named_and_the_same_command_goes_on(tiny, tmp_path, launch, fail, message):
    shared = RunFolder(tmp_path / "shared")
    command = from_profile(shared, tiny, quickly(tiny, "lora"))
    leader, follower = launch(*command, mishaps={1: partial(_fail_at, 2, fail)})
    assert exit_code(leader) == 1 and exit_code(follower) != 0
    assert shared.summary()["status"] == "failed" and message in shared.summary()["message"]
    assert [exit_code(rank) for rank in launch(*command)] == [0, 0]
    assert_same_training(shared, train(tiny, *quickly(tiny, "lora"), logs=tmp_path))


def _hang_as_a_gpu_would():
    from picca_engine.process import team

    team.GRACE_SECONDS = 0.1
    _fail_at(2, signal.pause)


def test_a_leader_stuck_on_a_dead_rank_still_ends_the_run(tiny, tmp_path, launch):
    run = new_run(tiny, *quickly(tiny, "lora"), logs=tmp_path)
    leader, _ = launch(run.path, mishaps={0: _hang_as_a_gpu_would, 1: partial(_fail_at, 2, _die)})
    assert exit_code(leader) == 1
    assert run.summary()["status"] == "failed" and "rank 1 died" in run.summary()["message"]


def test_followers_leave_with_a_dead_leader(tiny, tmp_path, launch):
    run = new_run(tiny, *quickly(tiny, "lora"), logs=tmp_path)
    _, follower = launch(run.path, mishaps={0: partial(_fail_at, 2, _die), 1: _hang_as_a_gpu_would})
    assert exit_code(follower) == 0


def test_ranks_pause_together_and_a_signal_to_any_saves_and_stops_all(tiny, tmp_path, launch):
    run = new_run(tiny, *quickly(tiny, "lora"), *ENDLESS, logs=tmp_path)
    ranks = launch(run.path)
    wait_for(lambda: run.state().step)
    run.request("pause")
    wait_for(lambda: run.state().paused)
    step = run.state().step
    os.kill(ranks[1].pid, signal.SIGTERM)
    assert [exit_code(rank) for rank in ranks] == [130, 0]
    assert (run.state().status, run.state().saved.step) == ("stopped", step)


def test_a_finished_run_is_left_alone_and_other_settings_are_refused(tiny, tmp_path, launch):
    run = train(tiny, *quickly(tiny, "lora"), logs=tmp_path)
    before = run.events_file.read_bytes()
    assert [exit_code(rank) for rank in launch(run.path)] == [0, 0]
    assert exit_code(launch(*from_profile(run, tiny, ["train.steps=9"]), size=1)[0]) == 2
    assert "it was started with another train.steps" in (tmp_path / "ranks.log").read_text()
    assert run.events_file.read_bytes() == before


def processes_of(run):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (str(run.path) in process.cmdline())
    return found


def test_under_torchrun_a_dead_leader_is_reported_and_no_process_is_left(tiny, tmp_path):
    loaders = ("train.workers=1", "train.augment=true")
    run = new_run(tiny, *quickly(tiny, "lora"), *ENDLESS, *loaders, "train.devices=2", logs=tmp_path)
    stop = StopSignal()
    with ThreadPoolExecutor() as pool:
        engine = pool.submit(resume, run, stop)
        try:
            wait_for(lambda: run.state().step or engine.done())
            processes = processes_of(run)
            assert len(processes) == 5, "torchrun, two ranks and a loader for each"
            os.kill(run.record()["pid"], signal.SIGKILL)
            assert engine.result(timeout=120) == 1
        finally:
            stop.set("the test has ended")
    assert run.summary()["status"] == "failed" and "rank 0 died" in run.summary()["message"]
    wait_for(lambda: not any(map(lives, processes)), seconds=3)


def lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
