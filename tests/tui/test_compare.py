import csv
import io
import json
from statistics import fmean, stdev

import pytest
from rich.console import Console
from typer.testing import CliRunner

from picca_tui.cli import app
from picca_tui.reports.comparison import Comparison, Member, find_runs
from picca_tui.reports.of_runs import runs_document
from picca_tui.reports.tables import Column, Table, print_table, to_csv, to_latex, to_markdown
from picca_tui.standings import over_seeds
from tests.support.recorded import record_run, write_profile
from tests.support.simulated import Simulation


def compare(*arguments):
    result = CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def lasts(logs):
    """Two seeds of two experiments, and a third seed that crashed. Returns each experiment's Last scores."""
    Simulation(steps=2, seed=2).record(logs, "picca-2", until=3)
    return {
        method: [
            Simulation(steps=2, method=method, seed=seed)
            .record(logs, f"{method}-{seed}", [f"lora.rank={rank}", f"monitor.samples={10 + seed}"])
            .summary()["metrics"]["last"]
            for seed in (0, 1)
        ]
        for method, rank in (("lora", 4), ("picca", 16))
    }


def test_every_format_gives_the_mean_and_spread_of_the_finished_seeds(lasts):
    expected = [(fmean(scores), stdev(scores)) for scores in lasts.values()]
    groups = json.loads(compare("--json"))["groups"]
    assert [tuple(group["scores"]["last"].values()) for group in groups] == expected
    assert [(group["n"], len(group["runs"])) for group in groups] == [(2, 2), (2, 3)]
    rows = csv.DictReader(io.StringIO(compare("--format", "csv")))
    assert [(float(row["last"]), float(row["last.sd"])) for row in rows] == expected
    for text in (compare(), compare("--format", "markdown")):
        assert all(f"{mean:.1f}±{spread:.1f}" in text for mean, spread in expected)
        assert "picca-2 has no results: its status is crashed" in text


def test_a_label_names_what_was_set_and_not_what_a_method_brings(logs):
    experiments = [("lora", []), ("picca", []), ("c-clip", ["head.name=ridge"])]
    for method, overrides in experiments:
        Simulation(steps=2, method=method).record(logs, method, overrides)
    labels = {group["label"] for group in json.loads(compare("--json"))["groups"]}
    assert labels == {"lora", "picca", "c-clip name=ridge"}


def test_only_the_settings_that_differ_are_listed(lasts):
    differing = {"lora.rank", "method.name", "head.name", "train.learning_rate"}
    listed = set(json.loads(compare("--json", "lora-0", "picca-0"))["settings"])
    assert {key for key in listed if not key.startswith("method.")} | {"method.name"} == differing
    assert {"method.name", "method.guard", "method.tether_names"} <= listed
    assert not {"method.guard_rank", "method.k", "method.alpha"} & listed
    each = json.loads(compare("--json", "--each", "lora-0", "lora-1", "logs/lora-1"))
    assert set(each["settings"]) == {"train.seed", "monitor.samples"}
    assert [group["label"] for group in each["groups"]] == ["lora-0", "lora-1"]


def test_a_name_is_no_formula_in_a_spreadsheet_and_no_markup_on_a_page(logs):
    Simulation(steps=1).record(logs, "=1+1|[x]")
    assert next(csv.DictReader(io.StringIO(compare("--format", "csv"))))["runs"] == "'=1+1|[x]"
    assert r"=1+1\|\[x\]" in compare("--format", "markdown")


def test_seeds_measured_at_different_steps_are_averaged_where_all_have_been():
    mean, spread = over_seeds([[(0, 0.0), (10, 10.0)], [(0, 2.0), (4, 6.0), (20, 22.0)]])
    assert mean[-1][0] == 10
    assert all(value == pytest.approx(step + 1) for step, value in mean)
    assert all(high - low == pytest.approx(2) for _, low, high in spread)


