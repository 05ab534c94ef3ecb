"""From a profile to a model with adapters, on its device."""

import hashlib
from dataclasses import replace
from typing import Any

import torch
import xxhash
from torch import nn

from picca_engine.contract.export_record import verify_named_export
from picca_engine.devices.placement import Placement, seeded
from picca_engine.errors import InputError, Progress, ignore_progress
from picca_engine.models.adapters import Adapters
from picca_engine.models.disk_cache import DiskCache
from picca_engine.models.encoder import Backbone, DualEncoder
from picca_engine.models.open_clip.backbone import OpenClipBackbone
from picca_engine.models.open_clip.loading import check_open_clip, check_preprocess, create_open_clip
from picca_engine.models.sources import OWN_WEIGHTS, is_downloaded
from picca_engine.settings.profile import CacheSettings, LoraSettings, ModelSettings, Profile

NOT_DOWNLOADED = "not downloaded yet"
# Fewer bytes are hashed in a twentieth of a second.
LEAST_REMEMBERED_BYTES = 10**8


def load_backbone(model: ModelSettings, lora: LoraSettings, cache: DiskCache, progress: Progress) -> Backbone:
    progress("loading the model", 0, 0)
    check_preprocess(model)
    verify_named_export(model)
    backbone: Backbone
    notes: list[str] = []
    # The other two kinds import peft or transformers' models, which takes most of a second.
    if model.name == "bridge":
        from picca_engine.models import bridge

        _check_bridge(model)
        backbone = bridge.load_bridge(lora.blocks, cache, progress)
    elif model.name.startswith("transformers:"):
        from picca_engine.models.transformers_backbone import load_transformers

        backbone = load_transformers(model, progress, notes.append)
    else:
        backbone = OpenClipBackbone(*create_open_clip(model, progress, notes.append))
    # A model that had to be downloaded was begun twice.
    backbone.notes = list(dict.fromkeys(notes))
    backbone.fit_images(model.fit)
    return backbone


def build_model(
    profile: Profile, placement: Placement, progress: Progress = ignore_progress, *, live: bool = True
) -> DualEncoder:
    cache = DiskCache(profile.cache)
    with seeded(profile.train.seed):
        backbone = load_backbone(profile.model, profile.lora, cache, progress)
        weights_hash = _hash_weights(backbone.net, cache)
        adapters = Adapters(backbone, profile.lora, live)
    backbone.resizer = replace(backbone.resizer, least_area=profile.train.crop_area, flips=profile.train.flip)
    if profile.train.gradient_checkpointing:
        backbone.enable_gradient_checkpointing()
    model = _encoder(backbone, adapters, placement, weights_hash, profile)
    return _tried(model) if live else model


def _encoder(
    backbone: Backbone, adapters: Adapters, placement: Placement, weights_hash: str, profile: Profile
) -> DualEncoder:
    # A ViT's tokens weigh four times its pixels, and a GPU makes them about as fast as a disk returns them.
    adapted = profile.lora.blocks if placement.saves_flops else 0
    return DualEncoder(backbone, adapters, placement, weights_hash, profile.train.micro_batch, adapted)


def build_frozen_model(
    settings: ModelSettings, placement: Placement, progress: Progress = ignore_progress
) -> DualEncoder:
    """Builds a model that is only measured, with no adapters. Random weights come from seed 0."""
    cache = DiskCache(CacheSettings())
    with seeded(0):
        backbone = load_backbone(settings, LoraSettings(), cache, progress)
    return DualEncoder(backbone, Adapters(backbone, None), placement, _hash_weights(backbone.net, cache))


