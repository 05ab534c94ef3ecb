"""A `Feed` and a `Batch` for data that the caller's loop loads. They hold only what `picca` asks for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.feed import Embedded, Feed
from picca_engine.batches.texts import Phrases
from picca_engine.methods.base import Context
from picca_engine.models.encoder import DualEncoder, Texts


class OwnFeed(Feed):
    def __init__(self, context: Context, index: int, names: Sequence[str], template: str | None) -> None:
        self.model, self.reader, self.profile = context.model, context.reader, context.profile
        self.index, self.phrases = index, Phrases(context.model, names, template)
        self._room: int = dict(context.profile.method)["guard_images"]
        self._sample: list[Tensor] = []
        self._seen = 0

    def notice(self, images: Tensor, step: int) -> None:
        """Keep an even sample of the task's images (reservoir sampling), for the guard at its end."""
        places = self.rng("sample", step).integers(self._seen + 1 + np.arange(len(images)))
        for image, place in zip(images, places, strict=True):
            if len(self._sample) < self._room:
                self._sample.append(image.clone())
            elif place < self._room:
                self._sample[place] = image.clone()
        self._seen += len(images)

    def embed_held_images(self) -> None:
        return None

    def some_images(self, most: int, what: str) -> Iterator[Tensor]:
        sample, chunk = self._sample[:most], self.reader.chunk
        return (torch.stack(sample[start : start + chunk]) for start in range(0, len(sample), chunk))


@dataclass(frozen=True)
class OwnBatch:
    """Its images are embedded already, and its texts and its task loss are the caller's business."""

    model: DualEncoder
    step: int
    rng: np.random.Generator
    images: Tensor
    embeddings: Tensor

    def __len__(self) -> int:
        return len(self.images)

    def embed(self, *extra: Texts) -> Embedded:
        texts = self.model.embed_texts(Texts.join(extra)).split([len(part) for part in extra])
        return Embedded(self.embeddings, self.embeddings[:0], list(texts))

    def embed_images(self) -> Tensor:
        return self.model.embed_images(self.images)

    def task_loss(self, embedded: Embedded) -> Tensor:
        return self.embeddings.new_zeros(())
