"""The model as methods and scorers use it: unit-length fp32 embeddings of the whole batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from picca_engine.compute.placement import Placement
from picca_engine.compute.recording import Recorder
from picca_engine.contract import limits
from picca_engine.models.adapters import Adapters
from picca_engine.models.backbone import Backbone
from picca_engine.models.compiled import Compiler, Tower
from picca_engine.models.text_rows import lay_out

# A CPU gains from little padding, and from pieces that stay in its cache; a GPU, from large products.
CPU_TEXT_TOKENS, GPU_TEXT_TOKENS = 512, 65_536
CPU_IMAGES_WITHOUT_GRADIENTS = 4
# Under `micro_batch`, this many tokens of text take about the room of one image.
TOKENS_PER_IMAGE = 256
# cuDNN's attention builds a plan for each new shape, and texts come in many.
TEXT_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
        adapted_blocks: int = 0,
    ) -> None:
        """With `adapted_blocks`, the blocks below a tower's last so many join the frozen stage."""
        self.backbone = backbone.to(placement.device).eval()
        self.adapters, self.placement, self.weights_hash = adapters, placement, weights_hash
        for layer in adapters.layers.values():
            # peft would copy each bf16 input to fp32, only for autocast to copy it back.
            layer.cast_input_dtype_enabled = False
        self.micro_batch = micro_batch
        self.recorder = Recorder()
        self.compiler: Compiler | None = None
        self.warn: Callable[[str], None] = print
        self._images_without_gradients = 0
        backbone.tune(adapters, placement, self.recorder, adapted_blocks)

    def record_graphs(self) -> None:
        """From now on, within `stepping`."""
        self.recorder.enabled = self.placement.saves_launches
        self.recorder.warn = lambda message: self.warn(message)

    def compile(self, warn: Callable[[str], None]) -> None:
        graphs = self.recorder.enabled and not self.micro_batch
        self.compiler = Compiler(self.adapters, self.placement, warn, cuda_graphs=graphs)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a training step's forward and backward passes."""
        # Chunks would overwrite each other's tape, and compiled towers record themselves.
        eager = ["blocks"] if self.micro_batch or self.compiler else []
        compiling = self.compiler.step() if self.compiler else nullcontext()
        with self.adapters.sharing_stacks(), self.recorder.step(eager), compiling:
            yield

    def halve_chunk(self, images: int) -> bool:
        """After a step on that many images has run out of memory. False if no smaller chunk is left."""
        if (chunk := min(self.micro_batch or images, images) // 2) < 1:
            return False
        self.micro_batch = chunk
        self.recorder.drop()
        self.warn(f"out of memory, so steps now go in chunks of {chunk} images: slower, with the same result")
        return True

    @property
    def logit_scale(self) -> float:
        return self.backbone.logit_scale

    @property
    def features_key(self) -> list[str]:
        """Equal for models whose frozen stages give the same bits."""
        stage = self.backbone.frozen_stage
        computed = (
            [
                stage,
                self.weights_hash,
                self.placement.device.type,
                self.placement.precision,
                torch.__version__,
            ]
            if stage
            else []
        )
        return [self.backbone.resizer.key, *computed]

    @torch.no_grad()
    def prepare_images(self, pixels: Tensor) -> Tensor:
        """The frozen stage: uint8 (n, 3, H, W) -> features on the device."""
        pixels = self.placement.put(pixels)
        if not self.backbone.frozen_stage:
            return pixels
        with self.placement.autocast():
            return self._in_pieces(self.backbone.image_features, pixels)

    @torch.no_grad()
    def prepare_texts(self, texts: Sequence[str]) -> Texts:
        tokens, lengths = self.backbone.tokenize([text[: limits.TOKENISED_LENGTH] for text in texts])
        put = self.placement.put
        with self.placement.autocast():
            features = self.backbone.text_features(put(tokens[:, : lengths.max()]), put(lengths))
        return Texts(features, lengths.numpy())

    def embed_images(self, features: Tensor, total: int | None = None) -> Tensor:
        """(n, d). With `total`, `features` is this rank's share, and all ranks' rows come back."""
        embed = partial(self._run, self.backbone.embed_images)
        if torch.is_grad_enabled():
            embeddings = _joined(
                [embed(chunk) for chunk in features.split(self.micro_batch or len(features))]
            )
        else:
            embeddings = self._in_pieces(embed, features)
        return embeddings if total is None else self.placement.world.gather(embeddings, total)

    def embed_texts(self, texts: Texts, *, shared: bool = False) -> Tensor:
        """(n, d). If `shared`, every rank must call it with the same texts, and each embeds a part."""
        world = self.placement.world
        shared = shared and len(texts) >= world.size
        order = np.argsort(texts.lengths, kind="stable")
        mine = order[world.share(len(texts))] if shared else order
        tokens = (
            CPU_TEXT_TOKENS
            if self.placement.on_cpu and not self.placement.saves_launches
            else GPU_TEXT_TOKENS
        )
        if self.micro_batch and torch.is_grad_enabled():
            tokens = min(tokens, self.micro_batch * TOKENS_PER_IMAGE)
        chunk_of = (np.cumsum(texts.lengths[mine]) - 1) // tokens
        chunks = np.split(mine, np.flatnonzero(np.diff(chunk_of)) + 1)
        embeddings = _joined([self._embed_chunk(texts, rows) for rows in chunks])
        whole = world.gather(embeddings, len(texts)) if shared else embeddings
        return whole.index_select(0, self.placement.put(np.argsort(order)))

    def _embed_chunk(self, texts: Texts, rows: np.ndarray) -> Tensor:
        put, lengths = self.placement.put, texts.lengths[rows]
        if not self.backbone.takes_text_rows:
            features = texts.features[put(rows), : lengths[-1]]
            return self._run(self.backbone.embed_texts, features, put(lengths), text=True)
        layout = lay_out(lengths)
        positions = put(layout.positions)
        tokens = texts.features[put(rows[layout.texts]), positions]
        return self._run(self.backbone.embed_text_rows, tokens, positions, put(layout.ends), text=True)

    def _in_pieces(self, compute: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """For a pass without gradients, which a GPU takes whole until its memory runs out."""
        if self.placement.on_cpu and not self.placement.saves_launches:
            return _joined([compute(piece) for piece in images.split(CPU_IMAGES_WITHOUT_GRADIENTS)])
        while True:
            size = min(self._images_without_gradients or len(images), len(images))
            try:
                return _joined([compute(piece) for piece in images.split(size)])
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
            self._images_without_gradients = size // 2
            self.warn(f"out of memory, so images are now scored {size // 2} at a time, with the same result")

    def _run(self, eager: Tower, *inputs: Tensor, text: bool = False) -> Tensor:
        tower = self.compiler.choose(eager, inputs) if self.compiler else eager

        def embed() -> Tensor:
            with self.placement.autocast(), sdpa_kernel(TEXT_ATTENTION) if text else nullcontext():
                embeddings = tower(*inputs)
            return functional.normalize(embeddings.float())

        # Recomputing each chunk in the backward pass accumulates gradients in a chunk's memory,
        # while contrastive losses and the geometry still see the whole batch.
        if self.micro_batch and torch.is_grad_enabled():
            return checkpoint(embed, use_reentrant=False, preserve_rng_state=False)
        return embed()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
