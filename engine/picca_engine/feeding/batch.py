"""One step's data, as a method sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from picca_engine.data.tasks import Kind
from picca_engine.feeding.objective import task_loss
from picca_engine.models.encoder import DualEncoder, Texts


class Embedded(NamedTuple):
    """Unit-length fp32 embeddings of the whole batch, over all ranks."""

    images: Tensor
    texts: Tensor
    extra: list[Tensor]


@dataclass(frozen=True)
class Batch:
    model: DualEncoder
    kind: Kind
    step: int
    """Within the task, from 0."""
    rng: np.random.Generator
    """Depends only on the seed, the task and the step. Draw from it, and resuming stays exact."""
    images: Tensor
    """This rank's share, after the frozen stage."""
    texts: Texts
    """Class prompts or distinct captions; for concepts, each image's false caption follows."""
    matches: Tensor
    """For each image, its row of `texts`."""
    phrases: np.ndarray
    """For each image, the index of its class or caption in the task's phrases."""
    indices: np.ndarray
    """For each image, its place in the task's training split."""
    label_smoothing: float = 0.0

    def __len__(self) -> int:
        return len(self.phrases)

    def embed(self, *extra: Texts) -> Embedded:
        """Further texts join the batch's own in one pass."""
        parts = [self.texts, *extra]
        texts = self.model.embed_texts(Texts.join(parts), shared=True).split([len(part) for part in parts])
        return Embedded(self.embed_images(), texts[0], list(texts[1:]))

    def embed_images(self) -> Tensor:
        return self.model.embed_images(self.images, len(self))

    def task_loss(self, embedded: Embedded) -> Tensor:
        logits = self.model.logit_scale * embedded.images @ embedded.texts.T
        return task_loss(
            self.kind, logits, self.matches, self.label_smoothing, self.model.backbone.logit_bias
        )
