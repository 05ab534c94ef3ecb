"""Timing that is fair on a GPU, whose calls return early, and on a CPU that other programs share."""

import statistics
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from picca_engine.devices.placement import Placement
from picca_engine.errors import Progress


class Clock:
    def __init__(self, placement: Placement, *, has_workers: bool = False) -> None:
        self.placement = placement
        # With one thread, the process's own time is the wall time that an idle machine would show.
        alone = placement.on_cpu and torch.get_num_threads() == 1 and not has_workers
        self.name = "CUDA events" if placement.on_cuda else "process CPU time" if alone else "wall time"
        self._seconds = time.process_time if alone else time.perf_counter

    def mark(self) -> Any:
        if self.placement.on_cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event
        self.placement.wait()
        return self._seconds()

    def between(self, start: Any, end: Any) -> float:
        """Returns the milliseconds between two marks."""
        if self.placement.on_cuda:
            end.synchronize()
            return float(start.elapsed_time(end))
        return float(1000 * (end - start))

    def time(self, work: Callable[[], object]) -> float:
        self.placement.wait()
        start = self.mark()
        work()
        return self.between(start, self.mark())


class Spans:
    """Adds up the time spent in methods of live objects. Nothing is read until the totals are."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._marks: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    @contextmanager
    def timing(self, name: str, owner: object, method: str) -> Iterator[None]:
        original = getattr(owner, method)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = self.clock.mark()
            result = original(*arguments, **keywords)
            self._marks[name].append((start, self.clock.mark()))
            return result

        setattr(owner, method, timed)
        try:
            yield
        finally:
            delattr(owner, method)

    def total(self, name: str) -> float:
        return sum(self.clock.between(*marks) for marks in self._marks[name])


Rounds = dict[str, list[float]]


def alternate(
    contenders: Mapping[str, Callable[[], float]], rounds: int, what: str, progress: Progress
) -> Rounds:
    """Returns each contender's milliseconds in each round. The order turns, so none always goes first."""
    names = list(contenders)
    times = defaultdict(list)
    for number in range(rounds):
        progress(what, number, rounds)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            times[name].append(contenders[name]())
    return dict(times)


def ratio(these: list[float], those: list[float]) -> float:
    """Returns the median ratio over the rounds, so that each time is set against one taken beside it."""
    return statistics.median(this / that for this, that in zip(these, those, strict=True))


PEAK_TRIES = 5


def flop_counter() -> FlopCounterMode:
    """Returns torch's counter, told that the CPU's attention costs what the GPU's does."""
    aten = torch.ops.aten

    def like(operation: Any) -> Any:
        return flop_registry[operation].__wrapped__

    attention = {
        aten._scaled_dot_product_flash_attention_for_cpu: like(aten._scaled_dot_product_flash_attention),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: like(
            aten._scaled_dot_product_flash_attention_backward
        ),
    }
    return FlopCounterMode(display=False, custom_mapping=attention)


class MemoryMeter(TorchDispatchMode):
    """Measures `peak`, the most bytes that the tensors made under it held at once, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0

    def restart(self) -> None:
        self.peak = self._live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        given = _storages([*args, *kwargs.values()])
        for key, storage in _storages(result).items():
            if key not in given:
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._live)
        return result

    def _free(self, size: int) -> None:
        self._live -= size


def _storages(values: Any) -> dict[int, Any]:
    if isinstance(values, list | tuple):
        return {key: storage for value in values for key, storage in _storages(value).items()}
    return {id(storage := values.untyped_storage()): storage} if isinstance(values, Tensor) else {}


def matmul_peak(clock: Clock) -> float:
    """Returns the FLOP/s of the best of a few large square products, in the towers' precision."""
    placement = clock.placement
    side = 1024 if placement.on_cpu else 8192 if placement.on_cuda else 4096
    square = torch.randn(side, side, device=placement.device).to(placement.dtype)
    best = min(clock.time(lambda: [square @ square for _ in range(4)]) for _ in range(PEAK_TRIES))
    return 4 * 2 * side**3 / (best / 1000)
