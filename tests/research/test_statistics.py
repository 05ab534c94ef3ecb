"""What studies conclude, against SciPy and against values worked out by hand."""

import math

import numpy as np
import pytest
from scipy import stats

from picca_tui.reports.tables import to_records
from picca_tui.studies.kinds import ablation, capacity, drift, grid, orders
from picca_tui.studies.statistics import correlation, mean_interval, paired, pareto_front, verdict
from picca_tui.studies.study import Study, StudyRecord, VariantRecord
from tests.support.simulated import Simulation

# Each is 5, to within rounding, and no two are the same number.
FIVES = (8.2 - 3.2, 5.0, 32.2 - 27.2)


@pytest.mark.parametrize("count", [2, 3, 5, 30])
def test_a_paired_interval_and_its_verdict_are_those_of_the_t_test(count):
    draws = np.random.default_rng(count)
    for shift in (-30, -1, 0, 1, 30):
        reference_scores = draws.normal(60, 10, count)
        scores = reference_scores + draws.normal(shift, 1, count)
        test = stats.ttest_rel(scores, reference_scores)
        changes = paired(dict(enumerate(scores)), dict(enumerate(reference_scores)))
        assert mean_interval(changes) == pytest.approx(
            [(scores - reference_scores).mean(), *test.confidence_interval()]
        )
        for sign in (1, -1):
            told = "better" if sign * test.statistic > 0 else "worse"
            assert verdict(changes, sign) == (told if test.pvalue < 0.05 else "within noise")


def test_an_interval_by_hand():
    # The standard deviation is 1, and t for 2 degrees of freedom is 4.303.
    assert mean_interval([1, 2, 3]) == pytest.approx([2, -0.484, 4.484], abs=1e-3)
    assert (mean_interval([7]), verdict([7])) == ((7, None, None), "needs more seeds")
    assert (mean_interval([]), verdict([])) == (None, None)


def test_only_seeds_that_both_have_are_paired():
    assert paired({0: 5, 1: 7, 3: 9}, {3: 1, 2: 50, 0: 4}) == [1, 8]


def test_rounding_is_no_difference():
    assert len(set(FIVES)) == 3
    assert verdict(paired(dict.fromkeys(range(3), FIVES[2]), dict.fromkeys(range(3), 5.0))) == "within noise"
    assert pareto_front([(1, 5.0), (2, FIVES[2])]) == [True, False]
    assert correlation([[point] for point in enumerate(FIVES)], ranks=False) is None
    tied = correlation([[point] for point in enumerate([*FIVES, 6.0])], ranks=True)
    assert tied.value == pytest.approx(stats.spearmanr(range(4), [5, 5, 5, 6]).statistic)


@pytest.mark.parametrize(("ranks", "reference"), [(False, stats.pearsonr), (True, stats.spearmanr)])
def test_a_correlation_and_its_bootstrap_over_variants_are_scipy_s(ranks, reference):
    draws = np.random.default_rng(0)
    centres = draws.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], (12, 1))
    clusters = (centres + draws.normal(0, 0.1, (12, 6, 2))).round(1)

    def coefficient(chosen):
        return reference(*clusters[chosen.astype(int)].reshape(-1, 2).T).statistic

    figures = correlation(clusters.tolist(), ranks=ranks)
    variants = np.arange(12)
    resampled = stats.bootstrap([variants], coefficient, n_resamples=2000, method="percentile", rng=1)
    assert figures.value == pytest.approx(coefficient(variants))
    # Two bootstraps differ by their draws. One over single runs would be less than half as wide.
    low, high = resampled.confidence_interval
    assert [figures.low, figures.high] == pytest.approx([low, high], abs=(high - low) / 10)


