"""The model as methods and scorers use it: unit-length fp32 embeddings of the whole batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from picca_engine.compute.placement import Placement
from picca_engine.models.adapters import Adapters
from picca_engine.models.backbone import Backbone
from picca_engine.models.compiled import Compiler, Tower

# A CPU gains more from little padding than from large products; a GPU, the other way round.
TEXTS_AT_ONCE = {"cpu": 32}
MOST_TEXTS_AT_ONCE = 1024


@dataclass(frozen=True)
class Texts:
    """Texts that have passed the frozen stage: (n, L, ...) on the device, zero past each length."""

    features: Tensor
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def rows(self, indices: np.ndarray) -> Self:
        return type(self)(self.features[indices], self.lengths[indices])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        longest = max(part.features.shape[1] for part in parts)
        padded = [
            functional.pad(
                part.features, (0, 0) * (part.features.ndim - 2) + (0, longest - part.features.shape[1])
            )
            for part in parts
        ]
        return cls(torch.cat(padded), np.concatenate([part.lengths for part in parts]))


class DualEncoder:
    dim: int
    image_bytes: int
    """Of one image after the frozen stage."""

    def __init__(
        self,
        backbone: Backbone,
        adapters: Adapters,
        placement: Placement,
        weights_hash: str,
        micro_batch: int = 0,
    ) -> None:
        self.backbone = backbone.to(placement.device).eval()
        self.adapters = adapters
        for layer in adapters.layers.values():
            # peft would copy each bf16 input to fp32, only for autocast to copy it back.
            layer.cast_input_dtype_enabled = False
        if placement.on_cuda and placement.precision != "fp32":
            backbone.use_large_kernels()
        self.placement = placement
        self.weights_hash = weights_hash
        self.micro_batch = micro_batch
        self.image_tower: Tower = backbone.embed_images
        self.text_tower: Tower = backbone.embed_texts
        self.compiler: Compiler | None = None
        self.records = False

    def record_graphs(self) -> None:
        """From now on. Only for a loop that follows each forward pass with its backward pass."""
        self.records = self.placement.on_cuda

    def compile(self, warn: Callable[[str], None]) -> None:
        self.compiler = Compiler(self.adapters, self.placement, warn, cuda_graphs=self.records_towers)

    @property
    def records_towers(self) -> bool:
        """Chunks would overwrite each other's tape."""
        return self.records and not self.micro_batch

    def stepping(self) -> AbstractContextManager[None]:
        """Around a training step's forward and backward passes."""
        if self.compiler:
            return self.compiler.step()
        return self.backbone.recorded_step() if self.records_towers else nullcontext()

    @property
    def logit_scale(self) -> float:
        return self.backbone.logit_scale

    @property
    def features_key(self) -> list[str]:
        """Equal for models whose frozen stages give the same bits."""
        stage = self.backbone.frozen_stage
        computed = [stage, self.weights_hash, self.placement.device.type, torch.__version__] if stage else []
        return [self.backbone.resizer.key, *computed]

    @torch.no_grad()
    def prepare_images(self, pixels: Tensor) -> Tensor:
        """The frozen stage: uint8 (n, 3, H, W) -> features on the device."""
        return self.backbone.image_features(self.placement.put(pixels))

    @torch.no_grad()
    def prepare_texts(self, texts: Sequence[str]) -> Texts:
        tokens, lengths = self.backbone.tokenize(texts)
        put = self.placement.put
        return Texts(
            self.backbone.text_features(put(tokens[:, : lengths.max()]), put(lengths)), lengths.numpy()
        )

    def embed_images(self, features: Tensor, total: int | None = None) -> Tensor:
        """(n, d). With `total`, `features` is this rank's share, and all ranks' rows come back."""
        chunks = features.split(self.micro_batch or len(features))
        embeddings = torch.cat([self._run(self.image_tower, chunk) for chunk in chunks])
        return embeddings if total is None else self.placement.world.gather(embeddings, total)

    def embed_texts(self, texts: Texts, *, shared: bool = False) -> Tensor:
        """(n, d). If `shared`, every rank must call it with the same texts, and each embeds a part."""
        world, put = self.placement.world, self.placement.put
        shared = shared and len(texts) >= world.size
        order = np.argsort(texts.lengths, kind="stable")
        mine = order[world.share(len(texts))] if shared else order
        at_once = self.micro_batch or TEXTS_AT_ONCE.get(self.placement.device.type, MOST_TEXTS_AT_ONCE)
        embeddings = torch.cat(
            [
                self._run(
                    self.text_tower,
                    texts.features[put(rows), : texts.lengths[rows[-1]]],
                    put(texts.lengths[rows]),
                )
                for rows in np.array_split(mine, -(-len(mine) // at_once))
            ]
        )
        return (world.gather(embeddings, len(texts)) if shared else embeddings)[put(np.argsort(order))]

    def _run(self, eager: Tower, *inputs: Tensor) -> Tensor:
        tower = self.compiler.choose(eager, inputs) if self.compiler else eager

        def embed() -> Tensor:
            with self.placement.autocast():
                embeddings = tower(*inputs)
            return functional.normalize(embeddings.float())

        # Recomputing each chunk in the backward pass accumulates gradients in a chunk's memory,
        # while contrastive losses and the geometry still see the whole batch.
        if self.micro_batch and torch.is_grad_enabled():
            return checkpoint(embed, use_reentrant=False, preserve_rng_state=False)
        return embed()
