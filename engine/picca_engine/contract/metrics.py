"""The field's formulas. `matrix[i][j]` is task j's score after task i, or None where unscored.

A metric is None unless every cell of its definition was measured.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

Score = float | None
Matrix = Sequence[Sequence[Score]]


def mean_of_all(scores: Iterable[Score]) -> Score:
    """Returns the mean, or None if a score is missing, as a mean over fewer cells would not compare."""
    listed = list(scores)
    return None if None in listed else mean_of_known(listed)


def mean_of_known(scores: Iterable[Score]) -> Score:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def cells_of(metric: str, tasks: int) -> list[tuple[int, int]]:
    """Returns the (row, task) cells that a metric is defined over. Both kinds of forgetting share them."""
    if metric == "last":
        return [(tasks - 1, task) for task in range(tasks)]
    if metric == "transfer":
        return [(row, task) for task in range(tasks) for row in range(task)]
    if metric == "average":
        return [(row, task) for task in range(tasks) for row in range(tasks)]
    return [(row, task) for task in range(tasks - 1) for row in range(task, tasks)]


def by_task(metric: str, matrix: Matrix) -> list[Score]:
    """Returns each task's part of "transfer", "average" or "last". The first task has no transfer."""
    columns: list[list[Score]] = [[] for _ in matrix]
    for row, task in cells_of(metric, len(matrix)):
        columns[task].append(matrix[row][task])
    return [mean_of_all(column) for column in columns]


def transfer(matrix: Matrix) -> Score:
    """The mean score on tasks not yet trained. Columns are averaged first, so late tasks weigh no more."""
    return mean_of_all(by_task("transfer", matrix)[1:])


def average(matrix: Matrix) -> Score:
    return mean_of_all(score for row in matrix for score in row)


def last(matrix: Matrix) -> Score:
    return mean_of_all(matrix[-1]) if matrix else None


def forgetting_by_task(matrix: Matrix) -> list[Score]:
    """Returns each task's best known score from its own row on, minus its final. The last task has none."""
    drops: list[Score] = []
    for task in range(len(matrix) - 1):
        earlier = [score for row in matrix[task:-1] if (score := row[task]) is not None]
        final = matrix[-1][task]
        drops.append(max(earlier) - final if earlier and final is not None else None)
    return drops


def forgetting(matrix: Matrix) -> Score:
    """The mean of `forgetting_by_task`. None with any unscored cell, which could be a task's best."""
    measured = all(matrix[row][task] is not None for row, task in cells_of("forgetting", len(matrix)))
    return mean_of_all(forgetting_by_task(matrix)) if measured else None


def stepwise_forgetting(matrix: Matrix) -> Score:
    """ConStruct-VL's formula: the mean drop on earlier tasks that one more task causes."""
    return mean_of_all(
        mean_of_all(difference(matrix[row - 1][task], matrix[row][task]) for task in range(row))
        for row in range(1, len(matrix))
    )


def difference(minuend: Score, subtrahend: Score) -> Score:
    return None if minuend is None or subtrahend is None else minuend - subtrahend


def matrix_metrics(matrix: Matrix) -> dict[str, Score]:
    return {
        "transfer": transfer(matrix),
        "average": average(matrix),
        "last": last(matrix),
        "forgetting": forgetting(matrix),
    }


def scored_metrics(matrix: Matrix) -> dict[str, Score]:
    """Last and forgetting over the scored cells alone. They flatter a run that lost its hardest test set."""
    return {
        "last": mean_of_known(matrix[-1]) if matrix else None,
        "forgetting": mean_of_known(forgetting_by_task(matrix)),
    }
