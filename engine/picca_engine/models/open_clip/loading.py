"""Finds and loads a model of the open_clip library: by name, from the hub or from a folder."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import open_clip
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from open_clip.convert import convert_state_dict
from open_clip.model import convert_to_custom_text_state_dict
from open_clip.naflex_convert import convert_naflex_state_dict

from picca_engine.errors import InputError, Progress, suggest
from picca_engine.models.checkpoint_files import refuse_stand_in
from picca_engine.models.sources import (
    Note,
    check_folder,
    fetch,
    loading,
    weights_file,
    weights_in_folder,
    with_scheme,
)
from picca_engine.models.weights import Tensors, load_whole, side_for, weights_in
from picca_engine.settings.profile import ModelSettings

WAY_OUT = (
    "Run `picca-tui check PROFILE --download` where huggingface.co answers, or set model.pretrained to a "
    'checkpoint file, or model.name to "local-dir:FOLDER". A model of transformers is named '
    '"transformers:REPO"'
)
CONFIG_FILE = "open_clip_config.json"
# In the library's own order.
USUAL_WEIGHTS = (
    "open_clip_model.safetensors",
    *(f"open_clip_pytorch_model.{suffix}" for suffix in ("safetensors", "bin", "pth")),
    *("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth"),
)
IMAGE_POSITIONS = (
    "visual.positional_embedding",
    "visual.attnpool.positional_embedding",
    "visual.trunk.pos_embed",
)
TEXT_POSITIONS = ("positional_embedding", "text.positional_embedding")


def architecture(settings: ModelSettings) -> str:
    """Returns open_clip's spelling of the name, as only some of its functions take OpenAI's ViT-B/16."""
    return settings.name if ":" in settings.name else settings.name.replace("/", "-")


def check_open_clip(settings: ModelSettings) -> str | None:
    """Refuses what cannot work. Returns the hub repository that holds the weights, if one does."""
    name, pretrained = settings.name, settings.pretrained
    scheme, _, source = name.partition(":")
    if scheme == "local-dir":
        check_folder(scheme, source)
    elif scheme != "hf-hub" and architecture(settings) not in open_clip.list_models():
        raise InputError(f"model.name is {name!r}; {_what_was_meant(name)}")
    if weights_file(settings) or pretrained == "none" or scheme == "local-dir":
        return None
    if scheme == "hf-hub":
        return source
    tags = open_clip.list_pretrained_tags_by_model(architecture(settings))
    if not _tag_config(settings):
        raise InputError(
            f"model.pretrained is {pretrained!r}; for {name}, {suggest(pretrained, [*tags, 'none'])}"
        )
    return _tag_config(settings).get("hf_hub", "").rpartition("/")[0] or None


def _what_was_meant(name: str) -> str:
    scheme, colon, _ = name.partition(":")
    if with_scheme(name) != name:
        return f'for that folder, write "{with_scheme(name)}"'
    if colon:
        return f"as its prefix, {suggest(scheme, ['transformers', 'hf-hub', 'local-dir'])}"
    if "/" in name and not name.lower().startswith("vit-"):
        prefix = "local-dir" if name.startswith((".", "~", "/")) else "hf-hub"
        return f'write "transformers:{name}" for transformers\' format, or "{prefix}:{name}" for open_clip\'s'
    return suggest(name, ["bridge", *open_clip.list_models()])


@contextmanager
def _weights_not_wanted() -> Iterator[None]:
    """Silences open_clip's warnings of random weights, which it gives even when told to load none."""

    def is_news(record: logging.LogRecord) -> bool:
        return not re.search(
            "no CLIP weights found|initialized randomly|default weights", record.getMessage()
        )

    logger = logging.getLogger("open_clip.factory")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def needs_quick_gelu(settings: ModelSettings) -> bool:
    """Tells whether the tag's weights were trained with QuickGELU, whatever the name says."""
    return _tag_config(settings).get("quick_gelu", False)


def _tag_config(settings: ModelSettings) -> dict[str, Any]:
    return open_clip.get_pretrained_cfg(architecture(settings), settings.pretrained)


