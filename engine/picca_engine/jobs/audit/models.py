"""Opens the two models of an audit, and measures how they differ on the same image-text pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from picca_engine.api.model import Model, model_at, open_model
from picca_engine.api.task_ends import find_task_end
from picca_engine.contract.export_record import verify_export
from picca_engine.contract.metrics import Score, difference
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.tasks import Task
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, Progress
from picca_engine.evaluation.evaluate import Comparison
from picca_engine.evaluation.served import ServedModel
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
from picca_engine.settings.profile import ModelSettings
from picca_engine.stored import file_sha256

NO_OTHER_WEIGHTS = "bridge loads no other weights; audit one of its runs"


def open_subject(subject: Subject, placement: Placement, progress: Progress) -> Model:
    if subject.run:
        return model_at(find_task_end(RunFolder(Path(subject.run)), subject.after), placement, progress)
    if subject.name == "bridge" and subject.pretrained:
        raise InputError(NO_OTHER_WEIGHTS)
    return open_model(subject.name, subject.pretrained, placement, progress)


def open_weights(file: str, base: Subject, like: DualEncoder, progress: Progress) -> Model:
    """Loads weights into the base's architecture, with the activation and preprocessing of its tag.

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
        return Model(ServedModel(build_frozen_model(settings, like.placement, progress)))
    net, tokenizer = create_open_clip(settings, progress)
    with loading(file, f"It must hold all weights of a {settings.name}, under open_clip's names"):
        load_weights(net, Path(file), settings)
        digest = file_sha256(Path(file))
    backbone = OpenClipBackbone(net, tokenizer)
    backbone.fit_images(settings.fit)
    model = DualEncoder(backbone, Adapters(backbone, None), like.placement, digest)
    return Model(ServedModel(model))


# Past these, figures hold only rounding, and a model would drift from itself.
ANGLE_DIGITS, DIGITS = 3, 6


def measure_set(task: Task, pair: Comparison, scores: Sequence[Score], directions: int) -> dict[str, Any]:
    """Returns a set's entry of the audit. `scores` are the base model's and the tuned one's."""
    base_images, base_texts, images, texts = (
        rows.cpu()
        for embedded in (pair.before, pair.after)
        for rows in embedded[1:3]
        if isinstance(rows, Tensor)
    )
    matches = pair.before.set.matches()
    probe = Probe(base_images, base_texts[matches], directions)
    moved = probe.measure(images, texts[matches])
    return {
        "name": task.name,
        "pairs": len(task.test),
        "metric": METRICS[task.kind],
        "figures": {
            "image_angle": round(moved.image_angles.mean().item(), ANGLE_DIGITS),
            "text_angle": round(moved.text_angles.mean().item(), ANGLE_DIGITS),
            "spectral": round((moved.correlations - probe.start.correlations).norm().item(), DIGITS),
            "image_cka": linear_cka(base_images, images),
            "text_cka": linear_cka(base_texts, texts),
            "base_accuracy": scores[0],
            "accuracy": scores[1],
            "accuracy_change": difference(scores[1], scores[0]),
        },
        "base_spectrum": _rounded(probe.start.correlations, DIGITS),
        "spectrum": _rounded(moved.correlations, DIGITS),
        "image_angles": _rounded(moved.image_angles, ANGLE_DIGITS),
        "text_angles": _rounded(moved.text_angles, ANGLE_DIGITS),
    }


def linear_cka(first: Tensor, second: Tensor) -> float:
    """Compares two (n, d) embeddings from 0 to 1, blind to rotation and scale; 0 if either collapsed."""
    first, second = centred(first.double()), centred(second.double())
    scale = torch.linalg.norm(first.T @ first) * torch.linalg.norm(second.T @ second)
    return round(((first.T @ second).square().sum() / scale.clamp(min=1e-30)).item(), DIGITS)


def _rounded(values: Tensor, digits: int) -> list[float]:
    return [round(value, digits) for value in values.tolist()]
