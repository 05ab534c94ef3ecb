"""Finds and loads a model of the open_clip library: by name, from the hub or from a folder."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import open_clip
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from picca_engine.errors import InputError, Progress, suggest
from picca_engine.models.sources import check_folder, fetch, loading, weights_file, with_scheme
from picca_engine.settings.profile import ModelSettings

WAY_OUT = (
    "Run `picca-tui check PROFILE --download` where huggingface.co answers, or set model.pretrained to a "
    'checkpoint file, or model.name to "local-dir:FOLDER". A model of transformers is named '
    '"transformers:REPO"'
)


def architecture(settings: ModelSettings) -> str:
    """OpenAI writes ViT-B/16, which only some of open_clip's functions take."""
    return settings.name if ":" in settings.name else settings.name.replace("/", "-")


def check_open_clip(settings: ModelSettings) -> str | None:
    """Refuse what cannot work. Returns the hub repository that holds the weights, if one does."""
    name, pretrained = settings.name, settings.pretrained
    scheme, _, place = name.partition(":")
    if scheme == "local-dir":
        check_folder(scheme, place)
    elif scheme != "hf-hub" and architecture(settings) not in open_clip.list_models():
        raise InputError(f"model.name is {name!r}; {_what_was_meant(name)}")
    if weights_file(settings) or pretrained == "none" or scheme == "local-dir":
        return None
    if scheme == "hf-hub":
        return place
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
    """open_clip warns of random weights even where it was told to load none."""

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
    """OpenAI's weights were trained with QuickGELU, whatever the name says."""
    return _tag_config(settings).get("quick_gelu", False)


def _tag_config(settings: ModelSettings) -> dict[str, Any]:
    return open_clip.get_pretrained_cfg(architecture(settings), settings.pretrained)


def create_open_clip(settings: ModelSettings, progress: Progress) -> tuple[Any, Any]:
    """The library's own model and tokenizer, untouched."""
    repository, pretrained = check_open_clip(settings), settings.pretrained
    from_file = Path(pretrained).is_absolute()
    by_name = pretrained != "none" and not from_file
    with (
        loading(f"{settings.name} ({pretrained})", WAY_OUT),
        nullcontext() if by_name else _weights_not_wanted(),
    ):
        if repository:
            # Only for the progress: open_clip knows the other names that weights may have.
            with suppress(EntryNotFoundError, HfHubHTTPError):
                fetch(repository, "open_clip_model.safetensors", progress)
        net = open_clip.create_model(
            settings.name,
            pretrained=pretrained if by_name and ":" not in settings.name else None,
            load_weights=by_name,
            require_pretrained=by_name,
            pretrained_text=False,
            force_quick_gelu=needs_quick_gelu(settings),
        )
        if from_file:
            open_clip.load_checkpoint(net, pretrained)
        return net.eval(), open_clip.get_tokenizer(architecture(settings))
