"""The NVIDIA GPUs that this process may use, as NVML sees them. Needs no CUDA context."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

GB = 1e9


@dataclass(frozen=True)
class Gpu:
    index: int
    """The N of `cuda:N`, which counts visible devices only."""
    name: str
    memory_gb: float | None
    memory_total_gb: float | None
    percent: float | None
    watts: float | None

    @property
    def free_gb(self) -> float:
        return (self.memory_total_gb or 0.0) - (self.memory_gb or 0.0)


def visible_gpus() -> list[Gpu]:
    """In CUDA's order, given CUDA_DEVICE_ORDER=PCI_BUS_ID, which the engine sets. Empty without a driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
        chosen = visible_positions(uuids, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return [_describe(index, handles[position]) for index, position in enumerate(chosen)]
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def visible_positions(uuids: list[str], variable: str | None) -> list[int]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: numbers or UUID prefixes, up to the first bad entry."""
    if variable is None:
        return list(range(len(uuids)))
    positions = []
    for entry in map(str.strip, variable.split(",")):
        matches = [
            position
            for position, uuid in enumerate(uuids)
            if entry == str(position) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        positions += matches
    return positions


def _describe(index: int, handle: Any) -> Gpu:
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        memory_gb=_if_supported(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used / GB),
        memory_total_gb=_if_supported(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total / GB),
        percent=_if_supported(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        watts=_if_supported(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
    )


def _if_supported(read: Callable[[], float]) -> float | None:
    try:
        return read()
    except pynvml.NVMLError:
        return None
