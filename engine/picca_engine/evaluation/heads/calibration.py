"""How sure the Gaussian head may be, and when an image is none of its classes.

Both are fitted by folds of a task's training images, with the base model's logits. The adapters have learned
those images, so their logits would seem surer than they are on any other.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# The factor on the logits that suits most tasks, and the deviation of its logarithm among tasks.
USUAL_SHARPNESS, SHARPNESS_SPREAD = 0.25, 0.4
# Of an image's distance, its cosine and its likeness in meaning. A larger distance is the stranger one.
WEIGHTS = (-1.0, 1.0, 1.5)
LEAST_SPREAD = 0.05
LIMITS = 2 * len(WEIGHTS) + 1


class BaseTexts(NamedTuple):
    """What calibration takes from the base model's text tower."""

    classes: Tensor
    """The task's class vectors, times the logit scale."""
    anchors: Tensor
    """The same for many names of other things."""

    @property
    def meanings(self) -> Tensor:
        """(d, d): maps an embedding to a vector whose length is its logits' deviation over the anchors.

        The cosine of two such vectors is the correlation of two images' logits.
        """
        centred = (self.anchors - self.anchors.mean(dim=0)) / math.sqrt(len(self.anchors))
        root = torch.linalg.qr(centred.cpu()).R
        return functional.pad(root, (0, 0, 0, root.shape[1] - len(root))).contiguous().to(self.anchors.device)


def likeness(embeddings: Tensor, means: Tensor, meanings: Tensor) -> Tensor:
    """Measures how alike the anchors find each image and its class's mean, as Fisher's z."""
    first, second = (functional.normalize(rows @ meanings.T) for rows in (embeddings, means))
    cosines = (first * second).sum(dim=1).clamp(-0.9999, 0.9999)
    return ((1 + cosines) / (1 - cosines)).log() / 2


def fit_sharpness(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the likeliest inverse temperature. A prior steadies it, as a small task makes few mistakes."""
    steps = torch.linspace(-6, 4, 41, device=logits.device)
    factors = USUAL_SHARPNESS * (SHARPNESS_SPREAD * steps).exp()
    losses = torch.stack(
        [functional.cross_entropy(each * logits, labels, reduction="sum") for each in factors]
    )
    return factors[(losses + steps.square() / 2).argmin()]


def fit_limits(measures: Tensor, share: float) -> Tensor:
    """Returns the measures' medians and deviations, and the strangeness that `share` of such images pass."""
    measures = measures[:, : len(WEIGHTS)]
    usual = torch.cat([measures.quantile(0.5, dim=0), measures.std(dim=0).clamp(min=LEAST_SPREAD)])
    if not share:
        return functional.pad(usual, (0, 1))
    ranked, count = strangeness(measures, usual[None]).sort().values, len(measures)
    # The conformal rank. Too few images do not reach it, and then the strangest of them gets a margin.
    rank = math.ceil((count + 1) * (1 - share))
    limit = ranked[rank - 1] if rank <= count else ranked[-1] * (1 + count**-0.5)
    return torch.cat([usual, limit[None]])


def strangeness(measures: Tensor, limits: Tensor) -> Tensor:
    """Sums how far each measure falls short of a very typical image's, so that none can hide another."""
    count, weights = len(WEIGHTS), measures.new_tensor(WEIGHTS)
    scores = weights.sign() * (measures[:, :count] - limits[:, :count]) / limits[:, count : 2 * count]
    return (weights * (1 - scores).relu()).square().sum(dim=1).sqrt()
