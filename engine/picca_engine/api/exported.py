"""Reads an export back: its classes, its head, and the base model that the head looks through."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from picca_engine.api.restore import read_tensors
from picca_engine.contract.errors import InputError
from picca_engine.contract.export_record import ADAPTER_FOLDER, HEAD_FILE, WAY_OUT, hash_files, verify_export
from picca_engine.data.prompts import PLAIN
from picca_engine.methods.ridge_head import Head
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.open_clip_layers import PARTS
from picca_engine.training.ledger import Entry


def exported_sets(record: dict[str, Any]) -> list[Entry]:
    """The first release listed only a head's classes, and no templates."""
    if "sets" in record:
        return [Entry(**one, train_sha256=None, test_sha256=None) for one in record["sets"]]
    classes: dict[str, list[str]] = {}
    for task, name in record["head"]["classes"] if record["head"] else ():
        classes.setdefault(task, []).append(name)
    return [Entry(task, "classes", names, list(PLAIN), None, None) for task, names in classes.items()]


def exported_head(folder: Path, record: dict[str, Any]) -> Head | None:
    if not record["head"]:
        return None
    verify_export(folder / HEAD_FILE)
    expansion, weights = read_tensors(folder / HEAD_FILE, ("expansion", "weights")).values()
    classes = [(task, name) for task, name in record["head"]["classes"]]
    return Head(expansion, weights, classes, record["head"]["share"])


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
            for layer, own in zip(layers, update.chunk(len(layers)), strict=True):
                weight = encoder.backbone.net.get_parameter(f"{layer}.weight")
                weight.add_(own.view_as(weight).to(weight), alpha=sign)
    # Or the cache would take it for the model that was loaded.
    encoder.weights_hash += f"{sign:+}{hash_files(folder / ADAPTER_FOLDER)}"
    return encoder
