"""RAIL's closed-form classifier, on the untouched model's embeddings so that its sums never go stale."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.data.tasks import class_key
from picca_engine.devices.placement import generator
from picca_engine.settings.profile import HeadSettings

ROWS_AT_ONCE = 4096
Columns = Sequence[Sequence[int]]
"""For each label, the head's columns that stand for it; none if it has not been learned."""


@dataclass(frozen=True, eq=False)
class Head:
    """A fitted head. Scoring and serving both answer through it."""

    expansion: Tensor
    """(d, features)"""
    weights: Tensor
    """(features, classes)"""
    classes: Sequence[tuple[str, str]]
    """The task and the class of each column."""
    share: float

    def columns_for(self, labels: Sequence[str]) -> Columns:
        """By name. Where tasks share a name, the task that holds the most of the labels is meant.

        Tasks that hold as many cannot be told apart, and their columns add up to that of the joined class.
        """
        wanted = [class_key(label) for label in labels]
        holders: dict[str, list[tuple[str, int]]] = {key: [] for key in wanted}
        for column, (task, name) in enumerate(self.classes):
            holders.get(class_key(name), []).append((task, column))
        fit = Counter(task for found in holders.values() for task in {task for task, _ in found})
        best = {key: max((fit[task] for task, _ in found), default=0) for key, found in holders.items()}
        return [[column for task, column in holders[key] if fit[task] == best[key]] for key in wanted]

    def columns_of(self, task: str, classes: int) -> Columns:
        """That task's own, whatever other tasks call theirs."""
        own = [[column] for column, (name, _) in enumerate(self.classes) if name == task]
        return own if len(own) == classes else [[]] * classes

    def blend(self, probabilities: Tensor, untouched: Tensor, columns: Columns) -> Tensor:
        """(n, labels), (n, d). Where the model picks a label that has no column, its answer stands."""
        device = probabilities.device
        pairs = [(label, column) for label, own in enumerate(columns) for column in own]
        if not pairs:
            return probabilities
        labels, taken = torch.tensor(pairs, device=device).T
        scores = (untouched @ self.expansion.to(device)).relu() @ self.weights.to(device)[:, taken]
        own = torch.zeros_like(probabilities).index_add_(1, labels, scores)
        picks_known = torch.isin(probabilities.argmax(dim=1, keepdim=True), labels)
        return torch.where(picks_known, probabilities.lerp(own, self.share), probabilities)


class RidgeHead:
    """One column for each class learned so far, in task order."""

    def __init__(self, settings: HeadSettings, dim: int, seed: int, device: torch.device) -> None:
        self.settings = settings
        spread = generator(seed, "head").uniform(-1, 1, (dim, settings.features)) / dim**0.5
        self.carried = {
            "expansion": torch.from_numpy(spread).float().to(device),
            "gram": torch.zeros(settings.features, settings.features, device=device),
            "targets": torch.zeros(settings.features, 0, device=device),
            "weights": torch.zeros(settings.features, 0, device=device),
        }

    @property
    def learned(self) -> int:
        return self.carried["weights"].shape[1]

    def expand(self, embeddings: Tensor) -> Tensor:
        return (embeddings @ self.carried["expansion"]).relu()

    def learn(self, embeddings: Tensor, labels: Tensor, classes: int) -> None:
        """Add a task. The weights are then those of a ridge regression on all tasks at once."""
        state = self.carried
        targets = embeddings.new_zeros(self.settings.features, classes)
        for rows, own in zip(embeddings.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
            features = self.expand(rows)
            state["gram"].addmm_(features.T, features)
            targets.addmm_(features.T, functional.one_hot(own, classes).float())
        state["targets"] = torch.cat([state["targets"], targets], dim=1)
        # Apple's GPUs have no double precision.
        device = embeddings.device if embeddings.is_cuda else "cpu"
        gram = state["gram"].to(device).double()
        gram.diagonal().add_(self.settings.ridge)
        state["weights"] = (
            torch.linalg.solve(gram, state["targets"].to(device).double())
            .float()
            .to(embeddings.device)
            .contiguous()
        )

    def fitted(self, classes: Sequence[tuple[str, str]]) -> Head:
        """As it stands. `classes` are those of the whole stream."""
        state = self.carried
        return Head(state["expansion"], state["weights"], classes[: self.learned], self.settings.share)
