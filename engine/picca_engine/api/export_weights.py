"""The files of an export that hold tensors. Adapters are saved for the library's model, not our split one."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import nn

from picca_engine.api.model import model_at
from picca_engine.api.restore import in_full_precision, read_head
from picca_engine.api.task_ends import TaskEnd
from picca_engine.contract.class_edits import only_edits
from picca_engine.contract.export_record import ADAPTER_FOLDER, HEAD_FILE
from picca_engine.errors import InputError
from picca_engine.models.adapters import Factors, lora_config
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.open_clip.blocks import PARTS, split_modules
from picca_engine.models.open_clip.hub_towers import TOWER_FOLDER
from picca_engine.models.open_clip.loading import needs_quick_gelu
from picca_engine.models.sources import ADAPTER_FILE
from picca_engine.stored import FORMAT


@torch.no_grad()
def write_weights(folder: Path, task_end: TaskEnd, *, onnx: bool) -> dict[str, Any]:
    """Writes the merged model, its adapter, head and ONNX files. Returns their share of export.json."""
    profile = task_end.run.profile()
    head = read_head(task_end)
    if profile.has_head and head is None:
        raise InputError(
            f"{task_end.run.path}: it no longer keeps the head as it was after {task_end.tasks[-1]}; "
            "export its last finished task"
        )
    loaded = model_at(task_end, in_full_precision("cpu"))
    encoder = loaded.served.encoder
    model = profile.model
    backbone, adapters = encoder.backbone, encoder.adapters
    # A diverged model raises here, before anything is written.
    loaded.embed_texts("a photo.")
    loaded.embed_images([Image.new("RGB", (32, 32), "gray")])
    if backbone.library:
        backbone.save(folder, backbone.library_state(adapters.merged_state()))
    source = model.name.partition(":")[2]
    is_on_the_hub = backbone.library == "transformers" and not source.startswith("/")
    write_adapter(folder / ADAPTER_FOLDER, encoder, source if is_on_the_hub else None)
    if head is not None:
        safetensors.torch.save_file(dict(head.tensors), folder / HEAD_FILE, {"format": str(FORMAT)})
    portable = None
    if onnx:
        # Otherwise onnxruntime, which checks the files, reports its use to Microsoft.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        from picca_engine.api.export_onnx import write_onnx

        portable = write_onnx(folder, loaded, model.fit)
    changed = {adapters.tower_of[name] for name, (up, _) in adapters.whole_updates().items() if up.any()}
    # A tower that this run did not train is its parent's.
    trained = {tower for tower in changed if profile.lora.towers in (tower, "both")}
    trained = set() if only_edits(task_end.run.state()) else trained
    limits = head.tensors.get("limits") if head else None
    return {
        "onnx": portable,
        "library": backbone.library or None,
        "base": model.model_dump()
        | {
            "forced_quick_gelu": needs_quick_gelu(model),
            "local_folder": source.startswith("/"),
            "local_weights": model.pretrained.startswith("/"),
            "notes": list(backbone.notes),
        },
        "text_tower": (folder / TOWER_FOLDER).is_dir(),
        "loss": "softmax" if backbone.logit_bias is None else "sigmoid",
        "reindex_images": "image" in trained,
        "reindex_texts": "text" in trained,
        "changed_towers": sorted(changed),
        "calibrated": limits is not None,
        "refuses": limits is not None and bool(limits[:, -1].any()),
        "head": head
        and {"name": head.name, "classes": [list(pair) for pair in head.classes], "share": head.share},
    }


def write_adapter(folder: Path, encoder: DualEncoder, base: str | None) -> None:
    """Writes the whole update for peft: for open_clip, as two adapters in subfolders.

    peft cannot adapt an attention's packed weight and its output layer in one. `folder` is then no adapter
    itself, as loading it alone must fail, and not give half the model.
    """
    updates = encoder.adapters.whole_updates()
    packed = _packed(updates, encoder.backbone.net)
    if packed:
        rank = _rank(packed)
        names = [f"{name}.in_proj_weight" for name in packed]
        config = {"r": rank, "lora_alpha": rank, "target_modules": [], "target_parameters": names}
        _write(folder / "qkv", config, packed)
    for name, (up, down) in updates.items():
        layer: Any = encoder.backbone.net.get_submodule(name)
        patch = layer.weight.shape[1:]
        updates[name] = up.reshape(*up.shape, *[1] * len(patch[1:])), down.reshape(-1, *patch)
    # The scale is in the factors already.
    config = lora_config(updates, _rank(updates), 1) | {"base_model_name_or_path": base}
    _write(folder / "layers" if encoder.backbone.library == "open_clip" else folder, config, updates)


def _packed(updates: dict[str, Factors], net: nn.Module) -> dict[str, Factors]:
    """Takes the factors of q, k and v out of `updates`, and joins them at three times the rank."""
    packed = {}
    attentions = split_modules(net)
    for name in attentions:
        if f"{name}.{PARTS[0]}" in updates:
            ups, downs = zip(*(updates.pop(f"{name}.{part}") for part in PARTS), strict=True)
            packed[name] = torch.block_diag(*ups), torch.cat(downs)
    # peft matches these names as suffixes, so those of CLIP's text tower also name its image tower's.
    for name in attentions:
        if name not in packed and name.endswith(tuple(f".{adapted}" for adapted in packed)):
            width, rank = net.get_parameter(f"{name}.{PARTS[0]}.weight").shape[1], _rank(packed)
            packed[name] = torch.zeros(len(PARTS) * width, rank), torch.zeros(rank, width)
    return packed


def _rank(updates: Mapping[str, Factors]) -> int:
    return len(next(iter(updates.values()))[1])


def _write(folder: Path, config: dict[str, Any], updates: Mapping[str, Factors]) -> None:
    """Writes peft's files without peft, whose import would double the time of an export."""
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "task_type": None, "inference_mode": True} | config
    (folder / ADAPTER_FILE).write_text(json.dumps(config, indent=2))
    tensors = {
        f"base_model.model.{name}.{factor}.weight": tensor.detach().contiguous().clone()
        for name, factors in updates.items()
        for factor, tensor in zip(("lora_B", "lora_A"), factors, strict=True)
    }
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
