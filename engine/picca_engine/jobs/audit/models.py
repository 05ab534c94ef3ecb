"""Opens the two models of an audit, and measures how they differ on the same image-text pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picca_engine.api.model import Model, model_at, open_model
from picca_engine.api.task_ends import find_task_end
from picca_engine.batches.images import ImageReader
from picca_engine.contract.export_record import verify_export
from picca_engine.contract.metrics import Score, difference
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.tasks import Stream, Task
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, Progress
from picca_engine.evaluation.answers import Answers
from picca_engine.evaluation.scorer import Scorer
from picca_engine.evaluation.scores import EmbeddedSet
from picca_engine.geometry.cca import centred
from picca_engine.geometry.drift import Probe
from picca_engine.jobs.audit.request import Subject
from picca_engine.models.adapters import Adapters
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.factory import build_frozen_model
from picca_engine.models.open_clip.backbone import OpenClipBackbone
from picca_engine.models.open_clip.loading import create_open_clip, load_weights
from picca_engine.models.sources import loading, with_scheme
from picca_engine.protocols import METRICS
from picca_engine.settings.profile import ModelSettings, Profile
from picca_engine.stored import file_sha256

NO_OTHER_WEIGHTS = "bridge loads no other weights; audit one of its runs"


def open_subject(subject: Subject, placement: Placement, progress: Progress) -> Model:
    if subject.run:
        return model_at(find_task_end(RunFolder(Path(subject.run)), subject.after), placement, progress)
    if subject.name == "bridge" and subject.pretrained:
        raise InputError(NO_OTHER_WEIGHTS)
    return open_model(subject.name, subject.pretrained, placement, progress)


def open_weights(file: str, base: Subject, like: DualEncoder, progress: Progress) -> Model:
    """In the base's architecture, with the activation and the preprocessing that the base's tag brings.

    The architecture's name alone would give other ones, and those would be measured as drift.
    """
    verify_export(Path(file))
    if base.run:
        settings = RunFolder(Path(base.run)).profile().model
    else:
        settings = ModelSettings(name=with_scheme(base.name), pretrained=base.pretrained or "openai")
    if not isinstance(like.backbone, OpenClipBackbone):
        if settings.name == "bridge":
            raise InputError(NO_OTHER_WEIGHTS)
        settings = settings.model_copy(update={"pretrained": file})
        return Model(build_frozen_model(settings, like.placement, progress))
    net, tokenizer = create_open_clip(settings, progress)
    with loading(file, f"It must hold all weights of a {settings.name}, under open_clip's names"):
        load_weights(net, Path(file), settings)
        digest = file_sha256(Path(file))
    backbone = OpenClipBackbone(net, tokenizer)
    backbone.fit_images(settings.fit)
    model = DualEncoder(backbone, Adapters(backbone, None), like.placement, digest)
    model.dim, model.image_bytes = like.dim, like.image_bytes
    return Model(model)


# Past these, figures hold only rounding, and a model would drift from itself.
ANGLE_DIGITS, DIGITS = 3, 6


class View(NamedTuple):
    """What one model makes of one set."""

    embedded: EmbeddedSet
    images: Tensor
    texts: Tensor
    """One row for each class or distinct caption."""
    score: Score
    answers: Answers | None


def view_sets(
    model: Model, stream: Stream, names: Sequence[str], profile: Profile, progress: Progress
) -> dict[str, View]:
    """Of the named sets, scored as a run of that stream scores them, with the model's head if it has one."""

    def scorer_of(trained: bool) -> Scorer:
        return Scorer(stream, ImageReader(model.encoder_of(trained), profile, progress), profile, None)

    scorer = scorer_of(model.trained)
    places = {found.task.name: place for place, found in enumerate(scorer.sets) if found.split}
    wanted = [places[name] for name in names]
    embedded = scorer.embed(wanted, untouched=not model.trained)
    if model.head is not None:
        base = scorer_of(False)
        base.reads_hidden_states = model.head.reads_hidden_states
        for place, one in enumerate(embedded):
            seen = base.seen_by_head(place) if place in wanted and one.set.task.classes else None
            embedded[place] = one._replace(untouched_images=seen, untouched_texts=base.untouched_texts(place))
    row, views = scorer.score_with(model.head, embedded, wanted, _row_of(model, stream)), {}
    for name, place in zip(names, wanted, strict=True):
        found, score = embedded[place], row.scores[place] if place < scorer.tasks else row.holdout[name]
        assert found.images is not None and found.texts is not None
        found = EmbeddedSet(found.set, images := found.images.cpu(), texts := found.texts.cpu())
        views[name] = View(found, images, texts, score, row.answers.get(name))
    return views


def _row_of(model: Model, stream: Stream) -> int | None:
    """Where labels grow, a model from the middle of the stream meets those of its time, and others all."""
    learned = [task.name for task in model.tasks]
    if not model.trained:
        return -1
    return (
        len(learned) - 1
        if learned and learned == [task.name for task in stream.tasks[: len(learned)]]
        else None
    )


def compare_views(task: Task, base: View, tuned: View, directions: int) -> dict[str, Any]:
    own_texts = base.embedded.set.own_texts()
    probe = Probe(base.images, base.texts[own_texts], directions)
    moved = probe.measure(tuned.images, tuned.texts[own_texts])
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
