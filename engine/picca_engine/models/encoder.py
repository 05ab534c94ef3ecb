"""The model as methods and scorers use it (`DualEncoder`), over what each library provides (`Backbone`)."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.functional import pil_to_tensor

from picca_engine import limits
from picca_engine.devices.placement import Placement, seeded
from picca_engine.devices.recording import Recorder
from picca_engine.models.adapters import Adapters
from picca_engine.models.modes import OneDnnProducts, prefers_onednn
from picca_engine.settings.profile import Fit


@dataclass(frozen=True)
class Resizer:
    """Turns a decoded image into the uint8 pixels that a model takes. It is sent to loader workers."""

    resize: Callable[[Image.Image], Image.Image]
    size: tuple[int, int]
    key: str
    """A part of cache keys, equal only for resizers that give equal pixels."""
    keeps_whole: bool = False
    """Whether `model.fit` keeps a wide image's ends. Augmentation would crop them, so it then comes last."""
    least_area: float = 0.9
    """The least share of an image that an augmenting crop keeps."""
    flips: bool = False

    @property
    def crops(self) -> bool:
        """Whether the ends of a wide image are lost."""
        ends = Image.new("RGB", (160, 20), "white")
        ends.paste("black", (20, 0, 140, 20))
        return not np.asarray(self.resize(ends))[self.size[0] // 2].any()

    def __call__(self, image: Image.Image, augment_seed: int | None = None) -> Tensor:
        if augment_seed is None:
            return pil_to_tensor(self.resize(image))
        with seeded(augment_seed):
            crop = RandomResizedCrop(
                self.size, (self.least_area, 1.0), interpolation=InterpolationMode.BICUBIC
            )
            pixels = pil_to_tensor(crop(self.resize(image) if self.keeps_whole else image))
            return pixels.flip(-1) if self.flips and torch.rand(()) < 0.5 else pixels


def plain_resizer(size: tuple[int, int], fit: Fit) -> Resizer:
    """Makes a resizer of Pillow alone, for a model whose library brings none."""
    return Resizer(partial(_fitted, size[::-1], fit), size, f"{fit} {size} by Pillow")


def _fitted(size: tuple[int, int], fit: Fit, image: Image.Image) -> Image.Image:
    if fit == "squash":
        return image.resize(size)
    return ImageOps.fit(image, size) if fit == "crop" else ImageOps.pad(thick_enough(image, size), size)


def thick_enough(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Thickens a sliver, so that it keeps a row of pixels when it is scaled to fit within `size`."""
    least = max(image.size) // min(size) + 1
    return image if min(image.size) >= least else image.resize([max(side, least) for side in image.size])


class Backbone(nn.Module, ABC):
    """A dual encoder whose towers each have two stages.

    `*_features` is all that lies below the first adapter, so its output can be cached. `embed_*` is the
    rest; its output need not have unit length.
    """

    library = ""
    """The library that loads what `save` writes, if there is one."""
    resizer: Resizer
    logit_scale: float
    logit_bias: float | None = None
    """The bias of SigLIP's sigmoid loss, for models that were trained with it."""
    image_tower: str
    """The name of a submodule of `net`."""
    text_tower: str
    frozen_stage = ""
    """Names the layers in the `*_features` stage, if it has any."""
    notes: Sequence[str] = ()
    """The ways in which it differs from the model that its name alone would give."""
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

    def fit_images(self, fit: Fit | None) -> None:
        if fit is not None:
            self.resizer = replace(self._resizer_for(fit), keeps_whole=fit != "crop")

    def _resizer_for(self, fit: Fit) -> Resizer:
        """Makes the resizer for a fit. A library's backbone also records the fit, for `save` to write."""
        return plain_resizer(self.resizer.size, fit)

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Returns token ids (n, L) and each text's length (n,). Where padding matters, every length is L."""

    def image_features(self, pixels: Tensor) -> Tensor:
        return pixels

    def text_features(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        return tokens

    @abstractmethod
    def embed_images(self, features: Tensor) -> Tensor: ...

    def head_features(self, features: Tensor) -> list[Tensor]:
        """Returns the embedding and, where the tower's inside is known, the `mean_patch` at each tap."""
        return [self.embed_images(features)]

    @property
    def has_last_stage(self) -> bool:
        """Whether the image tower ends in a `last_stage` that reads one vector, its `last_inputs`."""
        return False

    def last_inputs(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def last_patches(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def regathered(self, inputs: Tensor, patches: Tensor, counts: Tensor) -> Tensor:
        raise NotImplementedError

    def last_stage(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    @abstractmethod
    def embed_texts(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Embeds texts whose `features` hold zeros past each length."""

    @property
    def takes_text_rows(self) -> bool:
        return False

    def embed_text_rows(self, tokens: Tensor, positions: Tensor, ends: Tensor) -> Tensor:
        """Embeds texts that lie end to end, as `TextRows` lays them out."""
        raise NotImplementedError

    def tune(self, adapters: Adapters, placement: Placement, recorder: Recorder, adapted: int) -> None:
        """Chooses the towers' form for a device, once the adapters are in.

        All but each tower's last `adapted` blocks may move into the `*_features` stage; with 0, none does.
        """

    def enable_gradient_checkpointing(self) -> None:
        """Recomputes blocks in the backward pass, in models with enough adapted blocks to gain from it."""

    def library_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Converts a merged state of `net` to one that the library's model loads."""
        return dict(state)

    def save(self, folder: Path, state: Mapping[str, Tensor]) -> None:
        """Writes a `library_state`, with all else that the library needs to load it."""
        raise NotImplementedError


WIDTH = 128
# The numbers of rows between one power of two and the next.
SIZES_PER_DOUBLING = 4


class TextRows(NamedTuple):
    """The text and position of the token in each slot of (rows, width). Padding is text 0's first token."""

    texts: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    """Each text's last slot, counted over all rows."""


def lay_out(lengths: np.ndarray) -> TextRows:
    """Packs texts into rows, each of which takes the longest that are left and ends with the shortest."""
    width = max(WIDTH, int(lengths.max()))
    sizes = lengths.tolist()
    waiting = deque(np.argsort(lengths, kind="stable").tolist())
    starts = np.zeros_like(lengths)
    rows = 0
    while waiting:
        used = 0
        while waiting and used + sizes[waiting[0]] <= width:
            text = waiting.pop() if used + sizes[waiting[-1]] <= width else waiting.popleft()
            starts[text] = rows * width + used
            used += sizes[text]
        rows += 1
    stride = max(1, (1 << rows.bit_length()) // (2 * SIZES_PER_DOUBLING))
    texts, positions = np.zeros((2, -(-rows // stride) * stride * width), dtype=np.int64)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    within = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
    texts[starts[owners] + within] = owners
    positions[starts[owners] + within] = within
    return TextRows(texts.reshape(-1, width), positions.reshape(-1, width), starts + lengths - 1)


# A CPU gains from little padding, and from pieces that stay in its cache; a GPU, from large products.
CPU_TEXT_TOKENS, GPU_TEXT_TOKENS = 512, 65_536
CPU_IMAGES_WITHOUT_GRADIENTS, CPU_IMAGES_FOR_ONE_TOKEN = 4, 32
# Under `micro_batch`, this many tokens of text take about the room of one image.
TOKENS_PER_IMAGE = 256
# cuDNN's attention builds a plan for each new shape, and texts come in many.
TEXT_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Texts:
    """Texts that have passed the frozen stage: (n, L, ...) on the device, zero past each length."""

    features: Tensor
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def rows(self, indices: np.ndarray) -> Self:
        return type(self)(self.features[indices], self.lengths[indices])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        longest = max(part.features.shape[1] for part in parts)
        inner = (0, 0) * (parts[0].features.ndim - 2)
        padded = [
            functional.pad(part.features, (*inner, 0, longest - part.features.shape[1])) for part in parts
        ]
        return cls(torch.cat(padded), np.concatenate([part.lengths for part in parts]))


class DualEncoder:
    def __init__(
        self,
        backbone: Backbone,
        adapters: Adapters,
        placement: Placement,
        weights_hash: str,
        micro_batch: int = 0,
        adapted_blocks: int = 0,
    ) -> None:
        """Moves the backbone to its device. Blocks below the last `adapted_blocks` join the frozen stage."""
        self.backbone = backbone.to(placement.device).eval()
        self.adapters = adapters
        self.placement = placement
        self.weights_hash = weights_hash
        for layer in adapters.layers.values():
            # peft would copy each bf16 input to fp32, only for autocast to copy it back.
            layer.cast_input_dtype_enabled = False
        self.micro_batch = micro_batch
        self.recorder = Recorder()
        self.warn: Callable[[str], None] = print
        self._images_without_gradients = 0
        self._reads_one_token = adapted_blocks == 1 and backbone.library == "open_clip"
        backbone.tune(adapters, placement, self.recorder, adapted_blocks)

    def record_graphs(self) -> None:
        """Has `stepping` record and replay CUDA graphs from now on."""
        self.recorder.enabled = self.placement.saves_launches
        self.recorder.warn = lambda message: self.warn(message)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Turns on the fast paths of a training step, around its forward and backward passes."""
        # Chunks would overwrite each other's tape.
        with self.adapters.sharing_stacks(), self.recorder.step(("blocks",) if self.micro_batch else ()):
            yield

    def halve_chunk(self, images: int) -> bool:
        """Halves the chunk of a step that has run out of memory. Returns False if it cannot be halved."""
        # Other ranks would be left waiting in a collective.
        if (chunk := min(self.micro_batch or images, images) // 2) < 1 or self.placement.world.size > 1:
            return False
        self.micro_batch = chunk
        self.recorder.drop()
        self.warn(f"out of memory, so steps now go in chunks of {chunk} images: slower, with the same result")
        return True

    @property
    def logit_scale(self) -> float:
        return self.backbone.logit_scale

    @cached_property
    def blank_image(self) -> Tensor:
        """A black image after the frozen stage, from which sizes are learned."""
        return self.prepare_images(torch.zeros(1, 3, *self.backbone.resizer.size, dtype=torch.uint8))

    @cached_property
    @torch.no_grad()
    def dim(self) -> int:
        return self.embed_texts(self.prepare_texts(["a photo."])).shape[1]

    @property
    def image_bytes(self) -> int:
        """The size of one image after the frozen stage."""
        return self.blank_image.nbytes

    @cached_property
    def head_feature_dim(self) -> int:
        return self.head_features(self.blank_image).shape[1]

    @property
    def adapts_last_stage_only(self) -> bool:
        """Whether nothing below the image tower's last block is adapted, and that block is a last stage."""
        layers = [name for name, tower in self.adapters.tower_of.items() if tower == "image"]
        return not layers or (self.backbone.has_last_stage and self.adapters.blocks_beside(layers[0]) == 1)

    @property
    def features_key(self) -> list[str]:
        """A cache key that is equal for models whose frozen stages give the same bits."""
        key = [self.backbone.resizer.key]
        if stage := self.backbone.frozen_stage:
            arithmetic = [self.placement.device.type, self.placement.precision, torch.__version__]
            arithmetic += ["oneDNN"] * (self.placement.precision == "fp32" and prefers_onednn())
            key += [stage, self.weights_hash, *arithmetic]
        return key

    @torch.no_grad()
    def prepare_images(self, pixels: Tensor) -> Tensor:
        """Passes uint8 pixels (n, 3, H, W) through the frozen stage, onto the device."""
        pixels = self.placement.put(pixels)
        if not self.backbone.frozen_stage:
            return pixels
        with self.placement.autocast(), self._quick_products():
            return self._in_pieces(self.backbone.image_features, pixels)

    @torch.no_grad()
    def prepare_texts(self, texts: Sequence[str]) -> Texts:
        tokens, lengths = self.backbone.tokenize([text[: limits.TOKENISED_LENGTH] for text in texts])
        put = self.placement.put
        with self.placement.autocast(), self._quick_products():
            features = self.backbone.text_features(put(tokens[:, : lengths.max()]), put(lengths))
        return Texts(features, lengths.numpy())

    def _quick_products(self) -> AbstractContextManager[object]:
        is_plain = self.placement.on_cpu and self.placement.precision == "fp32" and not torch.jit.is_tracing()
        return OneDnnProducts() if is_plain else nullcontext()

    def embed_images(self, features: Tensor, total: int | None = None) -> Tensor:
        """Returns unit embeddings (n, d). With `total`, it takes this rank's share and returns all rows."""
        embed = partial(self._run, self.backbone.embed_images)
        if torch.is_grad_enabled():
            chunks = features.split(self.micro_batch or len(features))
            embeddings = _joined([embed(chunk) for chunk in chunks])
        else:
            embeddings = self._in_pieces(embed, features, light=self._reads_one_token)
        return embeddings if total is None else self.placement.world.gather(embeddings, total)

    @torch.no_grad()
    def head_features(self, features: Tensor) -> Tensor:
        """Returns the embedding and pooled hidden states side by side, each of unit length."""

        def describe(piece: Tensor) -> Tensor:
            with self.placement.autocast():
                embedding, *inner = self.backbone.head_features(piece)
            return torch.cat([functional.normalize(embedding.float()), *inner], dim=1)

        return self._in_pieces(describe, features, light=self._reads_one_token)

    @torch.no_grad()
    def last_inputs(self, features: Tensor) -> Tensor:
        """Returns what the image tower's last stage reads, or the embeddings if it has none."""
        if not self.backbone.has_last_stage:
            return self.embed_images(features)
        with self.placement.autocast():
            return self._in_pieces(self.backbone.last_inputs, features, light=self._reads_one_token)

    @torch.no_grad()
    def last_patches(self, features: Tensor) -> Tensor:
        with self.placement.autocast():
            return self._in_pieces(self.backbone.last_patches, features, light=self._reads_one_token)

    @torch.no_grad()
    def embed_last_inputs(self, inputs: Tensor) -> Tensor:
        return (
            functional.normalize(self.backbone.last_stage(inputs)) if self.backbone.has_last_stage else inputs
        )

    def embed_texts(self, texts: Texts, *, shared: bool = False) -> Tensor:
        """Returns unit embeddings (n, d). If `shared`, all ranks give the same texts and each embeds some."""
        world = self.placement.world
        shared = shared and len(texts) >= world.size
        order = np.argsort(texts.lengths, kind="stable")
        local = order[world.share(len(texts))] if shared else order
        tokens = (
            CPU_TEXT_TOKENS if self.placement.saves_flops and not self._reads_one_token else GPU_TEXT_TOKENS
        )
        if self.micro_batch and torch.is_grad_enabled():
            tokens = min(tokens, self.micro_batch * TOKENS_PER_IMAGE)
        chunk_of = (np.cumsum(texts.lengths[local]) - 1) // tokens
        chunks = np.split(local, np.flatnonzero(np.diff(chunk_of)) + 1)
        embeddings = _joined([self._embed_chunk(texts, rows) for rows in chunks])
        whole = world.gather(embeddings, len(texts)) if shared else embeddings
        return whole.index_select(0, self.placement.put(np.argsort(order)))

    def _embed_chunk(self, texts: Texts, rows: np.ndarray) -> Tensor:
        put = self.placement.put
        lengths = texts.lengths[rows]
        if not self.backbone.takes_text_rows:
            features = texts.features[put(rows), : lengths[-1]]
            return self._run(self.backbone.embed_texts, features, put(lengths), text=True)
        layout = lay_out(lengths)
        positions = put(layout.positions)
        tokens = texts.features[put(rows[layout.texts]), positions]
        return self._run(self.backbone.embed_text_rows, tokens, positions, put(layout.ends), text=True)

    def _in_pieces(self, compute: Callable[[Tensor], Tensor], images: Tensor, light: bool = False) -> Tensor:
        """Splits a pass without gradients into pieces. A GPU takes it whole until its memory runs out."""
        if torch.jit.is_tracing():
            # An ONNX graph takes any number of images, and so has no fixed pieces.
            return compute(images)
        if self.placement.saves_flops:
            size = CPU_IMAGES_FOR_ONE_TOKEN if light else CPU_IMAGES_WITHOUT_GRADIENTS
            return _joined([compute(piece) for piece in images.split(size)])
        while True:
            size = min(self._images_without_gradients or len(images), len(images))
            try:
                return _joined([compute(piece) for piece in images.split(size)])
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
            self._images_without_gradients = size // 2
            self.warn(f"out of memory, so images are now scored {size // 2} at a time, with the same result")

    def _run(self, tower: Callable[..., Tensor], *inputs: Tensor, text: bool = False) -> Tensor:
        def embed() -> Tensor:
            with self.placement.autocast(), sdpa_kernel(TEXT_ATTENTION) if text else nullcontext():
                embeddings = tower(*inputs)
            return functional.normalize(embeddings.float())

        # Recomputing each chunk in the backward pass accumulates gradients in a chunk's memory,
        # while contrastive losses and the geometry still see the whole batch.
        if self.micro_batch and torch.is_grad_enabled():
            return checkpoint(embed, use_reentrant=False, preserve_rng_state=False)
        return embed()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
