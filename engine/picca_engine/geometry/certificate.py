"""The small record of an image-text alignment that training is held to, and its transport.

With Z0 the embeddings of some inputs before and Z after, T = I + (G + ridge I)⁻¹H is the best linear
map from Z0 to Z, where G = Z0ᵀZ0 / n and H = Z0ᵀ(Z - Z0) / n. So it measures how the model has moved,
whatever the data. T is only ever multiplied into thin matrices, except at a refresh.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from picca_engine.geometry.cca import (
    Alignment,
    Covariances,
    Products,
    centred,
    column_dots,
    decompose,
    live_directions,
    mean_variance,
    moment,
    orthonormal,
    projector,
    random_sketch,
    top_eigenvectors,
    with_ridge,
)


class Target(NamedTuple):
    """The spectrum and the sketched subspaces (ρ*, Sv*, St*): (k,), and two orthonormal (h, k)."""

    correlations: Tensor
    image_basis: Tensor
    text_basis: Tensor

    def spectral_loss(self, correlations: Tensor, xi: float) -> Tensor:
        gaps = correlations.sort(descending=True).values - self.correlations
        return gaps.square().sum() + xi * gaps.sum().square()

    def subspace_loss(self, image_basis: Tensor, text_basis: Tensor) -> Tensor:
        return _half_squared(projector(image_basis) - projector(self.image_basis)) + _half_squared(
            projector(text_basis) - projector(self.text_basis)
        )

    def prompt_loss(self, text_bases: Tensor, eta: float) -> Tensor:
        """Returns L_pi from the text subspaces under m perturbations, (m, h, k)."""
        projectors = projector(text_bases)
        mean = projectors.mean(dim=0)
        spread = _half_squared(projectors - mean) / len(projectors)
        return _half_squared(mean - projector(self.text_basis)) + eta * spread

    @torch.no_grad()
    def refreshed(self, now: Alignment, alpha: float) -> Self:
        def moved(old: Tensor, span: Tensor) -> Tensor:
            # Projecting the old basis aligns the new one with it, whatever its signs and rotation.
            return orthonormal(old.lerp(projector(orthonormal(span)) @ old, alpha))

        return type(self)(
            self.correlations.lerp(now.correlations.sort(descending=True).values, alpha),
            moved(self.image_basis, now.image_span),
            moved(self.text_basis, now.text_span),
        )


def _half_squared(difference: Tensor) -> Tensor:
    return difference.square().sum() / 2


class Certificate(NamedTuple):
    target: Target
    reference: Covariances
    image_sketch: Tensor
    text_sketch: Tensor
    ridge: Tensor

    def tensors(self) -> dict[str, Tensor]:
        flat = (*self.target, *self.reference, self.image_sketch, self.text_sketch, self.ridge)
        return dict(zip(TENSOR_NAMES, flat, strict=True))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        flat = [tensors[name] for name in TENSOR_NAMES]
        return cls(Target(*flat[:3]), Covariances(*flat[3:6]), *flat[6:])


TENSOR_NAMES = (*Target._fields, *Covariances._fields, "image_sketch", "text_sketch", "ridge")


def anchor_covariances(anchors: Tensor) -> Covariances:
    """Returns covariances from text alone, taking an image as its text plus isotropic noise of equal size."""
    text = moment(centred(anchors), centred(anchors))
    return Covariances(with_ridge(text, mean_variance(text)), text, text.clone())


def certify(
    reference: Covariances,
    *,
    k: int,
    h: int,
    relative_ridge: float,
    sketch: Literal["gaussian", "hadamard"],
    shared_sketch: bool,
    rng: np.random.Generator,
) -> Certificate:
    """Issues a certificate. k and h are capped to fit the model and the rank of the reference."""
    d = reference.tt.shape[-1]
    h = min(h, d)
    ridge = relative_ridge * mean_variance(reference.tt).clamp(min=1e-9)
    # A subspace that fills the sketch could not move.
    frame = decompose(reference, ridge, min(k, h // 2))
    k = live_directions(frame.correlations)
    image_sketch = random_sketch(sketch, d, h, rng).to(reference.tt)
    text_sketch = image_sketch.clone() if shared_sketch else random_sketch(sketch, d, h, rng).to(reference.tt)
    target = Target(
        frame.correlations[:k].clone(),
        orthonormal(image_sketch.mT @ frame.image_basis[:, :k]),
        orthonormal(text_sketch.mT @ frame.text_basis[:, :k]),
    )
    return Certificate(target, reference, image_sketch, text_sketch, ridge)


def prompt_invariant(certificate: Certificate, perturbed: Covariances) -> Certificate:
    """The paper's S̄t*: the top eigenvectors of the mean text projector over a batch of perturbations."""
    k = len(certificate.target.correlations)
    bases = orthonormal(certificate.text_sketch.mT @ decompose(perturbed, certificate.ridge, k).text_basis)
    text_basis = top_eigenvectors(projector(bases).mean(dim=0), k)
    return certificate._replace(target=certificate.target._replace(text_basis=text_basis))


class Average(NamedTuple):
    """keep × past + leftᵀ right, with `past` (..., d, d) and this batch's rows (..., n, d)."""

    keep: Tensor
    past: Tensor | None
    left: Tensor
    right: Tensor

    def times(self, thin: Tensor) -> Tensor:
        present = self.left.mT @ (self.right @ thin)
        return present if self.past is None else present.addcmul(self.keep, self.past @ thin)

    def transposed(self) -> Self:
        return type(self)(self.keep, None if self.past is None else self.past.mT, self.right, self.left)

    def formed(self) -> Tensor:
        present = self.left.mT @ self.right
        return present if self.past is None else present.addcmul_(self.keep, self.past)

    def detach(self) -> Self:
        return self._replace(left=self.left.detach(), right=self.right.detach())

    def counting_only_if(self, finite: Tensor) -> Self:
        left, right = (torch.where(finite, rows, 0) for rows in (self.left, self.right))
        return type(self)(torch.where(finite, self.keep, 1), self.past, left, right)


class Smooth(Protocol):
    """Blends a named statistic into its running average."""

    def __call__(self, statistic: str, value: Tensor) -> Tensor: ...

    def moment(self, statistic: str, left: Tensor, right: Tensor) -> Average:
        """Blends in the statistic leftᵀ right / n."""


@dataclass(frozen=True)
class Transport:
    factor: Tensor
    """Cholesky factor of G + ridge I."""
    shift: Average
    """H, the second moment of the embeddings with their change."""
    residual: Average
    """E, the second moment of what T leaves unexplained."""

    @classmethod
    def fit(cls, before: Tensor, after: Tensor, ridge: Tensor | float, smooth: Smooth) -> Self:
        """Fits T to embeddings (n, d) and their moved forms (..., n, d). Gradients reach `after` alone."""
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
