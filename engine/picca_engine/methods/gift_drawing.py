"""GIFT's synthetic images: a diffusers pipeline draws them from class prompts, and the cache keeps them."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from picca_engine.batches.feed import Feed
from picca_engine.data.perturb import DEFAULT_TEMPLATE
from picca_engine.data.tasks import fill
from picca_engine.devices.placement import draw_seed, generator
from picca_engine.errors import InputError, import_extra
from picca_engine.host.cache_folder import file_version
from picca_engine.methods.anchors import anchor_names
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.sources import cache_first, loading
from picca_engine.settings.methods import GiftSettings

INDEX = "model_index.json"
GPU_IMAGES = 8
WAY_OUT = "Name a text-to-image pipeline on the hub, or a folder in which save_pretrained has put one"


def check_generator(name: str) -> None:
    import_extra("diffusers", "generator", "method.generator")
    if Path(name).is_absolute() and not Path(name, INDEX).is_file():
        raise InputError(f"method.generator: {name} is no folder with a {INDEX}. {WAY_OUT}")


def draw_pairs(settings: GiftSettings, feed: Feed, earlier: Sequence[str]) -> tuple[Tensor, list[str]]:
    """Draws uint8 images on the host, with their prompts from ImageNet's and `earlier`. All ranks call it.

    They follow the benchmark's seed, so that runs which differ in their training share them.
    """
    assert settings.generator is not None
    model, cache, world = feed.model, feed.reader.cache, feed.model.placement.world
    public = dict.fromkeys(fill(DEFAULT_TEMPLATE, name) for name in anchor_names(None))
    pool = list(public | dict.fromkeys(earlier))
    rng = generator(feed.profile.benchmark.seed, "drawn pairs", feed.index)
    orders = [(pool[rng.integers(len(pool))], draw_seed(rng)) for _ in range(settings.pairs)]
    painter = Painter(settings.generator, settings.generator_steps, model)
    pixels = torch.zeros(len(orders), 3, *model.backbone.resizer.size, dtype=torch.uint8)
    size = GPU_IMAGES if model.placement.on_cuda else 1
    for start in range(0, len(orders), size)[world.rank :: world.size]:
        report = partial(feed.reader.progress, "drawing images", start, len(orders))
        report()
        chunk = orders[start : start + size]
        key = [*painter.key, *(f"{seed} {prompt}" for prompt, seed in chunk)]
        if (drawn := cache.get(key)) is None:
            drawn = {"pixels": painter.paint(chunk, report)}
            # A picture of one of the user's classes goes when the task that it was drawn for does.
            is_private = any(prompt not in public for prompt, _ in chunk)
            cache.put(key, drawn, feed.task.train.images[0].origins if is_private else ())
            cache.flush()
        pixels[start : start + size] = drawn["pixels"]
    if world.size > 1:
        pixels = world.sum(model.placement.put(pixels)).cpu()
    # A pipeline's safety checker blacks an image out.
    kept = pixels.flatten(1).any(dim=1).nonzero().flatten().tolist()
    if len(kept) < max(2, world.size):
        raise InputError(
            f"method.generator: {len(orders) - len(kept):,} of the {len(orders):,} images that "
            f"{settings.generator} drew are black; choose another pipeline, or raise method.pairs"
        )
    return pixels[kept], [orders[index][0] for index in kept]


class Painter:
    """Draws images. Its pipeline is loaded only once an image is missing, and goes with this object."""

    def __init__(self, name: str, steps: int, model: DualEncoder) -> None:
        self.name, self.steps = name, steps
        self.placement = model.placement
        self.resizer = model.backbone.resizer
        files = sorted(Path(name).rglob("*")) if Path(name).is_absolute() else []
        versions = [file_version(str(file)) for file in files if file.is_file()]
        self.key = ["drawn", name, *versions, str(steps), self.resizer.key, self.placement.device.type]

    def paint(self, orders: Sequence[tuple[str, int]], report: Callable[[], None]) -> Tensor:
        """Draws an image for each (prompt, seed). `report` is called at each step, and may raise to stop."""

        def after_step(*arguments: Any) -> Any:
            report()
            return arguments[-1]

        hook = "callback_on_step_end"
        images = self._pipeline(
            prompt=[prompt for prompt, _ in orders],
            generator=[torch.Generator().manual_seed(seed) for _, seed in orders],
            num_inference_steps=self.steps,
            **({hook: after_step} if hook in inspect.signature(self._pipeline.__call__).parameters else {}),
        ).images
        return torch.stack([self.resizer(image.convert("RGB")) for image in images])

    @cached_property
    @cache_first
    def _pipeline(self) -> Any:
        diffusers = import_extra("diffusers", "generator", "method.generator")
        dtype = torch.float16 if self.placement.on_cuda else torch.float32
        with loading(f"method.generator: {self.name}", WAY_OUT):
            pipeline = diffusers.AutoPipelineForText2Image.from_pretrained(self.name, dtype=dtype)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline.to(self.placement.device)
