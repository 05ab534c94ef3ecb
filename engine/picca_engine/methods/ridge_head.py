"""RAIL's closed-form classifier, on the untouched model's embeddings so that its sums never go stale."""

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.compute.seeds import generator
from picca_engine.contract.settings import HeadSettings

ROWS_AT_ONCE = 4096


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

    def blend(self, probabilities: Tensor, untouched: Tensor, first: int) -> Tensor:
        """Scores for the classes from column `first` on. Where the model picks a class that the head has
        not learned, the model's answer stands."""
        weights = self.carried["weights"][:, first : first + probabilities.shape[1]]
        own = functional.pad(self.expand(untouched) @ weights, (0, probabilities.shape[1] - weights.shape[1]))
        known = probabilities.argmax(dim=1, keepdim=True) < weights.shape[1]
        return torch.where(known, probabilities.lerp(own, self.settings.share), probabilities)
