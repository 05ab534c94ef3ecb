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

SPARE_SHARE = 0.05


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

    def home_for(self, size: int) -> torch.device:
        """Where to keep this many bytes of input. A GPU that can spare them saves each step a copy."""
        spare = (
            self.on_cuda and size <= SPARE_SHARE * torch.cuda.get_device_properties(self.device).total_memory
        )
        return self.device if spare else torch.device("cpu")

    def wait(self) -> None:
        """Until the device has done all that it was asked."""
        if self.device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(self.device)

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
    # So that NVML and CUDA number the GPUs alike.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    has_mps, shared = torch.backends.mps.is_available(), world.size > 1
    if wanted == "auto":
        wanted = "cuda" if gpus else "mps" if has_mps and not shared else "cpu"
    if shared and wanted not in ("cpu", "cuda"):
        raise InputError(f"train.device is {wanted!r}, which {world.size} ranks cannot share; use auto")
    kind, _, number = wanted.partition(":")
    if kind == "mps" and not has_mps:
        raise InputError("train.device is 'mps', but torch sees no Apple GPU; use auto")
    if kind != "cuda":
        return torch.device(kind)
    if int(number or 0) >= gpus:
        raise InputError(f"train.device is {wanted!r}, but torch sees {gpus} CUDA devices; use auto")
    if world.local_size > gpus:
        raise InputError(
            f"{world.local_size} ranks run on this host, but torch sees {gpus} CUDA devices; "
            f"use at most {gpus} for train.devices or --nproc-per-node"
        )
    return torch.device("cuda", int(number) if number else world.local_rank if shared else _freest_gpu(gpus))


def _freest_gpu(count: int) -> int:
    # NVML may list cards that CUDA cannot use.
    gpus = visible_gpus()[:count]
    return max(gpus, key=lambda gpu: gpu.free_gb).index if gpus else 0
