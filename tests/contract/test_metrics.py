from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picca_engine.contract import metrics

# ZSCL on MTIL, order I: results/t3_7.npy of Thunderbeee/ZSCL, without its unused CIFAR10 column.
ZSCL = """
55.12 86.00 66.33 44.89 49.24 70.56 88.34 53.58 87.38 61.30 65.68
48.87 94.18 68.55 44.68 50.44 66.97 87.63 55.19 85.01 61.01 65.94
47.13 93.15 86.20 46.49 50.13 68.84 87.70 63.43 87.60 60.56 67.45
47.01 93.84 84.99 76.17 51.74 69.95 87.77 65.87 88.39 61.21 67.15
46.14 92.80 83.97 75.00 97.76 69.08 87.15 67.56 87.98 60.30 67.09
43.77 92.51 83.21 73.46 97.24 96.34 87.10 63.30 86.48 58.84 66.85
44.34 92.22 82.89 71.22 96.78 93.76 92.20 63.47 87.27 60.27 67.91
41.94 91.94 80.48 67.82 95.30 89.51 91.86 99.01 84.38 58.40 66.47
41.61 91.82 81.32 68.19 95.67 90.73 91.98 98.84 95.28 58.87 66.43
39.78 91.88 81.82 68.88 95.70 91.62 91.84 98.76 94.47 85.85 67.33
40.62 92.17 81.29 70.53 94.76 90.49 91.89 98.71 93.87 85.30 80.22
"""
# LADA on 16-shot X-TAIL, order I, from the README of MaolinLuo/LADA.
LADA = """
48.3 75.0 36.4 37.4 64.1 83.4 43.9 87.8 65.5 61.1
48.8 91.6 35.8 37.2 67.2 83.9 44.0 88.0 65.4 61.4
48.8 92.5 66.6 33.6 67.1 83.8 44.7 88.0 65.4 61.2
48.8 92.5 66.6 86.9 67.1 83.8 40.2 88.0 65.4 61.5
48.8 92.7 66.8 86.9 96.3 83.8 40.2 88.0 65.4 61.5
48.8 92.7 67.8 86.9 96.4 86.1 40.2 88.0 65.4 61.5
48.8 92.8 67.8 86.9 96.4 86.1 93.9 88.0 65.4 61.6
48.8 92.9 67.9 86.9 96.4 86.2 93.9 93.5 65.4 61.6
48.8 93.2 67.9 86.9 96.4 86.2 93.9 93.5 84.6 61.7
49.3 93.7 69.3 86.9 96.8 86.9 93.9 93.6 84.6 76.0
"""


def matrix_of(text):
    return [[float(cell) for cell in line.split()] for line in text.strip().splitlines()]


@pytest.mark.parametrize(("text", "published"), [(ZSCL, [68.1, 75.4, 83.6]), (LADA, [61.6, 72.7, 83.1])])
def test_published_matrices_give_their_published_figures(text, published):
    found = metrics.matrix_metrics(matrix_of(text))
    assert [round(found[key], 1) for key in ("transfer", "average", "last")] == published


def test_transfer_averages_each_column_first():
    # A flat mean of the upper triangle would be 68.464.
    assert metrics.transfer(matrix_of(ZSCL)) == pytest.approx(68.137, abs=5e-4)


def test_both_forgetting_formulas():
    assert metrics.forgetting(matrix_of(ZSCL)) == pytest.approx(3.848, abs=5e-4)
    assert metrics.stepwise_forgetting(matrix_of(ZSCL)) == pytest.approx(1.282, abs=5e-4)


def test_a_score_from_before_a_task_was_trained_is_not_its_best():
    assert metrics.forgetting_by_task([[50, 90, 0], [50, 60, 0], [50, 55, 70]]) == [0, 5]


def test_one_task_has_no_transfer_and_no_forgetting():
    assert metrics.matrix_metrics([[40.0]]) == {
        "transfer": None,
        "average": 40,
        "last": 40,
        "forgetting": None,
    }


def test_unscored_cells_leave_out_only_the_metrics_that_need_them():
    found = metrics.matrix_metrics([[80.0, None], [77.0, 69.0]])
    assert found == {"transfer": None, "average": None, "last": 73, "forgetting": 3}


@pytest.mark.parametrize("metric", ["transfer", "average", "last", "forgetting", "stepwise_forgetting"])
def test_a_metric_is_null_exactly_where_one_of_its_cells_is(metric):
    for row, task in product(range(4), repeat=2):
        matrix = [own[:4] for own in matrix_of(ZSCL)[:4]]
        matrix[row][task] = None
        assert (getattr(metrics, metric)(matrix) is None) == ((row, task) in metrics.cells_of(metric, 4))


def test_figures_over_what_was_scored_have_names_of_their_own():
    matrix = [[90.0, 10.0, 10.0], [None, 80.0, 10.0], [None, 75.0, 65.0]]
    assert (metrics.last(matrix), metrics.forgetting(matrix)) == (None, None)
    assert metrics.scored_metrics(matrix) == {"last": 70, "forgetting": 5}


@given(st.lists(st.floats(0, 100), min_size=2, max_size=8))
def test_a_model_that_never_changes_forgets_nothing(row):
    matrix = [row] * len(row)
    assert metrics.forgetting(matrix) == metrics.stepwise_forgetting(matrix) == 0
    assert metrics.average(matrix) == pytest.approx(metrics.last(matrix))
