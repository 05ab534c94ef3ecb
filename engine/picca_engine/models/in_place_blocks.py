"""open_clip's standard blocks for a CPU's passes without gradients, in buffers that all of them reuse.

Next to the products, such a pass spends most on the page faults of each layer's fresh output.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.models.packed_blocks import is_standard
from picca_engine.models.shortcuts import SLOPE, LeanQuickGelu, is_hooked

PIECE_BYTES = 1_500_000


def can_run_in_place(blocks: Sequence[Any], hidden: Tensor) -> bool:
    """Adapters must be merged or off, as only the layers' weights are read."""
    if torch.is_grad_enabled() or not hidden.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    modules = [module for block in blocks for module in block.modules()]
    bare = all(getattr(module, "disable_adapters", True) for module in modules)
    return bare and all(map(is_standard, blocks)) and not is_hooked(modules)


def run_in_place(blocks: Sequence[Any], hidden: Tensor, lengths: Tensor | None) -> Tensor:
    """(n, L, width) -> (n, L, width). With `lengths` it is causal, and leaves the padding undefined."""
    attention = partial(_attention, blocks[0].attn.heads, lengths is not None)
    if lengths is None:
        own = hidden.clone(memory_format=torch.contiguous_format)
        return _run(blocks, own, lambda out, *qkv: _piecewise(out, attention, *qkv))
    places, firsts = _distinct_beginnings(hidden, lengths)

    def attend(out: Tensor, *qkv: Tensor) -> Tensor:
        return out.copy_(attention(*(one[places] for one in qkv)).flatten(0, 1)[firsts])

    return _run(blocks, hidden.flatten(0, 1)[firsts], attend)[places]


def _distinct_beginnings(hidden: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Under a causal mask, texts that begin alike, as a template's do, share those tokens' results.

    Gives each token's place among the distinct ones, and where in the flattened batch each of those is.
    """
    known: dict[tuple[int, bytes], int] = {}
    places = np.zeros(hidden.shape[:2], dtype=np.int64)
    for own, text, length in zip(places, hidden.detach().numpy(), lengths.tolist(), strict=True):
        before = -1
        for position in range(length):
            own[position] = before = known.setdefault((before, text[position].tobytes()), len(known))
    return torch.from_numpy(places), torch.from_numpy(np.unique(places, return_index=True)[1])


def _run(blocks: Sequence[Any], hidden: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    widest = max([3 * hidden.shape[-1], *(block.mlp.c_fc.out_features for block in blocks)])
    narrow, wide = torch.empty_like(hidden), hidden.new_empty(hidden.shape[:-1].numel() * widest)
    for block in blocks:
        own, normed = block.attn, _normalise(narrow, block.ln_1, hidden)
        parts = zip(wide.split(hidden.numel()), (own.q_proj, own.k_proj, own.v_proj), strict=False)
        q, k, v = (_into(part, layer, normed) for part, layer in parts)
        # The keys' bias shifts all scores alike, and the values' passes through a mean unchanged.
        attended = attend(narrow, q.add_(own.q_proj.bias), k, v)
        _add(hidden, own.out_proj, attended, own.out_proj(own.v_proj.bias))
        _transform(block.mlp, hidden, _normalise(narrow, block.ln_2, hidden), wide)
    return hidden


def _attention(heads: int, causal: bool, *qkv: Tensor) -> Tensor:
    q, k, v = (one.unflatten(-1, (heads, -1)).transpose(1, 2) for one in qkv)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def _normalise(out: Tensor, norm: Any, hidden: Tensor) -> Tensor:
    torch.sub(hidden, hidden.mean(dim=-1, keepdim=True), out=out)
    variance = torch.linalg.vector_norm(out, dim=-1, keepdim=True).square_().div_(hidden.shape[-1])
    return torch.addcmul(norm.bias, out.mul_(variance.add_(norm.eps).rsqrt_()), norm.weight, out=out)


def _transform(mlp: Any, hidden: Tensor, normed: Tensor, buffer: Tensor) -> None:
    quick = isinstance(mlp.gelu, LeanQuickGelu)
    slope = SLOPE if quick else 1.0
    wide = _into(buffer, mlp.c_fc, normed, slope).add_(mlp.c_fc.bias, alpha=slope)
    wide = functional.silu(wide, inplace=True) if quick else _piecewise(wide, mlp.gelu, wide)
    _add(hidden, mlp.c_proj, wide, mlp.c_proj.bias, 1 / slope)


def _piecewise(out: Tensor, operation: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For operations that insist on a fresh output: the allocator reuses the pages of small ones."""
    at_once = max(PIECE_BYTES // out[0].nbytes, 1)
    for piece, *own in zip(*(whole.split(at_once) for whole in (out, *inputs)), strict=True):
        piece.copy_(operation(*own))
    return out


def _into(buffer: Tensor, layer: Any, inputs: Tensor, factor: float = 1.0) -> Tensor:
    """Without the bias."""
    out = buffer[: inputs.shape[:-1].numel() * layer.out_features].view(*inputs.shape[:-1], -1)
    out.flatten(0, -2).addmm_(inputs.flatten(0, -2), layer.weight.T, beta=0, alpha=factor)
    return out


def _add(hidden: Tensor, layer: Any, inputs: Tensor, bias: Tensor, factor: float = 1.0) -> None:
    hidden.add_(bias).flatten(0, -2).addmm_(inputs.flatten(0, -2), layer.weight.T, alpha=factor)
