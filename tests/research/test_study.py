"""Studies as commands, on real engines."""

import signal

import pytest

from picca_engine.contract.run_folder import list_runs
from tests.resume.streams import choosing, write_stream
from tests.support.commands import started, wait_for

PICKY = """
from picca_engine import Method, MethodSettings


class Settings(MethodSettings):
    weight: float = 1.0


class Picky(Method):
    Settings = Settings

    def losses(self, batch):
        return {"task": batch.task_loss(batch.embed()) * (1 / self.settings.weight)}
"""


@pytest.fixture
def profile(tmp_path):
    return write_stream(tmp_path, ("low", "mid"))


def statuses(printed):
    return {one["label"]: [run["status"] for run in one["runs"]] for one in printed["variants"]}


def test_an_interrupted_study_goes_on_and_trains_nothing_twice(picca, profile, tmp_path):
    command = ("study", "grid", profile, "--vary", "train.steps=1,150", "--seeds", "0", "--json")
    command += ("--set", "method.name=lora", "--set", "monitor.enabled=false")
    with started(*command, cwd=tmp_path) as first:
        wait_for(lambda: any(run.state().step > 3 for run in list_runs(tmp_path / "logs")))
        first.signal(signal.SIGINT)
        assert first.ended().code == 130
    runs = {run.state().status: run for run in list_runs(tmp_path / "logs")}
    assert runs.keys() == {"finished", "stopped"}
    history = runs["finished"].events_file.read_bytes()

    again = picca(*command)
    assert again.code == 0, again.err
    assert list(statuses(again.lines[0]).values()) == [["finished"], ["finished"]]
    assert len(list_runs(tmp_path / "logs")) == 2
    assert runs["finished"].events_file.read_bytes() == history
    assert {run.profile().benchmark.split for run in runs.values()} == {"val"}


def test_a_failed_run_does_not_lose_the_others(picca, profile, tmp_path):
    (tmp_path / "picky.py").write_text(PICKY)
    varied = ("--set", "method.name=picky.py:Picky", "--vary", "method.weight=0,1")
    result = picca("study", "grid", profile, *varied, "--seeds", "0", "--json")
    assert result.code == 1
    assert list(statuses(result.lines[0]).values()) == [["failed"], ["finished"]]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("capacity", ["--vary", "method.k=2,4", "--vary", "method.h=16"]),
        ("orders", ["--orders", "2"]),
        ("prompts", ["--draws", "1"]),
        ("drift", ["--vary", "train.learning_rate=0.001,0.01,0.03"]),
    ],
)
def test_a_study_runs_and_has_a_report(picca, profile, tmp_path, kind, options):
    small = [f"--set={override}" for override in choosing("picca", profile)]
    # Only one kind reads the probe, whose figures would be half of each report.
    small += ["--set=monitor.enabled=false"] * (kind != "drift")
    result = picca("study", kind, profile, *options, *small, "--seeds", "0", "--name", "it", "--json")
    assert result.code == 0, result.err
    (printed,) = result.lines
    assert len(printed["variants"]) > 1
    assert all(ended == ["finished"] for ended in statuses(printed).values())
    assert picca("report", "it", "--to", "out").code == 0
    for name, rows in printed["tables"].items():
        assert len((tmp_path / "out" / "tables" / f"{name}.csv").read_text().splitlines()) == len(rows) + 1


@pytest.mark.parametrize("method", ["picca", "picca-paper"])
def test_an_ablation_plans_the_paper_s_variants(picca, profile, method):
    result = picca("study", "ablation", profile, "--set", f"method.name={method}", "--dry-run", "--json")
    assert result.code == 0, result.err
    variants = " | ".join(line["variant"] for line in result.lines if line["seed"] == 2)
    for part in ("spectral", "subspace", "prompt", "refresh", "smoothing"):
        assert part in variants
    assert ("guard" in variants) == (method == "picca")


@pytest.mark.parametrize("protocol", ["mtil", "xtail"])
def test_an_ablation_removes_the_boundary_only_where_it_acts(picca, profile, protocol):
    choices = ("--set", "method.name=picca", "--set", f"benchmark.protocol={protocol}")
    result = picca("study", "ablation", profile, *choices, "--dry-run", "--json")
    assert result.code == 0, result.err
    assert any(line["variant"] == "no boundary" for line in result.lines) == (protocol == "xtail")


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("capacity", [f"--set=method.lambda{term}=0" for term in (1, 2)], "lambda1 and lambda2 are off"),
        ("grid", ["--vary", "head.ridge=0.1,1"], "head.ridge cannot act, as the run has no ridge head"),
        ("grid", ["--vary", "method.eta=0,1"], 'method.prompt_target is "model"'),
        ("grid", ["--vary", "train.flip=true,false"], "train.augment is off"),
        ("grid", ["--set=method.name=rail", "--vary", "train.steps=1,2"], "rail takes no training steps"),
    ],
)
def test_a_study_of_a_setting_that_cannot_act_is_refused(picca, profile, kind, options, reason):
    result = picca("study", kind, profile, *options, "--dry-run")
    assert result.code == 2 and "would train one model" in result.err
    assert reason in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("varied", "left_out"),
    [
        (["method.guard=0,400", "method.guard_rank=4,8"], "guard=0 guard_rank=8"),
        (["method.k=8,16", "method.h=16,32"], "k=16 h=16"),
    ],
)
def test_a_variant_whose_setting_cannot_act_is_left_out_with_a_word(picca, profile, varied, left_out):
    options = [f"--vary={values}" for values in varied]
    result = picca("study", "grid", profile, *options, "--seeds", "0", "--dry-run", "--json")
    labels = [line["variant"] for line in result.lines]
    assert len(labels) == 3 and left_out not in labels
    assert f"Left out: {left_out} is the same model as" in " ".join(result.err.split())
