"""The Gaussian head's gate: what its winner gains or loses against labels that were never learned.

Its constants were fitted with CLIP on the validation splits of ten sets, in five orders.
"""

import torch
from torch import Tensor

from picca_engine.evaluation.heads.calibration import LEAST_SPREAD, BaseTexts

# In logits: for a usual image, and for each standard deviation of its log distance, cosine and likeness.
BONUS, SLOPES = 4.4, (-1.0, 1.05, 1.2)
# Names that the base model knows well need less help. A name's lead is over the anchors' mean logit.
USUAL_LEAD, MOST_DEPARTURE, PER_LEAD = 12.0, 7.0, -0.3
# With CLIP's bonus, SigLIP 2 lost a twentieth of its tasks' validation images to unlearned labels.
SIGMOID_BONUS = 2.0
# Only an image that is far from usual is penalised, as some of a task's own are a little unusual.
TOLERANCE, MOST_PENALTY = 3.0, 2.0


def fit_gate(measures: Tensor, features: Tensor, texts: BaseTexts | None) -> Tensor:
    """Returns a constant and a slope for each measure, from those of a task's held-out images."""
    slopes = measures.new_tensor(SLOPES[: measures.shape[1]]) / measures.std(dim=0).clamp(min=LEAST_SPREAD)
    constant = BONUS - slopes[None] @ measures.quantile(0.5, dim=0)
    if texts is not None:
        embeddings = features[:, : texts.classes.shape[1]]
        leads = (embeddings @ texts.classes.T).amax(dim=1) - embeddings @ texts.anchors.mean(dim=0)
        constant += PER_LEAD * (leads.quantile(0.5) - USUAL_LEAD).clamp(-MOST_DEPARTURE, MOST_DEPARTURE)
        constant += SIGMOID_BONUS * texts.is_sigmoid
    return torch.cat([constant, slopes])


def bonus(gates: Tensor, measures: Tensor, shortfall: Tensor, by_task: bool) -> Tensor:
    """Returns (n, 1) logits. `shortfall` is how far the base model has the winner below the best learned.

    A gate with no slope for likeness knows too little to go by more than its measures.
    """
    usualness = gates[:, :1] + (gates[:, 1:] * measures).sum(dim=1, keepdim=True)
    # Where names mean little to the base model, it tells an image's task far better than its class.
    evidence = usualness + shortfall
    # A mere name is never penalised, so in a new domain it does as well as it did in the base model.
    penalty = (-evidence - TOLERANCE).clamp(0, MOST_PENALTY) if by_task else 0
    return torch.where(gates[:, 3:].sum(dim=1, keepdim=True) > 0, evidence.relu() - penalty, usualness.relu())
