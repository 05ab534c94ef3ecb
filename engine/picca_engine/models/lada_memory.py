"""LADA's memory score, which both its training and its head compute."""

from torch import Tensor

from picca_engine.devices.placement import without_autocast


def remembered(images: Tensor, memory: Tensor, weights: Tensor, sharpness: Tensor | float) -> Tensor:
    """Sums weight · exp(−sharpness (1 − image · vector)) over a (classes, k, d) memory -> (n, classes)."""
    # Thousands of rows meet thousands of vectors, so each pass over their product counts.
    products = memory.flatten(0, 1) @ (sharpness * images).T
    with without_autocast(images.device):
        kernel = products.float().sub_(sharpness).exp_().unflatten(0, memory.shape[:2])
        return (weights[:, None] @ kernel)[:, 0].T
