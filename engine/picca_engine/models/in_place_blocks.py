"""open_clip's standard blocks for a CPU's passes without gradients, all in one reused buffer.

Next to the products, such a pass spends most on the page faults of each layer's fresh output.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.models.packed_blocks import is_standard
from picca_engine.models.shortcuts import SLOPE, LeanQuickGelu, is_hooked


def can_run_in_place(blocks: Sequence[Any], hidden: Tensor) -> bool:
    """Adapters must be merged or off, as only the layers' weights are read."""
    if torch.is_grad_enabled() or not hidden.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    modules = [module for block in blocks for module in block.modules()]
    bare = all(getattr(module, "disable_adapters", True) for module in modules)
    return bare and all(map(is_standard, blocks)) and not is_hooked(modules)


def run_in_place(blocks: Sequence[Any], hidden: Tensor, *, causal: bool) -> Tensor:
    """(n, L, width) -> (n, L, width)"""
    hidden = hidden.clone(memory_format=torch.contiguous_format)
    widest = max([3 * hidden.shape[-1], *(block.mlp.c_fc.out_features for block in blocks)])
    buffer = hidden.new_empty(hidden.shape[:2].numel() * widest)
    for block in blocks:
        _run(block, hidden, buffer, causal)
    return hidden


def _run(block: Any, hidden: Tensor, buffer: Tensor, causal: bool) -> None:
    rows, attention, mlp = hidden.flatten(0, 1), block.attn, block.mlp
    normed, layers = block.ln_1(rows), (attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (
        _into(part, layer, normed).view(*hidden.shape[:2], attention.heads, -1).transpose(1, 2)
        for layer, part in zip(layers, buffer.split(rows.numel()), strict=False)
    )
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    _add(rows, attention.out_proj, attended.transpose(1, 2).reshape_as(rows))
    if isinstance(mlp.gelu, LeanQuickGelu):
        wide = functional.silu(_into(buffer, mlp.c_fc, block.ln_2(rows), SLOPE), inplace=True)
        _add(rows, mlp.c_proj, wide, 1 / SLOPE)
    else:
        _add(rows, mlp.c_proj, mlp.gelu(_into(buffer, mlp.c_fc, block.ln_2(rows))))


def _into(buffer: Tensor, layer: Any, inputs: Tensor, factor: float = 1.0) -> Tensor:
    out = buffer[: len(inputs) * layer.out_features].view(len(inputs), -1)
    return torch.addmm(layer.bias, inputs, layer.weight.T, beta=factor, alpha=factor, out=out)


def _add(rows: Tensor, layer: Any, inputs: Tensor, factor: float = 1.0) -> None:
    rows.add_(layer.bias).addmm_(inputs, layer.weight.T, alpha=factor)
