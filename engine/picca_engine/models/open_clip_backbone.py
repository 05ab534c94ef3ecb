"""Models of the open_clip library, by name, from the hub or from a folder."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from open_clip.transform import PreprocessCfg, image_transform_v2
from open_clip.transformer import text_global_pool
from torch import Tensor, nn
from torchvision.transforms import Compose

from picca_engine.contract.errors import InputError, Progress, suggest
from picca_engine.contract.settings import ModelSettings
from picca_engine.models.backbone import Backbone, Resizer
from picca_engine.models.hub import fetch, loading
from picca_engine.models.split_attention import split_attention

WAY_OUT = (
    "Run `picca-tui check PROFILE --download` where huggingface.co answers, or set model.pretrained to a "
    'checkpoint file, or model.name to "local-dir:FOLDER"'
)


class OpenClipBackbone(Backbone):
    net: Any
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

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        tokens = self._tokenizer(list(texts))
        return tokens, tokens.argmax(dim=1) + 1 if self._trims else torch.full(
            (len(tokens),), tokens.shape[1]
        )

    def embed_images(self, features: Tensor) -> Tensor:
        return self.net.encode_image(self.normalised(features))

    def embed_texts(self, features: Tensor, lengths: Tensor) -> Tensor:
        net, length = self.net, features.shape[1]
        if self.text_tower == "text" or not self._trims:
            return net.encode_text(features)
        # CLIP.encode_text, which insists on the whole context.
        hidden = net.token_embedding(features) + net.positional_embedding[:length]
        hidden = net.transformer(hidden, attn_mask=net.attn_mask[:length, :length])
        pooled = net.ln_final(text_global_pool(hidden, features, "argmax"))
        if isinstance(net.text_projection, nn.Linear):
            return net.text_projection(pooled)
        return pooled if net.text_projection is None else pooled @ net.text_projection

    def enable_gradient_checkpointing(self) -> None:
        self.net.set_grad_checkpointing(True)


def check_open_clip(settings: ModelSettings) -> str | None:
    """Refuse what cannot work. Returns the hub repository that holds the weights, if one does."""
    name, pretrained = settings.name, settings.pretrained
    scheme, _, place = name.partition(":")
    is_file = Path(pretrained).is_absolute()
    if is_file and not Path(pretrained).is_file():
        raise InputError(f"model.pretrained is {pretrained!r}, which is no file; correct the path")
    if scheme == "local-dir" and not Path(place, "open_clip_config.json").is_file():
        raise InputError(
            f"model.name: {place} holds no open_clip_config.json; name an open_clip model's folder"
        )
    if scheme in ("local-dir", "hf-hub"):
        return place if scheme == "hf-hub" and pretrained != "none" and not is_file else None
    if name.replace("/", "-") not in open_clip.list_models():
        raise InputError(f"model.name is {name!r}; {suggest(name, ['bridge', *open_clip.list_models()])}")
    if pretrained == "none" or is_file:
        return None
    tags = open_clip.list_pretrained_tags_by_model(name.replace("/", "-"))
    if not _tag_config(settings):
        raise InputError(
            f"model.pretrained is {pretrained!r}; for {name}, {suggest(pretrained, [*tags, 'none'])}"
        )
    return _tag_config(settings).get("hf_hub", "").rpartition("/")[0] or None


def _tag_config(settings: ModelSettings) -> dict[str, Any]:
    return open_clip.get_pretrained_cfg(settings.name.replace("/", "-"), settings.pretrained)


def create_open_clip(settings: ModelSettings, progress: Progress) -> tuple[Any, Any]:
    """The library's own model and tokenizer, untouched."""
    repository, pretrained = check_open_clip(settings), settings.pretrained
    from_file = Path(pretrained).is_absolute()
    by_name = pretrained != "none" and not from_file
    with loading(f"{settings.name} ({pretrained})", WAY_OUT):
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
            # OpenAI's weights were trained with QuickGELU, whatever the name says.
            force_quick_gelu=_tag_config(settings).get("quick_gelu", False),
        )
        if from_file:
            open_clip.load_checkpoint(net, pretrained)
        return net.eval(), open_clip.get_tokenizer(settings.name)


def load_open_clip(settings: ModelSettings, progress: Progress) -> OpenClipBackbone:
    return OpenClipBackbone(*create_open_clip(settings, progress))
