"""The small record of an image-text alignment that training is held to, and its three losses."""

from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from picca_engine.geometry.alignment import Alignment
from picca_engine.geometry.cca import (
    Covariances,
    centred,
    decompose,
    live_directions,
    mean_variance,
    moment,
    top_eigenvectors,
    with_ridge,
)
from picca_engine.geometry.sketch import orthonormal, projector, random_sketch


class Target(NamedTuple):
    """(ρ*, Sv*, St*): (k,), and two orthonormal (h, k)."""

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
        """From the text subspaces under m perturbations, (m, h, k)."""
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
    """From text alone, taking an image to be its text plus isotropic noise of the same size."""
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
    """k and h are capped to fit the model and the rank of the reference."""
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
