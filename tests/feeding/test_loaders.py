"""Loaders give the engine's own pixels, need no /dev/shm, and never keep a run from stopping."""

import atexit
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest
import torch
from torchvision.transforms import Resize

from picca_engine.batches import loaders
from picca_engine.batches.loaders import DataFault, Decoder, load
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.images import FileImage, PixelImage
from picca_engine.errors import InputError
from picca_engine.models.encoder import Resizer
from picca_engine.process.ending import final_event
from tests.support.commands import started, wait_for
from tests.support.datasets import noise
from tests.support.engine import new_run
from tests.support.forked import PATIENCE_SECONDS, exit_code, fork, fork_engine
from tests.support.tiny import TINY_CLIP, write_digit_task, write_tiny_clip, write_tiny_profile

RESIZER = Resizer(Resize((8, 12)), (8, 12), "")
IMAGES = [PixelImage(str(number), noise(number)) for number in range(100)]
ENDLESS = ("train.steps=1000000", "train.augment=true", "train.workers=2", "monitor.enabled=false")


def batches(orders, count, images=IMAGES):
    found = load(Decoder(images, RESIZER), orders, count, len(orders), lambda: None)
    return [pixels.clone() for pixels in found]


@pytest.mark.parametrize(
    ("count", "size", "forks"), [(1, 5, True), (3, 70, True), (5, 20, True), (1, 20, False)]
)
def test_loaders_give_the_pixels_of_the_engine(count, size, forks, monkeypatch):
    monkeypatch.setattr(loaders, "FORKS", forks and loaders.FORKS)
    orders = [[(first + row, row if row % 2 else None) for row in range(size)] for first in range(15)]
    orders.append([(99, None)])
    torch.testing.assert_close(batches(orders, count), batches(orders, 0), rtol=0, atol=0)


def test_a_loader_names_the_image_that_it_cannot_read(tmp_path):
    with pytest.raises(DataFault, match=r"gone\.png can no longer be read"):
        batches([[(0, None)]], 1, [FileImage(tmp_path / "gone.png")])


def exit_unless_warm():
    sys.exit("tests.support.warm" not in sys.modules)


def test_the_fork_server_is_warm(tmp_path):
    """It would swallow an ImportError, and leave every forked engine to import torch."""
    assert exit_code(fork(exit_unless_warm, cwd=tmp_path, output=tmp_path / "log")) == 0


def exit_with_loaders_running():
    next(pixels := load(Decoder(IMAGES, RESIZER), [[(0, None)]] * 99, 2, 99, print))
    # A forked process skips them, and an interpreter runs them while its variables are alive.
    atexit._run_exitfuncs()
    del pixels


def test_a_program_that_leaves_its_loaders_running_still_ends(tmp_path):
    assert exit_code(fork(exit_with_loaders_running, cwd=tmp_path, output=tmp_path / "log")) == 0


def with_dockers_shared_memory(*command):
    """In a mount namespace of its own, so nothing else sees the mount."""
    unshare = ["unshare", "--mount", "--propagation=private", *(["--map-root-user"] if os.getuid() else [])]
    return [*unshare, "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh", *command]


def test_a_run_finishes_in_64_mb_of_shared_memory(tmp_path):
    if not shutil.which("unshare") or subprocess.call(with_dockers_shared_memory("true")):
        pytest.skip("a private /dev/shm cannot be mounted here")
    vision = TINY_CLIP["vision_cfg"] | {"image_size": 224, "patch_size": 56}
    profile = write_tiny_profile(
        tmp_path,
        ("low",),
        model=write_tiny_clip(tmp_path / "large", TINY_CLIP | {"vision_cfg": vision}),
        method={"name": "lora"},
        # Four batches of 39 MB, as in scoring on a GPU.
        train={"batch_size": 256, "augment": True, "workers": 16},
    )
    write_digit_task(tmp_path / "data" / "low", (0, 1, 2), train=90)
    run = new_run(profile)
    command = with_dockers_shared_memory(sys.executable, "-m", "picca_engine", str(run.path))
    subprocess.run(command, check=True, timeout=PATIENCE_SECONDS)
    assert (run.state().status, run.state().step) == ("finished", 4)


