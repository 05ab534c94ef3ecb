"""The towers through `torch.compile`, for training steps alone, and eager again if that fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from picca_engine.devices.placement import Placement
from picca_engine.models.adapters import Adapters

Tower = Callable[..., Tensor]


class Compiler:
    """Compiles towers within steps only, as compiled code skips hooks and each new shape costs minutes."""

    def __init__(
        self, adapters: Adapters, placement: Placement, warn: Callable[[str], None], *, cuda_graphs: bool
    ) -> None:
        self.placement = placement
        self.warn = warn
        self.cuda_graphs = cuda_graphs
        self.failed = False
        self._parameters = list(adapters.parameters().values())
        self._compiled: dict[Tower, Tower] = {}
        self._tried: set[object] = set()
        self._stepping = False

    @contextmanager
    def step(self) -> Iterator[None]:
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False

    def choose(self, tower: Tower, inputs: Sequence[Tensor]) -> Tower:
        """Returns the compiled tower, or the eager one outside a step or after a failure."""
        if self.failed or not self._stepping:
            return tower
        case = (tower, torch.is_grad_enabled(), *(tensor.shape for tensor in inputs))
        if case not in self._tried:
            try:
                self._try(tower, inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.failed = True
                cause = " ".join(str(error).split())[:300]
                self.warn(
                    f"torch.compile failed, so training goes on without it ({type(error).__name__}: {cause})"
                )
                return tower
            self._tried.add(case)
        return self._compiled[tower]

    def _try(self, tower: Tower, inputs: Sequence[Tensor]) -> None:
        """Compiles both passes now, as a step's backward pass would be too late to fall back."""
        if tower not in self._compiled:
            self._compiled[tower] = torch.compile(tower, mode="reduce-overhead" if self.cuda_graphs else None)
        with self.placement.autocast():
            embeddings = self._compiled[tower](*inputs)
        if embeddings.requires_grad:
            torch.autograd.grad(embeddings, self._parameters, torch.ones_like(embeddings), allow_unused=True)
