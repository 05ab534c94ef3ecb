"""The commands on run folders that exist already, where no engine has to start."""

import re
import socket
import subprocess
import sys
import time

import psutil
import pytest

from picca_engine.contract.new_run import create_run, plan_run
from picca_engine.settings import profile as defaults
from picca_engine.stored import write_json
from picca_tui.headless import stopping
from picca_tui.headless.lineup import line_up, ready_folder
from picca_tui.headless.results import Judge
from tests.support.recorded import ROWS, TWO_TASKS, append_events, record_run, write_profile

AGAIN = ("batch", "profile.toml", "--name", "exp", "--resume")


@pytest.fixture
def record(tmp_path, monkeypatch):
    # These runs have chosen scores and no data; test_gates.py has real ones.
    monkeypatch.setattr(Judge, "check_evidence", lambda *_: None)
    profile = write_profile(tmp_path)
    return lambda *overrides, **options: record_run(profile, tmp_path / "logs", overrides, **options)


@pytest.fixture
def two_seeds(record):
    record(name="exp-seed0", seed=0)
    record(name="exp-seed1", seed=1, rows=(*ROWS[:2], [70.0, 69.5]))


def table_rows(text):
    return [line.split() for line in text.splitlines()]


def only_table(text):
    _, body = re.split("─+\n", text)
    return [" ".join(row) for row in table_rows(body.partition("\n\n")[0])]


def test_results_show_each_seed_their_mean_and_that_bridge_is_not_clip(picca, two_seeds):
    result = picca(*AGAIN, "--seeds", "0,1")
    assert result.code == 0
    assert only_table(result.out) == [
        "Status finished finished",
        "Transfer 21.0 21.0 21.0 0.0",
        "Average 62.0 60.2 61.1 1.2",
        "Last 73.2 69.8 71.5 2.5",
        "Forgetting 3.5 10.5 7.0 4.9",
        "Held out 44.0 44.0 44.0 0.0",
        "Held-out change -1.5 -1.5 -1.5 0.0",
        "a 77.0 70.0 73.5 4.9 31.0 +42.5",
        "b 69.5 69.5 69.5 0.0 22.5 +47.0",
        "c* 44.0 44.0 44.0 0.0 45.5 -1.5",
    ]
    assert "not CLIP" in result.out


def test_a_requirement_must_hold_for_every_seed(picca, two_seeds):
    assert picca(*AGAIN, "--seeds", "0,1", "--require", "forgetting<=10.5").code == 0
    result = picca(*AGAIN, "--seeds", "0,1", "--require", "forgetting<=8", "--json")
    assert result.code == 3
    assert "exp-seed1: forgetting<=8 is missed: forgetting is 10.5" in result.err
    assert [line["seed"] for line in result.lines] == [0, 1]


def test_a_null_metric_misses_its_requirement(picca, record):
    record("benchmark.holdout=[]", name="exp")
    result = picca("resume", "exp", "--require", "holdout>=0")
    assert (result.code, "holdout is null" in result.err) == (3, True)


def test_results_with_and_without_a_head_stand_apart(picca, record):
    record("head.name=ridge", name="exp", without_head=(ROWS[0], [50, 20], [40, 60]))
    printed = picca("resume", "exp").out
    assert "Merged is the model without its ridge head" in printed
    assert only_table(printed)[1:8] == [
        "Transfer 21.0 20.0",
        "Average 62.0 42.5",
        "Last 73.2 50.0",
        "Forgetting 3.5 10.0",
        "Held out 44.0 44.0",
        "Held-out change -1.5 -1.5",
        "a 77.0 40.0 31.0 +46.0",
    ]


def test_a_batch_says_once_that_its_data_is_not_the_published_data(picca, record):
    for seed in (0, 1):
        run = record(name=f"exp-seed{seed}", seed=seed)
        caveats = [f"set {number}: it is smaller" for number in range(7)]
        append_events(run, run.state().plan.model_copy(update={"caveats": caveats}))
    result = picca(*AGAIN, "--seeds", "0,1")
    (line,) = [line for line in (result.out + result.err).splitlines() if "comparable" in line]
    assert "set 0: it is smaller; and 6 more reasons" in line


def test_names_stay_text_on_the_terminal_and_in_markdown(picca, record, tmp_path):
    record(r'benchmark.tasks.0.name="[/b]|<i>\u001b[2J"', name="exp")
    page = tmp_path / "page.md"
    page.write_text("An earlier step.\n")
    result = picca("resume", "exp", "--summary", page, "--require", "last>=99")
    assert "[/b]|<i>?[2J" in result.out
    assert page.read_text().startswith("An earlier step.\n")
    assert r"| \[/b\]\|\<i\>?\[2J | 77.0 | 31.0 | +46.0 |" in page.read_text()
    assert "is missed: last is 73.25" in page.read_text()


