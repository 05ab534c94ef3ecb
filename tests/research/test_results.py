"""`make results`, and the manual's tables against the figures that are stored for them."""

import re

import pytest

from benchmarks import estimates, interfaces, serving, trials
from benchmarks.findings import claims
from benchmarks.findings.runs import Findings
from benchmarks.methods import plan, results, tables
from benchmarks.tables import ROOT, spread
from picca_tui.dashboard.panels.geometry import LORA_DRIFT_HELD_OUT, LORA_DRIFT_ON_TASKS
from picca_tui.reports.tables import Interval
from tests.support.tiny import write_tiny_profile

PAGE = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
SHOWN = ("main", "datasets", "order2", "specialist", "models", "depth", "rates", "parts", "drift")


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(trials, "plan_run", lambda *arguments: pytest.fail(f"not stored: {arguments}"))


@pytest.fixture
def stored(no_training, tmp_path):
    return plan.Trials(trials.Stored(results.PUBLISHED), plan.Data(tmp_path, tmp_path, tmp_path))


def test_the_page_has_no_other_generated_table():
    others = {"claims", "estimates", "serving", "tails", "interfaces", "end"}
    assert set(re.findall(r"<!-- (\S+) -->", PAGE)) == {*SHOWN, *others}


@pytest.mark.parametrize("name", SHOWN)
def test_a_table_of_the_manual_is_that_of_the_stored_figures(name, stored):
    assert f"<!-- {name} -->\n{tables.TABLES[name](stored)}<!-- end -->" in PAGE


def test_the_table_of_interfaces_is_that_of_the_stored_figures():
    assert f"<!-- interfaces -->\n{interfaces.table()}<!-- end -->" in PAGE


def test_the_tables_of_estimates_and_serving_are_those_of_the_stored_figures():
    for name, table in ({"estimates": estimates.table()} | serving.tables()).items():
        assert f"<!-- {name} -->\n{table}<!-- end -->" in PAGE


def test_the_readme_s_headline_is_the_main_table_s_last(stored):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    quoted = {method: score for score, method in re.findall(r"([\d.]+)% with[^`]*`([\w-]+)`", readme)}
    runs = tables.compared(stored, "order I")
    assert len(quoted) == 4
    assert quoted == {method: spread(runs[method], "last").partition("±")[0] for method in quoted}


def test_a_cpu_leaves_out_only_the_rows_that_need_a_gpu(stored):
    on_a_cpu = tables.compared(stored._replace(has_gpu=False), "order I")
    assert tables.compared(stored, "order I").keys() - on_a_cpu.keys() == {"lora", "lada"}


def test_the_dashboard_s_scale_of_drift_is_lora_s_stored_row(stored):
    assert stored.runs("parts", plan.CHEAP_LORA)[0]["drift"] == pytest.approx(LORA_DRIFT_HELD_OUT, rel=0.02)
    assert stored.runs("tasks alone", plan.CHEAP_LORA)[0]["drift"] == pytest.approx(
        LORA_DRIFT_ON_TASKS, rel=0.02
    )


def test_the_table_of_claims_is_that_of_the_stored_figures(no_training, tmp_path):
    assert f"<!-- claims -->\n{claims.table(Findings(tmp_path, tmp_path))}<!-- end -->" in PAGE


@pytest.mark.parametrize(
    ("low", "high", "size", "verdict"),
    [
        (-3.0, -0.1, -2.5, "Holds"),
        (-3.0, 0.5, -2.5, "Within noise"),
        (-1.0, 0.5, -2.5, "Does not hold"),
        (-1.0, 0.5, None, "Within noise"),
        (0.1, 0.5, None, "Does not hold"),
    ],
)
def test_a_claimed_fall_is_judged_by_its_interval(low, high, size, verdict):
    assert claims.judged(Interval((low + high) / 2, low, high), -1, size) == verdict


def test_a_trial_is_trained_once_and_taken_up_from_its_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profile = write_tiny_profile(tmp_path / "tiny", ("low", "mid"), train={"steps": 2})
    first = trials.trial(trials.Stored(tmp_path / "one.jsonl"), profile, ["method.name=lora"], 0)
    assert first["steps"] == 4 and len(first["matrix"]) == 2

    monkeypatch.setattr(trials, "run_engine", lambda _: pytest.fail("trained again"))
    again = trials.trial(trials.Stored(tmp_path / "two.jsonl"), profile, ["method.name=lora"], 0)
    assert again["matrix"] == first["matrix"]
