"""The geometry of a training step, by thin matrix products in a fixed frame.

A view is anything that can multiply its three covariances into thin matrices.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from picca_engine.geometry.cca import Covariances, Frame


class Products(NamedTuple):
    """For image directions a and text directions b, each (..., d, k)."""

    image_variance: Tensor
    """diag(aᵀ Σvv a)"""
    text_variance: Tensor
    """diag(bᵀ Σtt b)"""
    vt_b: Tensor
    tv_a: Tensor


class View(Protocol):
    def products(self, a: Tensor, b: Tensor) -> Products: ...

    def tv_times(self, a: Tensor) -> Tensor:
        """Σvtᵀ a alone, which is all that a text subspace needs."""

    def covariances(self) -> Covariances:
        """In full, for a refresh."""


class Measured(NamedTuple):
    """The view of covariances that are given as they are."""

    given: Covariances

    def products(self, a: Tensor, b: Tensor) -> Products:
        vv, tt, vt = self.given
        return Products(column_dots(a, vv @ a), column_dots(b, tt @ b), vt @ b, self.tv_times(a))

    def tv_times(self, a: Tensor) -> Tensor:
        return self.given.vt.mT @ a

    def covariances(self) -> Covariances:
        return self.given


class Held(NamedTuple):
    """What steps need of a frame: its whiteners with the sketches folded in, and a and b."""

    a: Tensor
    b: Tensor
    image_map: Tensor
    """Rvᵀ Σvv^(-1/2), (..., h, d)"""
    text_map: Tensor


class Alignment(NamedTuple):
    correlations: Tensor
    image_span: Tensor
    """Columns that span the sketched subspace, (h, k); not orthonormal."""
    text_span: Tensor


def hold(frame: Frame, image_sketch: Tensor, text_sketch: Tensor) -> Held:
    return Held(
        frame.image_whitener @ frame.image_basis,
        frame.text_whitener @ frame.text_basis,
        image_sketch.mT @ frame.image_whitener,
        text_sketch.mT @ frame.text_whitener,
    )


def column_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-2)


def align(view: View, held: Held, ridge: Tensor | float) -> Alignment:
    """Equal to the exact CCA just after a refresh, where ρ has its exact gradient too."""
    a, b = held.a, held.b
    products = view.products(a, b)
    image_variance = products.image_variance + ridge * column_dots(a, a)
    text_variance = products.text_variance + ridge * column_dots(b, b)
    # Dividing by the variances again keeps a mere rescaling from raising ρ.
    correlations = column_dots(a, products.vt_b) * (image_variance * text_variance + 1e-12).rsqrt()
    return Alignment(correlations, held.image_map @ products.vt_b, held.text_map @ products.tv_a)


def text_span(view: View, held: Held) -> Tensor:
    return held.text_map @ view.tv_times(held.a)
