"""A task's scored images with the texts that they are compared with."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from picca_engine.data.tasks import Split, Task, fill

MAIN = "main"


@dataclass(frozen=True)
class TestSet:
    __test__ = False  # It is no test, whatever pytest makes of its name.

    task: Task
    split: Split

    @cached_property
    def class_prompts(self) -> list[tuple[str, ...]]:
        return [tuple(fill(template, name) for template in self.task.templates) for name in self.task.classes]

    @cached_property
    def texts(self) -> list[str]:
        """Every class's prompts, or the distinct captions."""
        if self.task.kind == "classes":
            return [prompt for prompts in self.class_prompts for prompt in prompts]
        return list(dict.fromkeys(caption for captions in self.split.captions for caption in captions))

    @cached_property
    def text_rows(self) -> dict[str, int]:
        return {text: row for row, text in enumerate(self.texts)}

    def pooled(self, embeddings: Tensor) -> Tensor:
        """From the embeddings of `texts` to one vector for each class or caption."""
        if self.task.kind != "classes":
            return embeddings
        return functional.normalize(embeddings.unflatten(0, (len(self.task.classes), -1)).mean(dim=1))

    def own_texts(self) -> list[int]:
        """For each image, the row of its class or first caption among the pooled vectors."""
        if self.task.kind == "classes":
            return list(self.split.labels)
        return [self.text_rows[captions[0]] for captions in self.split.captions]

    def sample(self, rows: np.ndarray) -> Self:
        return replace(self, split=self.split.take(rows.tolist()))


class Embedded(NamedTuple):
    """`images` is None where a set is not scored, though its classes may still compete."""

    set: TestSet
    images: Tensor | None
    texts: Tensor | None
    untouched_images: Tensor | None = None
    """For the head."""

    @property
    def is_finite(self) -> bool:
        return all(are_unit_rows(found) for found in (self.images, self.texts) if found is not None)

    def sample(self, sample: TestSet, rows: np.ndarray) -> "Embedded":
        """What embedding `set.sample(rows)` would give."""
        texts = self.texts
        if texts is not None and self.set.task.kind != "classes":
            texts = texts[[self.set.text_rows[text] for text in sample.texts]]
        images, untouched = (
            None if found is None else found[rows] for found in (self.images, self.untouched_images)
        )
        return Embedded(sample, images, texts, untouched)


def are_unit_rows(embeddings: Tensor) -> bool:
    """Not so with NaN, nor with the zeros that normalising leaves of a row whose length overflowed."""
    return bool(((embeddings.norm(dim=1) - 1).abs() < 0.5).all())
