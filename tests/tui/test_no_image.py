"""Where a task's images are gone, its estimate is shown: marked, and apart from all that is measured."""

import pytest

from picca_engine.contract import events
from picca_engine.contract.breakdown import Breakdown, EstimatedClass, write_breakdown
from picca_engine.contract.diff import final_side, stored_diff
from picca_engine.contract.new_run import create_run
from picca_tui.dashboard.panels import accuracy, geometry, matrix
from picca_tui.drawing.lines import Room, text_of
from picca_tui.headless.progress import activity
from picca_tui.reports import experiments
from picca_tui.reports.comparison import Comparison, Member
from picca_tui.reports.diff import diff_as_json, diff_section
from picca_tui.reports.document import Figure
from picca_tui.reports.of_runs import run_sections
from picca_tui.reports.tables import text_rows, to_records
from tests.support.recorded import append_events, write_profile
from tests.support.screens import opened

TASKS = ["jan", "feb", "mar"]


def estimate(score, within=90):
    return events.EstimatedScore(score=score, low=score - 5, high=score + 5, within=within)


def record(logs, *, finished=True, name="mar"):
    """jan falls from 90 to 80, which is estimated as 84. Then its images go, and it is put at 50."""
    tasks = "".join(f"[[benchmark.tasks]]\nname = '{task}'\n" for task in TASKS)
    run = create_run(write_profile(logs.parent, tasks), [], logs, name=name)
    start = events.Start(protocol="xtail", method="lora", model="ViT-B-16", seed=0, tasks=TASKS, inherited=2)
    append_events(run, start, events.Plan(steps=[0, 0, 2], metric="Accuracy", device="cpu", unscored=["jan"]))
    rows = [
        ([30, 30, 30], {}),
        ([90, 30, 30], {"jan": estimate(90)}),
        ([80, 70, 30], {"jan": estimate(84), "feb": estimate(70)}),
        ([None, 68, 60], {"jan": estimate(50, within=80), "feb": estimate(60), "mar": estimate(60)}),
    ]
    for row, (scores, estimated) in enumerate(rows[: 3 + finished], -1):
        classes = [
            EstimatedClass("cat", 20, jan.score, jan.low, jan.high, [("mar", "lynx")])
            for jan in [estimated.get("jan")]
            if jan
        ]
        classes.append(EstimatedClass("owl", 2, None, 0, 100, []))
        write_breakdown(run, Breakdown(step=0, row=row, sets={}, estimated={"jan": classes}))
        append_events(
            run, events.Evaluation(step=2 * (row == 2), row=row, scores=scores, estimated=estimated)
        )
    append_events(
        run,
        events.Estimate(step=0, task=1, scores=[None, 72, 30], estimated={"jan": estimate(84)}),
        events.Step(step=1, task=2, task_step=1, losses={"task": 1.0}),
        events.Estimate(step=1, task=2, scores=[None, 71, 50], estimated={"jan": estimate(66)}),
        *[events.End(status="finished", exit_code=0)] * finished,
    )
    return run


def words(*lines):
    return " ".join(" ".join(map(text_of, lines)).split())


def test_during_training_an_estimate_has_its_own_mark_curve_and_mean(logs):
    state = record(logs, finished=False).state()
    drawing = accuracy.accuracy_table(state, Room(56, 8))
    assert "≈90.0 ≈66.0 [61, 71] ▼ ≈24.0 feb 30.0 +40.0 ~72.0 ~71.0 ▼ 1.0" in words(*drawing.lines)
    assert words(*drawing.figures) == "forgot ▼ 1.0 forgot ▼ ≈24.0 measured ~60.5"
    assert words(*accuracy.accuracy_curves(state, Room(60, 12)).notes) == "━ feb ━ mar ━ ≈ jan"
    assert "forgot ~1.0, estimated forgetting ≈24.0" in activity(state)


@pytest.mark.parametrize("width", [3, 6, 9, 13, 16, 20, 24, 40, 76])
@pytest.mark.parametrize("values", [None, matrix.CHANGE])
def test_an_estimated_cell_keeps_its_mark_at_any_width(width, values, logs):
    room = Room(width + 1, 20, colour=False)
    drawing = matrix.heat_map(record(logs).state(), room, matrix.MatrixView(values=values))
    assert words(*drawing.lines).count("≈") == 1


async def test_the_screens_explain_an_estimated_fall_in_ascii(logs):
    async with opened(record(logs), ascii=True) as user:

        def said():
            return " ".join(user.text.replace("|", " ").split())

        assert "jan v e40.0, mostly from images taken by other tasks' classes" in said()
        assert "e estimated: images gone" in said() and "Estimated forgetting e25.0" in said()
        await user.press("enter")
        assert "within its own classes e90.0 e80.0 v e10.0 taken by other tasks e0.0 e30.0 v e30.0" in said()
        assert "cat 20 e90.0 e50.0 [45, 55] v e40.0 lynx (mar) and 1 more with too few images" in said()
        await user.press("m", "down", "down", "down")
        assert "jan after mar e50.0 [45, 55]" in said()
        await user.press("g")
        assert "model 6.0 1/2" in said()


def test_estimates_are_checked_on_the_cells_after_their_start(logs):
    state = record(logs).state()
    assert [(check.estimate.score, check.measured) for check in geometry.checks_of(state)] == [
        (84, 80),
        (60, 68),
    ]
    drawing = geometry.estimate_against_measurement(state, Room(60, 14))
    assert words(*drawing.lines[:2]) == "mean error intervals that hold model 6.0 1/2"
    assert words(*drawing.lines).count("•") == 2


def test_diff_sets_estimate_against_estimate_and_leaves_the_measured_keys_null(logs):
    diff = stored_diff(final_side(record(logs)))
    printed = diff_as_json(diff)
    jan, feb = (printed["tasks"][task] for task in TASKS[:2])
    assert (jan["before"], jan["after"], jan["change"], jan["classes"]) == (80, None, None, {})
    assert (feb["estimated"], feb["estimated_classes"], printed["worst_class_change"]) == (None, {}, None)
    assert jan["estimated"].items() >= {"low": 45, "change": -34, "within": -10, "taken": -24}.items()
    assert {name: figures["change"] for name, figures in jan["estimated_classes"].items()} == {"cat": -34}
    sets, classes = diff_section(diff, "mar").items
    assert text_rows(sets)[0][:6] == ["jan", "≈84.0", "≈50.0 [45.0, 55.0]", "≈-34.0", "≈-10.0", "≈-24.0"]
    assert text_rows(classes) == [["cat", "jan", "20", "≈84.0", "≈50.0 [45.0, 55.0]", "≈-34.0", "lynx (mar)"]]


@pytest.mark.parametrize(("seeds", "low"), [(1, 45), (2, None)])
def test_a_report_keeps_estimates_in_columns_and_figures_of_their_own(seeds, low, logs):
    groups = Comparison([Member.of(record(logs, name=f"mar{seed}")) for seed in range(seeds)]).groups
    (results,) = to_records(experiments.results_table(groups))
    assert results["estimated.forgetting"] == 25 and not {"forgetting", "last"} & results.keys()
    last = to_records(experiments.matrix_table(groups))[-1]
    assert [last[f"task.jan{end}"] for end in ("", ".estimated", ".estimated.low")] == [None, 50, low]
    items = [item for section in run_sections(groups) for item in section.items]
    figures = {item.name: item.panels[0] for item in items if isinstance(item, Figure)}
    assert figures["matrix"].estimated == [(3, 0)]
    assert figures["estimates"].traces[0].band == [(0, 79, 89), (1, 61, 71)]
