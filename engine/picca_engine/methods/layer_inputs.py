"""What the adapted layers read, for methods that protect those inputs."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.batches.feed import TaskInputs
from picca_engine.batches.texts import TextBank
from picca_engine.devices.placement import without_autocast
from picca_engine.models.adapters import Adapters
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.hooks import PassiveHook

SAME_INPUT = re.compile(r"\.([qkv]_proj|query|key|value)$")
TEXTS_AT_ONCE = 256


def input_name(layer: str) -> str:
    """Returns the name of a layer's input, which q, k and v share."""
    return SAME_INPUT.sub(".qkv", layer)


def input_towers(adapters: Adapters) -> dict[str, str]:
    return {input_name(layer): tower for layer, tower in adapters.tower_of.items()}


def is_fresh(adapters: Adapters) -> bool:
    """Whether the output factors are zero. Aiming then changes no output, and on resume nothing at all."""
    return not any(factor.any() for name, factor in adapters.parameters().items() if "lora_B" in name)


def private_images(feed: TaskInputs, images: int) -> dict[str, int]:
    """Returns how many images are behind each tower whose inputs tell of single images.

    Class prompts are names, but a caption describes a single image.
    """
    has_captions = feed.phrases.template is None
    return {"image": images} | ({"text": min(images, len(feed.phrases))} if has_captions else {})


@contextmanager
def watching_inputs(
    adapters: Adapters, notice: Callable[[str, Tensor], None], *, every_token: bool = True
) -> Iterator[None]:
    """Calls `notice` with each layer input's name, and (images or texts, tokens or patches, width) of it.

    Without `every_token`, a tower's last block may show only what reaches the embedding.
    """

    def record(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        rows, base = inputs[0], layer.base_layer
        if isinstance(base, nn.Conv2d):
            rows = functional.unfold(rows, base.kernel_size, base.dilation, base.padding, base.stride).mT  # type: ignore[arg-type]
        with without_autocast(rows.device):
            notice(name, rows.reshape(len(rows), -1, rows.shape[-1]))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in {input_name(name): layer for name, layer in adapters.layers.items()}.items():
            hook = (partial if every_token else PassiveHook)(record, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield


def show_texts(model: DualEncoder, bank: TextBank, indices: np.ndarray) -> None:
    """Passes texts through the model, those of one length together, so that no padding is recorded."""
    for part in np.split(indices, range(TEXTS_AT_ONCE, len(indices), TEXTS_AT_ONCE)):
        texts = bank.take(part)
        for length in np.unique(texts.lengths):
            model.embed_texts(texts.rows(np.flatnonzero(texts.lengths == length)))
