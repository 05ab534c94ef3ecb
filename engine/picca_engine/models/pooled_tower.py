"""An open_clip transformer of which one token is read: an image's first, or a text's last."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from picca_engine.models.in_place_blocks import can_run_in_place, run_in_place
from picca_engine.models.packed_blocks import is_standard
from picca_engine.models.shortcuts import is_hooked

Mask = Callable[[int], Tensor | None]
"""The attention mask for a number of tokens."""


class PooledTower:
    """A text tower's mask is causal, and it is given each text's length. An image tower has neither."""

    def __init__(self, transformer: Any, mask: Mask) -> None:
        self._transformer, self._mask = transformer, mask
        self.cut = 0
        """How many blocks belong to the frozen stage."""

    def cut_below(self, adapted: int) -> None:
        self.cut = max(len(self._transformer.resblocks) - adapted, 0) if adapted else 0

    def lower(self, hidden: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self._through(list(self._transformer.resblocks)[: self.cut], hidden, lengths)

    def upper(self, hidden: Tensor, lengths: Tensor | None = None) -> Tensor:
        """(n, L, width) -> (n, width)"""
        *blocks, last = list(self._transformer.resblocks)[self.cut :]
        if not self.cut and is_hooked([self._transformer]):
            return _read(self._transformer(hidden, attn_mask=self._mask(hidden.shape[1])), lengths)
        if is_hooked(last.modules()) or not is_standard(last):
            return _read(self._through([*blocks, last], hidden, lengths), lengths)
        return self._call(_one_token, last, self._through(blocks, hidden, lengths), lengths)

    def _through(self, blocks: Sequence[Any], hidden: Tensor, lengths: Tensor | None) -> Tensor:
        if blocks and not torch.compiler.is_compiling() and can_run_in_place(blocks, hidden):
            return run_in_place(blocks, hidden, lengths)
        for block in blocks:
            hidden = self._call(block, hidden, attn_mask=self._mask(hidden.shape[1]))
        return hidden

    def _call(self, block: Callable[..., Tensor], *inputs: Any, **keywords: Any) -> Tensor:
        if self._transformer.grad_checkpointing:
            return checkpoint(block, *inputs, use_reentrant=False, **keywords)
        return block(*inputs, **keywords)


def last_tokens(hidden: Tensor, lengths: Tensor) -> Tensor:
    return hidden[torch.arange(len(hidden), device=hidden.device), lengths - 1]


def _read(hidden: Tensor, lengths: Tensor | None) -> Tensor:
    return hidden[:, 0] if lengths is None else last_tokens(hidden, lengths)


def _one_token(block: Any, hidden: Tensor, lengths: Tensor | None) -> Tensor:
    """A block's output for the one token, with no key or value formed.

    q·(Wx) is (Wᵀq)·x, and a mean of Wx is W of the mean. The keys' bias shifts all scores alike.
    """
    attention, normed = block.attn, block.ln_1(hidden)
    query = attention.q_proj(_read(normed, lengths)).unflatten(-1, (attention.heads, -1))
    keys, values = (
        _weight(layer).unflatten(0, (attention.heads, -1)) for layer in (attention.k_proj, attention.v_proj)
    )
    scores = torch.einsum("nhd,hdw->nhw", query * query.shape[-1] ** -0.5, keys) @ normed.mT
    if lengths is not None:
        padding = torch.arange(hidden.shape[1], device=hidden.device) >= lengths[:, None, None]
        scores = scores.masked_fill(padding, -torch.inf)
    attended = torch.einsum("nhw,hdw->nhd", scores.softmax(dim=-1) @ normed, values)
    token = _read(hidden, lengths) + attention.out_proj(attended.flatten(1) + attention.v_proj.bias)
    return token + block.mlp(block.ln_2(token))


def _weight(layer: Any) -> Tensor:
    if getattr(layer, "disable_adapters", True):
        return layer.weight
    up, down = layer.lora_B["default"].weight, layer.lora_A["default"].weight
    return layer.weight + layer.scaling["default"] * up @ down
