"""A model of the open_clip library."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
from open_clip.push_to_hf_hub import save_for_hf
from open_clip.transform import PreprocessCfg, image_transform_v2
from open_clip.transformer import Transformer, VisionTransformer
from torch import Tensor, nn
from torchvision.transforms import Compose

from picca_engine.devices.placement import Placement, without_autocast
from picca_engine.devices.recording import Recorder
from picca_engine.models.adapters import Adapters
from picca_engine.models.encoder import Backbone, Resizer
from picca_engine.models.hooks import Hooks
from picca_engine.models.open_clip.blocks import LeanQuickGelu, packed_state, split_attention, use_lean_gelu
from picca_engine.models.open_clip.hub_towers import save_tower
from picca_engine.models.open_clip.towers import PooledTower
from picca_engine.settings.profile import Fit

RESIZE_MODES = {"crop": "shortest", "pad": "longest", "squash": "squash"}


class OpenClipBackbone(Backbone):
    net: Any
    library = "open_clip"
    image_tower = "visual"

    def __init__(self, net: Any, tokenizer: Callable[[list[str]], Tensor]) -> None:
        preprocess = PreprocessCfg(**open_clip.get_model_preprocess_cfg(net))
        super().__init__(net, preprocess.mean, preprocess.std)
        self.resizer = _resizer(preprocess)
        self.logit_scale = net.logit_scale.exp().item()
        self.logit_bias = None if net.logit_bias is None else net.logit_bias.item()
        self.text_tower = "text" if hasattr(net, "text") else "transformer"
        self.tokenizer = tokenizer
        text = getattr(net, "text", net)
        # Only under a causal mask, pooled at the end-of-text token, does padding change nothing.
        self._trims = (
            getattr(text, "attn_mask", None) is not None
            and getattr(text, "cls_emb", None) is None
            and getattr(text, "pool_type", getattr(text, "text_pool_type", None)) == "argmax"
        )
        split_attention(net)
        use_lean_gelu(net)
        for module in net.modules():
            # Otherwise timm's EVA, BEiT and Swin V2 read their fused qkv's weight, and bypass its adapter.
            if hasattr(module, "qkv_bias_separate"):
                module.qkv_bias_separate = True
        visual = net.visual
        pools_class_token = (
            type(visual) is VisionTransformer
            and visual.pool_type == "tok"
            and visual.attn_pool is None
            and not visual.output_tokens
        )
        self._images = _pooled(visual.transformer, None) if pools_class_token else None
        self._outer_hooks = Hooks([visual, visual.transformer, visual.ln_post] if self._images else [])
        self._texts = _pooled(net.transformer, self._causal) if self._trims and text is net else None

    def _resizer_for(self, fit: Fit) -> Resizer:
        preprocess = open_clip.get_model_preprocess_cfg(self.net) | {"resize_mode": RESIZE_MODES[fit]}
        open_clip.set_model_preprocess_cfg(self.net, preprocess)
        return _resizer(PreprocessCfg(**preprocess))

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        tokens = self.tokenizer(list(texts))
        whole = torch.full((len(tokens),), tokens.shape[1])
        return tokens, tokens.argmax(dim=1) + 1 if self._trims else whole

    def tune(self, adapters: Adapters, placement: Placement, recorder: Recorder, adapted: int) -> None:
        towers = [tower for tower in (self._images, self._texts) if tower]
        for tower in towers:
            tower.tune(adapters, placement, recorder, adapted)
        self.frozen_stage = ""
        if any(tower.cut for tower in towers):
            # Models with equal weights can differ in these.
            is_quick = any(isinstance(module, LeanQuickGelu) for module in self.net.modules())
            tokens = self.tokenizer(["A Red_Fox."])[0, :8].tolist()
            self.frozen_stage = f"tapped, all but {adapted} blocks, QuickGELU {is_quick}, tokens {tokens}"

    def image_features(self, pixels: Tensor) -> Tensor:
        return self._images.lower(self._patches(pixels)) if self._images and self._images.cut else pixels

    def embed_images(self, features: Tensor) -> Tensor:
        visual, tower = self.net.visual, self._images
        if not tower or (not tower.cut and self._outer_hooks.exist()):
            return self.net.encode_image(self.normalised(features))
        token = tower.upper(features if tower.cut else self._patches(features))
        return _projected(token, visual.ln_post, visual.proj)

    def head_features(self, features: Tensor) -> list[Tensor]:
        visual, tower = self.net.visual, self._images
        if not tower:
            return super().head_features(features)
        token, *means = tower.tapped(features if tower.cut else self._patches(features))
        return [_projected(token, visual.ln_post, visual.proj), *means]

    @property
    def has_last_stage(self) -> bool:
        return bool(self._images and self._images.has_last_stage)

    def last_inputs(self, features: Tensor) -> Tensor:
        assert self._images is not None
        return self._images.last_inputs(features if self._images.cut else self._patches(features))

    def last_patches(self, features: Tensor) -> Tensor:
        assert self._images is not None
        return self._images.last_patches(features if self._images.cut else self._patches(features))

    def regathered(self, inputs: Tensor, patches: Tensor, counts: Tensor) -> Tensor:
        assert self._images is not None
        return self._images.regathered(inputs, patches, counts)

    def last_stage(self, inputs: Tensor) -> Tensor:
        assert self._images is not None
        return _projected(self._images.last_stage(inputs), self.net.visual.ln_post, self.net.visual.proj)

    def text_features(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        if not (self._texts and self._texts.cut):
            return tokens
        real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        return self._texts.lower(self._words(tokens)) * real[..., None]

    def embed_texts(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Embeds trimmed texts, where CLIP.encode_text would insist on the whole context."""
        net, tower = self.net, self._texts
        if not tower:
            return net.encode_text(features)
        token = tower.upper(features if tower.cut else self._words(features), lengths)
        return _projected(token, net.ln_final, net.text_projection)

    @property
    def takes_text_rows(self) -> bool:
        return bool(self._texts and self._texts.whole)

    def embed_text_rows(self, tokens: Tensor, positions: Tensor, ends: Tensor) -> Tensor:
        assert self._texts is not None
        net = self.net
        slots = torch.arange(tokens.shape[1], device=tokens.device)
        # A token sees itself, and as many slots before it as its position says.
        back = slots[:, None] - slots
        mask = torch.where((back >= 0) & (back <= positions[:, None, :, None]), 0.0, -torch.inf)
        hidden = self._texts.packed(net.token_embedding(tokens) + net.positional_embedding[positions], mask)
        return _projected(hidden.flatten(0, 1).index_select(0, ends), net.ln_final, net.text_projection)

    def _patches(self, pixels: Tensor) -> Tensor:
        visual = self.net.visual
        patches = visual.conv1(self.normalised(pixels)).flatten(2).transpose(1, 2).float()
        # An ONNX trace would take len() for a constant.
        first = visual.class_embedding.expand(patches.shape[0], 1, -1)
        return visual.ln_pre(torch.cat([first, patches], dim=1) + visual.positional_embedding)

    def _words(self, tokens: Tensor) -> Tensor:
        return self.net.token_embedding(tokens) + self.net.positional_embedding[: tokens.shape[1]]

    def _causal(self, length: int) -> Tensor:
        return self.net.attn_mask[:length, :length]

    def enable_gradient_checkpointing(self) -> None:
        self.net.set_grad_checkpointing(True)

    def library_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return packed_state(self.net, state)

    def save(self, folder: Path, state: Mapping[str, Tensor]) -> None:
        config = copy.deepcopy(self.net.model_cfg)
        save_tower(self.net, config.get("text_cfg", {}), folder)
        save_for_hf(self.net, self.tokenizer, config, folder, skip_weights=True)
        # It leaves out some of the preprocessing, such as the colour of the padding.
        file, preprocess = folder / "open_clip_config.json", open_clip.get_model_preprocess_cfg(self.net)
        file.write_text(json.dumps(json.loads(file.read_text()) | {"preprocess_cfg": preprocess}, indent=2))
        safetensors.torch.save_file(dict(state), folder / "open_clip_model.safetensors")


def _resizer(preprocess: PreprocessCfg) -> Resizer:
    # The last two steps convert and normalise, which we do on the device.
    resize = Compose(image_transform_v2(preprocess, is_train=False).transforms[:-2])
    return Resizer(resize, preprocess.input_size[1:], repr(preprocess))


def _pooled(transformer: nn.Module, mask: Callable[[int], Tensor] | None) -> PooledTower | None:
    return PooledTower(transformer, mask) if type(transformer) is Transformer else None


def _projected(token: Tensor, norm: nn.Module, projection: nn.Linear | Tensor | None) -> Tensor:
    with without_autocast(token.device):
        pooled = norm(token.float())
        if isinstance(projection, nn.Linear):
            return projection(pooled)
        return pooled if projection is None else pooled @ projection
