"""Cheaper ways to the same numbers in open_clip's transformers."""

from collections.abc import Iterable

import torch
from open_clip.transformer import QuickGELU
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


def is_hooked(modules: Iterable[nn.Module]) -> bool:
    """A hook, such as the guard's, expects to be called, and with every token."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)
