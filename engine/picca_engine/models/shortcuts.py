"""Cheaper ways to the same numbers in open_clip's transformers."""

from collections.abc import Iterable
from typing import Any

import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

SLOPE = 1.702


class LeanQuickGelu(nn.Module):
    """x σ(1.702 x) by SiLU's own kernels, which keep one tensor for the backward pass instead of two."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(SLOPE * x, inplace=not torch.is_grad_enabled()).mul_(1 / SLOPE)


def use_lean_gelu(net: nn.Module) -> None:
    for name, module in list(net.named_modules()):
        if type(module) is QuickGELU:
            net.set_submodule(name, LeanQuickGelu())


def class_token(last: Any, hidden: Tensor) -> Tensor:
    """(n, 1, width): the last block, computing no other token."""
    normed = last.ln_1(hidden)
    token = hidden[:, :1] + last.ls_1(last.attention(normed[:, :1], normed, normed))
    return token + last.ls_2(last.mlp(last.ln_2(token)))


def needs_only_the_class_token(visual: Any) -> bool:
    if type(visual) is not VisionTransformer or visual.pool_type != "tok" or visual.attn_pool is not None:
        return False
    last = visual.transformer.resblocks[-1]
    hooked = is_hooked((visual, visual.transformer, visual.ln_post, *last.modules()))
    return type(last) is ResidualAttentionBlock and not visual.output_tokens and not hooked


def is_hooked(modules: Iterable[nn.Module]) -> bool:
    """A hook, such as the guard's, expects to be called, and with every token."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)
