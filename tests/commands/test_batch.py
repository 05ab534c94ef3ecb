"""`batch` with real engines: two seeds side by side, of which one is killed, and what comes after."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from picca_engine.contract.run_folder import RunFolder
from tests.support.commands import completed, engine_of, started
from tests.support.recorded import write_profile
from tests.support.tiny import write_digit_task, write_tiny_profile

BATCH = ("batch", "tiny.toml", "--seeds", "0,1", "--name", "exp", "--resume", "--json")


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    write_tiny_profile(folder, tasks=("low", "mid"), method={"name": "lora"}, alerts={"drift": 0.0})
    runs = [RunFolder(folder / "logs" / f"exp-seed{seed}") for seed in (0, 1)]
    with started(*BATCH, "--jobs", "2", "--summary", "page.md", cwd=folder) as batch:
        engine_of(runs[0]).kill()
        first = batch.ended()
    history = runs[1].events_file.read_bytes()
    second = completed(*BATCH, "--require", "last>=0", "--require", "task.low>100", cwd=folder)
    return SimpleNamespace(**locals())


def summaries(result):
    return sorted(result.lines, key=lambda summary: summary["seed"])


def test_a_crash_is_reported_and_does_not_lose_the_other_seed(story):
    assert story.first.code == 1
    assert [summary["status"] for summary in summaries(story.first)] == ["crashed", "finished"]
    for told in ("SIGKILL", "| picca-tui engine log", story.runs[0].resume_command()):
        assert told in story.first.err


def test_a_log_gets_plain_lines_with_evaluations_and_alerts(story):
    assert "exp-seed1: after 2/2 mid: this task" in story.first.err
    assert "exp-seed1: ALERT: " in story.first.err
    assert not set(story.first.err) & set("\x1b\r\a")


def test_the_page_has_the_crash_and_the_alert(story):
    page = (story.folder / "page.md").read_text()
    assert all(
        told in page for told in ("| Seed 0 | Seed 1 |", "| crashed | finished |", "exp-seed1: alert: ")
    )


def test_repeating_finishes_the_rest_and_leaves_the_finished_seed_alone(story):
    assert summaries(story.second) == [json.loads(run.summary_file.read_bytes()) for run in story.runs]
    assert [summary["status"] for summary in summaries(story.second)] == ["finished"] * 2
    assert story.runs[1].events_file.read_bytes() == story.history


def test_a_missed_requirement_exits_3(story):
    assert story.second.code == 3
    assert story.second.err.count("task.low>100 is missed") == story.second.err.count("last>=0 holds") == 2


def test_run_without_a_terminal_continues_a_parent_in_a_fresh_engine(story, tmp_path):
    """Nothing is forked here, and the folder holds a file that would shadow one of Python's."""
    write_digit_task(tmp_path / "high", (6, 7))
    write_profile(tmp_path, "[[benchmark.tasks]]\nname = 'high'\npath = 'high'")
    write_profile(tmp_path, "raise SystemExit(9)", "random.py")
    parent = story.runs[1]
    # The parent has missed a requirement.
    continuing = ["run", "profile.toml", "--from", parent.path, "--force", "--json"]
    command = [Path(sys.executable).with_name("picca-tui"), *continuing]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["tasks"], list(summary["holdout"])) == (["low", "mid", "high"], ["rest"])
    assert summary["before"][:2] == parent.summary()["matrix"][-1]


def test_an_engine_gets_the_gpu_of_its_slot(tmp_path):
    profile = write_tiny_profile(tmp_path, tasks=("low",))
    write_profile(tmp_path, "import os\nraise ValueError(os.environ['CUDA_VISIBLE_DEVICES'])", "tell.py")
    arguments = ("batch", profile, "--set", "method.name=tell.py:Tell", "--devices", "1")
    assert "ValueError: 7;" in completed(*arguments, cwd=tmp_path, CUDA_VISIBLE_DEVICES="5,7").err


def test_bad_data_exits_2_and_the_other_seeds_never_start(tmp_path):
    profile = write_tiny_profile(tmp_path, tasks=("low", "mid"))
    bad = [write_profile(tmp_path, "", name) for name in ("one.csv", "two.csv")]
    given = [f"--set=benchmark.tasks.{index}.path={file}" for index, file in enumerate(bad)]
    result = completed("batch", profile, "--seeds", "0-2", *given, cwd=tmp_path)
    assert (result.code, "one.csv" in result.err, "two.csv" in result.err) == (2, True, True)
    assert len(list((tmp_path / "logs").iterdir())) == 1
