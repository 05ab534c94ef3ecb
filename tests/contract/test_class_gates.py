"""A gate on classes is decided by the plain figure, on each earlier task's own images."""

from math import comb

import pytest

from picca_engine.contract import events
from picca_engine.contract.breakdown import Breakdown, ClassFigures, SetFigures, write_breakdown
from picca_engine.contract.class_gates import Gates, class_meant, gate_names
from picca_engine.contract.diff import final_side, stored_diff
from picca_engine.contract.paired import Change
from picca_engine.contract.requirements import parse_requirements
from picca_engine.errors import InputError
from tests.support.recorded import append_events, record_run, write_profile

MONTHS = ("jan", "feb", "mar")


def figures(classes):
    """Each class is (images, hits), or (images, hits, broken, fixed) where it is paired."""
    rows = [
        ClassFigures(name, images, hits, [], *paired) for name, (images, hits, *paired) in classes.items()
    ]
    images, hits = sum(row.images for row in rows), sum(row.hits for row in rows)
    return SetFigures(images=images, hits=hits, hits_within=hits, answered_by={}, classes=rows)


@pytest.fixture
def verdict_on(tmp_path):
    """Judges the last of some months, which continues the others. A row is task -> classes."""

    def verdict(text, *rows):
        tasks = MONTHS[: len(rows)]
        entries = "".join(f"[[benchmark.tasks]]\nname = '{name}'\n" for name in tasks)
        profile = write_profile(tmp_path, f"model.name = 'bridge'\n{entries}")
        run = record_run(profile, tmp_path, rows=[[50.0] * len(tasks)] * (len(tasks) + 1))
        start = run.state().start.model_copy(update={"inherited": len(tasks) - 1})
        append_events(run, start, events.End(status="finished", exit_code=0))
        for index, row in enumerate(rows):
            sets = {task: figures(classes) for task, classes in row.items()}
            write_breakdown(run, Breakdown(step=index, row=index, sets=sets))
        return Gates(run).judge(*parse_requirements([text], gate_names(run.profile())))

    return verdict


@pytest.fixture
def judge(verdict_on):
    """Each class is given as (images, broken, fixed), in jan or feb."""

    def verdict(text, jan, feb=None):
        last = {
            task: {
                name: (images, images - broken, broken, fixed)
                for name, (images, broken, fixed) in classes.items()
            }
            for task, classes in {"jan": jan, "feb": feb or {"steady": (15, 0, 0)}}.items()
        }
        first = {name: (images, images - fixed) for name, (images, _, fixed) in jan.items()}
        return verdict_on(text, {"jan": first}, last)

    return verdict


@pytest.mark.parametrize("key", ["class.cat.change", "worst_class_change"])
@pytest.mark.parametrize(
    ("counts", "bound", "holds"),
    [
        ((15, 1, 0), -5, False),
        ((15, 6, 3), -5, False),
        ((15, 6, 3), -20, True),
        ((15, 0, 0), 5, False),
        ((3, 3, 0), -5, False),
    ],
)
def test_the_plain_figure_decides_and_an_interval_stands_beside_it(key, counts, bound, holds, judge):
    verdict = judge(f"{key}>={bound}", {"cat": counts})
    assert verdict.holds is holds
    assert verdict.value == pytest.approx(100 * (counts[2] - counts[1]) / counts[0])
    assert verdict.interval == list(Change(*counts).interval())


@pytest.mark.parametrize("new_classes", [1, 20, 1000])
def test_new_classes_do_not_loosen_the_gate(new_classes, judge):
    jan = {"cat": (8, 8, 0)} | {f"steady {number}": (8, 0, 0) for number in range(9)}
    feb = {f"new {number}": (15, 0, 15) for number in range(new_classes)}
    verdict = judge("worst_class_change>=-20", jan, feb)
    assert (verdict.holds, verdict.value) == (False, -100)
    assert "8 of 8 images broke" in verdict.message


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("worst_class_change>=-20", -50),
        ("class.hot dog.change>=-20", -50),
        ("class.hot dog>=70", 50),
        ("worst_class_forgetting<=20", 50),
    ],
)
def test_a_month_s_mislabelled_images_hide_no_fall_on_an_earlier_month_s(text, value, judge):
    verdict = judge(text, {"Hot dog": (30, 15, 0), "cat": (30, 0, 0)}, {"hot_dog": (30, 0, 15)})
    assert (verdict.holds, verdict.value) == (False, value)
    assert "jan" in verdict.message


def test_a_class_that_was_never_served_is_no_part_of_the_worst_change(judge):
    months = {"cat": (10, 1, 0)}, {"new": (10, 5, 0)}
    assert judge("worst_class_change>=-20", *months).value == -10
    assert judge("class.new.change>=-20", *months).value == -50


STEADY = {"dog": (8, 8, 0, 0)}
JAN, FEB = {"jan": {"cat": (8, 8)}}, {"jan": {"Cat": (8, 6)}, "feb": {"dog": (8, 8)}}
MAR = {"jan": {"cat": (8, 5, 1, 0)}, "feb": STEADY, "mar": STEADY}


