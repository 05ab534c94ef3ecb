"""Models of the open_clip library, by name, from the hub or from a folder."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from open_clip.push_to_hf_hub import save_for_hf
from open_clip.transform import PreprocessCfg, image_transform_v2
from open_clip.transformer import text_global_pool
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision.transforms import Compose

from picca_engine.contract.errors import InputError, Progress, suggest
from picca_engine.contract.settings import ModelSettings
from picca_engine.models.backbone import Backbone, Resizer
from picca_engine.models.hub import fetch, loading
from picca_engine.models.in_place_blocks import can_run_in_place, run_in_place
from picca_engine.models.names import check_folder, weights_file, with_scheme
from picca_engine.models.packed_blocks import PackedBlocks, pack
from picca_engine.models.shortcuts import class_token, needs_only_the_class_token, use_lean_gelu
from picca_engine.models.split_attention import packed_state, split_attention

WAY_OUT = (
    "Run `picca-tui check PROFILE --download` where huggingface.co answers, or set model.pretrained to a "
    'checkpoint file, or model.name to "local-dir:FOLDER". A model of transformers is named '
    '"transformers:REPO"'
)


class OpenClipBackbone(Backbone):
    net: Any
    library = "open_clip"
    image_tower = "visual"

    def __init__(self, net: Any, tokenizer: Callable[[list[str]], Tensor]) -> None:
        preprocess = PreprocessCfg(**open_clip.get_model_preprocess_cfg(net))
        super().__init__(net, preprocess.mean, preprocess.std)
        # The last two steps convert and normalise, which we do on the device.
        resize = Compose(image_transform_v2(preprocess, is_train=False).transforms[:-2])
        self.resizer = Resizer(resize, preprocess.input_size[1:], repr(preprocess))
        self.logit_scale = net.logit_scale.exp().item()
        self.logit_bias = None if net.logit_bias is None else net.logit_bias.item()
        self.text_tower = "text" if hasattr(net, "text") else "transformer"
        self._tokenizer = tokenizer
        text = getattr(net, "text", net)
        # Only under a causal mask, pooled at the end-of-text token, does padding change nothing.
        self._trims = (
            getattr(text, "attn_mask", None) is not None
            and getattr(text, "cls_emb", None) is None
            and getattr(text, "pool_type", getattr(text, "text_pool_type", None)) == "argmax"
        )
        split_attention(net)
        use_lean_gelu(net)
        self._packed_images: PackedBlocks | None = None
        self._packed_texts: PackedBlocks | None = None

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        tokens = self._tokenizer(list(texts))
        whole = torch.full((len(tokens),), tokens.shape[1])
        return tokens, tokens.argmax(dim=1) + 1 if self._trims else whole

    def embed_images(self, features: Tensor) -> Tensor:
        visual, pixels = self.net.visual, self.normalised(features)
        if not needs_only_the_class_token(visual):
            return self.net.encode_image(pixels)
        pooled = visual.ln_post(self._class_token(visual.transformer, visual._embeds(pixels)))[:, 0]
        return pooled if visual.proj is None else pooled @ visual.proj

    def _class_token(self, transformer: Any, hidden: Tensor) -> Tensor:
        if self._packed_images and self._packed_images.usable:
            return self._packed_images(hidden, first_only=True)
        *blocks, last = transformer.resblocks
        if not torch.compiler.is_compiling() and can_run_in_place(blocks, hidden):
            return class_token(last, run_in_place(blocks, hidden))
        for block in blocks:
            recomputed = transformer.grad_checkpointing
            hidden = checkpoint(block, hidden, use_reentrant=False) if recomputed else block(hidden)
        return class_token(last, hidden)

    def embed_texts(self, features: Tensor, lengths: Tensor) -> Tensor:
        net, length = self.net, features.shape[1]
        if self.text_tower == "text" or not self._trims:
            return net.encode_text(features)
        # CLIP.encode_text, which insists on the whole context.
        hidden = net.token_embedding(features) + net.positional_embedding[:length]
        if self._packed_texts and self._packed_texts.usable:
            hidden = self._packed_texts(hidden, causal=True)
        else:
            hidden = net.transformer(hidden, attn_mask=net.attn_mask[:length, :length])
        pooled = net.ln_final(text_global_pool(hidden, features, "argmax"))
        if isinstance(net.text_projection, nn.Linear):
            return net.text_projection(pooled)
        return pooled if net.text_projection is None else pooled @ net.text_projection

    def use_large_kernels(self) -> None:
        towers = self.net.visual, self.net
        self._packed_images, self._packed_texts = (pack(getattr(one, "transformer", None)) for one in towers)

    def recorded_step(self) -> AbstractContextManager[None]:
        # The texts' shape changes from step to step.
        return self._packed_images.recording_once() if self._packed_images else nullcontext()

    def drop_recordings(self) -> None:
        if self._packed_images:
            self._packed_images.recording = None

    def enable_gradient_checkpointing(self) -> None:
        self.net.set_grad_checkpointing(True)

    def library_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return packed_state(self.net, state)

    def save(self, folder: Path, state: Mapping[str, Tensor], settings: ModelSettings) -> None:
        config = open_clip.get_model_config(_architecture(settings))
        if needs_quick_gelu(settings):
            config["quick_gelu"] = True
        save_for_hf(self.net, self._tokenizer, config, folder, skip_weights=True)
        # It leaves out some of the preprocessing, such as the colour of the padding.
        file, preprocess = folder / "open_clip_config.json", open_clip.get_model_preprocess_cfg(self.net)
        file.write_text(json.dumps(json.loads(file.read_text()) | {"preprocess_cfg": preprocess}, indent=2))
        safetensors.torch.save_file(dict(state), folder / "open_clip_model.safetensors")


def _architecture(settings: ModelSettings) -> str:
    """OpenAI writes ViT-B/16, which only some of open_clip's functions take."""
    return settings.name if ":" in settings.name else settings.name.replace("/", "-")


def check_open_clip(settings: ModelSettings) -> str | None:
    """Refuse what cannot work. Returns the hub repository that holds the weights, if one does."""
    name, pretrained = settings.name, settings.pretrained
    scheme, _, place = name.partition(":")
    if scheme == "local-dir":
        check_folder(scheme, place)
    elif scheme != "hf-hub" and _architecture(settings) not in open_clip.list_models():
        raise InputError(f"model.name is {name!r}; {_what_was_meant(name)}")
    if weights_file(settings) or pretrained == "none" or scheme == "local-dir":
        return None
    if scheme == "hf-hub":
        return place
    tags = open_clip.list_pretrained_tags_by_model(_architecture(settings))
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
    return open_clip.get_pretrained_cfg(_architecture(settings), settings.pretrained)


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
        return net.eval(), open_clip.get_tokenizer(_architecture(settings))


def load_open_clip(settings: ModelSettings, progress: Progress) -> OpenClipBackbone:
    return OpenClipBackbone(*create_open_clip(settings, progress))
