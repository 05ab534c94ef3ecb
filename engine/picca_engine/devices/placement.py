"""Where a step computes: its device, precision and ranks, and its seeds.

Randomness is a function of the seed and the position in the run, so there is no state to lose.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """Its index among the `local_size` ranks of this host."""
    local_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, total: int) -> slice:
        return slice(self.rank * total // self.size, (self.rank + 1) * total // self.size)

    def gather(self, local: Tensor, total: int) -> Tensor:
        """Joins every rank's `share(total)` rows. It is differentiable, if gradients are then averaged."""
        return local if self.size == 1 else _Gather.apply(local, self, total)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def meet(self) -> None:
        """Returns when every rank has called it."""
        self.sum(torch.zeros(1))

    def agree(self, decision: int) -> int:
        """Returns the leader's decision on every rank. It travels between hosts, and waits for no GPU."""
        if self.size == 1:
            return decision
        flag = torch.tensor([int(decision)])
        dist.broadcast(flag, src=0)
        return int(flag)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, world: World, total: int) -> Tensor:
        ctx.share, ctx.size = world.share(total), world.size
        # Summing into zeros allows uneven shares, which all_gather does not.
        whole = local.new_zeros(total, *local.shape[1:])
        whole[ctx.share] = local
        return world.sum(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Every rank computes the same loss, so each already holds its rows' whole gradient.
        return gradient[ctx.share] * ctx.size, None, None


SPARE_SHARE = 0.05
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"
    """The precision of the towers' products, as a key of `DTYPES`."""
    world: World = field(default_factory=World)

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def saves_launches(self) -> bool:
        """Whether a step's time goes to launching kernels, so that fewer and larger ones pay."""
        return self.on_cuda

    @property
    def saves_flops(self) -> bool:
        """Whether a step's time goes to arithmetic, so that small pieces and cached activations pay."""
        return self.on_cpu and not self.saves_launches

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Runs a tower's products in the chosen precision."""
        halved = nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, self.dtype)
        with halved, self.tensor_cores():
            yield

    @contextmanager
    def tensor_cores(self) -> Iterator[None]:
        """Lets a GPU's fp32 products take TF32 under bf16: eight times as fine, at half the speed."""
        matmul = torch.backends.cuda.matmul
        previous = matmul.fp32_precision
        matmul.fp32_precision = "tf32" if self.on_cuda and self.precision == "bf16" else previous
        try:
            yield
        finally:
            matmul.fp32_precision = previous

    def put(self, values: Tensor | np.ndarray) -> Tensor:
        """Copies to the device without waiting for it."""
        tensor = torch.as_tensor(values)
        if not self.on_cuda or tensor.is_cuda:
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def home_for(self, size: int) -> torch.device:
        """Chooses the device for this many bytes of input. A GPU that can spare them saves steps a copy."""
        if self.on_cuda and size <= SPARE_SHARE * torch.cuda.get_device_properties(self.device).total_memory:
            return self.device
        return torch.device("cpu")

    def wait(self) -> None:
        """Waits until the device has done all of its queued work."""
        if self.device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(self.device)

    def describe(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.on_cuda else self.device.type
        count = f"{self.world.size} × " if self.world.size > 1 else ""
        return f"{count}{name}, {self.precision}"


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    has_it = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_it else nullcontext()


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def sample(rng: np.random.Generator, population: int, most: int) -> np.ndarray:
    """Draws up to `most` distinct indices."""
    return rng.choice(population, min(most, population), replace=False)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch's global CPU generator for library code that draws from it, and restores it after."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def seed_libraries(seed: int, device: torch.device) -> None:
    """Seeds the global generators, so that a method which draws from one still resumes exactly."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