def test_forgetting_adds_up_over_months_that_each_hold(verdict_on):
    assert verdict_on("worst_class_change>=-25", JAN, FEB, MAR).holds
    verdict = verdict_on("worst_class_forgetting<=25", JAN, FEB, MAR)
    assert (verdict.holds, verdict.value) == (False, 37.5)
    assert "cat in jan: 100.0 after jan and 62.5 now, on 8 images" in verdict.message
    low, high = Change(8, 3, 0).interval()
    assert verdict.interval == [-high, -low]


def test_a_class_s_best_may_come_after_its_own_month_but_not_before(verdict_on):
    jan = {"jan": {"cat": (8, 2)}, "feb": {"dog": (8, 8)}}
    feb = {"jan": {"cat": (8, 7)}, "feb": {"dog": (8, 1)}}
    mar = {"jan": {"cat": (8, 5, 2, 0)}, "feb": {"dog": (8, 1, 0, 0)}, "mar": STEADY}
    assert verdict_on("worst_class_forgetting<=20", jan, feb, mar).value == 25


@pytest.mark.parametrize("jan", [{}, {"jan": {"cat": (9, 9)}}], ids=["unscored", "on other images"])
def test_forgetting_is_null_where_a_class_s_best_may_be_unknown(jan, verdict_on):
    verdict = verdict_on("worst_class_forgetting<=100", jan, FEB, MAR)
    assert (verdict.holds, verdict.value) == (False, None)
    assert "jan after jan (scored.worst_class_forgetting leaves them out)" in verdict.message
    assert verdict_on("scored.worst_class_forgetting<=100", jan, FEB, MAR).value == 12.5


def test_the_widest_pairing_covers_every_other_of_the_same_counts():
    low, high = Change.unpaired(20, 14, 11).interval()
    intervals = [Change(20, fixed + 3, fixed).interval() for fixed in range(7)]
    assert (low, high) == (min(ends[0] for ends in intervals), max(ends[1] for ends in intervals))


@pytest.mark.parametrize(("broken", "fixed"), [(0.1, 0.1), (0.4, 0.05), (0.02, 0.3)])
def test_the_interval_covers_the_true_change_95_times_in_100(broken, fixed):
    covered = 0
    for b in range(31):
        for f in range(31 - b):
            low, high = Change(30, b, f).interval()
            chance = (
                comb(30, b) * comb(30 - b, f) * broken**b * fixed**f * (1 - broken - fixed) ** (30 - b - f)
            )
            covered += chance * (low <= 100 * (fixed - broken) <= high)
    assert 0.93 < covered < 0.98


NAMES = ("St. Bernard", "size >= 5", "<5", "a≥b", "café", "oil.change", "x", "x.change")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("class.St. Bernard>=1", "class.St. Bernard"),
        ("class.st._bernard.change ≥ −1 %", "class.St. Bernard.change"),
        ("class.“St.\u00a0Bernard”.change>=-1", "class.St. Bernard.change"),
        ("class.size >= 5>=1", "class.size >= 5"),
        ("class.<5>1", "class.<5"),
        ("class.a≥b≥1", "class.a≥b"),
        ("class.CAFE\u0301>=1", "class.café"),
        ("class.oil.change>=1", 'class."oil.change"'),
        ("class.oil.change.change>=0", 'class."oil.change".change'),
        ("class.'x'.change>=0", 'class."x".change'),
    ],
)
def test_a_name_is_found_as_people_type_it_and_keeps_one_key(text, key, judge):
    classes = dict.fromkeys(NAMES, (15, 0, 0))
    verdict = judge(text, classes)
    assert (verdict.key, verdict.holds) == (key, True)
    assert judge(verdict.requirement, classes).key == key


@pytest.mark.parametrize(
    ("key", "message"), [("class.x.change", 'class."x".change'), ("class.St Bernhard.change", "St. Bernard?")]
)
def test_a_name_with_two_meanings_or_none_is_refused(key, message):
    with pytest.raises(InputError, match=message):
        class_meant(key, NAMES)


def test_a_run_without_a_breakdown_meets_no_gate(tmp_path):
    run = record_run(write_profile(tmp_path), tmp_path)
    texts = ("class.cat>=0", "worst_class_change>=-100", "worst_class_forgetting<=100", "index>=0")
    verdicts = map(Gates(run).judge, parse_requirements(texts, gate_names(run.profile())))
    assert [(one.holds, one.value) for one in verdicts] == [(False, None)] * 4


def test_a_fall_that_the_untrained_model_hides_is_pointed_to(tmp_path):
    end = final_side(record_run(write_profile(tmp_path), tmp_path, rows=([30, 20], [90, 20], [65, 70])))
    (note,) = stored_diff(end).notes
    assert "a has lost 25.0 points" in note and f"diff {end.run.name} --since a" in note
    since = stored_diff(end, end._replace(row=0))
    assert (since.tasks[0].points, since.notes) == (-25, [])
