"""Loads models outside training: a run's after a task, any checkpoint's, or an export with its head."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from picca_engine.api.task_ends import ADAPTER_FILE, TaskEnd
from picca_engine.contract.export_record import ADAPTER_FOLDER, HEAD_FILE, WAY_OUT, hash_files, verify_export
from picca_engine.data.task_records import TaskRecord
from picca_engine.data.tasks import every_class
from picca_engine.devices.choosing import choose_placement
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, Progress, ignore_progress
from picca_engine.evaluation.heads import HEADS, Head
from picca_engine.evaluation.served import ServedModel
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.factory import build_frozen_model, build_model
from picca_engine.models.open_clip.blocks import PARTS
from picca_engine.models.sources import with_scheme
from picca_engine.process.provenance import require_same_weights
from picca_engine.settings.profile import ModelSettings, TrainSettings, model_defaults
from picca_engine.stored import DamageError, check_format, unreadable


def in_full_precision(device: str) -> Placement:
    try:
        return choose_placement(TrainSettings(device=device, precision="fp32"))
    except ValidationError:
        raise InputError(f"device is {device!r}; use auto, cpu, mps, cuda or cuda:N") from None


def served_at(
    task_end: TaskEnd,
    placement: Placement,
    progress: Progress = ignore_progress,
    encoder: DualEncoder | None = None,
) -> ServedModel:
    """Loads a run's model at a task's end. It may share the `encoder` of a later model of the same line."""
    file = task_end.file(ADAPTER_FILE) if task_end.tasks else None
    adapter = read_tensors(file) if file else None
    profile, head = task_end.run.profile(), read_head(task_end)
    if head is None and task_end.tasks and profile.has_head:
        lost = (
            f"{task_end.run.path} no longer keeps its head of {task_end.tasks[-1]}: this is the model alone"
        )
        warnings.warn(lost, stacklevel=4)
    is_shared = encoder is not None
    if encoder is None:
        eager = profile.train.model_copy(update={"gradient_checkpointing": False})
        # In half precision, a tower's arithmetic depends on which of its layers have live adapters.
        live = placement.precision != "fp32"
        eager_profile = profile.model_copy(update={"train": eager})
        encoder = build_model(eager_profile, placement, progress, live=live)
    if adapter is not None:
        require_same_weights(task_end.run, encoder.weights_hash)
        adapter = {name: tensor.to(placement.device, copy=True) for name, tensor in adapter.items()}
        if not is_shared:
            # This tells the encoder of towers that only earlier runs trained, and exports read it there.
            encoder.adapters.load_state_dict(adapter)
    return ServedModel(encoder, adapter, head, task_end.entries())


def read_head(task_end: TaskEnd) -> Head | None:
    """Returns the head of that moment, unless the run has none, or has pruned it with its checkpoint."""
    profile = task_end.run.profile()
    file = task_end.head_file() if profile.has_head and task_end.tasks else None
    if file is None:
        return None
    kind = HEADS[str(profile.head_name)]
    classes = [(label.task, label.wording) for label in every_class(task_end.entries())]
    return kind(head_tensors(file, kind, "head."), classes, profile.head.share)


def open_encoder(
    name: str,
    pretrained: str | None,
    placement: Placement,
    progress: Progress = ignore_progress,
    **keys: Any,
) -> DualEncoder:
    """Loads a model as `[model]` names it, with no adapters. A model's folder needs no prefix here."""
    name = with_scheme(name)
    table = model_defaults(name, None).get("model", {}) | {"name": name, **keys}
    if pretrained is not None:
        table["pretrained"] = pretrained
    try:
        settings = ModelSettings.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{name!r} ({pretrained}): {error.errors()[0]['msg']}") from None
    return build_frozen_model(settings, placement, progress)


def read_tensors(file: Path, names: Sequence[str] = (), optional: Sequence[str] = ()) -> dict[str, Tensor]:
    """Reads all tensors of a file that a run wrote, or the named ones."""
    try:
        with safe_open(file, "pt") as opened:
            number = (opened.metadata() or {}).get("format", "")
            check_format(int(number) if number.isdecimal() else number, file)
            wanted = [*names, *set(optional).intersection(opened.keys())]
            tensors = {name: opened.get_tensor(name) for name in wanted or opened.keys()}
    except (OSError, SafetensorError) as error:
        raise unreadable(file, error) from None
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise DamageError.of(file, f"{name} holds values that are not finite")
    return tensors


def head_tensors(file: Path, kind: type[Head], prefix: str = "") -> dict[str, Tensor]:
    """Reads a head's tensors. A run's files put a `prefix` before each name, and an export's do not."""
    required, optional = ([prefix + name for name in names] for names in (kind.TENSORS, kind.OPTIONAL))
    stored = read_tensors(file, required, optional)
    return {name.removeprefix(prefix): tensor for name, tensor in stored.items()}


def exported_sets(record: dict[str, Any]) -> list[TaskRecord]:
    return [
        TaskRecord.from_json(entry | {"train_sha256": None, "test_sha256": None}) for entry in record["sets"]
    ]


def exported_head(folder: Path, record: dict[str, Any]) -> Head | None:
    if not record["head"]:
        return None
    verify_export(folder / HEAD_FILE)
    kind = HEADS[record["head"]["name"]]
    classes = [(task, name) for task, name in record["head"]["classes"]]
    return kind(head_tensors(folder / HEAD_FILE, kind), classes, record["head"]["share"])


@torch.no_grad()
def with_update(encoder: DualEncoder, folder: Path, sign: int) -> DualEncoder:
    """Adds the export's adapter to the encoder's weights, or with -1 takes it out again."""
    verify_export(folder / ADAPTER_FOLDER)
    files = sorted((folder / ADAPTER_FOLDER).rglob("adapter_model.safetensors"))
    if not files:
        raise InputError(f"{folder / ADAPTER_FOLDER}: it is missing; {WAY_OUT}")
    for file in files:
        try:
            factors = safetensors.torch.load_file(file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file}: cannot be read ({error}); {WAY_OUT}") from None
        for key in (key for key in factors if key.endswith(".lora_A.weight")):
            name = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            update = factors[key.replace(".lora_A.", ".lora_B.")].flatten(1) @ factors[key].flatten(1)
            is_packed = file.parent == folder / ADAPTER_FOLDER / "qkv"
            layers = [f"{name}.{part}" for part in PARTS] if is_packed else [name]
            for layer, part in zip(layers, update.chunk(len(layers)), strict=True):
                weight = encoder.backbone.net.get_parameter(f"{layer}.weight")
                weight.add_(part.view_as(weight).to(weight), alpha=sign)
    # A new hash keeps the cache from taking it for the model that was loaded.
    encoder.weights_hash += f"{sign:+}{hash_files(folder / ADAPTER_FOLDER)}"
    return encoder
