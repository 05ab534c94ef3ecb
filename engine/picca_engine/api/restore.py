"""Encoders outside training: a run's, as it was after a task, or any checkpoint's."""

from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from picca_engine.api.milestone import ADAPTER_FILE, Milestone
from picca_engine.compute.placement import Placement, place
from picca_engine.contract.defaults import model_defaults
from picca_engine.contract.errors import InputError, Progress, ignore_progress
from picca_engine.contract.settings import ModelSettings, TrainSettings
from picca_engine.contract.stored import DamageError, check_format, unreadable
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.factory import build_frozen_model, build_model
from picca_engine.models.names import with_scheme
from picca_engine.training.provenance import require_same_weights


def in_full_precision(device: str) -> Placement:
    try:
        return place(TrainSettings(device=device, precision="fp32"))
    except ValidationError:
        raise InputError(f"device is {device!r}; use auto, cpu, mps, cuda or cuda:N") from None


def restore_encoder(
    milestone: Milestone, placement: Placement, progress: Progress = ignore_progress
) -> DualEncoder:
    """With the run's adapters; under `adapters.off()` it is the model that the run began with."""
    file = milestone.file(ADAPTER_FILE) if milestone.tasks else None
    adapter = read_tensors(file) if file else None
    profile = milestone.run.profile()
    plain = profile.train.model_copy(update={"gradient_checkpointing": False, "compile": False})
    encoder = build_model(profile.model_copy(update={"train": plain}), placement, progress)
    if adapter is not None:
        require_same_weights(milestone.run, encoder.weights_hash)
        encoder.adapters.load_state_dict(adapter)
    return encoder


def open_encoder(
    name: str, pretrained: str | None, placement: Placement, progress: Progress = ignore_progress
) -> DualEncoder:
    """A model as `[model]` names it, with no adapters. A model's folder needs no prefix here."""
    name = with_scheme(name)
    table = model_defaults(name, None).get("model", {}) | {"name": name}
    if pretrained is not None:
        table["pretrained"] = pretrained
    try:
        settings = ModelSettings.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{name!r} ({pretrained}): {error.errors()[0]['msg']}") from None
    return build_frozen_model(settings, placement, progress)


def read_tensors(file: Path, names: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """Of a file that a run wrote: all its tensors, or the named ones."""
    try:
        with safe_open(file, "pt") as opened:
            number = (opened.metadata() or {}).get("format", "")
            check_format(int(number) if number.isdecimal() else number, file)
            tensors = {name: opened.get_tensor(name) for name in names or opened.keys()}
    except (OSError, SafetensorError) as error:
        raise unreadable(file, error) from None
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise DamageError.of(file, f"{name} holds values that are not finite")
    return tensors
