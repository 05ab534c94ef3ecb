"""X-TAIL: every class of every task competes, later tasks' too, and only the exact class counts."""

from collections.abc import Sequence
from itertools import accumulate

from picca_engine.evaluation.classification import Classifier
from picca_engine.evaluation.test_set import Embedded


def score(tasks: Sequence[Embedded], classifier: Classifier) -> list[dict[str, float]]:
    offsets = accumulate((len(task.set.task.classes) for task in tasks), initial=0)
    head, known = classifier.head, [task.set.task for task in tasks]
    columns = [own for task in known for own in head.columns_of(task.name, len(task.classes))] if head else ()
    return [
        {} if task.images is None else classifier.accuracy(task, tasks, offset, columns)
        for task, offset in zip(tasks, offsets, strict=False)
    ]
