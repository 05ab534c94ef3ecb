"""How two models differ on the same image-text pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picca_engine.contract.errors import PiccaError, Progress
from picca_engine.contract.metrics import Score, difference
from picca_engine.contract.settings import Profile
from picca_engine.data.tasks import Stream, Task
from picca_engine.evaluation.scorer import Scorer
from picca_engine.feeding.images import ImageReader
from picca_engine.geometry.cca import centred
from picca_engine.geometry.drift import Probe
from picca_engine.models.encoder import DualEncoder

METRICS = {"classes": "Accuracy", "captions": "Image-to-text R@1", "concepts": "Pair accuracy"}
# Past these, figures hold only rounding, and a model would drift from itself.
ANGLE_DIGITS, DIGITS = 3, 6


class View(NamedTuple):
    """What one model makes of one set."""

    images: Tensor
    texts: Tensor
    """One row for each class or distinct caption."""
    own_texts: list[int]
    score: Score


def view_sets(
    model: DualEncoder, sets: Sequence[Task], profile: Profile, progress: Progress, *, untouched: bool
) -> list[View]:
    """Each set is scored by itself, as a held-out set is."""
    scorer = Scorer(Stream([], list(sets)), ImageReader(model, profile, progress), profile, None)
    embedded = scorer.embed(range(len(sets)), untouched=untouched)
    scores, views = scorer.score(embedded, ()).holdout, []
    for found in embedded:
        assert found.images is not None and found.texts is not None
        name = found.set.task.name
        if not (found.images.isfinite().all() and found.texts.isfinite().all()):
            raise PiccaError(f"its embeddings of {name} are not finite; its training may have diverged")
        views.append(View(found.images.cpu(), found.texts.cpu(), found.set.own_texts(), scores[name]))
    return views


def compare_views(task: Task, base: View, tuned: View, directions: int) -> dict[str, Any]:
    probe = Probe(base.images, base.texts[base.own_texts], directions)
    moved = probe.measure(tuned.images, tuned.texts[tuned.own_texts])
    return {
        "name": task.name,
        "pairs": len(task.test),
        "metric": METRICS[task.kind],
        "figures": {
            "image_angle": round(moved.image_angles.mean().item(), ANGLE_DIGITS),
            "text_angle": round(moved.text_angles.mean().item(), ANGLE_DIGITS),
            "spectral": round((moved.correlations - probe.start.correlations).norm().item(), DIGITS),
            "image_cka": linear_cka(base.images, tuned.images),
            "text_cka": linear_cka(base.texts, tuned.texts),
            "base_accuracy": base.score,
            "accuracy": tuned.score,
            "accuracy_change": difference(tuned.score, base.score),
        },
        "base_spectrum": _rounded(probe.start.correlations, DIGITS),
        "spectrum": _rounded(moved.correlations, DIGITS),
        "image_angles": _rounded(moved.image_angles, ANGLE_DIGITS),
        "text_angles": _rounded(moved.text_angles, ANGLE_DIGITS),
    }


def linear_cka(one: Tensor, other: Tensor) -> float:
    """From 0 to 1, and blind to rotation and scale: (n, d), (n, d). It is 0 where either has collapsed."""
    one, other = centred(one.double()), centred(other.double())
    scale = torch.linalg.norm(one.T @ one) * torch.linalg.norm(other.T @ other)
    return round(((one.T @ other).square().sum() / scale.clamp(min=1e-30)).item(), DIGITS)


def _rounded(values: Tensor, digits: int) -> list[float]:
    return [round(value, digits) for value in values.tolist()]
