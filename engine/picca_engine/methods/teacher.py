"""A fixed model whose embeddings a method compares with its own, and the loss that distils them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Self

from torch import Tensor
from torch.nn import functional

from picca_engine.feeding.batch import Batch
from picca_engine.feeding.feed import Feed
from picca_engine.models.encoder import Texts


class Teacher:
    """Lives for one task. Where steps reuse their images, it embeds each of them once."""

    def __init__(self, feed: Feed, in_place: Callable[[], AbstractContextManager[None]]) -> None:
        self.model, self.in_place = feed.model, in_place
        with in_place():
            self._images = feed.embed_held_images()

    @classmethod
    def untouched(cls, feed: Feed) -> Self:
        return cls(feed, feed.model.adapters.off)

    @classmethod
    def as_of(cls, feed: Feed, snapshot: Mapping[str, Tensor]) -> Self:
        return cls(feed, lambda: feed.model.adapters.as_of(snapshot))

    def images(self, batch: Batch) -> Tensor:
        if self._images is not None:
            return self._images[self.model.placement.put(batch.indices)]
        with self.in_place():
            return batch.embed_images()

    def texts(self, texts: Texts) -> Tensor:
        with self.in_place():
            return self.model.embed_texts(texts, shared=True)


def distillation(teacher: Tensor, student: Tensor, temperature: float) -> Tensor:
    """D(P, Q) + D(Pᵀ, Qᵀ) of two (images, texts) logit matrices."""
    forth, back = (
        functional.cross_entropy(ours / temperature, (theirs / temperature).softmax(dim=1))
        for theirs, ours in ((teacher, student), (teacher.T, student.T))
    )
    return temperature**2 * (forth + back)
