"""A function of tensors and its backward pass as two CUDA graphs, so that each is a single launch.

`torch.cuda.make_graphed_callables` would wait for the device, and fail while a loader pins memory.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], tuple[Tensors, Any]]
"""From named inputs to scalar losses, and to further results that need no gradient."""


class Recording:
    """For inputs like `example`. A call overwrites the further results and the tape of the last one."""

    def __init__(self, function: Function, example: Mapping[str, Tensor]) -> None:
        self._inputs = {
            name: tensor.detach().clone().requires_grad_(tensor.requires_grad)
            for name, tensor in example.items()
        }
        self._moving = [name for name, tensor in example.items() if tensor.requires_grad]
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with _side_stream(torch.cuda.current_device()):
            # Libraries set themselves up at their first call on a stream, which cannot be recorded.
            losses = self._evaluate(function)
            self.weights = torch.ones_like(losses)
            self._differentiate(losses)
            with _capture(self.forward):
                losses = self._evaluate(function)
            with _capture(self.backward, self.forward.pool()):
                self.gradients = self._differentiate(losses)
        self.losses = losses.detach()

    def __call__(self, inputs: Mapping[str, Tensor]) -> tuple[Tensors, Any]:
        with torch.no_grad():
            torch._foreach_copy_(list(self._inputs.values()), [inputs[name] for name in self._inputs])
        losses = _Replay.apply(self, *(inputs[name] for name in self._moving))
        return dict(zip(self._names, losses.unbind(), strict=True)), self._results

    def _evaluate(self, function: Function) -> Tensor:
        losses, self._results = function(self._inputs)
        self._names = list(losses)
        return torch.stack(list(losses.values()))

    def _differentiate(self, losses: Tensor) -> tuple[Tensor, ...]:
        moving = [self._inputs[name] for name in self._moving]
        # The losses may read frozen towers alone.
        if not losses.requires_grad:
            return tuple(map(torch.zeros_like, moving))
        return torch.autograd.grad(losses, moving, self.weights, materialize_grads=True)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: Recording, *moving: Tensor) -> Tensor:
        context.recording = recording
        recording.forward.replay()
        return recording.losses.clone()

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        recording = context.recording
        recording.weights.copy_(weights)
        recording.backward.replay()
        return None, *recording.gradients


@cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """Always the same, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _side_stream(device: int) -> Iterator[None]:
    main, side = torch.cuda.current_stream(device), _recording_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@contextmanager
def _capture(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()
