"""Carries a certificate's covariances through the change that adapters make to embeddings.

With Z0 the embeddings of some inputs before and Z after, T = I + (G + ridge I)⁻¹H is the best linear
map from Z0 to Z, where G = Z0ᵀZ0 / n and H = Z0ᵀ(Z - Z0) / n. So it measures how the model has moved,
whatever the data. T is only ever multiplied into thin matrices, except at a refresh.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from picca_engine.geometry.alignment import Products, column_dots
from picca_engine.geometry.cca import Covariances, moment, with_ridge

Smooth = Callable[[str, Tensor], Tensor]
"""Blends a named statistic into its running average."""


@dataclass(frozen=True)
class Transport:
    factor: Tensor
    """Cholesky factor of G + ridge I."""
    shift: Tensor
    """H"""
    residual: Tensor
    """E, the second moment of what T leaves unexplained."""

    @classmethod
    def fit(cls, before: Tensor, after: Tensor, ridge: Tensor | float, smooth: Smooth) -> Self:
        """(..., n, d) each. Gradients reach `after` alone."""
        change = after - before
        factor = torch.linalg.cholesky_ex(with_ridge(smooth("G", moment(before, before)), ridge)).L
        shift = smooth("H", moment(before, change))
        unexplained = change - _solve(factor, before.mT).mT @ shift
        return cls(factor, shift, smooth("E", moment(unexplained, unexplained)))

    def times(self, thin: Tensor) -> Tensor:
        return thin + _solve(self.factor, self.shift @ thin)

    def transposed_times(self, thin: Tensor) -> Tensor:
        return thin + self.shift.mT @ _solve(self.factor, thin)

    def matrix(self) -> Tensor:
        return with_ridge(_solve(self.factor, self.shift), 1.0)


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    # Two triangular solves: cholesky_solve checks its result on the host.
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)


class Transported(NamedTuple):
    """The view of TvᵀΣvvTv + Ev, TtᵀΣttTt + Et and TvᵀΣvtTt. With no image transport, Tv = I."""

    reference: Covariances
    image: Transport | None
    text: Transport

    def products(self, a: Tensor, b: Tensor) -> Products:
        vv, tt, vt = self.reference
        moved_a, moved_b = self.image.times(a) if self.image else a, self.text.times(b)
        vt_b = vt @ moved_b
        return Products(
            column_dots(moved_a, vv @ moved_a)
            + (column_dots(a, self.image.residual @ a) if self.image else 0),
            column_dots(moved_b, tt @ moved_b) + column_dots(b, self.text.residual @ b),
            self.image.transposed_times(vt_b) if self.image else vt_b,
            self.text.transposed_times(vt.mT @ moved_a),
        )

    def tv_times(self, a: Tensor) -> Tensor:
        return self.text.transposed_times(self.reference.vt.mT @ (self.image.times(a) if self.image else a))

    def covariances(self) -> Covariances:
        vv, tt, vt = self.reference
        text = self.text.matrix()
        tt, vt = text.mT @ tt @ text + self.text.residual, vt @ text
        if self.image is None:
            return Covariances(vv, tt, vt)
        image = self.image.matrix()
        return Covariances(image.mT @ vv @ image + self.image.residual, tt, image.mT @ vt)
