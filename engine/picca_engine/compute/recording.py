"""A function of tensors and its backward pass as two CUDA graphs, so that each is a single launch.

`torch.cuda.make_graphed_callables` would wait for the device, and fail while a loader pins memory.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from picca_engine.contract.errors import PiccaError

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], tuple[Tensor, Any]]
"""From named inputs to an output, and to further results that need no gradient."""


class Recording:
    """For inputs like `example`. A call overwrites the further results and the tape of the last one.

    Other tensors that the function reads must stay where they are.
    """

    def __init__(self, function: Function, example: Mapping[str, Tensor]) -> None:
        self._inputs = {
            name: tensor.detach().clone().requires_grad_(tensor.requires_grad)
            for name, tensor in example.items()
        }
        self._moving = [name for name, tensor in example.items() if tensor.requires_grad]
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with _side_stream(torch.cuda.current_device()):
            # Libraries set themselves up at their first call on a stream, which cannot be recorded.
            output = function(self._inputs)[0]
            self.weights = torch.ones_like(output)
            self._differentiate(output)
            # Nor can memory be given back meanwhile.
            torch.cuda.empty_cache()
            with _capture(self.forward):
                output, self._results = function(self._inputs)
            with _capture(self.backward, self.forward.pool()):
                self.gradients = self._differentiate(output)
        self.output = output.detach()

    def __call__(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Any]:
        with torch.no_grad():
            for name, own in self._inputs.items():
                own.copy_(inputs[name])
        return _Replay.apply(self, *(inputs[name] for name in self._moving)), self._results

    def _differentiate(self, output: Tensor) -> tuple[Tensor, ...]:
        moving = [self._inputs[name] for name in self._moving]
        # It may depend on frozen towers alone.
        if not output.requires_grad:
            return tuple(map(torch.zeros_like, moving))
        return torch.autograd.grad(output, moving, self.weights, materialize_grads=True)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: Recording, *moving: Tensor) -> Tensor:
        context.recording = recording
        recording.forward.replay()
        return recording.output.clone()

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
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
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # A broken capture leaves torch's generator unusable, so this process cannot go on without it.
        cause = str(error).partition("\n")[0]
        raise PiccaError(
            f"a CUDA graph could not be recorded ({cause}); set train.cuda_graphs=false"
        ) from error
