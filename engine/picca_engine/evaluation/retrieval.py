"""Scores of images paired with texts: recall, pair accuracy, and what a vector index still finds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.contract.events import IndexRecall
from picca_engine.evaluation.answers import MAIN, percent
from picca_engine.evaluation.sets import EmbeddedSet

RANKS = (1, 5, 10)
QUERIES_AT_ONCE = 512


def score_pairs(sets: Sequence[EmbeddedSet], *, pooled: bool) -> dict[str, dict[str, float]]:
    """Scores the embedded sets of captions or concepts. If `pooled`, the captions share one gallery."""
    sets = [embedded for embedded in sets if embedded.images is not None]
    captions = [embedded for embedded in sets if embedded.set.task.kind == "captions"]
    scores = {each.set.name: _pair_accuracy(each) for each in sets if each.set.task.kind == "concepts"}
    for gallery in [captions] if pooled and captions else ([embedded] for embedded in captions):
        scores |= zip((embedded.set.name for embedded in gallery), _recalls(gallery), strict=True)
    return scores


def _recalls(gallery: Sequence[EmbeddedSet]) -> list[dict[str, float]]:
    """Returns each set's recall@1, 5 and 10, both ways, among the images and captions of them all.

    Every caption of an image counts, and so does an identical caption.
    """
    images = torch.cat([embedded.images for embedded in gallery if embedded.images is not None])
    texts = torch.cat([embedded.texts for embedded in gallery if embedded.texts is not None])
    first_rows: dict[str, int] = {}
    for row, text in enumerate(text for embedded in gallery for text in embedded.set.texts):
        first_rows.setdefault(text, row)
    texts = texts[list(first_rows.values())]
    row_of = {text: row for row, text in enumerate(first_rows)}
    captions = [texts for embedded in gallery for texts in embedded.set.split.captions]
    pairs = torch.tensor([(image, row_of[text]) for image, texts in enumerate(captions) for text in texts])
    image_of, text_of = pairs.to(images.device).T
    # Each copy of a caption takes a place in the ranking, as in other implementations.
    copies = torch.bincount(text_of, minlength=len(texts))
    image_ranks = _ranks(images, texts, image_of, text_of, copies)
    text_ranks = _ranks(texts, images, text_of, image_of, torch.ones_like(image_ranks))[text_of]

    splits = [embedded.set.split for embedded in gallery]
    by_set = zip(
        image_ranks.split([len(split) for split in splits]),
        text_ranks.split([sum(map(len, split.captions)) for split in splits]),
        strict=True,
    )
    scores = [
        {f"{way}_r{k}": percent(ranks < k) for way, ranks in (("i2t", forth), ("t2i", back)) for k in RANKS}
        for forth, back in by_set
    ]
    return [{MAIN: recalls.pop("i2t_r1"), **recalls} for recalls in scores]


def _ranks(queries: Tensor, items: Tensor, query_of: Tensor, item_of: Tensor, copies: Tensor) -> Tensor:
    """Counts, for each query, how many wrong items score at least as high as its best right one."""
    ranks = []
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        scores = queries[start : start + QUERIES_AT_ONCE] @ items.T
        right = _marked(scores, start, query_of, item_of)
        best = scores.masked_fill(~right, -torch.inf).amax(dim=1, keepdim=True)
        # Not `>=`: a NaN must count against the model.
        ranks.append(((~(scores < best) & ~right) * copies).sum(dim=1))
    return torch.cat(ranks)


def _marked(scores: Tensor, start: int, query_of: Tensor, item_of: Tensor) -> Tensor:
    """Marks which items are right for the queries from `start` on."""
    in_chunk = (query_of >= start) & (query_of < start + len(scores))
    right = torch.zeros_like(scores, dtype=torch.bool)
    right[query_of[in_chunk] - start, item_of[in_chunk]] = True
    return right


def index_recall(old: EmbeddedSet, new: EmbeddedSet) -> IndexRecall | None:
    """Measures whether a vector index of a set's images still serves, if it has several texts to ask."""
    test_set = new.set
    if old.images is None or old.texts is None or new.images is None or new.texts is None:
        return None
    if (
        test_set.task.kind == "concepts"
        or len(set(test_set.matches())) < 2
        or old.images.shape != new.images.shape
    ):
        return None
    pairs = list(enumerate(test_set.split.labels)) or [
        (image, test_set.text_rows[text])
        for image, captions in enumerate(test_set.split.captions)
        for text in set(captions)
    ]
    device = new.images.device
    image_of, text_of = torch.tensor(pairs).to(device).T
    old_images, old_texts = old.images.to(device), old.texts.to(device)
    return IndexRecall(
        old_on_old=_r_precision(old_texts, old_images, text_of, image_of),
        new_on_old=_r_precision(new.texts, old_images, text_of, image_of),
        new_on_new=_r_precision(new.texts, new.images, text_of, image_of),
    )


def _r_precision(texts: Tensor, images: Tensor, text_of: Tensor, image_of: Tensor) -> float:
    """Averages R-precision over the texts. With one image to a text it is recall@1. A tie is wrong."""
    shares = []
    for start in range(0, len(texts), QUERIES_AT_ONCE):
        scores = texts[start : start + QUERIES_AT_ONCE] @ images.T
        right = _marked(scores, start, text_of, image_of)
        counts = right.sum(dim=1, keepdim=True)
        best = scores.topk(min(int(counts.max()) + 1, len(images))).values
        first_left_out = functional.pad(best, (0, 1), value=-torch.inf).gather(1, counts)
        hits = (right & (scores > first_left_out)).sum(dim=1, keepdim=True)
        shares.append((hits / counts)[counts > 0])
    return 100 * float(torch.cat(shares).cpu().double().mean())


def _pair_accuracy(embedded: EmbeddedSet) -> dict[str, float]:
    """An image is right only if its true caption scores above its false one. A tie is wrong."""
    test_set, images, texts = embedded[:3]
    assert images is not None and texts is not None
    true, false = (
        (images * texts[[test_set.text_rows[pair[side]] for pair in test_set.split.captions]]).sum(dim=1)
        for side in (0, 1)
    )
    return {MAIN: percent(true > false)}
