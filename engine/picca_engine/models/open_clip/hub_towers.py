"""Text towers that open_clip takes from transformers, as BiomedCLIP's.

Their weights are in the checkpoint, but open_clip reads their config.json from another repository or folder.
"""

import os
from pathlib import Path
from typing import Any

import transformers

from picca_engine.models.sources import NotLoadedError

TOWER_FOLDER = "text_tower"
# For each kind that open_clip takes, a public configuration that an export's own values can be laid over.
TEMPLATES = {
    "bert": "google-bert/bert-base-uncased",
    "m2m_100": "facebook/nllb-200-distilled-600M",
    "modernbert": "answerdotai/ModernBERT-base",
    "mt5": "google/mt5-base",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
NOT_OF_THE_TOWER = ("_name_or_path", "architectures", "id2label", "label2id", "transformers_version")


def locate_tower(text: dict[str, Any], folder: Path | None) -> str:
    """Returns where the tower's config.json is, preferring a copy in the model's folder.

    A path that starts at that folder is made absolute in `text`, the model's text_cfg.
    """
    name = text["hf_model_name"]
    if folder and (folder / name / "config.json").is_file():
        name = text["hf_model_name"] = str(folder / name)
    if folder and (folder / TOWER_FOLDER / "config.json").is_file():
        return str(folder / TOWER_FOLDER)
    try:
        transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        copy = f"put a copy in {folder / TOWER_FOLDER}, or " if folder else ""
        raise NotLoadedError(
            f"model.name: its text tower is built from {name}, of which only config.json is missing; "
            f"{copy}run `picca-tui check PROFILE --download` where huggingface.co answers"
        ) from error
    return name


def save_tower(net: Any, text: dict[str, Any], folder: Path) -> None:
    """Puts the tower's config.json in an export, and takes local paths out of `text`, its text_cfg."""
    if _is_local(text.get("hf_tokenizer_name")):
        # From a folder, open_clip reads that folder's tokenizer whatever this says.
        text["hf_tokenizer_name"] = "."
    if not text.get("hf_model_name"):
        return
    config = net.text.config
    config.save_pretrained(folder / TOWER_FOLDER)
    if _is_local(text["hf_model_name"]):
        # open_clip alone cannot find a file in the export, so it gets a public one and every value.
        text["hf_model_name"] = TEMPLATES.get(config.model_type, TOWER_FOLDER)
        values = config.to_dict()
        text["hf_model_config"] = {key: values[key] for key in values if key not in NOT_OF_THE_TOWER}


def _is_local(name: str | None) -> bool:
    return bool(name and (name.startswith((".", "/", "~")) or os.path.isdir(name)))  # noqa: PTH112
