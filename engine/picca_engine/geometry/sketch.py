"""Fixed random maps from d to h dimensions, and the subspaces that are compared there."""

from typing import Literal

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from picca_engine.geometry.cca import with_ridge

# Directions whose correlation is under about its root fade out, where Cholesky would fail.
JITTER = 1e-6


def random_sketch(kind: Literal["gaussian", "hadamard"], d: int, h: int, rng: np.random.Generator) -> Tensor:
    """(d, h) with orthonormal columns."""
    if kind == "gaussian":
        columns = rng.standard_normal((d, h))
    else:
        # Where d is no power of two, the first d rows of the next larger transform are taken.
        transform = scipy.linalg.hadamard(1 << (d - 1).bit_length())[:d]
        columns = rng.choice([-1.0, 1.0], (d, 1)) * transform[:, rng.choice(d, h, replace=False)]
    return torch.from_numpy(np.linalg.qr(columns).Q).float()


def orthonormal(spanning: Tensor) -> Tensor:
    """A basis of the columns' span, by Cholesky, which neither waits on the host nor minds ties."""
    factor = torch.linalg.cholesky_ex(with_ridge(spanning.mT @ spanning, JITTER)).L
    return torch.linalg.solve_triangular(factor.mT, spanning, upper=True, left=False)


def projector(basis: Tensor) -> Tensor:
    """Q = SSᵀ: (..., h, k) orthonormal -> (..., h, h)."""
    return basis @ basis.mT
