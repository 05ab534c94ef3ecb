"""A tower of transformers' CLIP or SigLIP, cut at its first adapted block so that all below can be cached."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from picca_engine.models.hooks import Hooks, PassiveHook
from picca_engine.models.taps import mean_patch, split_means, with_means


class CutTower:
    """Blocks that need no mask, of which all but the last `adapted` are frozen."""

    def __init__(self, blocks: Sequence[Any], adapted: int, taps: Sequence[int] = ()) -> None:
        self._blocks = list(blocks)
        self._cut = len(self._blocks) - adapted
        self._taps = taps
        self._last_hooks = Hooks(self._blocks[-1].modules())

    def lower(self, hidden: Tensor) -> Tensor:
        """Runs the frozen blocks. The mean patch at each tap among them follows."""
        means = []
        for depth, block in enumerate(self._blocks[: self._cut], 1):
            hidden = block(hidden, None)
            means += [mean_patch(hidden)] if depth in self._taps else []
        return with_means(hidden, means)

    def upper(self, hidden: Tensor, token: int | None) -> tuple[Tensor, list[Tensor]]:
        """Returns the tower's output, at one `token` or at all, and the mean patch at each tap."""
        hidden, means = split_means(hidden, sum(tap <= self._cut for tap in self._taps))
        *inner, last = self._blocks[self._cut :]
        for depth, block in enumerate(inner, self._cut + 1):
            hidden = block(hidden, None)
            means += [mean_patch(hidden)] if depth in self._taps else []
        if token is None:
            return last(hidden, None), means
        # Gradient checkpointing replaces a block's forward, which must then be called.
        if self._last_hooks.exist(but=PassiveHook) or "forward" in vars(last):
            return last(hidden, None)[:, token], means
        return _one_token(last, hidden, token, self._last_hooks.exist()), means


def _one_token(block: Any, hidden: Tensor, token: int, is_watched: bool) -> Tensor:
    """Computes a block's output for one token, for which the others give only keys and values."""
    attention, normed = block.self_attn, block.layer_norm1(hidden)
    # A hook on q stands for k and v too, so it must see all that they read.
    query = attention.q_proj(normed)[:, token] if is_watched else attention.q_proj(normed[:, token])
    projected = query[:, None], attention.k_proj(normed), attention.v_proj(normed)
    q, k, v = (part.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for part in projected)
    attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(1)
    hidden = hidden[:, token] + attention.out_proj(attended)
    return hidden + block.mlp(block.layer_norm2(hidden))
