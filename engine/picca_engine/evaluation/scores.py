"""From the embeddings of a test set to its scores, for each kind of data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.contract.summary import PER_CLASS, WITHOUT_HEAD
from picca_engine.data.tasks import Split, Task, fill
from picca_engine.evaluation.heads import Columns, Head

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
    """For the head."""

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
        return EmbeddedSet(sample, images, texts, untouched)


def are_unit_rows(embeddings: Tensor) -> bool:
    """Not so with NaN, nor with the zeros that normalising leaves of a row whose length overflowed."""
    return bool(((embeddings.norm(dim=1) - 1).abs() < 0.5).all())


IMAGES_AT_ONCE = 2048


def score_classes(
    sets: Sequence[EmbeddedSet], logit_scale: float, head: Head | None, *, joint: bool
) -> list[dict[str, float]]:
    """Top-1 accuracy among a set's own classes, or if `joint` among all sets', for the exact class."""
    found: list[dict[str, float]] = []
    offset, tasks = 0, [one.set.task for one in sets]
    for scored, task in zip(sets, tasks, strict=True):
        columns: Columns = ()
        if scored.images is None:
            found.append({})
        elif joint:
            columns = (
                [own for one in tasks for own in head.columns_of(one.name, len(one.classes))] if head else ()
            )
            found.append(_top1(scored, sets, offset, logit_scale, head, columns))
        else:
            # As a user is served who gives the task's classes as the labels.
            columns = head.columns_for(task.classes) if head else ()
            found.append(_top1(scored, [scored], 0, logit_scale, head, columns))
        offset += len(task.classes)
    return found


def _top1(
    scored: EmbeddedSet,
    candidates: Sequence[EmbeddedSet],
    offset: int,
    logit_scale: float,
    head: Head | None,
    columns: Columns,
) -> dict[str, float]:
    """`scored`'s classes begin at `offset` among the candidates'. Of equal prompts the first wins."""
    assert scored.images is not None
    vectors = torch.cat([found.texts for found in candidates if found.texts is not None])
    first: dict[tuple[str, ...], int] = {}
    prompts = [prompts for found in candidates for prompts in found.set.class_prompts]
    # Copying the column makes the tie exact: equal texts embedded apart can differ in their last bits.
    tied = torch.tensor([first.setdefault(own, place) for place, own in enumerate(prompts)]).to(
        vectors.device
    )
    labels = torch.tensor(scored.set.split.labels).to(vectors.device) + offset
    plain, blended = [], []
    for start in range(0, len(labels), IMAGES_AT_ONCE):
        rows = slice(start, start + IMAGES_AT_ONCE)
        cosines = (scored.images[rows] @ vectors.T)[:, tied]
        plain.append(cosines.argmax(dim=1))
        if head is not None and scored.untouched_images is not None:
            scores = head.blend(logit_scale * cosines, scored.untouched_images[rows], columns)
            blended.append(scores.argmax(dim=1))
    hits = torch.cat(blended or plain) == labels
    found = {MAIN: percent(hits), PER_CLASS: _mean_per_class(hits, labels)}
    return found | {WITHOUT_HEAD: percent(torch.cat(plain) == labels)} if blended else found


def _mean_per_class(hits: Tensor, labels: Tensor) -> float:
    """Over the classes that have scored images, so that a large class hides no small one."""
    own = labels.cpu().numpy()
    counts, right = np.bincount(own), np.bincount(own, hits.cpu().numpy())
    return 100 * float(np.mean(right[counts > 0] / counts[counts > 0]))


def percent(hits: Tensor) -> float:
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
        own = (query_of >= start) & (query_of < start + len(scores))
        right = torch.zeros_like(scores, dtype=torch.bool)
        right[query_of[own] - start, item_of[own]] = True
        best = scores.masked_fill(~right, -torch.inf).amax(dim=1, keepdim=True)
        # Not `>=`: a NaN must count against the model.
        ranks.append(((~(scores < best) & ~right) * copies).sum(dim=1))
    return torch.cat(ranks)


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
