"""Low-rank weight updates, handled through their factors and never formed."""

import torch
from torch import Tensor
from torch.nn import functional


def squared_change(now: tuple[Tensor, Tensor], before: tuple[Tensor, Tensor]) -> Tensor:
    """‖up down − up′ down′‖², for factors (..., out, r) and (..., r, in) -> (...)."""
    (up, down), (old_up, old_down) = now, before
    # Written in the factors' differences, it is exactly zero where nothing has moved.
    left, right = torch.cat([up - old_up, old_up], dim=-1), torch.cat([down, down - old_down], dim=-2)
    return ((left.mT @ left) * (right @ right.mT)).sum(dim=(-2, -1))


def with_rank(up: Tensor, down: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Factors (out, rank) and (rank, in) of the nearest update of that rank. Unused columns are zero."""
    used = up.any(dim=0)
    up, down = up[:, used], down[used]
    if len(down) > rank:
        left, right = torch.linalg.qr(up), torch.linalg.qr(down.T)
        turn_left, sizes, turn_right = torch.linalg.svd(left.R @ right.R.T, full_matrices=False)
        up, down = left.Q @ (turn_left * sizes)[:, :rank], turn_right[:rank] @ right.Q.T
    spare = rank - len(down)
    return functional.pad(up, (0, spare)), functional.pad(down, (0, 0, 0, spare))
