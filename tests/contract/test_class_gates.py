"""A gate on classes stops a real fall, and lets chance pass."""

import random
from math import comb

import pytest

from picca_engine.contract.breakdown import Breakdown, ClassFigures, SetFigures, write_breakdown
from picca_engine.contract.class_gates import Gates, class_meant, gate_names
from picca_engine.contract.diff import final_side, stored_diff
from picca_engine.contract.paired import Change
from picca_engine.contract.requirements import parse_requirements
from picca_engine.errors import InputError
from tests.support.recorded import record_run, write_profile


@pytest.fixture
def judge(tmp_path):
    """Each class is given as (images, broken, fixed), in task a or b."""
    run = record_run(write_profile(tmp_path), tmp_path)
    keys = gate_names(run.profile())

    def figures(classes):
        own = [
            ClassFigures(name, n, n - broken, [], broken, fixed)
            for name, (n, broken, fixed) in classes.items()
        ]
        images, hits = sum(one.images for one in own), sum(one.hits for one in own)
        return SetFigures(images=images, hits=hits, hits_within=hits, answered_by={}, classes=own)

    def verdict(text, a, b=None):
        sets = {"a": figures(a), "b": figures(b or {"steady": (15, 0, 0)})}
        write_breakdown(run, Breakdown(step=2, row=1, sets=sets))
        return Gates(run).judge(*parse_requirements([text], keys))

    return verdict


@pytest.mark.parametrize(
    ("counts", "bound", "holds"),
    [
        ((15, 1, 0), -5, True),
        ((15, 6, 3), -5, True),
        ((15, 5, 0), -5, False),
        ((15, 5, 0), -40, True),
        ((1500, 100, 0), -5, False),
        ((15, 0, 0), 5, False),
        ((3, 3, 0), -5, False),
    ],
)
def test_a_change_past_its_bound_is_a_miss_unless_chance_explains_it(counts, bound, holds, judge):
    verdict = judge(f"class.cat.change>={bound}", {"cat": counts})
    assert verdict.holds is holds
    assert verdict.value == pytest.approx(100 * (counts[2] - counts[1]) / counts[0])
    assert verdict.interval[0] - 1e-6 <= verdict.value <= verdict.interval[1]
    assert ("within chance" in verdict.message) == (holds and verdict.value < bound)


def test_a_class_of_several_tasks_is_judged_on_all_its_images(judge):
    months = {"Late blight": (10, 2, 0)}, {"late_blight": (30, 2, 0)}
    assert judge("class.late blight>=90", *months).value == 90
    assert not judge("class.late blight.change>=-5", *months).holds


def test_the_worst_of_many_classes_is_seldom_a_miss_by_chance(judge):
    draw, missed, bad_alone = random.Random(0), 0, 0
    for _ in range(60):
        flips = [[draw.random() for _ in range(15)] for _ in range(100)]
        classes = {
            str(n): (15, sum(x < 0.1 for x in own), sum(x > 0.9 for x in own)) for n, own in enumerate(flips)
        }
        missed += not judge("worst_class_change>=-10", classes).holds
        bad_alone += any(
            Change(*one).points < 0 and Change(*one).is_beyond_chance() for one in classes.values()
        )
    assert missed <= 3 and bad_alone >= 30


def test_one_real_fall_shows_among_a_thousand_steady_classes_and_is_named(judge):
    classes = {str(n): (15, n % 2, 0) for n in range(1000)} | {"tiny": (1, 1, 0), "cat": (15, 7, 0)}
    verdict = judge("worst_class_change>=-10", classes)
    assert not verdict.holds and "cat: 7 of 15 images broke" in verdict.message


def test_small_classes_that_fall_together_are_a_miss_though_new_classes_gain_more(judge):
    old, new = {str(n): (3, 2, 0) for n in range(10)}, {f"new {n}": (15, 0, 12) for n in range(10)}
    verdict = judge("worst_class_change>=-10", old, new)
    assert not verdict.holds and "task a: 20 of 30 images broke" in verdict.message


@pytest.mark.parametrize(("broken", "fixed"), [(0.1, 0.1), (0.4, 0.05), (0.02, 0.3)])
def test_the_interval_covers_the_true_change_95_times_in_100_and_agrees_with_the_test(broken, fixed):
    covered = 0
    for b in range(31):
        for f in range(31 - b):
            low, high = Change(30, b, f).interval()
            assert Change(30, b, f).is_beyond_chance() == (not low <= 0 <= high)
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
    texts = ("class.cat>=0", "worst_class_change>=-100", "index>=0")
    verdicts = map(Gates(run).judge, parse_requirements(texts, gate_names(run.profile())))
    assert [(one.holds, one.value) for one in verdicts] == [(False, None)] * 3


def test_a_fall_that_the_untrained_model_hides_is_pointed_to(tmp_path):
    end = final_side(record_run(write_profile(tmp_path), tmp_path, rows=([30, 20], [90, 20], [65, 70])))
    (note,) = stored_diff(end).notes
    assert "a has lost 25.0 points" in note and f"diff {end.run.name} --since a" in note
    since = stored_diff(end, end._replace(row=0))
    assert (since.tasks[0].points, since.notes) == (-25, [])
