"""A requirement holds only on evidence, and a miss stays with the run."""

import shutil

import pytest

import picca_engine
from picca_engine.contract.judging import judge
from picca_engine.contract.new_run import plan_run
from picca_engine.contract.requirements import figure_names, figures_of, parse_requirements, read_verdicts
from picca_engine.errors import InputError
from picca_engine.process import torchrun as entry
from picca_tui.dashboard.listings import RunList
from picca_tui.dashboard.panels.home import run_table
from picca_tui.dashboard.panels.status import banners, progress_line
from picca_tui.dashboard.panels.texts import post_mortem
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.drawing.lines import Room, text_of
from tests.support.engine import new_run, resume, train
from tests.support.recorded import write_profile
from tests.support.tiny import write_digit_task, write_tiny_profile

QUICK = {"method": {"name": "lora"}, "monitor": {"enabled": False}}


@pytest.fixture
def parent(tmp_path):
    """A finished run of low and mid, logs/exp. later.toml adds high."""
    run = new_run(write_tiny_profile(tmp_path, ("low", "mid"), **QUICK), name="exp")
    assert resume(run) == 0
    write_digit_task(tmp_path / "high", (6, 7))
    write_profile(tmp_path, "[[benchmark.tasks]]\nname = 'high'\npath = 'high'", "later.toml")
    return run


def judged(run, *texts):
    return judge(run, run.state(), parse_requirements(texts, figure_names(run.profile())))


def test_deleted_data_makes_metrics_null_and_not_better(parent, tmp_path, picca):
    for name in ("low", "rest"):
        shutil.rmtree(tmp_path / "data" / name)
    child = train(tmp_path / "later.toml", parent=parent.path)
    summary = child.summary()
    assert [summary["metrics"][key] for key in ("last", "forgetting", "holdout")] == [None] * 3
    assert summary["comparable"] is False
    (_, learnt, _), (_, kept, newest) = summary["matrix"][1:]
    assert (summary["scored"]["last"], summary["scored"]["forgetting"]) == (
        (kept + newest) / 2,
        learnt - kept,
    )
    gates = ("forgetting<=100", "last>=0", "holdout_change>=-100", "scored.last>=0")
    result = picca("resume", child.path, *(f"--require={gate}" for gate in gates))
    assert result.code == 3
    assert "forgetting is null, as these were not scored: low after high (scored.forgetting" in result.err
    assert "not scored: rest at the end" in result.err
    assert [verdict.holds for verdict in read_verdicts(child)] == [False, False, False, True]
    assert "Last, of scored" in result.out and "Forgetting, of scored" in result.out
    assert "of what was scored: Last" in text_of(progress_line(WatchedRun(child), Room(80, 24)))


def test_scores_on_other_images_are_no_evidence_of_forgetting(parent, tmp_path, picca):
    (tmp_path / "data/low/test/one/9.png").unlink()
    child = train(tmp_path / "later.toml", parent=parent.path)
    (verdict,) = judged(child, "forgetting<=100")
    assert not verdict.holds and "not scored: low after low" in verdict.message
    assert picca("resume", child.path, "--require", "last>=0").code == 0


def test_rows_that_were_skipped_leave_forgetting_null(tmp_path):
    run = train(write_tiny_profile(tmp_path, **QUICK), "evaluation.every=2")
    forgetting, last = judged(run, "forgetting<=100", "last>=0")
    assert (forgetting.holds, last.holds) == (False, True)
    assert "low after low" in forgetting.message
    assert figures_of(run.summary())["scored.forgetting"] is not None


@pytest.mark.parametrize("more", [[], ["evaluation.every=2"], ["monitor.enabled=true", "monitor.every=1"]])
def test_a_model_that_is_not_finite_fails_its_run_and_leaves_no_model(more, tmp_path):
    profile = write_tiny_profile(tmp_path, ("low", "mid"), **QUICK)
    run = new_run(profile, "train.steps=3", "train.learning_rate=1e30", *more)
    assert resume(run) == 1
    assert "embeddings of low are not finite" in run.summary()["message"]
    assert run.summary()["matrix"] == [[None, None]] * 2
    with pytest.raises(InputError, match="has not finished low"):
        picca_engine.export(run.path, tmp_path / "out")


