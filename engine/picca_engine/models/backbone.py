"""What each model library has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.functional import pil_to_tensor

from picca_engine.compute.placement import Placement
from picca_engine.compute.recording import Recorder
from picca_engine.compute.seeds import seeded
from picca_engine.contract.settings import ModelSettings
from picca_engine.models.adapters import Adapters


@dataclass(frozen=True)
class Resizer:
    """From a decoded image to the uint8 pixels that a model takes. Sent to loader workers."""

    resize: Callable[[Image.Image], Image.Image]
    size: tuple[int, int]
    key: str
    """Equal only for resizers that give equal pixels; part of cache keys."""

    def __call__(self, image: Image.Image, augment_seed: int | None = None) -> Tensor:
        if augment_seed is None:
            return pil_to_tensor(self.resize(image))
        with seeded(augment_seed):
            crop = RandomResizedCrop(self.size, scale=(0.9, 1.0), interpolation=InterpolationMode.BICUBIC)
            return pil_to_tensor(crop(image))


class Backbone(nn.Module, ABC):
    """A dual encoder whose towers each have two stages.

    `*_features` is all that lies below the first adapter, so its output can be cached. `embed_*` is the
    rest; its output need not have unit length.
    """

    library = ""
    """The one that loads what `save` writes. Empty if there is none."""
    resizer: Resizer
    logit_scale: float
    logit_bias: float | None = None
    """Set for models trained with SigLIP's sigmoid loss."""
    image_tower: str
    """The name of a submodule of `net`."""
    text_tower: str
    frozen_stage = ""
    """Names the layers in the `*_features` stage, if it has any."""
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, net: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("pixel_mean", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("pixel_std", 255 * torch.tensor(std).view(3, 1, 1), persistent=False)

    def normalised(self, pixels: Tensor) -> Tensor:
        # In one buffer: temporaries of this size fragment the heap, and the peak then creeps up over a run.
        return pixels.to(self.pixel_mean.dtype, copy=True).sub_(self.pixel_mean).div_(self.pixel_std)

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Token ids (n, L) and each text's length (n,). Where padding matters, every length is L."""

    def image_features(self, pixels: Tensor) -> Tensor:
        return pixels

    def text_features(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        return tokens

    @abstractmethod
    def embed_images(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def embed_texts(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Past each text's length, `features` holds zeros."""

    @property
    def takes_text_rows(self) -> bool:
        return False

    def embed_text_rows(self, tokens: Tensor, positions: Tensor, ends: Tensor) -> Tensor:
        """Of texts that lie end to end: see `TextRows`."""
        raise NotImplementedError

    def tune(self, adapters: Adapters, placement: Placement, recorder: Recorder, adapted: int) -> None:
        """Choose the towers' form for a device, once the adapters are in.

        All but each tower's last `adapted` blocks may move into the `*_features` stage; with 0, none does.
        """

    def enable_gradient_checkpointing(self) -> None:
        """Models with too few adapted blocks to gain from it need not implement it."""

    def library_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From a state of `net` without adapters to one that the library's own model loads."""
        return dict(state)

    def save(self, folder: Path, state: Mapping[str, Tensor], settings: ModelSettings) -> None:
        """Write a `library_state`, with all else that the library needs to load it."""
        raise NotImplementedError
