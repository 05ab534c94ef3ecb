"""Canonical correlation analysis. Rows are samples; leading dimensions are batches.

`decompose` is exact. Between two such refreshes, `align` follows it by thin products in a fixed frame.
"""

from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

# Enough for a condition number of 100,000, which a ridge of this share of the mean variance stays under.
ITERATIONS, LEAST_ITERATED_RIDGE = 20, 0.05


class Covariances(NamedTuple):
    """The covariances of images (v) and texts (t), each (..., d, d)."""

    vv: Tensor
    tt: Tensor
    vt: Tensor

    @classmethod
    def of(cls, images: Tensor, texts: Tensor) -> Self:
        """Returns the covariances of paired embeddings: (n, d), (..., n, d)."""
        images, texts = centred(images), centred(texts)
        return cls(moment(images, images), moment(texts, texts), moment(images, texts))


class Frame(NamedTuple):
    """One exact decomposition, held fixed until the next so that no gradient passes through it."""

    image_whitener: Tensor
    text_whitener: Tensor
    image_basis: Tensor
    """U, (..., d, k), orthonormal."""
    text_basis: Tensor
    """V, (..., d, k), orthonormal."""
    correlations: Tensor
    """ρ, (..., k), descending."""


def centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(dim=-2, keepdim=True)


def moment(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right / n: (..., n, a), (..., n, b) -> (..., a, b)."""
    return (left.mT / left.shape[-2]) @ right


def mean_variance(covariance: Tensor) -> Tensor:
    return covariance.diagonal(dim1=-2, dim2=-1).mean(dim=-1)


def with_ridge(matrix: Tensor, ridge: Tensor | float) -> Tensor:
    return matrix + ridge * torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    # Equal rows leave a covariance of pure rounding noise, on which LAPACK may not converge.
    values, vectors = torch.linalg.eigh(with_ridge(matrix, 1e-12))
    return values, vectors


def whitener(covariance: Tensor, ridge: Tensor | float) -> Tensor:
    """(Σ + ridge I)^(-1/2)."""
    values, vectors = _eigh(covariance)
    # Rounding leaves a rank-deficient covariance with small negative eigenvalues.
    return (vectors * (values.clamp(min=0) + ridge).rsqrt().unsqueeze(-2)) @ vectors.mT


def iterated_whitener(covariance: Tensor, ridge: Tensor | float) -> Tensor:
    """`whitener` by Newton and Schulz's iteration, which a GPU runs without making the host wait."""
    root = with_ridge(covariance, ridge).reshape(-1, *covariance.shape[-2:])
    size = torch.linalg.matrix_norm(root, keepdim=True)
    eye = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device).expand_as(root)
    root, inverse_root = root / size, eye
    for _ in range(ITERATIONS):
        correction = eye.baddbmm(inverse_root, root, beta=1.5, alpha=-0.5)
        root, inverse_root = root @ correction, correction @ inverse_root
    return (inverse_root * size.rsqrt()).reshape(covariance.shape)


def top_eigenvectors(matrix: Tensor, k: int) -> Tensor:
    return _eigh(matrix)[1][..., -k:].flip(-1)


@torch.no_grad()
def decompose(covariances: Covariances, ridge: Tensor | float, k: int, *, iterate: bool = False) -> Frame:
    """Returns the top k of M = Σvv^(-1/2) Σvt Σtt^(-1/2)."""
    whiten = iterated_whitener if iterate else whitener
    image_whitener, text_whitener = whiten(covariances.vv, ridge), whiten(covariances.tt, ridge)
    whitened = image_whitener @ covariances.vt @ text_whitener
    # An eigendecomposition of MᵀM costs a third of an SVD, and only the large values are wanted.
    text_basis = top_eigenvectors(whitened.mT @ whitened, k)
    scaled = whitened @ text_basis
    correlations = scaled.norm(dim=-2)
    image_basis = scaled / correlations.clamp(min=1e-12).unsqueeze(-2)
    return Frame(image_whitener, text_whitener, image_basis, text_basis, correlations)


def live_directions(correlations: Tensor) -> int:
    """Counts the directions that are more than rounding: C distinct texts give at most C - 1."""
    return max(1, int((correlations > 0.01 * correlations.max()).sum()))


# Directions whose correlation is under about its root fade out, where Cholesky would fail.
JITTER = 1e-6


def random_sketch(kind: Literal["gaussian", "hadamard"], d: int, h: int, rng: np.random.Generator) -> Tensor:
    """Returns a random (d, h) matrix with orthonormal columns."""
    if kind == "gaussian":
        columns = rng.standard_normal((d, h))
    else:
        # Where d is no power of two, the first d rows of the next larger transform are taken.
        from scipy.linalg import hadamard  # It takes a tenth of a second to import.

        transform = hadamard(1 << (d - 1).bit_length())[:d]
        columns = rng.choice([-1.0, 1.0], (d, 1)) * transform[:, rng.choice(d, h, replace=False)]
    return torch.from_numpy(np.linalg.qr(columns).Q).float()


def orthonormal(spanning: Tensor) -> Tensor:
    """Returns a basis of the columns' span, by Cholesky, which neither waits on the host nor minds ties."""
    gram = spanning.mT @ spanning
    # Rounding grows with the columns, and a frame held from one small batch can make them ten times longer.
    size = torch.linalg.matrix_norm(gram.detach(), keepdim=True)
    factor = torch.linalg.cholesky_ex(with_ridge(gram, (JITTER / 4 * size).clamp(min=JITTER))).L
    return torch.linalg.solve_triangular(factor.mT, spanning, upper=True, left=False)


def projector(basis: Tensor) -> Tensor:
    """Q = SSᵀ: (..., h, k) orthonormal -> (..., h, h)."""
    return basis @ basis.mT


class Products(NamedTuple):
    """The covariances' products with image directions a and text directions b, each (..., d, k)."""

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
        """Forms the covariances in full, for a refresh."""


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
    """Follows the CCA in a held frame. Just after a refresh it is exact, and so is ρ's gradient."""
    a, b = held.a, held.b
    products = view.products(a, b)
    image_variance = products.image_variance + ridge * column_dots(a, a)
    text_variance = products.text_variance + ridge * column_dots(b, b)
    # Dividing by the variances again keeps a mere rescaling from raising ρ.
    correlations = column_dots(a, products.vt_b) * (image_variance * text_variance + 1e-12).rsqrt()
    return Alignment(correlations, held.image_map @ products.vt_b, held.text_map @ products.tv_a)


def text_span(view: View, held: Held) -> Tensor:
    return held.text_map @ view.tv_times(held.a)
