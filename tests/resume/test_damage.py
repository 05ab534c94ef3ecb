"""Particular damage: what is recovered, what is refused, and that nothing sound is lost on the way."""

import os
import shutil
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import safetensors.torch

import picca_engine
from picca_engine.api.task_ends import ADAPTER_FILE, find_task_end
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.errors import InputError
from picca_engine.methods.picca.issuing import load_certificate
from picca_tui.dashboard.watched_run import WatchedRun
from tests.formats.samples import unpack, write_inputs
from tests.resume.streams import assert_same_run, events, summary, weights
from tests.support.engine import resume, train
from tests.support.recorded import record_run, write_profile
from tests.support.tiny import write_digit_task

RELEASED = Path(__file__).parent.parent / "formats" / "1"


@pytest.fixture
def finished(uninterrupted, tmp_path):
    return RunFolder(shutil.copytree(uninterrupted("picca").path, tmp_path / "finished"))


@pytest.fixture
def released(tmp_path):
    return RunFolder(unpack(RELEASED / "finished", tmp_path))


def zero(file, at, count=10):
    content = file.read_bytes()
    file.write_bytes(content[:at] + bytes(count) + content[at + count :])


def zero_an_evaluation(run):
    zero(run.events_file, run.events_file.read_bytes().index(b'"row":0,"scores"'))


def cut_the_events(run):
    os.truncate(run.events_file, run.events_file.read_bytes().index(b'"row":0,"scores"'))


def change_a_score(run):
    run.events_file.write_bytes(
        run.events_file.read_bytes().replace(b'"row":0,"scores":[', b'"row":0,"scores":[1')
    )


SPOILERS = [zero_an_evaluation, cut_the_events, change_a_score]


@pytest.mark.parametrize("spoil", SPOILERS)
def test_the_snapshot_makes_up_for_spoilt_events(spoil, finished):
    sound, stored = finished.summary(), finished.summary_file.read_bytes()
    spoil(finished)
    assert resume(finished) == 0
    assert (finished.summary(), finished.summary_file.read_bytes()) == (sound, stored)


@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.parametrize("which", ["finished", "released"])
def test_without_a_snapshot_spoilt_events_are_refused_and_the_summary_stays(spoil, which, request):
    run = request.getfixturevalue(which)
    run.snapshot_file.unlink(missing_ok=True)
    spoil(run)
    before = [file.read_bytes() for file in (run.summary_file, run.events_file)]
    for use in (run.summary, lambda: resume(run)):
        with pytest.raises(InputError, match=r"events\.jsonl"):
            use()
    assert [file.read_bytes() for file in (run.summary_file, run.events_file)] == before
    watched = WatchedRun(run)
    assert "events.jsonl" in watched.problem and not watched.shown.evaluations


@pytest.mark.parametrize(
    "content", [b"{", (RELEASED / "finished" / "summary.json").read_bytes()], ids=["cut", "swapped"]
)
def test_a_damaged_summary_is_written_again(content, finished, picca):
    sound = summary(finished)
    finished.summary_file.write_bytes(content)
    assert picca("resume", finished.path).code == 0
    assert summary(finished) == sound


def test_a_released_runs_sound_summary_is_left_as_it_is(released, picca):
    stored = released.summary_file.read_bytes()
    assert picca("resume", released.path).code == 0
    assert released.summary_file.read_bytes() == stored


def test_events_that_have_lost_everything_are_not_resumed_without_their_scores(stopped):
    for file in (stopped.snapshot_file, stopped.summary_file, stopped.events_file):
        file.write_bytes(b"")
    with pytest.raises(InputError, match=r"events\.jsonl: it has lost the scores"):
        resume(stopped)


def test_a_stopped_run_with_cut_events_goes_on_from_its_snapshot(stopped, uninterrupted):
    cut_the_events(stopped)
    assert resume(stopped) == 0
    assert (summary(stopped), weights(stopped)) == (
        summary(uninterrupted("picca")),
        weights(uninterrupted("picca")),
    )
    assert "had lost its end" in events(stopped, "notice")[0]["message"]


def test_what_a_power_cut_leaves_after_the_last_checkpoint_costs_nothing(stopped, uninterrupted):
    with stopped.events_file.open("ab") as file:
        file.write(bytes(100) + b'"step":6}\n')
    following = stopped.reader()
    assert resume(stopped) == 0
    assert following.catch_up().status == "finished"
    assert summary(stopped) == summary(uninterrupted("picca"))


def test_a_checkpoint_can_be_restored_after_a_resume_that_failed_without_it(stopped, uninterrupted):
    sound = {
        file: file.read_bytes()
        for file in (stopped.path / "tasks.json", *stopped.checkpoints.glob("carried-001*"))
    }
    for file in sound:
        zero(file, 100)
    assert resume(stopped) == 2
    for file, content in sound.items():
        file.write_bytes(content)
    warnings = len(events(stopped, "notice"))
    assert resume(stopped) == 0
    assert len(events(stopped, "notice")) == warnings and not list(stopped.checkpoints.glob("*.damaged"))
    assert_same_run(stopped, uninterrupted("picca"))


