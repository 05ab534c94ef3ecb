"""A function of tensors and its backward pass as two CUDA graphs, so that each is a single launch.

`torch.cuda.make_graphed_callables` would wait for the device, and fail while a loader pins memory.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], tuple[Tensor, Any]]
"""A function from named inputs to an output, and to further results that need no gradient."""


class Recorder:
    """Keeps a task's recordings. Outside `step`, and after a failure, it only calls the functions."""

    def __init__(self) -> None:
        self.enabled = False
        self.warn: Callable[[str], None] = print
        self._kept: dict[str, tuple[object, Recording]] = {}
        self._replayed: set[str] | None = None
        self._never: tuple[str, ...] = ()

    @contextmanager
    def step(self, never: tuple[str, ...] = ()) -> Iterator[None]:
        """Replays functions within one forward and backward pass, but none whose name begins as a `never`."""
        self._replayed, self._never = set(), never
        try:
            yield
        finally:
            self._replayed = None

    def replays(self, name: str) -> bool:
        """Tells whether a call would be replayed. Only a step's first is, as a second overwrites its tape."""
        return (
            self.enabled
            and self._replayed is not None
            and name not in self._replayed
            and not name.startswith(self._never)
            and torch.is_grad_enabled()
        )

    def run(self, name: str, function: Function, inputs: Tensors, case: object = None) -> tuple[Tensor, Any]:
        """Replays or calls a function. `case` must change whenever anything else that it reads does."""
        if self._replayed is None or not self.replays(name):
            return function(inputs)
        self._replayed.add(name)
        case = case, [(key, tensor.shape, tensor.requires_grad) for key, tensor in inputs.items()]
        if name not in self._kept or self._kept[name][0] != case:
            # The old one goes first, as each holds a step's activations.
            self._kept.pop(name, None)
            try:
                self._kept[name] = case, Recording(function, inputs, self)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._give_up(str(error).partition("\n")[0])
                return function(inputs)
        return self._kept[name][1](inputs)

    def drop(self) -> None:
        self._kept.clear()

    @contextmanager
    def capture(self, pool: Any = None) -> Iterator[Any]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        device = torch.cuda.current_device()
        main, side = torch.cuda.current_stream(device), _recording_stream(device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)

    def _give_up(self, cause: str) -> None:
        self.enabled = False
        # A broken capture leaves the generators believing that it goes on. A copy of their state does not.
        for generator in torch.cuda.default_generators:
            generator.graphsafe_set_state(generator.clone_state())
        self.warn(f"a CUDA graph could not be recorded ({cause}), so training goes on without, more slowly")


class Recording:
    """The graphs for inputs like `example`. A call overwrites the last one's further results and tape."""

    def __init__(self, function: Function, example: Mapping[str, Tensor], recorder: Recorder) -> None:
        self._inputs = {
            name: tensor.detach().clone().requires_grad_(tensor.requires_grad)
            for name, tensor in example.items()
        }
        self._moving = [name for name, tensor in example.items() if tensor.requires_grad]
        with recorder.side_stream():
            # Libraries set themselves up at their first call on a stream, which cannot be recorded.
            output = function(self._inputs)[0]
            self.weights = torch.ones_like(output)
            self._differentiate(output)
            del output
            # Nor can memory be given back meanwhile.
            torch.cuda.empty_cache()
            with recorder.capture() as self.forward:
                self.output, self._results = function(self._inputs)
            with recorder.capture(self.forward.pool()) as self.backward:
                self.gradients = self._differentiate(self.output)

    def __call__(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Any]:
        with torch.no_grad():
            for name, static in self._inputs.items():
                static.copy_(inputs[name])
        return _Replay.apply(self, *(inputs[name] for name in self._moving)), self._results

    def _differentiate(self, output: Tensor) -> tuple[Tensor, ...]:
        moving = [self._inputs[name] for name in self._moving]
        # It may depend on frozen towers alone.
        if not output.requires_grad:
            return tuple(map(torch.zeros_like, moving))
        # The tape is kept, as a method may differentiate one forward pass twice.
        return torch.autograd.grad(output, moving, self.weights, retain_graph=True, materialize_grads=True)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: Recording, *moving: Tensor) -> Tensor:
        context.recording = recording
        recording.forward.replay()
        return recording.output.detach().clone()

    @staticmethod
    @once_differentiable
    def backward(context: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        recording = context.recording
        recording.weights.copy_(weights)
        recording.backward.replay()
        return None, *(gradient.clone() for gradient in recording.gradients)


@cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """Returns a device's one side stream, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
