"""The task that is timed, and the baseline on it: what one writes with open_clip and peft in an afternoon."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.batches.loaders import Decoder, load
from picca_engine.data.images import FileImage
from picca_engine.data.perturb import DEFAULT_TEMPLATE
from picca_engine.data.tasks import Split, Task, fill
from picca_engine.devices.placement import Placement, seeded
from picca_engine.errors import ignore_progress
from picca_engine.jobs.bench.settings import changed
from picca_engine.models.adapters import lora_config
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.factory import build_model
from picca_engine.models.open_clip.blocks import split_attention
from picca_engine.models.open_clip.loading import create_open_clip
from picca_engine.settings.profile import Profile

FULL_BATCH, CPU_BATCH, FULL_CLASSES = 64, 8, 100
GPU_TEST_IMAGES = 8192
# What is cached is charged as in X-TAIL: tasks of 16 shots, and test sets scored before and after ten tasks.
TASK_IMAGES, EVALUATIONS = 16 * FULL_CLASSES, 11
SCALED = ("anchors_per_step", "perturbed_anchors", "perturbed_names", "names_per_step", "guard_images")
# ImageNet's commonest size. The count is a prime, so that no two chunks hold the same images.
PHOTO_SIZE, MOST_FILES = (500, 375), 251


@dataclass(frozen=True)
class Workload:
    profile: Profile
    task: Task
    placement: Placement
    task_steps: int
    """How many steps a text serves, once it is cached."""
    epochs: float
    """How many steps an image serves, once it is cached."""


def make_workload(
    profile: Profile,
    stated: frozenset[str],
    placement: Placement,
    folder: Path,
    classes: int | None,
    test_images: int | None,
) -> Workload:
    """Makes the task to time. Under a batch of 64, its classes, anchors and prompts shrink in proportion."""
    batch = CPU_BATCH if placement.on_cpu else FULL_BATCH
    batch = profile.train.batch_size if "train.batch_size" in stated else batch
    scale = min(1.0, batch / FULL_BATCH)
    anchors = folder / "anchors.txt"
    anchors.write_text("\n".join(_names(math.ceil(scale * len(IMAGENET_CLASSNAMES)))), encoding="utf-8")
    method: dict[str, object] = {"anchors": str(anchors)}
    method |= {key: max(2, math.ceil(scale * getattr(profile.method, key))) for key in SCALED}
    method = {key: value for key, value in method.items() if f"method.{key}" not in stated}
    names = _names(classes or max(2, round(scale * FULL_CLASSES)))
    test_images = test_images or (GPU_TEST_IMAGES if placement.on_cuda else batch)
    files = [write_photo(folder, number) for number in range(min(max(batch, test_images), MOST_FILES))]
    train, test = (
        Split([files[row % len(files)] for row in range(size)], [row % len(names) for row in range(size)])
        for size in (batch, test_images)
    )
    task = Task("bench", "classes", train, test, names, [DEFAULT_TEMPLATE])
    per_epoch = max(TASK_IMAGES // profile.train.batch_size, 1)
    epochs = profile.train.epochs or profile.train.steps_for(TASK_IMAGES) / per_epoch
    profile = changed(profile, train={"batch_size": batch}, method=method)
    # A task of less than one pass caches no image, and so pays for each at its step.
    return Workload(profile, task, placement, math.ceil(epochs * per_epoch), max(epochs, 1.0))


def _names(count: int) -> list[str]:
    indices = np.linspace(0, len(IMAGENET_CLASSNAMES), count, endpoint=False).astype(int)
    return [IMAGENET_CLASSNAMES[index] for index in indices]


def write_photo(folder: Path, number: int) -> FileImage:
    """Writes noise that is smooth enough to give a file of a photograph's size, about 100 kB."""
    noise = np.random.default_rng(number).integers(0, 256, (94, 125, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(PHOTO_SIZE, Image.Resampling.BICUBIC).save(
        folder / f"{number}.jpg", quality=90
    )
    return FileImage(folder / f"{number}.jpg")


class Plain:
    """The baseline: a second model, with LoRA on the layers that `model` adapts, and full-length prompts."""

    net: nn.Module
    encode_images: Callable[[Tensor], Tensor]
    encode_texts: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, workload: Workload, model: DualEncoder) -> None:
        profile, task = workload.profile, workload.task
        self.placement = workload.placement
        self.task = task
        self.resizer = model.backbone.resizer
        self.logit_scale = model.logit_scale
        if model.backbone.library == "open_clip":
            with seeded(profile.train.seed):
                self.net = net = create_open_clip(profile.model, ignore_progress)[0]
            # peft cannot adapt q, k, v and o together while they are packed.
            split_attention(net)
            config = lora_config(model.adapters.layers, profile.lora.rank, profile.lora.scale)
            inject_adapter_in_model(LoraConfig(**config), net)
            net.to(self.placement.device).set_grad_checkpointing(profile.train.gradient_checkpointing)
            self.encode_images = lambda pixels: net.encode_image(model.backbone.normalised(pixels))
            self.encode_texts = lambda tokens, _: net.encode_text(tokens)
        else:
            backbone = build_model(profile, self.placement).backbone
            self.net = backbone.net
            self.encode_images = lambda pixels: backbone.embed_images(backbone.image_features(pixels))
            self.encode_texts = lambda tokens, lengths: backbone.embed_texts(
                backbone.text_features(tokens, lengths), lengths
            )
        self._tokenize = model.backbone.tokenize
        self._trained = [parameter for parameter in self.net.parameters() if parameter.requires_grad]
        self._optimiser = torch.optim.AdamW(self._trained, profile.train.learning_rate, weight_decay=0)
        # Every contender starts from these, on the device, so that no step pays for decoding.
        self.pixels = self.placement.put(
            torch.stack([self.resizer(image.open()) for image in task.train.images])
        )
        self._labels = self.placement.put(torch.tensor(task.train.labels))
        self._prompts = self._tokens()

    def step(self) -> Tensor:
        self._optimiser.zero_grad()
        with self.placement.autocast():
            images, texts = self.encode_images(self.pixels), self.encode_texts(*self._prompts)
        logits = self.logit_scale * _unit(images) @ _unit(texts).T
        loss = functional.cross_entropy(logits, self._labels)
        loss.backward()
        nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimiser.step()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, batch_size: int, workers: int) -> float:
        """Returns the accuracy in per cent."""
        # It takes our loaders, as torch's would hang on a container's small /dev/shm.
        every = [(index, None) for index in range(len(self.task.test))]
        orders = [every[start : start + batch_size] for start in range(0, len(every), batch_size)]
        loader = load(
            Decoder(self.task.test.images, self.resizer), orders, workers, len(orders), lambda: None
        )
        texts = self.embed_classes()
        with self.placement.autocast():
            images = torch.cat([self.encode_images(self.placement.put(batch)) for batch in loader])
        answers = (_unit(images) @ texts.T).argmax(dim=1).cpu()
        return 100 * int((answers == torch.tensor(self.task.test.labels)).sum()) / len(answers)

    def embed_classes(self) -> Tensor:
        with self.placement.autocast():
            texts = self.encode_texts(*self._tokens())
        return _unit(texts)

    def _tokens(self) -> tuple[Tensor, Tensor]:
        tokens, lengths = self._tokenize([fill(self.task.templates[0], name) for name in self.task.classes])
        return self.placement.put(tokens), self.placement.put(lengths)


def _unit(embeddings: Tensor) -> Tensor:
    return functional.normalize(embeddings.float())