def test_a_finished_run_is_judged_only_on_the_images_that_it_scored(parent, tmp_path, picca):
    again = ("batch", "tiny.toml", "--name", "exp", "--resume", "--require")
    (tmp_path / "data/low/test/one/9.png").unlink()
    changed = picca(*again, "last>=0")
    assert (changed.code, "images or labels of low have changed" in changed.err) == (2, True)
    shutil.move(tmp_path / "data/mid", tmp_path / "moved")
    gone = picca("resume", "exp", "--require", "task.mid>=0")
    assert (gone.code, "images of mid cannot be read" in gone.err, read_verdicts(parent)) == (2, True, [])
    assert (
        picca("resume", "exp", "--require", "task.mid>=0", "--set", "benchmark.tasks.1.path=moved").code == 0
    )


def test_a_miss_is_shown_and_stands_until_its_key_holds(parent, tmp_path, picca):
    assert picca("resume", "exp", "--require", "last>100", "--require", "last>=0").code == 3
    assert picca("resume", "exp", "--require", "forgetting<=100").code == 0
    listed = picca("runs").out
    assert "MISSED" in listed and "exp: last>100 is missed" in listed
    assert picca("runs", "--json").lines[0]["verdicts"] == picca_engine.read_run(parent.path).verdicts
    room, runs = Room(80, 24), RunList(tmp_path / "logs")
    runs.poll()
    assert "missed" in text_of(run_table(runs.rows, room, (), "", 1).lines[0])
    shown = banners(WatchedRun(parent), room, dismissed_until=0, readonly=True)
    assert "MISSED  last>100 is missed" in text_of(shown[0])

    for command in (("export", "exp", "--to", "out"), ("batch", "later.toml", "--from", "exp")):
        result = picca(*command)
        assert (result.code, "last>100 is missed" in result.err, "--force" in result.err) == (2, True, True)
    with pytest.raises(InputError, match="force=True"):
        picca_engine.train("later.toml", parent="exp")
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["exp"]
    assert plan_run("later.toml", parent="exp", force=True).parent == parent.path
    picca_engine.export(parent.path, tmp_path / "out", force=True)
    card = (tmp_path / "out/README.md").read_text()
    assert "missed a requirement" in card and r"last\>100 is missed" in card and "100 holds" in card

    assert picca("resume", "exp", "--require", "last>=0").code == 0
    assert "held" in picca("runs").out
    picca_engine.export(parent.path, tmp_path / "later")
    assert "missed" not in (tmp_path / "later/README.md").read_text()


def test_torchrun_s_leader_refuses_a_parent_with_a_miss(parent, picca, monkeypatch, capfd):
    assert picca("resume", "exp", "--require", "transfer>100").code == 3
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(entry, "on_stop_signals", lambda _: None)
    monkeypatch.setattr("sys.argv", ["rank", "logs/next", "--profile", "later.toml", "--from", "exp"])
    assert entry.main() == 2
    assert "transfer>100 is missed" in capfd.readouterr().err


def test_a_miss_cannot_be_edited_away(parent, tmp_path, picca):
    assert picca("resume", "exp", "--require", "last>100").code == 3
    parent.record_file.write_text(parent.record_file.read_text().replace('"holds": false', '"holds": true'))
    with pytest.raises(InputError, match=r"run\.json"):
        picca_engine.export(parent.path, tmp_path / "out")


def test_the_dashboard_calls_a_damaged_run_unreadable_and_not_crashed(parent):
    for file in (parent.snapshot_file, parent.summary_file):
        file.unlink(missing_ok=True)
    parent.events_file.write_bytes(parent.events_file.read_bytes().replace(b"evaluation", bytes(10)))
    why = post_mortem(WatchedRun(parent), Room(200, 24))
    assert why.title == "Unreadable" and "events.jsonl" in why.source
