"""Carries a certificate's covariances through the change that adapters make to embeddings.

With Z0 the embeddings of some inputs before and Z after, T = I + (G + ridge I)⁻¹H is the best linear
map from Z0 to Z, where G = Z0ᵀZ0 / n and H = Z0ᵀ(Z - Z0) / n. So it measures how the model has moved,
whatever the data. T is only ever multiplied into thin matrices, except at a refresh.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from picca_engine.geometry.alignment import Products, column_dots
from picca_engine.geometry.average import Average, Smooth
from picca_engine.geometry.cca import Covariances, moment, with_ridge


@dataclass(frozen=True)
class Transport:
    factor: Tensor
    """Cholesky factor of G + ridge I."""
    shift: Average
    """H"""
    residual: Average
    """E, the second moment of what T leaves unexplained."""

    @classmethod
    def fit(cls, before: Tensor, after: Tensor, ridge: Tensor | float, smooth: Smooth) -> Self:
        """(n, d) and (..., n, d). Gradients reach `after` alone."""
        change = after - before
        factor = torch.linalg.cholesky_ex(with_ridge(smooth("G", moment(before, before)), ridge)).L
        shift = smooth.moment("H", before, change)
        unexplained = change - shift.transposed().times(_solve(factor, before.mT)).mT
        return cls(factor, shift, smooth.moment("E", unexplained, unexplained))

    def times(self, thin: Tensor) -> Tensor:
        return thin + _solve(self.factor, self.shift.times(thin))

    def transposed_times(self, thin: Tensor) -> Tensor:
        return thin + self.shift.transposed().times(_solve(self.factor, thin))

    def matrix(self) -> Tensor:
        return with_ridge(_solve(self.factor, self.shift.formed()), 1.0)


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    if right.ndim > 2:
        # One wide system is far quicker than a batch that repeats the factor.
        columns = right.movedim(-2, 0)
        return _solve(factor, columns.flatten(1)).unflatten(1, columns.shape[1:]).movedim(0, -2)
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
            + (column_dots(a, self.image.residual.times(a)) if self.image else 0),
            column_dots(moved_b, tt @ moved_b) + column_dots(b, self.text.residual.times(b)),
            self.image.transposed_times(vt_b) if self.image else vt_b,
            self.text.transposed_times(vt.mT @ moved_a),
        )

    def tv_times(self, a: Tensor) -> Tensor:
        return self.text.transposed_times(self.reference.vt.mT @ (self.image.times(a) if self.image else a))

    def covariances(self) -> Covariances:
        vv, tt, vt = self.reference
        text = self.text.matrix()
        tt, vt = text.mT @ tt @ text + self.text.residual.formed(), vt @ text
        if self.image is None:
            return Covariances(vv, tt, vt)
        image = self.image.matrix()
        return Covariances(image.mT @ vv @ image + self.image.residual.formed(), tt, image.mT @ vt)
