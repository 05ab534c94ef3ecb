"""A class that others were merged into. Each keeps its prompts and head columns, and their scores add up.

So no image that one of them won is lost, and the confidence stays the chance that the answer is right.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from picca_engine.data.tasks import Label
from picca_engine.evaluation.heads.base import by_label
from picca_engine.evaluation.served import Classifier, Predictions
from picca_engine.host.text import class_key


@dataclass(frozen=True, eq=False, kw_only=True)
class MergingClassifier(Classifier):
    """It has a label for each name, and still a vector for each of the labels `apart`."""

    apart: Classifier
    owners: Tensor
    """The index among its labels of each label `apart`."""

    @property
    def class_labels(self) -> Iterable[tuple[int, Label]]:
        return zip(self.owners.tolist(), self.apart.labels, strict=True)

    @property
    def uses_head(self) -> bool:
        return self.apart.uses_head

    def logits(self, embeddings: Tensor) -> Tensor:
        logits = self.apart.logits(embeddings)
        top = self._by_name(logits, "amax", -torch.inf)
        return top + self._by_name((logits - top[:, self.owners]).exp(), "sum", 0).log()

    def predict(self, embeddings: Tensor, head_features: Tensor | None = None) -> Predictions:
        scores, labels, _ = self.apart.predict(embeddings, head_features)
        return Predictions.of(self._by_name(scores, "sum", 0), labels < 0)

    def _by_name(self, scores: Tensor, reduce: str, empty: float) -> Tensor:
        return by_label(scores, self.owners, scores[:, : len(self.labels)], reduce, empty)


def merging(apart: Classifier) -> Classifier:
    """Returns a classifier that answers with one label for those that a rename has given one name."""
    keys = [(label.task * apart.by_task, class_key(label.name)) for label in apart.labels]
    # A benchmark may have two classes of one name, which stay two.
    renamed = {key for key, label in zip(keys, apart.labels, strict=True) if label.words}
    indices: dict[object, int] = {}
    owners = [
        indices.setdefault(key if key in renamed else row, len(indices)) for row, key in enumerate(keys)
    ]
    if len(indices) == len(keys):
        return apart
    values = {field.name: getattr(apart, field.name) for field in fields(apart)}
    values["labels"] = list(dict(zip(owners, apart.labels, strict=True)).values())
    return MergingClassifier(**values, apart=apart, owners=torch.tensor(owners, device=apart.vectors.device))
