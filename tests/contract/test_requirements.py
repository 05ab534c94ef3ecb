import re

import pytest

from picca_engine.contract.requirements import figure_names, figures_of, parse_requirements
from picca_engine.errors import InputError
from tests.support.recorded import ROWS, record_run, write_profile

FIGURES = {"last": 70.1 - 65.1, "transfer": None, "task.a >= b, [c]": 10.0, "task.a.change": -2.0}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("last>=5", True),
        ("last<=5", True),
        ("last==5.0", True),
        ("last<5", False),
        ("last>5", False),
        (" last ≥ 4.5% ", True),
        ("last>.5e1", False),
        ("task.a.change>=-2", True),
        ("task.a.change>=−1", False),
        ("task.a >= b, [c]>9", True),
        ("transfer>=0", False),
        ("transfer<=100", False),
    ],
)
def test_a_condition_holds_or_is_missed(text, holds):
    assert parse_requirements([text], FIGURES)[0].judge(FIGURES).holds is holds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("last", "in quotes"),
        ("last=5", "one of <= >="),
        ("last=>5", "did you mean last?"),
        ("last>=nan", "a number"),
        ("last<=1e999", "a number"),
        ("last>=5,5", "a number"),
        ("Lsat>=5", "did you mean last?"),
        ("a.change>=0", "did you mean task.a.change?"),
    ],
)
def test_a_bad_condition_is_refused_with_the_way_out(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_requirements([text], FIGURES)


def test_a_key_with_two_meanings_is_refused(tmp_path):
    run = record_run(write_profile(tmp_path), tmp_path, ["benchmark.tasks.1.name=a.change"])
    with pytest.raises(InputError, match="both a score and a change"):
        parse_requirements(["task.a.change>0"], figure_names(run.profile()))


@pytest.mark.parametrize("overrides", [[], ["head.name=none"], ["benchmark.protocol=retrieval"]])
def test_the_keys_promised_beforehand_are_those_of_the_result(overrides, tmp_path):
    without_head = None if overrides else ROWS
    run = record_run(write_profile(tmp_path), tmp_path, overrides, without_head=without_head)
    figures = figures_of(run.summary())
    assert list(figures) == figure_names(run.profile())
    singles = {"task.a": 77, "task.a.change": 46, "holdout.c": 44, "holdout.c.change": -1.5}
    assert singles.items() <= figures.items()
