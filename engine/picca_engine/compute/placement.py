"""The device, precision and processes that a run computes on."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from picca_engine.compute.world import World
from picca_engine.contract.errors import InputError
from picca_engine.contract.gpus import visible_gpus
from picca_engine.contract.settings import TrainSettings


@dataclass(frozen=True)
class Placement:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    bf16: bool = False
    world: World = field(default_factory=World)

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext()

    def put(self, values: Tensor | np.ndarray) -> Tensor:
        """Copy to the device without waiting for it."""
        tensor = torch.as_tensor(values)
        if not self.on_cuda or tensor.is_cuda:
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def describe(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.on_cuda else self.device.type
        count = f"{self.world.size} × " if self.world.size > 1 else ""
        return f"{count}{name}, {'bf16' if self.bf16 else 'fp32'}"


def place(settings: TrainSettings, world: World | None = None) -> Placement:
    world = world or World()
    device = _choose_device(settings.device, world)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return Placement(
        device, settings.precision == "bf16" or (settings.precision == "auto" and has_bf16), world
    )


def _choose_device(wanted: str, world: World) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "auto":
        wanted = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    if wanted == "cuda":
        wanted = f"cuda:{os.environ.get('LOCAL_RANK', 0) if world.size > 1 else _freest_gpu()}"
    device = torch.device(wanted)
    if device.type == "cuda" and device.index >= gpus:
        raise InputError(f"train.device is {wanted!r}, but torch sees {gpus} CUDA devices; use auto")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("train.device is 'mps', but torch sees no Apple GPU; use auto")
    return device


def _freest_gpu() -> int:
    gpus = visible_gpus()
    return max(gpus, key=lambda gpu: gpu.free_gb).index if gpus else 0
