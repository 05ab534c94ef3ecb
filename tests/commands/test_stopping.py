"""Every way of ending a headless run early, against real engines."""

import fcntl
import json
import signal

import pytest

from picca_engine.contract.new_run import create_run
from picca_engine.contract.run_folder import RunFolder
from picca_tui.headless import stopping
from picca_tui.headless.engines import EngineProcess
from tests.support.commands import engine_of, started, wait_for
from tests.support.tiny import write_tiny_profile


@pytest.fixture
def endless(tmp_path):
    return write_tiny_profile(tmp_path, tasks=("low",), method={"name": "lora"}, train={"steps": 10**6})


def wait_for_a_step_after(run, step, command):
    wait_for(lambda: not command.process.is_alive() or (run.is_run() and run.state().step > step))
    assert command.process.is_alive(), command.ended().err


def test_a_run_saves_however_it_is_stopped_and_goes_on_from_there(endless, picca, tmp_path):
    run = RunFolder(tmp_path / "logs" / "exp-seed0")
    batch = ("batch", endless, "--seeds", "0,1", "--name", "exp", "--resume", "--json")
    with started(*batch, cwd=tmp_path) as command:
        wait_for_a_step_after(run, 0, command)
        command.signal(signal.SIGTERM)
        result = command.ended()
    assert (result.code, result.lines[0]["status"]) == (130, "stopped")
    assert not (tmp_path / "logs" / "exp-seed1").exists()
    first = run.state()
    assert first.saved.step == first.step

    with started(*batch, cwd=tmp_path) as command:
        wait_for_a_step_after(run, first.step, command)
        command.signal(signal.SIGKILL)
        wait_for(lambda: not run.liveness.is_alive())
    second = run.state()
    assert (second.status, second.saved.step) == ("stopped", second.step)

    with started("resume", run.name, "--set", "checkpoint.keep=3", cwd=tmp_path) as command:
        wait_for_a_step_after(run, second.step, command)
        told = picca("stop", run.name)
        assert command.ended().code == 130
    assert (told.code, f"stopped at step {run.state().step:,}" in told.out) == (0, True)
    assert run.profile().checkpoint.keep == 3
    events = map(json.loads, run.events_file.read_bytes().splitlines())
    steps = [event["step"] for event in events if event["type"] == "step"]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_during_start_up_stops_the_engine(number, endless, tmp_path):
    run = RunFolder(tmp_path / "logs" / "exp")
    with started("batch", endless, "--name", "exp", cwd=tmp_path) as command:
        engine = engine_of(run)
        command.signal(number)
        assert command.ended().code == 130
    assert (run.state().status, engine.is_running()) == ("stopped", False)


def test_of_two_resumes_at_once_one_starts(endless, picca, tmp_path):
    run = create_run(endless, [], tmp_path / "logs")
    with started("resume", run.path, cwd=tmp_path) as one, started("resume", run.path, cwd=tmp_path) as other:
        wait_for(lambda: not (one.process.is_alive() and other.process.is_alive()))
        engine_of(run)
        picca("stop", run.path)
        refused, stopped = sorted((one.ended(), other.ended()), key=lambda result: result.code)
    assert (refused.code, "is running it" in refused.err, stopped.code) == (2, True, 130)
    assert run.events_file.read_text().count('"type":"start"') == 1


def test_force_kills_a_hung_engine(endless, picca, tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0.2)
    run = create_run(endless, [], tmp_path / "logs")
    with started("resume", run.path, cwd=tmp_path) as command:
        engine_of(run).suspend()
        told = picca("stop", run.path, "--force")
        assert command.ended().code == 1
    assert (told.code, "ended without saving" in told.out, run.state().status) == (0, True, "crashed")
    assert json.loads(run.summary_file.read_bytes())["status"] == "crashed"


def test_while_its_crash_is_recorded_a_run_is_not_live_and_takes_no_engine(endless, tmp_path, monkeypatch):
    """`stop --force` looks at the run just then."""
    run, statuses = create_run(endless, [], tmp_path / "logs"), []
    engine = EngineProcess(run, {})
    engine.kill()
    engine.process.wait()

    def look(_run, _summary):
        statuses.append(run.state().status)
        with run.liveness.lock_file.open("rb") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    monkeypatch.setattr(RunFolder, "write_summary", look)
    engine.record_crash()
    assert (statuses, run.liveness.last_beat()) == (["crashed"], None)
