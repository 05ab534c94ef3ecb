"""The processes that share a run. Each embeds its share of a batch; all then see the whole."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """Among the `local_size` ranks of this host."""
    local_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, total: int) -> slice:
        return slice(self.rank * total // self.size, (self.rank + 1) * total // self.size)

    def gather(self, local: Tensor, total: int) -> Tensor:
        """Join every rank's `share(total)` rows. Differentiable, if gradients are then averaged."""
        return local if self.size == 1 else _Gather.apply(local, self, total)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def meet(self) -> None:
        """Returns when every rank has called it."""
        self.sum(torch.zeros(1))

    def agree(self, decision: int) -> int:
        """The leader's decision, on every rank. It travels between the hosts, and waits for no GPU."""
        if self.size == 1:
            return decision
        flag = torch.tensor([int(decision)])
        dist.broadcast(flag, src=0)
        return int(flag)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, world: World, total: int) -> Tensor:
        ctx.share, ctx.size = world.share(total), world.size
        # Summing into zeros allows uneven shares, which all_gather does not.
        whole = local.new_zeros(total, *local.shape[1:])
        whole[ctx.share] = local
        return world.sum(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Every rank computes the same loss, so each already holds its rows' whole gradient.
        return gradient[ctx.share] * ctx.size, None, None
