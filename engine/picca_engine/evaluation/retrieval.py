"""Recall@1, 5 and 10 both ways. Every caption of an image counts, and so does an identical caption."""

from collections.abc import Sequence

import torch
from torch import Tensor

from picca_engine.evaluation.classification import percent
from picca_engine.evaluation.test_set import MAIN, Embedded

RANKS = (1, 5, 10)
QUERIES_AT_ONCE = 512


def score(tasks: Sequence[Embedded], *, pooled: bool) -> list[dict[str, float]]:
    scored = [task for task in tasks if task.images is not None]
    recalls = iter(_recalls(scored) if pooled and scored else [_recalls([task])[0] for task in scored])
    return [{} if task.images is None else next(recalls) for task in tasks]


def _recalls(gallery: Sequence[Embedded]) -> list[dict[str, float]]:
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
