"""LADA's memory score, which both its training and its head compute."""

from torch import Tensor


def remembered(images: Tensor, memory: Tensor, weights: Tensor, sharpness: Tensor | float) -> Tensor:
    """(n, classes): Σ weight · exp(−sharpness (1 − image · vector)) over a (classes, k, d) memory."""
    cosines = (images @ memory.flatten(0, 1).T).float().unflatten(1, memory.shape[:2])
    return (weights * (sharpness * (cosines - 1)).exp()).sum(dim=2)
