"""RAIL's head: a ridge regression on random features of the embedding."""

from collections.abc import Mapping

import torch
from torch import Tensor

from picca_engine.devices.placement import generator
from picca_engine.evaluation.heads.base import (
    Blend,
    ClosedFormFit,
    Columns,
    Head,
    HeadInputs,
    by_label,
    picks_known,
)
from picca_engine.evaluation.heads.calibration import BaseTexts
from picca_engine.geometry.sums import add_scatter, class_totals, shared_root, summable
from picca_engine.settings.profile import HeadSettings

ROWS_AT_ONCE = 4096


class RidgeHead(Head):
    """RAIL's head. Where the model picks a label that has no column, its answer stands."""

    name, TENSORS = "ridge", ("expansion", "weights")
    OPTIONAL = ("small",)

    def blend(self, inputs: HeadInputs, columns: Columns) -> Blend:
        """A class that is too small for a sum is left to the model."""
        if "small" in self.tensors:
            is_small = self.tensors["small"].tolist()
            columns = [[column for column in group if not is_small[column]] for group in columns]
        return super().blend(inputs, columns)

    def _blend(
        self, tensors: Mapping[str, Tensor], inputs: HeadInputs, labels: Tensor, taken: Tensor
    ) -> Blend:
        logits, features, *_ = inputs
        scores = (features @ tensors["expansion"]).relu() @ tensors["weights"][:, taken]
        head_scores, probabilities = by_label(scores, labels, logits, "sum", 0), logits.softmax(dim=1)
        return Blend(
            torch.where(
                picks_known(logits, labels), probabilities.lerp(head_scores, self.share), probabilities
            )
        )


class RidgeFit(ClosedFormFit):
    """Its sums give the ridge regression on all tasks at once, up to the directions that they leave out."""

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

    def learn(self, features: Tensor, labels: Tensor, classes: int, texts: BaseTexts | None = None) -> None:
        state, given = self.carried, labels.bincount(minlength=classes)
        embeddings, labels = summable(features, labels)
        counts, parts = labels.bincount(minlength=classes), len(labels) // ROWS_AT_ONCE + 1
        is_small = (given > 0) & (counts == 0)
        blocks = list(zip(embeddings.tensor_split(parts), labels.tensor_split(parts), strict=True))
        totals = embeddings.new_zeros(classes, self.settings.features)
        for rows, row_labels in blocks:
            totals += class_totals(self.expand(rows), row_labels, classes)
        means, freedom = totals / counts.clamp(min=1)[:, None], len(labels) - int(counts.count_nonzero())
        state["gram"] = state["gram"].addmm(totals.T, means)
        for rows, row_labels in blocks:
            offsets = self.expand(rows) - means[row_labels]
            add_scatter(state["gram"], shared_root(offsets, freedom // parts), offsets.square().sum())
        if is_small.any() or "small" in state:
            state["small"] = torch.cat([state.get("small", is_small.new_zeros(self.learned)), is_small])
        state["targets"] = torch.cat([state["targets"], totals.T], dim=1)
        self.solve()

    def solve(self) -> None:
        state = self.carried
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
