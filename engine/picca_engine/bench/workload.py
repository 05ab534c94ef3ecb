"""What every contender is given: the sizes, and a task of generated JPEG files with ImageNet's names."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from PIL import Image

from picca_engine.bench.settings import changed
from picca_engine.compute.placement import Placement
from picca_engine.contract.settings import Profile
from picca_engine.data.images import FileImage
from picca_engine.data.perturb import PLAIN_TEMPLATE
from picca_engine.data.tasks import Split, Task

FULL_BATCH, CPU_BATCH, FULL_CLASSES = 64, 8, 100
GPU_TEST_IMAGES = 8192
SCALED = ("anchors_per_step", "perturbed_anchors", "perturbed_names", "names_per_step", "guard_images")
# ImageNet's commonest size. The count is a prime, so that no two chunks hold the same images.
PHOTO_SIZE, MOST_FILES = (500, 375), 251


@dataclass(frozen=True)
class Workload:
    profile: Profile
    task: Task
    placement: Placement


def make_workload(
    profile: Profile,
    stated: frozenset[str],
    placement: Placement,
    folder: Path,
    classes: int | None,
    test_images: int | None,
) -> Workload:
    """Under a batch of 64, the classes, anchors and perturbed prompts shrink in proportion."""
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
    task = Task("bench", "classes", train, test, names, [PLAIN_TEMPLATE])
    return Workload(changed(profile, train={"batch_size": batch}, method=method), task, placement)


def _names(count: int) -> list[str]:
    places = np.linspace(0, len(IMAGENET_CLASSNAMES), count, endpoint=False).astype(int)
    return [IMAGENET_CLASSNAMES[place] for place in places]


def write_photo(folder: Path, number: int) -> FileImage:
    """Noise as smooth as gives a file of a photograph's weight, about 100 kB."""
    noise = np.random.default_rng(number).integers(0, 256, (94, 125, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(PHOTO_SIZE, Image.Resampling.BICUBIC).save(
        folder / f"{number}.jpg", quality=90
    )
    return FileImage(folder / f"{number}.jpg")
