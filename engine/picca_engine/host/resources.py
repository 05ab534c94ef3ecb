"""The GPUs and cores that this process may use. NVML is asked, so no CUDA context is made."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import joblib
import pynvml

GB = 1e9
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Gpu:
    index: int
    """The N of `cuda:N`, which counts visible devices only."""
    name: str
    memory_gb: float | None
    memory_total_gb: float | None
    percent: float | None
    watts: float | None
    capability: tuple[int, int] | None = None

    @property
    def free_gb(self) -> float:
        return (self.memory_total_gb or 0.0) - (self.memory_gb or 0.0)


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs in CUDA's order under the engine's CUDA_DEVICE_ORDER, and none without a driver."""
    return _ask(lambda: [_describe(index, *handles) for index, handles in enumerate(_visible())]) or []


def driver_version() -> str | None:
    return _ask(pynvml.nvmlSystemGetDriverVersion)


def driver_cuda() -> tuple[int, int] | None:
    """Returns the newest CUDA version that the driver supports."""
    number = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
    return None if number is None else (number // 1000, number % 1000 // 10)


def _visible() -> Iterator[tuple[Any, Any]]:
    """Yields (card, the card or its MIG slice). CUDA reads its variable up to the first unknown entry."""
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    named = [(pynvml.nvmlDeviceGetUUID(device), card, device) for card in cards for device in _devices(card)]
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards))))).split(","):
        entry = entry.strip()
        if entry.isdecimal():
            matches = [(card, card) for card in cards[int(entry) :][:1]]
        else:
            matches = [(card, device) for uuid, card, device in named if entry[4:] and uuid.startswith(entry)]
        if len(matches) != 1:
            return
        card, device = matches[0]
        # Given a card that is cut into slices, CUDA takes the first.
        yield card, _devices(card)[:2][-1] if device is card else device


def _devices(card: Any) -> list[Any]:
    """Returns the card, then its MIG slices."""
    indices = range(_if_supported(lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(card)) or 0)
    devices = [card]
    for index in indices:
        with suppress(pynvml.NVMLError):
            devices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return devices


def _describe(index: int, card: Any, device: Any) -> Gpu:
    memory = _if_supported(lambda: pynvml.nvmlDeviceGetMemoryInfo(device))
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(device),
        memory_gb=memory and memory.used / GB,
        memory_total_gb=memory and memory.total / GB,
        percent=_if_supported(lambda: pynvml.nvmlDeviceGetUtilizationRates(device).gpu),
        watts=_if_supported(lambda: pynvml.nvmlDeviceGetPowerUsage(device) / 1000),
        capability=_if_supported(lambda: tuple(pynvml.nvmlDeviceGetCudaComputeCapability(card))),
    )


def _ask(question: Callable[[], Answer]) -> Answer | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        return _if_supported(question)
    finally:
        pynvml.nvmlShutdown()


def _if_supported(read: Callable[[], Answer]) -> Answer | None:
    try:
        return read()
    except pynvml.NVMLError:
        return None


def usable_cores() -> int:
    """Returns the usable cores, of which Slurm, taskset or a container's quota may leave only some."""
    return int(joblib.cpu_count())
