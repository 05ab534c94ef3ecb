"""Opens the models of an audit: a run's, a named one, or a bare file of weights."""

import hashlib
from pathlib import Path

import open_clip

from picca_engine.api.milestone import find_milestone
from picca_engine.api.model import Model, model_at, open_model
from picca_engine.compute.placement import Placement
from picca_engine.contract.audit_request import Subject
from picca_engine.contract.errors import InputError, Progress
from picca_engine.contract.export_record import verify_export
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.settings import ModelSettings
from picca_engine.models.adapters import Adapters
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.hub import loading
from picca_engine.models.names import with_scheme
from picca_engine.models.open_clip_backbone import OpenClipBackbone
from picca_engine.models.open_clip_loading import create_open_clip


def open_subject(subject: Subject, placement: Placement, progress: Progress) -> Model:
    if subject.run:
        return model_at(find_milestone(RunFolder(Path(subject.run)), subject.after), placement, progress)
    if subject.name == "bridge" and subject.pretrained:
        raise InputError("bridge loads no other weights; audit one of its runs")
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
        return open_subject(
            Subject(label=file, name=settings.name, pretrained=file), like.placement, progress
        )
    net, tokenizer = create_open_clip(settings, progress)
    with loading(file, f"It must hold all weights of a {settings.name}, under open_clip's names"):
        open_clip.load_checkpoint(net, file)
        with Path(file).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    backbone = OpenClipBackbone(net, tokenizer)
    model = DualEncoder(backbone, Adapters(backbone, None), like.placement, digest)
    model.dim, model.image_bytes = like.dim, like.image_bytes
    return Model(model)