def test_a_correlation_by_hand():
    # Deviations are (-1, 0, 1) and (-2, 3, -1), and the second's ranks are 1, 3, 2.
    clusters = [[(1, 0)], [], [(2, 5), (3, 1)]]
    assert correlation(clusters, ranks=False) == (pytest.approx(1 / math.sqrt(28)), None, None)
    assert correlation(clusters, ranks=True) == (pytest.approx(0.5), None, None)
    for meaningless in ([], [[]], [[(1, 2), (3, 4)]], [[(1, 2), (1, 3), (1, 4)]]):
        assert correlation(meaningless, ranks=False) is None


def test_a_pareto_front_by_hand():
    on = [(1, 50), (2, 60), (2, 60), (4, 70)]
    off = [(1, 49), (3, 60), (3, 55), (9, 70)]
    assert pareto_front(on + off) == [True] * 4 + [False] * 4
    assert pareto_front([]) == []


@pytest.fixture
def study_of(tmp_path):
    """A stored study of simulated runs, from each variant's (method, seeds). Its Last is 1 more each seed."""

    def build(metric, **variants):
        records = []
        for label, (method, seeds) in variants.items():
            for seed in seeds:
                Simulation(steps=2, method=method, seed=seed).record(tmp_path, f"{label}-{seed}")
            records.append(
                VariantRecord(label=label, overrides=[], runs=[f"{label}-{at}" for at in range(9)])
            )
        record = StudyRecord(kind="", profile="p", seeds=[0], metric=metric, draws=1, variants=records)
        return Study(tmp_path / "studies" / "it", record)

    return build


def first_table(kind, study):
    return to_records(kind.analyse(study).items[0])


@pytest.mark.parametrize(("metric", "change"), [("last", -6), ("forgetting", 9)])
def test_an_ablation_pairs_its_seeds_and_knows_which_way_is_better(study_of, metric, change):
    # After three tasks the first two have lost 4 and 2 points, and four times that under LoRA.
    (row,) = first_table(ablation, study_of(metric, whole=("picca", [0, 1, 2]), plain=("lora", [1, 2, 5])))
    assert (row["n"], row["verdict"]) == (2, "worse")
    assert [row["change"], row["change.low"], row["change.high"]] == pytest.approx([change] * 3)


def test_a_grid_ranks_the_least_forgetting_first(study_of):
    rows = first_table(grid, study_of("forgetting", plain=("lora", [0, 1]), held=("picca", [0, 1])))
    assert [(row["variant"], row["verdict"]) for row in rows] == [("held", None), ("plain", "worse")]


def test_the_spread_of_seeds_is_pooled_by_its_degrees_of_freedom(study_of):
    last = first_table(orders, study_of("last", a=("lora", [0, 4]), b=("lora", [0, 1, 2]), c=("lora", [3])))[
        0
    ]
    # The orders' means lie 2, 1 and 3 above seed 0. Squared deviations sum to 8, 2 and 0, with 1 + 2 degrees.
    assert (last["orders_sd"], last["highest"] - last["lowest"]) == pytest.approx((1, 2))
    assert last["seeds_sd"] == pytest.approx(math.sqrt(10 / 3))


def test_the_front_of_a_metric_that_should_be_low(study_of, monkeypatch):
    sizes = {"bad": 100, "good": 200, "costly": 300}
    monkeypatch.setattr(capacity, "_size", lambda one: capacity.Size(1, 1, sizes[one.run.name[:-2]]))
    monkeypatch.setattr(capacity, "_step_ms", lambda one: 1000 / sizes[one.run.name[:-2]])
    monkeypatch.setattr(capacity, "_by_k_and_h", lambda *_: None)
    study = study_of("forgetting", bad=("lora", [0]), good=("picca", [0]), costly=("picca", [0]))
    assert [row["front"] for row in first_table(capacity, study)] == ["size", "size", "time"]


def test_more_drift_with_more_loss_correlates_positively(study_of):
    rows = first_table(drift, study_of("last", held=("picca", [0, 1]), plain=("lora", [0, 1])))
    assert len(rows) == 8
    assert all([row["n"], row["pearson"], row["spearman"]] == pytest.approx([4, 1, 1]) for row in rows)
