"""Cheaper ways to the same numbers in open_clip's transformers."""

from typing import Any

import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

SLOPE = 1.702


class LeanQuickGelu(nn.Module):
    """x σ(1.702 x) by SiLU's own kernels, which keep one tensor for the backward pass instead of two."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(SLOPE * x, inplace=not torch.is_grad_enabled()).mul_(1 / SLOPE)


def use_lean_gelu(net: nn.Module) -> None:
    for name, module in list(net.named_modules()):
        if type(module) is QuickGELU:
            net.set_submodule(name, LeanQuickGelu())


def encode_image(net: Any, pixels: Tensor) -> Tensor:
    """`net.encode_image`. Where only the class token is pooled, the last block computes no other."""
    visual = net.visual
    if not _needs_only_the_class_token(visual):
        return net.encode_image(pixels)
    *blocks, last = visual.transformer.resblocks
    hidden = visual._embeds(pixels)
    for block in blocks:
        recomputed = visual.transformer.grad_checkpointing
        hidden = checkpoint(block, hidden, use_reentrant=False) if recomputed else block(hidden)
    normed = last.ln_1(hidden)
    token = hidden[:, :1] + last.ls_1(last.attention(normed[:, :1], normed, normed))
    pooled = visual.ln_post(token + last.ls_2(last.mlp(last.ln_2(token))))[:, 0]
    return pooled if visual.proj is None else pooled @ visual.proj


def _needs_only_the_class_token(visual: Any) -> bool:
    if type(visual) is not VisionTransformer or visual.pool_type != "tok" or visual.attn_pool is not None:
        return False
    last = visual.transformer.resblocks[-1]
    # A hook, such as the guard's, expects to be called, and with every token.
    changed = (visual, visual.transformer, visual.ln_post, *last.modules())
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in changed)
    return type(last) is ResidualAttentionBlock and not visual.output_tokens and not hooked
