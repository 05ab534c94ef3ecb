import fcntl
import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from picca_engine import limits
from picca_engine.contract import events
from picca_engine.contract.liveness import DYING_SECONDS, SILENCE_SECONDS
from picca_engine.contract.new_run import create_run
from picca_engine.contract.run_folder import _sealed_profile, find_run, list_runs
from picca_engine.errors import InputError
from picca_engine.stored import seal, write_json
from tests.support.recorded import append_events, record_run, write_profile


@pytest.fixture
def profile(tmp_path):
    return write_profile(tmp_path)


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


def test_runs_started_in_the_same_second_get_their_own_folders(profile, logs, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "20300101-120000")
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: create_run(profile, [], logs), range(8)))
    assert len({run.path for run in runs}) == len(list_runs(logs)) == 8


def test_the_summary_is_that_of_the_contract(profile, logs):
    summary = record_run(profile, logs).summary()
    assert summary["status"] == "finished"
    assert (summary["zero_shot"], summary["matrix"]) == ([31.0, 22.5], [[80.5, 21.0], [77.0, 69.5]])
    expected = {"transfer": 21.0, "average": 62.0, "last": 73.25, "forgetting": 3.5, "holdout": 44.0}
    assert expected.items() <= summary["metrics"].items()
    assert summary["holdout"] == {"c": {"before": 45.5, "after": 44.0}}


def test_a_moved_run_opens_and_knows_its_new_place(profile, logs, tmp_path):
    run = record_run(profile, logs)
    settings, summary = run.profile(), run.summary()
    profile.unlink()
    moved = find_run(shutil.move(run.path, tmp_path / "else where"), logs)
    assert moved.profile() == settings
    assert moved.summary() == summary | {"run_dir": str(tmp_path / "else where")}


def test_a_run_is_found_by_name_and_the_newest_by_none(profile, logs):
    older, newer = (create_run(profile, [], logs, name=name) for name in ("zebra", "ant"))
    assert (find_run("zebra", logs).path, find_run(None, logs).path) == (older.path, newer.path)
    with pytest.raises(InputError, match="did you mean zebra"):
        find_run("zerba", logs)


def test_of_many_claims_at_once_one_succeeds(profile, logs):
    run = record_run(profile, logs, status="stopped")

    def claim(_):
        try:
            return find_run(run.path, logs).liveness.claim()
        except InputError:
            return None

    with ThreadPoolExecutor(4) as pool:
        (descriptor,) = [held for held in pool.map(claim, range(4)) if held is not None]
    os.close(descriptor)
    os.close(run.liveness.claim())


def test_a_claim_waits_for_a_viewer_that_is_slow_to_let_go(profile, logs):
    run = record_run(profile, logs, status="stopped")
    with run.liveness.lock_file.open("w+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        threading.Timer(2 * DYING_SECONDS, fcntl.flock, (lock, fcntl.LOCK_UN)).start()
        with run.liveness.held():
            assert run.liveness.is_locked()


def test_status_follows_the_lock_and_not_the_pid(profile, logs):
    run = record_run(profile, logs, status=None)
    run.update_record(pid=os.getpid())
    assert run.state().status == "crashed"
    with run.liveness.held():
        assert run.state().status == "running"
    assert run.state().status == "crashed"


def test_another_hosts_heartbeat_holds_the_run_until_it_falls_silent(profile, logs):
    run = record_run(profile, logs, status=None)
    write_json(run.liveness.heartbeat_file, {"host": "node-17", "time": time.time()})
    assert run.state().status == "running"
    with pytest.raises(InputError, match="an engine on node-17"):
        run.liveness.claim()
    write_json(run.liveness.heartbeat_file, {"host": "node-17", "time": time.time() - SILENCE_SECONDS - 1})
    assert run.state().status == "crashed"
    os.close(run.liveness.claim())


@pytest.mark.parametrize("file", ["run.json", "profile.toml", "events.jsonl"])
def test_a_newer_format_is_refused_by_name(file, profile, logs):
    run = record_run(profile, logs)
    stored = run.path / file
    text = stored.read_text()
    for spelling in ('"format": ', '"format":', "format = "):
        text = text.replace(f"{spelling}1", f"{spelling}2")
    stored.write_text(text)
    if file == "profile.toml":
        stored.write_bytes(_sealed_profile(text.partition("\n# crc32")[0].encode(), run.id))
    with pytest.raises(InputError, match=f"{file}: format 2 is newer than format 1"):
        run.summary()
        run.profile()


def test_lines_that_cannot_be_used_do_not_hide_later_ones(profile, logs):
    run = record_run(profile, logs, status=None)
    too_long = events.Notice(message="x" * limits.EVENT_BYTES)
    unknown = seal(json.dumps({"type": "from-the-future", "time": 1}).encode(), run.id)
    with run.events_file.open("ab") as file:
        file.write(unknown + b'\n{"type": "st\n')
    append_events(run, too_long, events.End(status="stopped", exit_code=130))
    reader = run.reader()
    assert (run.refresh(reader).status, reader.unreadable_lines, reader.state.notices) == ("stopped", 3, [])


@pytest.mark.parametrize("name", ["", "..", "a/b", "bell\a", "n" * 201])
def test_a_name_cannot_leave_the_logs_folder(name, profile, logs):
    with pytest.raises(InputError, match="--name"):
        create_run(profile, [], logs, name=name)
    assert not logs.exists()
