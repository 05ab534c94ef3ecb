"""The Gaussian head's gate: what its winner gains or loses against labels that were never learned.

Its constants were fitted on validation splits, with two CLIPs and SigLIP 2 together. The streams were ten
sets in six orders, and five sets that were each learned in two halves.
"""

import torch
from torch import Tensor

from picca_engine.evaluation.heads.calibration import LEAST_SPREAD

# In logits: for a usual image, and for each standard deviation of each of `Domain.measure`'s measures.
# Of the two distances, that in the middle layer tells domains apart far better.
BONUS, SLOPES = 12.3, (0.0, 2.6, 1.8, -2.0)
# Many foreign images are usual for a loose class, such as a texture. The range is that of the fitted sets.
PER_LOG_LOOSENESS, LOOSENESS_RANGE = -9.5, (0.5, 1.5)
# The best of many unrelated names leads the anchors by up to this many deviations. More is a real match.
CHANCE_LEAD, PER_CLAIM = 3.75, -2.2
# Only an image that is far from usual is penalised, as some of a task's own are a little unusual.
TOLERANCE, MOST_PENALTY = 3.0, 2.0


def looseness(offsets: Tensor, freedom: int, meanings: Tensor) -> Tensor:
    """Returns how far an anchor's logit varies within a class, from the embeddings' offsets from its mean."""
    return ((offsets @ meanings.T).square().sum() / freedom).sqrt()


def fit_gate(measures: Tensor, looseness: Tensor) -> Tensor:
    """Returns a constant and a slope for each measure, from those of a task's held-out images."""
    slopes = measures.new_tensor(SLOPES[: measures.shape[1]]) / measures.std(dim=0).clamp(min=LEAST_SPREAD)
    usual = BONUS + PER_LOG_LOOSENESS * looseness.clamp(*LOOSENESS_RANGE).log()
    return torch.cat([usual - slopes[None] @ measures.quantile(0.5, dim=0), slopes])


def claim(rival: Tensor, embeddings: Tensor, anchor_mean: Tensor, meanings: Tensor) -> Tensor:
    """Returns (n, 1): how far the best foreign label's base logit, `rival`, exceeds what chance gives."""
    deviation = (embeddings @ meanings.T).square().sum(dim=1, keepdim=True).sqrt()
    return (rival - embeddings @ anchor_mean[:, None] - CHANCE_LEAD * deviation).relu()


def rarity(has_no_image: Tensor, counts: Tensor) -> Tensor:
    """Returns (n, labels): the log prior odds of a class of `counts` images against each listed with none.

    By the rule of succession, all such classes together are as likely as one more image.
    """
    return has_no_image * (counts * has_no_image.sum(dim=1, keepdim=True)).clamp(min=1).log()


def bonus(gates: Tensor, measures: Tensor, favour: Tensor, claim: Tensor | float, by_task: bool) -> Tensor:
    """Returns logits. `favour` is `rarity`, plus the winner's shortfall from the base model's best learned.

    A gate with no slope for likeness knows too little to go by more than its measures.
    """
    usualness = gates[:, :1] + (gates[:, 1:] * measures[:, : gates.shape[1] - 1]).sum(dim=1, keepdim=True)
    # Where names mean little to the base model, it tells an image's task far better than its class.
    evidence = usualness + favour + PER_CLAIM * claim
    # A mere name is never penalised, so in a new domain it does as well as it did in the base model.
    penalty = (-evidence - TOLERANCE).clamp(0, MOST_PENALTY) if by_task else 0
    return torch.where(
        gates[:, 3:4].sum(dim=1, keepdim=True) > 0, evidence.relu() - penalty, usualness.relu()
    )
