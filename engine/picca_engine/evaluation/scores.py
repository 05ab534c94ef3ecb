"""From the embeddings of a test set to its scores. Those of classes are in `answers.py`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.contract.events import IndexRecall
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


class EmbeddedSet(NamedTuple):
    """`images` is None where a set is not scored, though its classes may still compete."""

    set: TestSet
    images: Tensor | None
    texts: Tensor | None
    untouched_images: Tensor | None = None
    """What the head has seen of them."""
    untouched_texts: Tensor | None = None
    """Its classes' vectors, for a head that `reads_hidden_states`."""

    @property
    def is_finite(self) -> bool:
        return all(are_unit_rows(found) for found in (self.images, self.texts) if found is not None)

    def sample(self, sample: TestSet, rows: np.ndarray) -> "EmbeddedSet":
        """What embedding `set.sample(rows)` would give."""
        texts = self.texts
        if texts is not None and self.set.task.kind != "classes":
            texts = texts[[self.set.text_rows[text] for text in sample.texts]]
        images, untouched = (
            None if found is None else found[rows] for found in (self.images, self.untouched_images)
        )
        return EmbeddedSet(sample, images, texts, untouched, self.untouched_texts)


def are_unit_rows(embeddings: Tensor) -> bool:
    """Not so with NaN, nor with the zeros that normalising leaves of a row whose length overflowed."""
    return bool(((embeddings.norm(dim=1) - 1).abs() < 0.5).all())


def percent(hits: Tensor | np.ndarray) -> float:
    return 100 * int(hits.sum()) / len(hits)


RANKS = (1, 5, 10)
QUERIES_AT_ONCE = 512


def score_retrieval(tasks: Sequence[EmbeddedSet], *, pooled: bool) -> list[dict[str, float]]:
    """Recall@1, 5 and 10 both ways. Every caption of an image counts, and so does an identical caption."""
    scored = [task for task in tasks if task.images is not None]
    recalls = iter(_recalls(scored) if pooled and scored else [_recalls([task])[0] for task in scored])
    return [{} if task.images is None else next(recalls) for task in tasks]


def _recalls(gallery: Sequence[EmbeddedSet]) -> list[dict[str, float]]:
    """Each set's queries against the images and captions of them all."""
    images = torch.cat([found.images for found in gallery if found.images is not None])
    texts = torch.cat([found.texts for found in gallery if found.texts is not None])
    places: dict[str, int] = {}
    for place, text in enumerate(text for found in gallery for text in found.set.texts):
        places.setdefault(text, place)
    texts, row_of = texts[list(places.values())], {text: row for row, text in enumerate(places)}
    captions = [own for found in gallery for own in found.set.split.captions]
    pairs = torch.tensor([(image, row_of[text]) for image, own in enumerate(captions) for text in own])
    image_of, text_of = pairs.to(images.device).T
    # Each copy of a caption takes a place in the ranking, as in other implementations.
    copies = torch.bincount(text_of, minlength=len(texts))
    image_ranks = _ranks(images, texts, image_of, text_of, copies)
    text_ranks = _ranks(texts, images, text_of, image_of, torch.ones_like(image_ranks))[text_of]

    sets = [found.set.split.captions for found in gallery]
    by_set = zip(
        image_ranks.split([len(own) for own in sets]),
        text_ranks.split([sum(map(len, own)) for own in sets]),
        strict=True,
    )
    found = [
        {f"{way}_r{k}": percent(ranks < k) for way, ranks in (("i2t", forth), ("t2i", back)) for k in RANKS}
        for forth, back in by_set
    ]
    return [{MAIN: recalls.pop("i2t_r1"), **recalls} for recalls in found]


def _ranks(queries: Tensor, items: Tensor, query_of: Tensor, item_of: Tensor, copies: Tensor) -> Tensor:
    """For each query, how many wrong items score at least as high as its best right one."""
    ranks = []
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        scores = queries[start : start + QUERIES_AT_ONCE] @ items.T
        right = _marked(scores, start, query_of, item_of)
        best = scores.masked_fill(~right, -torch.inf).amax(dim=1, keepdim=True)
        # Not `>=`: a NaN must count against the model.
        ranks.append(((~(scores < best) & ~right) * copies).sum(dim=1))
    return torch.cat(ranks)


def _marked(scores: Tensor, start: int, query_of: Tensor, item_of: Tensor) -> Tensor:
    """Which items are right for the queries from `start` on."""
    own = (query_of >= start) & (query_of < start + len(scores))
    right = torch.zeros_like(scores, dtype=torch.bool)
    right[query_of[own] - start, item_of[own]] = True
    return right


def index_recall(old: EmbeddedSet, new: EmbeddedSet) -> IndexRecall | None:
    """Whether a vector index of a set's images still serves. None unless it has several texts to ask."""
    found = new.set
    if old.images is None or old.texts is None or new.images is None or new.texts is None:
        return None
    if found.task.kind == "concepts" or len(set(found.own_texts())) < 2:
        return None
    pairs = list(enumerate(found.split.labels)) or [
        (image, found.text_rows[text]) for image, own in enumerate(found.split.captions) for text in set(own)
    ]
    device = new.images.device
    image_of, text_of = torch.tensor(pairs).to(device).T
    old_images, old_texts = old.images.to(device), old.texts.to(device)
    return IndexRecall(
        old_on_old=_own_images_first(old_texts, old_images, text_of, image_of),
        new_on_old=_own_images_first(new.texts, old_images, text_of, image_of),
        new_on_new=_own_images_first(new.texts, new.images, text_of, image_of),
    )


def _own_images_first(texts: Tensor, images: Tensor, text_of: Tensor, image_of: Tensor) -> float:
    """R-precision, as a mean over the texts. With one image to a text it is recall@1. A tie is wrong."""
    shares = []
    for start in range(0, len(texts), QUERIES_AT_ONCE):
        scores = texts[start : start + QUERIES_AT_ONCE] @ images.T
        right = _marked(scores, start, text_of, image_of)
        counts = right.sum(dim=1, keepdim=True)
        best = scores.topk(min(int(counts.max()) + 1, len(images))).values
        first_left_out = functional.pad(best, (0, 1), value=-torch.inf).gather(1, counts)
        found = (right & (scores > first_left_out)).sum(dim=1, keepdim=True)
        shares.append((found / counts)[counts > 0])
    return 100 * float(torch.cat(shares).cpu().double().mean())


def score_concepts(tasks: Sequence[EmbeddedSet]) -> list[dict[str, float]]:
    """Right only if the true caption scores above the false one. A tie is wrong."""
    return [_accuracy(task) for task in tasks]


def _accuracy(task: EmbeddedSet) -> dict[str, float]:
    if task.images is None or task.texts is None:
        return {}
    true, false = (
        (task.images * task.texts[[task.set.text_rows[pair[side]] for pair in task.set.split.captions]]).sum(
            dim=1
        )
        for side in (0, 1)
    )
    return {MAIN: percent(true > false)}
