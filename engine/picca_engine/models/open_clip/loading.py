"""Finds and loads a model of the open_clip library: by name, from the hub or from a folder."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import open_clip
from open_clip.convert import convert_state_dict
from open_clip.model import convert_to_custom_text_state_dict
from open_clip.naflex_convert import convert_naflex_state_dict
from open_clip.transform import merge_preprocess_dict

from picca_engine.errors import InputError, Progress, suggest
from picca_engine.models.checkpoint_files import refuse_stand_in
from picca_engine.models.modes import NoRandomWeights
from picca_engine.models.open_clip.hub_towers import locate_tower
from picca_engine.models.sources import (
    Note,
    cache_first,
    check_folder,
    loading,
    prefetch,
    weights_file,
    weights_in_folder,
    with_scheme,
)
from picca_engine.models.tokenizing import lower_if_trained_so, require_vocabulary
from picca_engine.models.weights import Tensors, load_whole, side_for, weights_in
from picca_engine.settings.profile import ModelSettings

WAY_OUT = (
    "Run `picca-tui check PROFILE --download` where huggingface.co answers, or set model.pretrained to a "
    'checkpoint file, or model.name to "local-dir:FOLDER". A model of transformers is named '
    '"transformers:REPO"'
)
CONFIG_FILE = "open_clip_config.json"
TOKENIZER_WAY_OUT = (
    "Run `picca-tui check PROFILE --download` where huggingface.co answers, or put its files in the "
    f'model\'s folder, with {CONFIG_FILE}. Some tokenizers need: pip install ".[transformers]"'
)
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
# Only OpenAI's own files have this entry.
OPENAI_MARK = "input_resolution"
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


def check_preprocess(settings: ModelSettings) -> None:
    """Refuses a `preprocess` that is no tag of the architecture, or where the weights bring their own."""
    is_bare = Path(settings.pretrained).is_absolute() or settings.pretrained == "none"
    tags = open_clip.list_pretrained_tags_by_model(architecture(settings)) if is_bare else []
    if settings.preprocess not in (choices := ["auto", "library", *tags]):
        raise InputError(
            f"model.preprocess is {settings.preprocess!r}; for {settings.name} ({settings.pretrained}), "
            f"{suggest(settings.preprocess, choices)}"
        )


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
    is_like_a_tag = settings.corrects_preprocessing and settings.preprocess != "auto"
    tag = settings.preprocess if is_like_a_tag else settings.pretrained
    return open_clip.get_pretrained_cfg(architecture(settings), tag).get("quick_gelu", False)


def _tag_config(settings: ModelSettings) -> dict[str, Any]:
    return open_clip.get_pretrained_cfg(architecture(settings), settings.pretrained)


@cache_first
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
    # The hub's cache never writes over a file, while a user may.
    start = nullcontext() if settings.pretrained == "none" else NoRandomWeights(maps_file=bool(repository))
    with loading(f"{settings.name} ({settings.pretrained})", WAY_OUT, source), start:
        if file and settings.strict:
            return _from_file(file, settings, note)
        if repository:
            prefetch(repository, USUAL_WEIGHTS[0], progress)
        return _by_the_library(file, settings)


def _by_the_library(file: Path | None, settings: ModelSettings) -> tuple[Any, Any]:
    """Loads published or random weights, or a file without our checks."""
    name = architecture(settings)
    by_name = settings.pretrained != "none" and not file
    tag = settings.pretrained if by_name and ":" not in name else None
    changes = {"force_quick_gelu": needs_quick_gelu(settings)}
    net = _create(name, file, changes, pretrained=tag, load_weights=by_name, require_pretrained=by_name)
    if file:
        open_clip.load_checkpoint(net, str(file))
    return net, _tokenizer(name, net, settings)


def load_weights(net: Any, file: Path, settings: ModelSettings) -> None:
    """Loads a file into a model that stays as it was built."""
    if file.suffix == ".npz":
        open_clip.load_checkpoint(net, str(file))
    else:
        load_whole(net, _converted(net, weights_in(file, net, settings.ignore)), file)


def _create(name: str, file: Path | None, changes: dict[str, Any], **options: Any) -> Any:
    config = open_clip.get_model_config(name)
    if changes.get("force_quick_gelu"):
        config["quick_gelu"] = True
    for table, key in (("vision_cfg", "image_size"), ("text_cfg", "context_length")):
        if f"force_{key}" in changes:
            config[table][key] = changes[f"force_{key}"]
    if (text := config.get("text_cfg", {})).get("hf_model_name"):
        folder = Path(name.partition(":")[2]) if name.startswith("local-dir:") else file and file.parent
        options["text_cfg"] = text | {
            "hf_model_name": locate_tower(text, folder),
            "hf_model_pretrained": False,
        }
    net = open_clip.create_model(name, pretrained_text=False, **changes, **options).eval()
    net.model_cfg = config
    return net


def _from_file(file: Path, settings: ModelSettings, note: Note) -> tuple[Any, Any]:
    refuse_stand_in(file)
    name = named = architecture(settings)
    beside = file.with_name(CONFIG_FILE)
    if beside.is_file() and named != f"local-dir:{file.parent}":
        name = f"local-dir:{file.parent}"
        note(f"the model is built as the {CONFIG_FILE} beside {file.name} says, and not by model.name")
    changes = {"force_quick_gelu": needs_quick_gelu(settings)}
    net = _create(name, file, changes, load_weights=False)
    is_from_openai = False
    if file.suffix == ".npz":
        load_weights(net, file, settings)
    else:
        weights = _converted(net, weights_in(file, net, settings.ignore))
        is_from_openai = OPENAI_MARK in weights
        if implied := _changes_for(net, weights, file.name, note):
            net = _create(name, file, changes | implied, load_weights=False)
        load_whole(net, weights, file)
    states_preprocessing = name != named and json.loads(beside.read_bytes()).get("preprocess_cfg")
    if settings.corrects_preprocessing and not states_preprocessing:
        _preprocess_as_published(net, settings, is_from_openai, note)
    # The tokenizer's files need not lie beside the weights, where the name's will do.
    texts = [open_clip.get_model_config(each).get("text_cfg", {}) for each in (named, name)]
    return net, _tokenizer(named if texts[0] == texts[1] else name, net, settings)


def _preprocess_as_published(net: Any, settings: ModelSettings, is_from_openai: bool, note: Note) -> None:
    """Gives a bare file the preprocessing of its name's tags, where the library would give it OpenAI's."""
    name = architecture(settings)
    tags = open_clip.list_pretrained_tags_by_model(name)
    if settings.preprocess != "auto":
        tags = [settings.preprocess]
    elif is_from_openai and "openai" in tags:
        tags = ["openai"]
    published = {tag: open_clip.get_pretrained_cfg(name, tag) for tag in tags}
    default = open_clip.get_model_preprocess_cfg(net)
    steps = [merge_preprocess_dict(default, config) for config in published.values()]
    if odd := [tag for tag, each in zip(tags, steps, strict=True) if each != steps[0]]:
        raise InputError(
            f"{settings.pretrained}: a file does not say how to preprocess images, and {name}'s tags "
            f"{tags[0]} and {odd[0]} differ in that; put its {CONFIG_FILE} beside it, or set "
            f"model.preprocess to the tag that it comes from: {', '.join(tags)}"
        )
    if steps and steps[0] != default:
        open_clip.set_model_preprocess_cfg(net, steps[0])
        note(f"images are normalised and scaled as for {name}'s tag {tags[0]}, not as for OpenAI's CLIP")
    # Whoever trains under such a name gets GELU, so the tags do not settle this.
    activations = {config.get("quick_gelu", False) for config in published.values()}
    if activations == {True} and not net.model_cfg.get("quick_gelu"):
        note(f'it is run with GELU; for the QuickGELU of that tag, set model.preprocess = "{tags[0]}"')


def _tokenizer(name: str, net: Any, settings: ModelSettings) -> Any:
    text = net.model_cfg.get("text_cfg", {})
    source = (
        name.removeprefix("local-dir:") if name.startswith("local-dir:") else text.get("hf_tokenizer_name")
    )
    with loading(f"{settings.name}: its tokenizer, from {source or 'open_clip'}", TOKENIZER_WAY_OUT):
        tokenizer = open_clip.get_tokenizer(name, text.get("context_length"))
    if settings.strict and hasattr(tokenizer, "tokenizer"):
        require_vocabulary(tokenizer.tokenizer, source)
        if settings.corrects_preprocessing and tokenizer.clean_fn("A") == "A":
            lower_if_trained_so(tokenizer.tokenizer, is_siglip=net.logit_bias is not None)
    return tokenizer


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
    if OPENAI_MARK in weights and not net.model_cfg.get("quick_gelu"):
        changes["force_quick_gelu"] = True
        note(f"{file} is in OpenAI's format, so it is run with QuickGELU")
    return changes