@pytest.fixture
def two(logs, tmp_path):
    profile = write_profile(tmp_path)
    record_run(profile, logs, ["method.name=lora"], name="one", rows=([31, 22], [80, 20], [70, 60]))
    record_run(profile, logs, ["method.name=lwf"], name="two", rows=([31, 22], [78, 23], [77, 58]))


def test_the_papers_table_has_a_block_for_each_metric_under_one_zero_shot_row(two):
    (table,) = json.loads(compare("--json", "one", "two"))["by_dataset"]
    assert [[row[key] for key in ("metric", "task.a", "task.b", "mean")] for row in table["rows"]] == [
        ["Zero-shot", 31, 22, 26.5],
        ["Transfer", None, 20, 20],
        ["Transfer", None, 23, 23],
        ["Average", 75, 40, 57.5],
        ["Average", 77.5, 40.5, 59],
        ["Last", 70, 60, 65],
        ["Last", 77, 58, 67.5],
    ]


def test_two_matrices_are_subtracted_cell_by_cell(two, logs):
    lines = [line.split() for line in compare("one", "two").splitlines()]
    assert ["a", "-2.0", "+3.0", "+0.0"] in lines and ["b", "+7.0", "-2.0", "+0.0"] in lines
    Simulation(steps=1).record(logs, "other-tasks")
    unlike = json.loads(compare("--json", "one", "other-tasks"))
    assert (len(unlike["by_dataset"]), unlike["matrix_differences"]) == (2, [])


def test_a_method_that_keeps_features_of_single_images_says_so_in_every_table(two, logs, tmp_path):
    rows = ([31, 22], [80, 22], [80, 70])
    record_run(tmp_path / "profile.toml", logs, ["method.name=lada"], name="three", rows=rows)
    printed = json.loads(compare("--json", "one", "three"))
    assert [bool(group["kept_features"]) for group in printed["groups"]] == [False, True]
    for form in ("markdown", "csv"):
        assert "lada (keeps image features)" in compare("--format", form, "one", "three")
    assert "keeps" not in compare("one", "two")
    report = runs_document(Comparison([Member.of(run) for run in find_runs(["one", "three"], logs)]).groups)
    assert any("features of single training images" in note for note in report.notes)
    tables = {table.name: to_latex(table, []) for table in report.tables}
    assert [tables[name].count("(keeps image features)") for name in ("results", "by-dataset")] == [1, 3]


def report_on(logs):
    return runs_document(Comparison([Member.of(run) for run in find_runs([], logs)]).groups)


def test_a_report_has_files_for_a_handful_of_tables_and_each_names_its_methods(logs):
    for method in ("c-clip", "lora", "picca"):
        Simulation(steps=2, method=method).record(logs, method)
    named = {table.name: table for table in report_on(logs).tables if table.name}
    assert named.keys() == {"results", "by-dataset", "matrix", "difference-2", "difference-3"}
    for name, table in named.items():
        methods = {"difference-2": ["c-clip", "lora"], "difference-3": ["c-clip", "picca"]}
        for text in (to_csv(table), to_latex(table, []), to_markdown(table, [])):
            assert all(method in text for method in methods.get(name, ["c-clip", "lora", "picca"]))


def test_the_curves_say_which_of_them_are_estimates(two, logs):
    def first_title():
        (curves,) = next(section for section in report_on(logs).sections if section.title == "Curves").items
        assert curves.panels[-1].title == "Task loss"
        return curves.panels[0].title

    assert first_title() == "Mean of all tasks"
    Simulation(steps=2).record(logs, "watched")
    assert first_title().startswith("Mean of all tasks, estimated on samples for picca")


def test_a_wide_table_comes_in_parts_and_no_figure_is_broken():
    columns = [Column("After"), *(Column(f"dataset-{n}", 1) for n in range(11))]
    console = Console(file=io.StringIO(), width=80)
    print_table(console, Table("", columns, [["first", *(n + 50.5 for n in range(11))]], stub=1))
    rows = [line.split() for line in console.file.getvalue().splitlines() if "first" in line]
    assert len(rows) > 1
    assert [float(cell) for row in rows for cell in row[1:]] == [n + 50.5 for n in range(11)]
