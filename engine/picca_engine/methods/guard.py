"""The guard: a layer's update may not change its answer to the inputs that earlier tasks gave it.

Each layer keeps a low-rank root of C, the sum of its inputs' second moments, so its size is the same
however many tasks there were.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.compute.placement import without_autocast
from picca_engine.feeding.texts import TextBank
from picca_engine.geometry.moments import SecondMoment
from picca_engine.geometry.updates import squared_change
from picca_engine.models.adapters import Adapters
from picca_engine.models.encoder import DualEncoder

SAME_INPUT = re.compile(r"\.([qkv]_proj|query|key|value)$")
TEXTS_AT_ONCE = 256


def input_name(layer: str) -> str:
    """q, k and v read the same input, so they share a root."""
    return SAME_INPUT.sub(".qkv", layer)


@contextmanager
def recording(adapters: Adapters) -> Iterator[dict[str, SecondMoment]]:
    """Collects the inputs of every adapted layer, with each token or patch a row."""
    moments: dict[str, SecondMoment] = defaultdict(SecondMoment)

    def record(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        rows, base = inputs[0], layer.base_layer
        if isinstance(base, nn.Conv2d):
            rows = functional.unfold(rows, base.kernel_size, base.dilation, base.padding, base.stride).mT  # type: ignore[arg-type]
        with without_autocast(rows.device):
            moments[name].add(rows.flatten(end_dim=-2))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in {input_name(name): layer for name, layer in adapters.layers.items()}.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        yield moments


def show_texts(model: DualEncoder, bank: TextBank, indices: np.ndarray) -> None:
    """Pass texts through the model, those of one length together, so that no padding is recorded."""
    for part in np.split(indices, range(TEXTS_AT_ONCE, len(indices), TEXTS_AT_ONCE)):
        texts = bank.take(part)
        for length in np.unique(texts.lengths):
            model.embed_texts(texts.rows(np.flatnonzero(texts.lengths == length)))


def widened(
    roots: Mapping[str, Tensor], moments: Mapping[str, SecondMoment], rank: int, seed: int
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {name: moment.root(rank, roots.get(name), generator) for name, moment in moments.items()}


class _Group(NamedTuple):
    """Layers of one shape, so that a step takes a few large products and not hundreds of small ones."""

    layers: list[str]
    roots: Tensor
    """(inputs, in, rank); each serves as many consecutive layers."""
    energy: Tensor
    """‖W C^½‖² of each layer."""


class Guard:
    """The penalty for one task."""

    def __init__(
        self, adapters: Adapters, roots: Mapping[str, Tensor], previous: Mapping[str, Tensor]
    ) -> None:
        self.adapters = adapters
        readers: dict[str, list[str]] = defaultdict(list)
        for layer in adapters.layers:
            if input_name(layer) in roots:
                readers[input_name(layer)].append(layer)
        alike: dict[object, list[str]] = defaultdict(list)
        for name, layers in readers.items():
            alike[roots[name].shape, *(self._weight(layer).shape for layer in layers)].append(name)
        self._groups = [
            self._group({name: readers[name] for name in names}, roots) for names in alike.values()
        ]
        self._previous = [
            _through_roots(group, *adapters.stacked_factors(group.layers, previous)) for group in self._groups
        ]

    def penalty(self) -> Tensor | None:
        """The mean over all adapted layers of ‖(ΔW − ΔW_prev) C^½‖² / ‖W C^½‖². None while C is empty."""
        changes = []
        for group, previous in zip(self._groups, self._previous, strict=True):
            now = self.adapters.stacked([self.adapters.layers[name] for name in group.layers])
            changes.append(squared_change(_through_roots(group, *now), previous) / group.energy)
        return torch.cat(changes).sum() / len(self.adapters.layers) if changes else None

    def _weight(self, layer: str) -> Tensor:
        return self.adapters.layers[layer].base_layer.weight.detach().flatten(1)

    def _group(self, readers: Mapping[str, list[str]], roots: Mapping[str, Tensor]) -> _Group:
        layers = [layer for sharing in readers.values() for layer in sharing]
        energy = [(self._weight(layer) @ roots[input_name(layer)]).square().sum() for layer in layers]
        return _Group(layers, torch.stack([roots[name] for name in readers]), torch.stack(energy) + 1e-12)


def _through_roots(group: _Group, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """(up, down C^½) of each layer."""
    through = down.reshape(len(group.roots), -1, down.shape[-1]) @ group.roots
    return up, through.reshape(*down.shape[:2], -1)
