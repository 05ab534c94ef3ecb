"""open_clip's standard blocks for a CPU's passes without gradients, a few images' tokens at a time.

Small outputs stay in the processor's cache, and the allocator reuses their pages. Large ones fault anew.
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

# Only AMD's processors have SSE4a. An older torch cannot tell.
_ON_AMD = hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("sse4a"))
# There oneDNN outruns torch's MKL. On Intel's, MKL wins, and most with large pieces.
THROUGH_ONEDNN = _ON_AMD and torch.backends.mkldnn.is_available()
TOKENS_AT_ONCE = 400 if THROUGH_ONEDNN else 1600
Layer = Callable[[Tensor], Tensor]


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
        for block in blocks:
            _attend(block, own.split(max(TOKENS_AT_ONCE // own.shape[1], 1)), attention)
            _transform(block, own.flatten(0, 1))
        return own
    places, firsts = _distinct_beginnings(hidden, lengths)
    own = hidden.flatten(0, 1)[firsts]
    for block in blocks:
        _attend(block, [own], lambda *qkv: attention(*(one[places] for one in qkv)).flatten(0, 1)[firsts])
        _transform(block, own)
    return own[places]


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


def _attend(block: Any, pieces: Sequence[Tensor], attention: Callable[..., Tensor]) -> None:
    own = block.attn
    *qkv, out = (
        _linear(layer.weight, layer.bias, len(pieces))
        for layer in (own.q_proj, own.k_proj, own.v_proj, own.out_proj)
    )
    for piece in pieces:
        normed = block.ln_1(piece)
        piece.add_(out(attention(*(layer(normed) for layer in qkv))))


def _attention(heads: int, causal: bool, *qkv: Tensor) -> Tensor:
    q, k, v = (one.unflatten(-1, (heads, -1)).transpose(1, 2) for one in qkv)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def _transform(block: Any, tokens: Tensor) -> None:
    mlp, pieces = block.mlp, tokens.split(TOKENS_AT_ONCE)
    # QuickGELU is SiLU between two scalings, which cost least on the narrow side of each product.
    quick = isinstance(mlp.gelu, LeanQuickGelu)
    slope, activate = (SLOPE, partial(functional.silu, inplace=True)) if quick else (1.0, mlp.gelu)
    widen, narrow = (
        _linear(layer.weight, layer.bias * slope, len(pieces)) for layer in (mlp.c_fc, mlp.c_proj)
    )
    for piece in pieces:
        piece.add_(narrow(activate(widen(block.ln_2(piece).mul_(slope)))), alpha=1 / slope)


def _linear(weight: Tensor, bias: Tensor, uses: int) -> Layer:
    """oneDNN lays a weight out once for all pieces."""
    if uses == 1 or weight.dtype != torch.float32 or not THROUGH_ONEDNN:
        return partial(functional.linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, TOKENS_AT_ONCE)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
