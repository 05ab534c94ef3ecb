"""Merges a peft adapter's folder into a transformers model, whether it was trained on one tower or both."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, set_peft_model_state_dict

from picca_engine.errors import InputError
from picca_engine.models.checkpoint_files import read_checkpoint
from picca_engine.models.sources import ADAPTER_FILE
from picca_engine.models.weights import refuse_missing, refuse_unused

PREFIX = "base_model.model."
TOWERS = {"Vision": "vision_model.", "Text": "text_model."}


def base_of(folder: str) -> str:
    base = PeftConfig.from_pretrained(folder).base_model_name_or_path
    if not base:
        raise InputError(
            f"{folder}/{ADAPTER_FILE}: it names no base model; set base_model_name_or_path there"
        )
    # A relative path is from where it was trained, which is often the folder above.
    candidates = (Path(base), Path(folder).parent / base)
    return next((str(path) for path in candidates if path.is_dir()), base)


def merge_adapter(net: Any, folder: str) -> Any:
    config = PeftConfig.from_pretrained(folder)
    files = [Path(folder, name) for name in ("adapter_model.safetensors", "adapter_model.bin")]
    file = next(filter(Path.is_file, files), files[0])
    stored = {
        name.replace("_orig_mod.", "").removeprefix(PREFIX): tensor
        for name, tensor in read_checkpoint(file).items()
    }
    tower = _tower_prefix(net, list(stored), config, file)
    weights = {f"{PREFIX}{tower}{name}": tensor for name, tensor in stored.items()}
    layers = {f"{tower}{name}".partition(".lora_")[0] for name in stored if ".lora_" in name}
    if isinstance(config, LoraConfig) and not config.target_parameters:
        refuse_unused(file, layers - dict(net.named_modules()).keys())
        # Its own patterns would match the other tower too.
        config.target_modules, config.layers_to_transform, config.layers_pattern = layers, None, None
    config.task_type = None
    adapted = PeftModel(net, config)
    report = set_peft_model_state_dict(adapted, weights)
    refuse_unused(file, [name.removeprefix(PREFIX) for name in report.unexpected_keys])
    refuse_missing(file, [name.removeprefix(PREFIX) for name in report.missing_keys if ".default" in name])
    return adapted.merge_and_unload(safe_merge=True)


def _tower_prefix(net: Any, names: list[str], config: Any, file: Path) -> str:
    """Returns the prefix that the names lack if the adapter was trained on one tower alone."""
    if not names:
        raise InputError(f"{file}: it holds no tensors; save the adapter again")
    if any(name.partition(".")[0] in dict(net.named_children()) for name in names):
        return ""
    trained_on = (config.auto_mapping or {}).get("base_model_class", "")
    for word, tower in TOWERS.items():
        if word in trained_on:
            return tower
    raise InputError(
        f"{file}: its tensors, such as {min(names)}, do not say which tower they are for; in {ADAPTER_FILE}, "
        'set "auto_mapping": {"base_model_class": "CLIPVisionModel"} or "CLIPTextModel"'
    )