@_weights_not_wanted()
def create_open_clip(
    settings: ModelSettings, progress: Progress, note: Note = lambda _: None
) -> tuple[Any, Any]:
    """Loads the library's model and tokenizer. The model's `model_cfg` is the configuration that built it."""
    repository = check_open_clip(settings)
    scheme, _, source = settings.name.partition(":")
    file = weights_file(settings)
    if scheme == "local-dir" and not file and settings.pretrained != "none" and settings.strict:
        file = weights_in_folder(source, USUAL_WEIGHTS)
    with loading(f"{settings.name} ({settings.pretrained})", WAY_OUT, source):
        if file and settings.strict:
            return _from_file(file, settings, note)
        if repository:
            # This only shows the progress, as open_clip knows the other names that weights may have.
            with suppress(EntryNotFoundError, HfHubHTTPError):
                fetch(repository, USUAL_WEIGHTS[0], progress)
        return _by_the_library(file, settings)


def _by_the_library(file: Path | None, settings: ModelSettings) -> tuple[Any, Any]:
    """Loads published or random weights, or a file without our checks."""
    name = architecture(settings)
    by_name = settings.pretrained != "none" and not file
    tag = settings.pretrained if by_name and ":" not in name else None
    changes = {"force_quick_gelu": needs_quick_gelu(settings)}
    net = _create(name, changes, pretrained=tag, load_weights=by_name, require_pretrained=by_name)
    if file:
        open_clip.load_checkpoint(net, str(file))
    return net, open_clip.get_tokenizer(name)


def load_weights(net: Any, file: Path, settings: ModelSettings) -> None:
    """Loads a file into a model that stays as it was built."""
    if file.suffix == ".npz":
        open_clip.load_checkpoint(net, str(file))
    else:
        load_whole(net, _converted(net, weights_in(file, net, settings.ignore)), file)


def _create(name: str, changes: dict[str, Any], **options: Any) -> Any:
    net = open_clip.create_model(name, pretrained_text=False, **changes, **options).eval()
    net.model_cfg = config = open_clip.get_model_config(name)
    if changes.get("force_quick_gelu"):
        config["quick_gelu"] = True
    for table, key in (("vision_cfg", "image_size"), ("text_cfg", "context_length")):
        if f"force_{key}" in changes:
            config[table][key] = changes[f"force_{key}"]
    return net


def _from_file(file: Path, settings: ModelSettings, note: Note) -> tuple[Any, Any]:
    refuse_stand_in(file)
    name = named = architecture(settings)
    if file.with_name(CONFIG_FILE).is_file() and named != f"local-dir:{file.parent}":
        name = f"local-dir:{file.parent}"
        note(f"the model is built as the {CONFIG_FILE} beside {file.name} says, and not by model.name")
    net = _create(name, {}, load_weights=False)
    changes: dict[str, Any] = {}
    if file.suffix == ".npz":
        load_weights(net, file, settings)
    else:
        weights = _converted(net, weights_in(file, net, settings.ignore))
        if changes := _changes_for(net, weights, file.name, note):
            net = _create(name, changes, load_weights=False)
        load_whole(net, weights, file)
    # The tokenizer's files need not lie beside the weights, where the name's will do.
    text = net.model_cfg.get("text_cfg")
    same_text = name == named or open_clip.get_model_config(named).get("text_cfg") == text
    return net, open_clip.get_tokenizer(named if same_text else name, changes.get("force_context_length"))


def _converted(net: Any, weights: Tensors) -> Tensors:
    """Renames the tensors of open_clip's earlier versions and of its forks."""
    weights = convert_naflex_state_dict(net, convert_state_dict(net, weights))
    return weights if hasattr(net, "positional_embedding") else convert_to_custom_text_state_dict(weights)


def _changes_for(net: Any, weights: Tensors, file: str, note: Note) -> dict[str, Any]:
    """Reads sizes and the activation from the tensors, which the library would interpolate unasked."""
    built = net.state_dict()
    changes: dict[str, Any] = {}
    size = net.model_cfg.get("vision_cfg", {}).get("image_size", 224)
    for name in built.keys() & weights.keys() & {*IMAGE_POSITIONS}:
        if isinstance(size, int) and (side := side_for(weights[name], built[name], size)) != size:
            changes["force_image_size"] = side
            note(f"{file} was made for images of {side} px, and is run at that size, not at {size}")
    for name in built.keys() & weights.keys() & {*TEXT_POSITIONS}:
        if more := len(weights[name]) - len(built[name]):
            changes["force_context_length"] = length = net.context_length + more
            note(f"{file} was made for texts of {length} tokens, and is run so, not at {net.context_length}")
    # Only OpenAI's own files have this entry.
    if "input_resolution" in weights and not net.model_cfg.get("quick_gelu"):
        changes["force_quick_gelu"] = True
        note(f"{file} is in OpenAI's format, so it is run with QuickGELU")
    return changes
