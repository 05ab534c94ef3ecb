"""Modes of torch that spare work in library code, where weights are only read."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

DRAWS = {Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_}
# Below this many multiplications, converting the input and the output costs more than oneDNN saves.
LEAST_PRODUCT = 2**26
CPU_INFO = Path("/proc/cpuinfo")


class NoRandomWeights(TorchFunctionMode):
    """Leaves new parameters unwritten, for a model whose weights are all loaded next."""

    def __init__(self, *, maps_file: bool) -> None:
        """With `maps_file`, parameters take the loaded tensors' memory, so the file must never change."""
        super().__init__()
        self._maps_file = maps_file

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in DRAWS and isinstance(target := args[0] if args else kwargs["tensor"], nn.Parameter):
            return target
        if self._maps_file and func is Tensor.copy_ and isinstance(target := args[0], nn.Parameter):
            target.data = args[1].to(target).contiguous()
            return target
        return func(*args, **kwargs or {})


class OneDnnProducts(TorchFunctionMode):
    """Gives large fp32 linear layers to oneDNN, as torch's MKL runs at half speed on AMD's AVX-512.

    Its sums round differently, so a run uses it for all of the frozen stage and for nothing else.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and not kwargs and _gains(*args[:2]):
            return func(args[0].to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **kwargs or {})


def _gains(inputs: Tensor, weight: Tensor) -> bool:
    is_large = inputs.is_cpu and not inputs.is_mkldnn and inputs.numel() * len(weight) >= LEAST_PRODUCT
    is_plain = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_large and is_plain and prefers_onednn()


@cache
def prefers_onednn() -> bool:
    """On Intel's processors, MKL is the quicker by a fifth."""
    has_kernels = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_kernels and CPU_INFO.exists() and b"AuthenticAMD" in CPU_INFO.read_bytes()