def adopt_model(net: nn.Module, tokenizer: Any, profile: Profile, placement: Placement) -> DualEncoder:
    """Adds adapters, in place, to a model that the caller has loaded."""
    if hasattr(net, "peft_config"):
        raise InputError("the model has peft adapters already; load it afresh, or merge them into it")
    if any(parameter.dtype != torch.float32 for parameter in net.parameters()):
        raise InputError("the model's weights are not all float32; load it so, and use autocast for speed")
    if hasattr(net, "get_image_features") and hasattr(tokenizer, "image_processor"):
        from picca_engine.models.transformers_backbone import TransformersBackbone

        backbone: Backbone = TransformersBackbone(net, tokenizer, profile.model)
    elif hasattr(net, "visual") and callable(tokenizer):
        backbone = OpenClipBackbone(net, tokenizer)
    else:
        raise InputError(
            f"got a {type(net).__name__} and a {type(tokenizer).__name__}; give an open_clip model and its "
            "tokenizer, or a transformers model and its processor"
        )
    with seeded(profile.train.seed):
        weights_hash = _hash_weights(net, DiskCache(profile.cache))
        adapters = Adapters(backbone, profile.lora)
    return _tried(_encoder(backbone, adapters, placement, weights_hash, profile))


def check_model(settings: ModelSettings, download: bool, progress: Progress = ignore_progress) -> str:
    """Says in one line where the weights come from. With `download`, they and the tokenizer are fetched."""
    check_preprocess(settings)
    if download:
        load_backbone(settings, LoraSettings(), DiskCache(CacheSettings()), progress)
        return f"{settings.name}: loads"
    if settings.name == "bridge":
        from picca_engine.models import bridge

        _check_bridge(settings)
        repositories = [bridge.IMAGE_MODEL, bridge.TEXT_MODEL]
    elif repository := _repository_of(settings):
        repositories = [repository]
    else:
        return f"{settings.name}: {'random weights' if settings.pretrained == 'none' else 'local weights'}"
    missing = [repository for repository in repositories if not is_downloaded(repository)]
    if missing:
        return f"{settings.name}: {NOT_DOWNLOADED}; a run or --download fetches {', '.join(missing)}"
    return f"{settings.name}: downloaded"


def _repository_of(settings: ModelSettings) -> str | None:
    if not settings.name.startswith("transformers:"):
        return check_open_clip(settings)
    from picca_engine.models.transformers_backbone import check_transformers

    return check_transformers(settings)


def _check_bridge(settings: ModelSettings) -> None:
    if settings.pretrained not in OWN_WEIGHTS:
        raise InputError(
            f"model.pretrained is {settings.pretrained!r}, but bridge has its own weights; remove the key"
        )


def _hash_weights(net: nn.Module, cache: DiskCache) -> str:
    """Returns the weights' SHA-256, which the cache keeps under a ten times faster hash of the same bytes."""
    state = net.state_dict()

    def digest(hasher: Any) -> bytes:
        for name, tensor in state.items():
            hasher.update(name.encode())
            hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return hasher.digest()

    if sum(tensor.nbytes for tensor in state.values()) < LEAST_REMEMBERED_BYTES:
        return digest(hashlib.sha256()).hex()
    key = ["weights", digest(xxhash.xxh3_128()).hex()]
    entry = cache.remember(key, lambda: {"sha256": torch.tensor(list(digest(hashlib.sha256())))})
    return bytes(entry["sha256"].tolist()).hex()


@torch.no_grad()
def _tried(model: DualEncoder) -> DualEncoder:
    """Refuses layers whose weights are read without calling them."""
    called: set[nn.Module] = set()
    layers = model.adapters.layers
    hooks = [
        layer.register_forward_pre_hook(lambda module, _: called.add(module)) for layer in layers.values()
    ]
    model.embed_images(model.blank_image)
    model.dim = model.embed_texts(model.prepare_texts(["a photo."])).shape[1]
    for hook in hooks:
        hook.remove()
    for name, layer in layers.items():
        if layer not in called:
            raise InputError(
                f"model.name: this model bypasses {name}, so an adapter there would never learn; "
                f"freeze its {model.adapters.tower_of[name]} tower with lora.towers, or choose another model"
            )
    return model
