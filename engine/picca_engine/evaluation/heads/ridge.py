"""RAIL's head: a ridge regression on random features of the embedding."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.devices.placement import generator
from picca_engine.evaluation.heads.base import ROWS_AT_ONCE, Asked, ClosedFormFit, Head, by_label, picks_known
from picca_engine.settings.profile import HeadSettings


class RidgeHead(Head):
    """RAIL's. Where the model picks a label that has no column, its answer stands."""

    name, TENSORS = "ridge", ("expansion", "weights")

    def _blend(self, tensors: Mapping[str, Tensor], asked: Asked, labels: Tensor, taken: Tensor) -> Tensor:
        logits, seen, _ = asked
        scores = (seen @ tensors["expansion"]).relu() @ tensors["weights"][:, taken]
        own, probabilities = by_label(scores, labels, logits, "sum", 0), logits.softmax(dim=1)
        return torch.where(picks_known(logits, labels), probabilities.lerp(own, self.share), probabilities)


class RidgeFit(ClosedFormFit):
    """Its sums give exactly the ridge regression on all tasks at once."""

    kind = RidgeHead

    def __init__(self, settings: HeadSettings, dim: int, seed: int, device: torch.device) -> None:
        super().__init__(settings)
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

    def learn(self, seen: Tensor, labels: Tensor, classes: int) -> None:
        state, embeddings = self.carried, seen
        targets = embeddings.new_zeros(self.settings.features, classes)
        state["gram"] = state["gram"].clone()
        for rows, own in zip(embeddings.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
            features = self.expand(rows)
            state["gram"].addmm_(features.T, features)
            targets.addmm_(features.T, functional.one_hot(own, classes).float())
        state["targets"] = torch.cat([state["targets"], targets], dim=1)
        state["weights"] = _solved(state["gram"], self.settings.ridge, state["targets"]).contiguous()


def _solved(gram: Tensor, ridge: float, targets: Tensor) -> Tensor:
    """Cholesky in fp32 rounds no more than the sums did, at a quarter of the cost of the other way."""
    ridged = gram.clone()
    ridged.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(ridged)
    if not failed:
        return torch.cholesky_solve(targets, factor)
    # The rounding of very large sums outweighs the ridge. Apple's GPUs have no double precision.
    device = gram.device if gram.is_cuda else "cpu"
    return torch.linalg.solve(ridged.to(device).double(), targets.to(device).double()).float().to(gram.device)
