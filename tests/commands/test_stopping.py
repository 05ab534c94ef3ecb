"""Every way of ending a headless run early, against real engines."""

import json
import signal

import pytest

from picca_engine.contract.new_run import create_run
from picca_engine.contract.run_folder import RunFolder
from picca_tui.commands import stop
from tests.support.commands import ended, engine_of, started, wait_for
from tests.support.tiny import write_tiny_profile


@pytest.fixture
def endless(tmp_path):
    return write_tiny_profile(tmp_path, tasks=("low",), method={"name": "lora"}, train={"steps": 10**6})


def wait_for_a_step_after(run, step, command):
    wait_for(lambda: command.poll() is not None or (run.is_run() and run.state().step > step))
    assert command.poll() is None, ended(command).stderr


def test_a_run_saves_however_it_is_stopped_and_goes_on_from_there(endless, picca, tmp_path):
    run = RunFolder(tmp_path / "logs" / "exp-seed0")
    batch = ("batch", endless, "--seeds", "0,1", "--name", "exp", "--resume", "--json")
    with started(*batch, cwd=tmp_path) as command:
        wait_for_a_step_after(run, 0, command)
        command.terminate()
        result = ended(command)
    assert (result.returncode, json.loads(result.stdout)["status"]) == (130, "stopped")
    assert not (tmp_path / "logs" / "exp-seed1").exists()
    first = run.state()
    assert first.saved.step == first.step

    with started(*batch, cwd=tmp_path) as command:
        wait_for_a_step_after(run, first.step, command)
        command.kill()
        wait_for(lambda: not run.liveness.is_alive())
    second = run.state()
    assert (second.status, second.saved.step) == ("stopped", second.step)

    with started("resume", run.name, "--set", "checkpoint.keep=3", cwd=tmp_path) as command:
        wait_for_a_step_after(run, second.step, command)
        told = picca("stop", run.name)
        assert ended(command).returncode == 130
    assert (told.code, f"stopped at step {run.state().step:,}" in told.out) == (0, True)
    assert run.profile().checkpoint.keep == 3
    steps = [line["step"] for line in map(json.loads, run.events_file.open()) if line["type"] == "step"]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_during_start_up_stops_the_engine(number, endless, tmp_path):
    run = RunFolder(tmp_path / "logs" / "exp")
    # Under nohup the command would inherit a deaf ear.
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with started("batch", endless, "--name", "exp", cwd=tmp_path) as command:
        signal.signal(signal.SIGHUP, earlier)
        engine = engine_of(run)
        command.send_signal(number)
        assert ended(command).returncode == 130
    assert (run.state().status, engine.is_running()) == ("stopped", False)


def test_force_kills_a_hung_engine(endless, picca, tmp_path, monkeypatch):
    monkeypatch.setattr(stop, "GRACE_SECONDS", 0.2)
    run = create_run(endless, [], tmp_path / "logs")
    with started("resume", run.path, cwd=tmp_path) as command:
        engine_of(run).suspend()
        told = picca("stop", run.path, "--force")
        assert ended(command).returncode == 1
    assert (told.code, "ended without saving" in told.out, run.state().status) == (0, True, "crashed")
