"""The two layers of open_clip that we replace: its attention, so that peft can adapt it, and QuickGELU."""

from collections.abc import Mapping
from typing import Any

import torch
from open_clip.transformer import Attention, LayerNorm, QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn
from torch.nn import functional

PARTS = ("q_proj", "k_proj", "v_proj")
SLOPE = 1.702


class SplitAttention(nn.Module):
    """q, k and v as linear layers."""

    def __init__(self, packed: Attention) -> None:
        super().__init__()
        self.heads = packed.num_heads
        self.q_proj, self.k_proj, self.v_proj = (
            _linear(weight, bias)
            for weight, bias in zip(packed.in_proj_weight.chunk(3), packed.in_proj_bias.chunk(3), strict=True)
        )
        self.ln_q, self.ln_k, self.ln_inner = packed.ln_q, packed.ln_k, packed.ln_inner
        self.out_proj = packed.out_proj

    def forward(
        self, x: Tensor, k_x: Tensor | None = None, v_x: Tensor | None = None, attn_mask: Tensor | None = None
    ) -> Tensor:
        q, k, v = (
            projection(x if source is None else source).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection, source in ((self.q_proj, x), (self.k_proj, k_x), (self.v_proj, v_x))
        )
        if attn_mask is not None and attn_mask.ndim == 3:
            attn_mask = attn_mask.unflatten(0, (-1, self.heads))
        attended = functional.scaled_dot_product_attention(self.ln_q(q), self.ln_k(k), v, attn_mask)
        return self.out_proj(self.ln_inner(attended.transpose(1, 2).flatten(2)))


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight.detach().clone()), nn.Parameter(bias.detach().clone())
    return linear


def split_attention(net: nn.Module) -> None:
    """Rarer kinds (cosine, scaled heads, no bias) stay packed, and only their output is adapted."""
    for name, module in list(net.named_modules()):
        if (
            isinstance(module, Attention)
            and module.in_proj_weight is not None
            and module.in_proj_bias is not None
            and module.logit_scale is None
            and module.head_scale is None
        ):
            net.set_submodule(name, SplitAttention(module))


def split_modules(net: nn.Module) -> list[str]:
    return [name for name, module in net.named_modules() if isinstance(module, SplitAttention)]


def packed_state(net: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From the names of a split model to open_clip's own."""
    packed = dict(state)
    for name in split_modules(net):
        for kind in ("weight", "bias"):
            packed[f"{name}.in_proj_{kind}"] = torch.cat(
                [packed.pop(f"{name}.{part}.{kind}") for part in PARTS]
            )
    return packed


class LeanQuickGelu(nn.Module):
    """x σ(1.702 x) by SiLU's own kernels, which keep one tensor for the backward pass instead of two."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(SLOPE * x, inplace=not torch.is_grad_enabled()).mul_(1 / SLOPE)


def use_lean_gelu(net: nn.Module) -> None:
    for name, module in list(net.named_modules()):
        if type(module) is QuickGELU:
            net.set_submodule(name, LeanQuickGelu())


def is_standard(block: Any) -> bool:
    if type(block) is not ResidualAttentionBlock or not isinstance(block.attn, SplitAttention):
        return False
    extras = block.ls_1, block.ls_2, block.attn.ln_q, block.attn.ln_k, block.attn.ln_inner
    return all(isinstance(extra, nn.Identity) for extra in extras) and all(
        type(norm) is LayerNorm for norm in (block.ln_1, block.ln_2)
    )
