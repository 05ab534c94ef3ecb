"""Distances between low-rank weight updates, without forming them."""

import torch
from torch import Tensor


def squared_change(now: tuple[Tensor, Tensor], before: tuple[Tensor, Tensor]) -> Tensor:
    """‖up down − up′ down′‖², for factors (..., out, r) and (..., r, in) -> (...)."""
    (up, down), (old_up, old_down) = now, before
    # Written in the factors' differences, it is exactly zero where nothing has moved.
    left, right = torch.cat([up - old_up, old_up], dim=-1), torch.cat([down, down - old_down], dim=-2)
    return ((left.mT @ left) * (right @ right.mT)).sum(dim=(-2, -1))
