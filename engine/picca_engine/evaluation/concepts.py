"""Concept matching: right only if the true caption scores above the false one. A tie is wrong."""

from collections.abc import Sequence

from picca_engine.evaluation.classification import percent
from picca_engine.evaluation.test_set import MAIN, Embedded


def score(tasks: Sequence[Embedded]) -> list[dict[str, float]]:
    return [_accuracy(task) for task in tasks]


def _accuracy(task: Embedded) -> dict[str, float]:
    if task.images is None or task.texts is None:
        return {}
    true, false = (
        (task.images * task.texts[[task.set.text_rows[pair[side]] for pair in task.set.split.captions]]).sum(
            dim=1
        )
        for side in (0, 1)
    )
    return {MAIN: percent(true > false)}
