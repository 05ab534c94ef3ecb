"""L_task for each kind of task. `matches[i]` is the row of `texts` that belongs to image i."""

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.data.tasks import Kind


def task_loss(kind: Kind, logits: Tensor, matches: Tensor, smoothing: float, bias: float | None) -> Tensor:
    """`logits` is (images, texts). For concepts, its last `images` columns are the false captions."""
    if kind == "concepts":
        own = logits.gather(1, matches[:, None]).squeeze(1)
        logits = torch.stack([own, logits[:, -len(logits) :].diagonal()], dim=1)
        matches = torch.zeros_like(matches)
    if bias is not None:
        return sigmoid_loss(logits + bias, matches)
    if kind == "captions":
        return contrastive_loss(logits[:, matches], same_text(matches), smoothing)
    return functional.cross_entropy(logits, matches, label_smoothing=smoothing)


def same_text(matches: Tensor) -> Tensor:
    """(n, n): whether two images have the same label, or the same caption."""
    return matches[:, None] == matches


def contrastive_loss(logits: Tensor, positives: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean of both directions' cross-entropy, shared evenly among a row's symmetric `positives`."""
    targets = positives / positives.sum(dim=1, keepdim=True)
    forth, back = (
        functional.cross_entropy(way, targets, label_smoothing=smoothing) for way in (logits, logits.T)
    )
    return (forth + back) / 2


def sigmoid_loss(logits: Tensor, matches: Tensor) -> Tensor:
    """SigLIP's: every image-text pair is a binary decision of its own."""
    is_match = matches[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return -functional.logsigmoid(torch.where(is_match, logits, -logits)).sum() / len(logits)
