"""Recall by torchmetrics, which shares no code with ours."""

import torch
from torchmetrics.functional.retrieval import retrieval_hit_rate


def recalls(images, texts, captions, queries):
    """`texts` has a row for each caption in turn. The first `queries` images and their captions ask."""
    owners = torch.tensor([image for image, own in enumerate(captions) for _ in own])
    # Shifted, as torchmetrics takes a score below zero for "not retrieved".
    scores, right = 2 + images.double() @ texts.double().T, torch.arange(len(images))[:, None] == owners
    asking = owners < queries
    ways = {"i2t": (scores[:queries], right[:queries]), "t2i": (scores.T[asking], right.T[asking])}
    return {
        f"{way}_r{k}": 100
        * torch.stack([retrieval_hit_rate(*row, top_k=k) for row in zip(*own, strict=True)]).mean().item()
        for way, own in ways.items()
        for k in (1, 5, 10)
    }
