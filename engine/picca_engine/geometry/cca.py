"""Exact canonical correlation analysis. Rows are samples; leading dimensions are batches."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

# Enough for a condition number of 100,000, which a ridge of this share of the mean variance stays under.
ITERATIONS, LEAST_ITERATED_RIDGE = 20, 0.05


class Covariances(NamedTuple):
    """Of images (v) and texts (t), each (..., d, d)."""

    vv: Tensor
    tt: Tensor
    vt: Tensor

    @classmethod
    def of(cls, images: Tensor, texts: Tensor) -> Self:
        """From paired embeddings: (n, d), (..., n, d)."""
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


def whitener(covariance: Tensor, ridge: Tensor | float) -> Tensor:
    """(Σ + ridge I)^(-1/2)."""
    values, vectors = torch.linalg.eigh(covariance)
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
    return torch.linalg.eigh(matrix).eigenvectors[..., -k:].flip(-1)


@torch.no_grad()
def decompose(covariances: Covariances, ridge: Tensor | float, k: int, *, iterate: bool = False) -> Frame:
    """The top k of M = Σvv^(-1/2) Σvt Σtt^(-1/2)."""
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
    """How many directions are more than rounding: C distinct texts give at most C - 1."""
    return max(1, int((correlations > 0.01 * correlations.max()).sum()))
