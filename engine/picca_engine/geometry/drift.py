"""Measured drift: the CCA of fixed real pairs, now against before training."""

from typing import NamedTuple

import torch
from torch import Tensor

from picca_engine.geometry.cca import Covariances, Frame, decompose, live_directions

# As a share of the variance for each watched direction. A few hundred pairs in as many
# dimensions would give every ρ = 1 without it.
PROBE_RIDGE = 0.1


class Movement(NamedTuple):
    correlations: Tensor
    start_correlations: Tensor
    image_angles: Tensor
    """In degrees, ascending."""
    text_angles: Tensor


def principal_angles(old: Tensor, new: Tensor) -> Tensor:
    """Angles in degrees, ascending, between the spans of two bases: (d, k), (d, k) -> (k,)."""
    old, new = torch.linalg.qr(old.double()).Q, torch.linalg.qr(new.double()).Q
    # Rounding can push a cosine past 1, where arccos is NaN.
    return torch.linalg.svdvals(old.T @ new).clamp(max=1.0).arccos().rad2deg()


class Probe:
    """Measures the drift of fixed pairs from the base model's embeddings of them, (n, d) each."""

    def __init__(self, images: Tensor, texts: Tensor, directions: int) -> None:
        covariances = Covariances.of(images.cpu(), texts.cpu())
        # A subspace that fills the embedding could not move.
        most = min(directions, images.shape[1] // 2)
        variance = (covariances.vv.trace() * covariances.tt.trace()).sqrt().clamp(min=1e-9)
        self.directions = live_directions(decompose(covariances, variance / most, most).correlations)
        self.ridge = PROBE_RIDGE * variance / self.directions
        self.start = self._frame(images, texts)

    def measure(self, images: Tensor, texts: Tensor) -> Movement:
        now = self._frame(images, texts)
        return Movement(
            now.correlations,
            self.start.correlations,
            principal_angles(self.start.image_basis, now.image_basis),
            principal_angles(self.start.text_basis, now.text_basis),
        )

    def _frame(self, images: Tensor, texts: Tensor) -> Frame:
        return decompose(Covariances.of(images.cpu(), texts.cpu()), self.ridge, self.directions)