@pytest.mark.parametrize("name", [ADAPTER_FILE, "certificate.safetensors"])
@pytest.mark.parametrize("which", ["finished", "released"])
def test_zeroed_weights_are_not_exported(name, which, request, tmp_path):
    run = request.getfixturevalue(which)
    write_inputs(tmp_path)
    file = max(run.checkpoints.glob("after-task-*")) / name
    # A fresh adapter ends in zeros, where this would be no damage.
    zero(file, len(file.read_bytes().rstrip(b"\0")) - 1000, 1000)
    with pytest.raises(InputError, match=f"{name}: it is damaged"):
        picca_engine.export(run.path, tmp_path / "out")


def test_a_released_runs_checkpoint_vouches_for_an_earlier_adapter_too(released):
    earlier, later = sorted(released.checkpoints.glob(f"*/{ADAPTER_FILE}"))
    assert find_task_end(released, 1).file(ADAPTER_FILE) == earlier
    shutil.copy(later, earlier)
    with pytest.raises(InputError, match=r"after-task-001/adapter\.safetensors: it is damaged"):
        find_task_end(released, 1).file(ADAPTER_FILE)


def test_a_released_runs_profile_that_is_cut_does_not_take_todays_defaults(released):
    released.profile_file.write_text(released.profile_file.read_text().partition("[train]")[0])
    with pytest.raises(InputError, match=r"profile\.toml: it has lost its end"):
        released.profile()


def test_one_tasks_folder_does_not_pass_for_anothers(finished):
    shutil.copytree(*sorted(finished.checkpoints.glob("after-task-*"))[1:], dirs_exist_ok=True)
    with pytest.raises(InputError, match="that of another task"):
        picca_engine.load_model(finished.path)


def test_a_certificate_is_checked_outside_its_run(finished, tmp_path):
    copy = Path(shutil.copy(finished.checkpoints / "after-task-001" / "certificate.safetensors", tmp_path))
    assert load_certificate(str(copy)).reference.vv.equal(safetensors.torch.load_file(copy)["vv"])
    zero(copy, copy.stat().st_size - 2000, 1000)
    with pytest.raises(InputError, match="it is damaged"):
        load_certificate(str(copy))


def test_another_run_in_the_parents_place_does_not_lend_its_model(finished, stopped, tmp_path):
    write_digit_task(tmp_path / "more", (8, 9))
    later = write_profile(tmp_path, "train.steps = 1\n[[benchmark.tasks]]\nname = 'more'\npath = 'more'")
    child = train(later, parent=finished.path)
    assert find_task_end(child, 1).run.path == finished.path
    shutil.rmtree(finished.path)
    stopped.path.rename(finished.path)
    with pytest.raises(InputError, match="it is not the run that trained low"):
        find_task_end(child, 1)


def test_a_damaged_newest_run_is_not_passed_over_for_an_older_one(tmp_path):
    older, newest = (record_run(write_profile(tmp_path), tmp_path / "logs", name=name) for name in "ab")
    older.update_record(created=1e9)
    zero(newest.record_file, 30)
    with pytest.raises(InputError, match=r"b/run\.json"):
        find_run(None, tmp_path / "logs")


def is_private(path):
    return not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def test_checkpoints_are_private_and_the_rest_follows_the_umask(uninterrupted, tmp_path):
    run = uninterrupted("picca")
    assert all(map(is_private, (run.checkpoints, *run.checkpoints.rglob("*"))))
    (tmp_path / "plain").touch()
    modes = {file.stat().st_mode for file in run.path.iterdir() if file.is_file()}
    assert modes == {(tmp_path / "plain").stat().st_mode}


def test_a_released_runs_checkpoints_become_private_when_it_is_resumed(tmp_path):
    write_inputs(tmp_path)
    run = RunFolder(unpack(RELEASED / "stopped", tmp_path))
    run.checkpoints.chmod(0o755)
    assert resume(run) == 0
    assert is_private(run.checkpoints)


@contextmanager
def as_a_colleague(run):
    """Root may read anything, so it becomes another user; others can only lock themselves out."""
    change, theirs, ours = (os.seteuid, 65534, 0) if os.geteuid() == 0 else (run.checkpoints.chmod, 0, 0o700)
    change(theirs)
    try:
        yield
    finally:
        change(ours)


def test_a_colleague_can_watch_and_is_told_how_to_get_the_model(uninterrupted):
    with tempfile.TemporaryDirectory() as shared:
        Path(shared).chmod(0o755)
        run = RunFolder(shutil.copytree(uninterrupted("picca").path, Path(shared, "run")))
        sound = run.summary()
        with as_a_colleague(run):
            watched = WatchedRun(run)
            assert (watched.status, watched.problem, run.summary()) == ("finished", None, sound)
            with pytest.raises(InputError, match=f"they are private.*chmod -R g\\+rX {run.checkpoints}`"):
                find_task_end(run)