@contextmanager
def training(run, mishap=None):
    """The engine, and all its processes, once it has taken a step."""
    engine = fork_engine(run, mishap)
    processes = [psutil.Process(engine.pid)]
    try:
        wait_for(lambda: run.state().step or not engine.is_alive())
        processes += processes[0].children(recursive=True)
        yield engine, processes
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def impatient(run):
    loaders.PATIENCE_SECONDS = 0.05


@pytest.mark.parametrize("how", ["stop", "SIGTERM", "a stall"])
def test_a_run_that_waits_for_a_loader_saves_and_stops(how, tiny, tmp_path):
    alerts = ("alerts.stalled_seconds=5", "alerts.stop=true") if how == "a stall" else ()
    run = new_run(tiny, *ENDLESS, *alerts, logs=tmp_path)
    with training(run, impatient) as (engine, (_, *its_loaders)):
        for loader in its_loaders:
            loader.suspend()
        wait_for(lambda: b"waiting for images" in run.events_file.read_bytes()[-400:])
        if how == "stop":
            run.request("stop")
        elif how == "SIGTERM":
            engine.terminate()
        assert exit_code(engine) == 130
    assert run.state().saved.step == run.state().step > 0


@pytest.mark.parametrize("devices", [1, 2])
def test_sigusr1_to_every_process_saves_and_stops(devices, tiny, tmp_path):
    run = RunFolder(tmp_path / "logs" / "exp")
    settings = [word for setting in (*ENDLESS, f"train.devices={devices}") for word in ("--set", setting)]
    with started("batch", tiny, "--name", "exp", *settings, cwd=tmp_path) as command:
        wait_for(lambda: not command.process.is_alive() or (run.is_run() and run.state().step))
        batch = psutil.Process(command.process.pid)
        for process in reversed([batch, *batch.children(recursive=True)]):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR1)
        assert command.ended().code == 130
    state = run.state()
    assert (state.status, state.saved.step) == ("stopped", state.step)


def waiting_for_another_rank(marker, run):
    """As a leader does, in a collective, whose follower gets no images."""
    from picca_engine.process import monitor as monitor
    from picca_engine.training.controls import Controls

    due = Controls.due

    def never_returns(controls):
        controls.pauses_anywhere = False
        if controls.journal.state.step:
            marker.touch()
            time.sleep(2 * PATIENCE_SECONDS)
        return due(controls)

    monitor.STOP_PATIENCE_SECONDS, Controls.due = 0.3, never_returns


def test_ranks_that_are_stuck_still_stop(tiny, tmp_path):
    run = new_run(tiny, *ENDLESS, logs=tmp_path)
    with training(run, partial(waiting_for_another_rank, tmp_path / "stuck")) as (engine, _):
        wait_for((tmp_path / "stuck").exists)
        engine.terminate()
        assert exit_code(engine) == 130
    assert run.state().status == "stopped" and "the ranks did not answer" in run.state().end.message


@pytest.mark.parametrize(
    ("error", "whose"),
    [
        (MemoryError(), "host"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "host"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"), "host"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "GPU"),
    ],
)
def test_a_lack_of_memory_says_whose_it_is(error, whose, tmp_path):
    message = final_event(error, RunFolder(tmp_path)).message
    assert message.startswith(f"out of memory on the {whose}") and "micro_batch" not in message


def test_a_final_hint_names_the_runs_own_profile(tmp_path):
    run = RunFolder(tmp_path)
    end = final_event(InputError("dtd is missing; run `picca-tui check PROFILE --download`"), run)
    assert end.exit_code == 2 and f"picca-tui check {run.profile_file} --download" in end.message
