"""Counts the arithmetic and the memory of whatever runs, alike on every device."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from picca_engine.bench.clock import Clock

_OPS = torch.ops.aten
FORMULAS = {
    _OPS._scaled_dot_product_flash_attention_for_cpu: flop_registry[_OPS._scaled_dot_product_flash_attention],
    _OPS._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _OPS._scaled_dot_product_flash_attention_backward
    ],
    **flop_registry,
}
PEAK_TRIES = 5


class Meter(TorchDispatchMode):
    """`flops` counts products, convolutions and attention; `peak`, the bytes of tensors made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.peak = self._live = 0

    def restart(self) -> None:
        self.flops, self.peak = 0, self._live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if formula := FORMULAS.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._live)
        return result

    def _free(self, size: int) -> None:
        self._live -= size


def _storages(tree: Any) -> dict[int, Any]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return {id(storage): storage for storage in storages}


def matmul_peak(clock: Clock) -> float:
    """FLOP/s of the best of a few large square products, in the towers' precision."""
    placement = clock.placement
    side = 1024 if placement.on_cpu else 8192 if placement.on_cuda else 4096
    square = torch.randn(side, side, device=placement.device).to(placement.dtype)
    best = min(clock.time(lambda: [square @ square for _ in range(4)]) for _ in range(PEAK_TRIES))
    return 4 * 2 * side**3 / (best / 1000)
