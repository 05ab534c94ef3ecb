"""A run keeps the requirements that it was started with, whatever finishes it."""

import json
import shutil
import sys
from unittest import mock

import pytest
import typer

import picca_engine
from picca_engine.contract.new_run import plan_run
from picca_engine.contract.requirements import read_verdicts
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_engine.process import torchrun
from picca_tui.commands import training
from picca_tui.dashboard import app
from tests.resume.streams import stop_after
from tests.support.commands import completed
from tests.support.engine import resume
from tests.support.forked import exit_code, fork, fork_engine, forking
from tests.support.recorded import write_profile
from tests.support.tiny import write_tiny_profile


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A batch that was interrupted at once, in logs/early, and the same run after its first task."""
    folder = tmp_path_factory.mktemp("kept")
    profile = write_tiny_profile(folder, ("low", "mid"), method={"name": "lora"}, monitor={"enabled": False})
    run, gates = RunFolder(folder / "logs" / "early"), ["last>100", "worst_class_change>=-100"]

    def request_a_stop(folder):
        folder.request("stop")

    # Starting an engine withdraws old requests, so this one is the first thing that the engine sees.
    with (
        forking(),
        mock.patch.object(RunFolder, "withdraw", request_a_stop),
        pytest.raises(typer.Exit) as ended,
    ):
        training.batch([str(profile)], logs=folder / "logs", name="early", require=gates)
    assert (ended.value.exit_code, run.has_progress()) == (130, False)
    stop_after(5, RunFolder(shutil.copytree(run.path, folder / "logs" / "late")))
    return folder


@pytest.fixture
def copy_of(interrupted, tmp_path):
    return lambda name: RunFolder(shutil.copytree(interrupted / "logs" / name, tmp_path / "logs" / "exp"))


def outcomes(run):
    return {verdict.requirement: verdict.holds for verdict in read_verdicts(run)}


def as_a_rank(*arguments):
    sys.argv = ["rank", *map(str, arguments)]
    sys.exit(torchrun.main())


def by_torchrun(run, profile):
    ranks = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    options = {"cwd": run.path.parent, "output": run.log_file}
    return exit_code(fork(as_a_rank, run.path, "--profile", profile, **options, **ranks))


def by_batch(run, profile):
    return completed("batch", profile, "--name=exp", "--resume", cwd=run.path.parents[1]).code


WAYS = {
    "resume": lambda run, _: completed("resume", run.path, cwd=run.path.parent).code,
    "batch": by_batch,
    "detached": lambda run, _: exit_code(fork_engine(run)),
    "torchrun": by_torchrun,
}


@pytest.mark.parametrize(("way", "stopped"), [*((way, "late") for way in WAYS), ("batch", "early")])
def test_whatever_finishes_a_run_judges_its_requirements(way, stopped, interrupted, copy_of, tmp_path, picca):
    run = copy_of(stopped)
    assert WAYS[way](run, interrupted / "tiny.toml") == 3
    assert (run.state().status, outcomes(run)) == (
        "finished",
        {"last>100": False, "worst_class_change>=-100": True},
    )
    with pytest.raises(InputError, match="last>100 is missed"):
        picca_engine.export(run.path, tmp_path / "out")
    again = picca("resume", "exp")
    assert (again.code, "last>100 is missed" in again.err) == (3, True)


def test_resuming_in_the_dashboard_ends_with_the_miss(copy_of, picca, monkeypatch):
    run = copy_of("late")
    monkeypatch.setattr(training, "has_terminal", lambda: True)
    monkeypatch.setattr(training, "start_engine", lambda folder, detach: resume(folder))
    monkeypatch.setattr(app, "watch", lambda folder, **_: folder.state().end.exit_code)
    result = picca("resume", run.path)
    assert (result.code, "last>100 is missed" in result.err) == (3, True)


def test_a_new_bound_replaces_the_stored_one_on_its_key_alone(copy_of):
    run = copy_of("late")
    assert completed("resume", run.path, "--require=last>=0", cwd=run.path.parent).code == 0
    assert outcomes(run) == {"last>=0": True, "worst_class_change>=-100": True}


def test_an_unjudged_requirement_blocks_an_export_and_a_forced_one_says_so(copy_of, tmp_path):
    run = copy_of("late")
    with pytest.raises(InputError, match="last>100 is unjudged"):
        picca_engine.export(run.path, tmp_path / "out")
    picca_engine.export(run.path, tmp_path / "out", force=True)
    assert "100 is unjudged" in (tmp_path / "out/README.md").read_text()
    verdicts = json.loads((tmp_path / "out/export.json").read_bytes())["verdicts"]
    assert [verdict["holds"] for verdict in verdicts] == [False, False]


def test_a_run_that_its_engine_could_not_judge_is_no_parent_until_it_is_judged(copy_of, tmp_path, picca):
    run = copy_of("late")
    file = run.path / "breakdowns" / "after-000.json"
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    assert (resume(run), run.state().status, outcomes(run)) == (3, "finished", {})
    later = write_profile(tmp_path, "[[benchmark.tasks]]\nname = 'high'\npath = 'high'", "later.toml")
    with pytest.raises(InputError, match="last>100 is unjudged"):
        plan_run(later, parent=run.path)
    file.write_bytes(whole)
    assert picca("resume", "exp", "--require=last>=0").code == 0
    assert outcomes(run) == {"last>=0": True, "worst_class_change>=-100": True}
    assert plan_run(later, parent=run.path).parent == run.path
