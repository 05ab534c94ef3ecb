"""A run's ridge head, without the sums that only learning needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from picca_engine.api.milestone import Milestone
from picca_engine.api.restore import read_tensors


@dataclass(frozen=True)
class Head:
    expansion: Tensor
    """(d, features)"""
    weights: Tensor
    """(features, classes)"""
    classes: list[tuple[str, str]]
    """The task and the class of each column."""
    share: float

    def blend(self, probabilities: Tensor, untrained: Tensor, columns: Sequence[int | None]) -> Tensor:
        """As in scoring: where the model picks a class that has no column, its answer stands."""
        known = torch.tensor([column is not None for column in columns])
        weights = self.weights[:, [column or 0 for column in columns]] * known
        own = (untrained @ self.expansion).relu() @ weights
        picks_known = known[probabilities.argmax(dim=1, keepdim=True)]
        return torch.where(picks_known, probabilities.lerp(own, self.share), probabilities)


def read_head(milestone: Milestone) -> Head | None:
    """None if the run has no head, or no longer keeps that of this moment."""
    profile = milestone.run.profile()
    checkpoint = milestone.checkpoint() if profile.has_head and milestone.tasks else None
    if checkpoint is None:
        return None
    expansion, weights = read_tensors(checkpoint.carried_file, ("head.expansion", "head.weights")).values()
    classes = [(task.name, name) for task in milestone.entries() for name in task.classes]
    return Head(expansion, weights, classes, profile.head.share)
