"""The hidden states that a head reads inside an image tower, and how a frozen stage hands them on."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def tapped_depths(blocks: int) -> list[int]:
    """Returns after how many blocks a head reads an image tower: half of them, and all but the last."""
    return sorted({blocks // 2, blocks - 1} - {0})


def mean_patch(hidden: Tensor) -> Tensor:
    """Averages the patches of (n, 1 + patches, width) into unit vectors whose entries sum to zero."""
    mean = hidden[:, 1:].float().mean(dim=1)
    return functional.normalize(mean - mean.mean(dim=1, keepdim=True))


def with_means(hidden: Tensor, means: Sequence[Tensor]) -> Tensor:
    """Appends each `mean_patch` as a further row, so that one cached tensor holds them all."""
    return torch.cat([hidden, *(mean[:, None] for mean in means)], dim=1) if means else hidden


def split_means(packed: Tensor, count: int) -> tuple[Tensor, list[Tensor]]:
    return (packed[:, :-count], list(packed[:, -count:].unbind(1))) if count else (packed, [])