def test_a_named_folder_is_never_reused_unasked(picca, record, tmp_path):
    record(name="exp")
    assert "add --resume" in picca("batch", "profile.toml", "--name", "exp").err
    write_profile(tmp_path / "logs" / "mine")
    assert "is not a run" in picca("batch", "profile.toml", "--name", "mine", "--resume").err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=61", "train.steps = 60, but the command now gives 61"),
        ("benchmark.tasks.1.name=z", "benchmark.tasks.1.name = 'b', but the command now gives 'z'"),
        ("method.name=lora", "method.name = 'picca'"),
    ],
)
def test_settings_that_differ_from_the_stored_ones_are_refused(override, message, picca, record):
    record(name="exp", status="stopped")
    result = picca(*AGAIN, "--set", override)
    assert (result.code, message in result.err) == (2, True)


def test_stored_settings_win_over_new_defaults(record, tmp_path, monkeypatch):
    record(name="exp", status="stopped")
    monkeypatch.setitem(defaults.BRIDGE["train"], "steps", 99)
    plan = plan_run(tmp_path / "profile.toml", name="exp")
    (entry,) = line_up([plan], tmp_path / "logs", resume=True)
    assert plan.profile.train.steps == 99
    assert ready_folder(entry, tmp_path / "logs").profile().train.steps == 60


@pytest.mark.parametrize("made", ["folder only", "no checkpoint"])
def test_a_run_without_a_checkpoint_starts_over_with_the_new_settings(made, record, tmp_path):
    if made == "folder only":
        (tmp_path / "logs" / "exp").mkdir(parents=True)
    else:
        record(name="exp", rows=(), status="failed")
    plan = plan_run(tmp_path / "profile.toml", ["train.steps=5"], name="exp")
    run = ready_folder(*line_up([plan], tmp_path / "logs", resume=True), tmp_path / "logs")
    assert (run.profile().train.steps, run.state().start) == (5, None)


def test_a_live_run_is_not_resumed(picca, record):
    run = record(name="exp", status=None)
    with run.liveness.held():
        results = [picca(*AGAIN), picca("resume", "exp", "--headless")]
    assert [(result.code, "is running it" in result.err) for result in results] == [(2, True)] * 2


def test_resume_refuses_to_change_the_experiment(picca, record):
    run = record(name="exp", status="stopped")
    stored = run.profile()
    result = picca("resume", "exp", "--set", "train.micro_batch=4", "--set", "train.learning_rate=1")
    assert (result.code, "--set train.learning_rate" in result.err, run.profile()) == (2, True, stored)


def test_all_profiles_data_is_checked_before_any_is_trained(picca, tmp_path):
    for name in ("one", "two"):
        write_profile(tmp_path, TWO_TASKS.replace('"a"', f'"a"\npath = "{name}-gone"'), f"{name}.toml")
    result = picca("batch", "one.toml", "two.toml")
    assert (result.code, "one-gone" in result.err, "two-gone" in result.err) == (2, True, True)
    assert not (tmp_path / "logs").exists()


def test_runs_gives_true_statuses_even_beside_a_damaged_run(picca, record, tmp_path):
    record(name="damaged").record_file.write_text("{")
    runs = [record(name=str(status), status=status) for status in ("finished", "stopped", None)]
    live = create_run(tmp_path / "profile.toml", [], tmp_path / "logs")
    with live.liveness.held():
        lines = picca("runs", "--json").lines
    assert [line["status"] for line in lines] == ["unreadable", "finished", "stopped", "crashed", "running"]
    assert [line["run_dir"] for line in lines[1:]] == [str(run.path) for run in (*runs, live)]
    assert ["finished", "finished", "picca*", "100%", "73.2", "3.5"] in table_rows(picca("runs").out)
    assert picca("--logs", "elsewhere", "runs", "--json").out == ""


@pytest.fixture
def bystander():
    with subprocess.Popen(
        [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, start_new_session=True
    ) as p:
        yield p
        p.kill()


@pytest.mark.parametrize("holder", ["nobody", "another process", "another host"])
def test_stop_never_signals_a_process_that_reuses_the_pid(holder, picca, record, bystander, monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0)
    run = record(name="exp", status=None)
    started = psutil.Process(bystander.pid).create_time() - (holder == "another process")
    run.update_record(pid=bystander.pid, pid_started=started, host=socket.gethostname())
    if holder == "another process":
        with run.liveness.held():
            result = picca("stop", "exp", "--force")
        assert (result.code, "nothing was killed" in result.err) == (1, True)
    elif holder == "another host":
        write_json(run.liveness.heartbeat_file, {"host": "node-17", "time": time.time()})
        assert "use --force there" in picca("stop", "exp", "--force").err
    else:
        assert picca("stop", "exp", "--force").out == "exp is not running; its status is crashed\n"
    with pytest.raises(subprocess.TimeoutExpired):
        bystander.wait(0.2)
