"""MTIL: the task is known, so an image competes only among its own task's classes."""

from collections.abc import Sequence

from picca_engine.evaluation.classification import Classifier
from picca_engine.evaluation.test_set import Embedded


def score(tasks: Sequence[Embedded], classifier: Classifier) -> list[dict[str, float]]:
    return [{} if task.images is None else _accuracy(task, classifier) for task in tasks]


def _accuracy(task: Embedded, classifier: Classifier) -> dict[str, float]:
    """As a user is served who gives the task's classes as the labels."""
    columns = classifier.head.columns_for(task.set.task.classes) if classifier.head else ()
    return classifier.accuracy(task, [task], columns=columns)
