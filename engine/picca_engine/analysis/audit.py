"""How two models differ on the same image-text pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picca_engine.api.model import Model
from picca_engine.contract.errors import Progress
from picca_engine.contract.metrics import Score, difference
from picca_engine.contract.settings import Profile
from picca_engine.data.tasks import Stream, Task
from picca_engine.evaluation.scorer import Scorer
from picca_engine.feeding.images import ImageReader
from picca_engine.geometry.cca import centred
from picca_engine.geometry.drift import Probe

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
    model: Model, stream: Stream, names: Sequence[str], profile: Profile, progress: Progress
) -> list[View]:
    """Of the named sets, scored as a run of that stream scores them, with the model's head if it has one."""

    def scorer_of(trained: bool) -> Scorer:
        return Scorer(stream, ImageReader(model.encoder_of(trained), profile, progress), profile, None)

    scorer = scorer_of(model.trained)
    places = {found.task.name: place for place, found in enumerate(scorer.sets) if found.split}
    wanted = [places[name] for name in names]
    embedded = scorer.embed(wanted, untouched=not model.trained)
    if model.head is not None:
        base = scorer_of(False)
        for place in wanted:
            embedded[place] = embedded[place]._replace(untouched_images=base.untouched_images(place))
    row, views = scorer.score_with(model.head, embedded, wanted), []
    for name, place in zip(names, wanted, strict=True):
        found, score = embedded[place], row.scores[place] if place < scorer.tasks else row.holdout[name]
        assert found.images is not None and found.texts is not None
        views.append(View(found.images.cpu(), found.texts.cpu(), found.set.own_texts(), score))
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
