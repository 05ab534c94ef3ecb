"""MTIL: the task is known, so an image competes only among its own task's classes."""

from collections.abc import Sequence
from itertools import accumulate

from picca_engine.evaluation.classification import Classifier
from picca_engine.evaluation.test_set import Embedded


def score(tasks: Sequence[Embedded], classifier: Classifier) -> list[dict[str, float]]:
    offsets = accumulate((len(task.set.task.classes) for task in tasks), initial=0)
    return [
        {} if task.images is None else classifier.accuracy(task, [task], head_column=offset)
        for task, offset in zip(tasks, offsets, strict=False)
    ]
