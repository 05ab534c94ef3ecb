"""What is decided once for all of a task's images: their range, their ground and how they are fitted."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from PIL import Image

from picca_engine.data.dataset import Dataset
from picca_engine.data.images import DEEP, TRANSPARENT, EncodedImage
from picca_engine.data.pixels import WHITE, Decoded, Deep, PixelRule, ground_for, range_of
from picca_engine.data.tasks import ImageSource, Split, Task

RANGE_SAMPLE, SAMPLE = 128, 32
PREVIEW_SIDE = 224
# The ratios of an image's sides from which a crop loses half of it, and padding leaves little of it.
WIDE, VERY_WIDE = 2.0, 5.0
Item = TypeVar("Item")


def settle_pixels(tasks: Sequence[Task]) -> None:
    """Gives the verified images of one dataset's tasks their rule, from the training images if it can."""
    splits = [_ruled(*(task.train for task in tasks)), _ruled(*(task.test for task in tasks))]

    def sample(trait: str, count: int) -> list[EncodedImage]:
        train, test = ([image for image in images if trait in image.traits] for images in splits)
        return spread(sorted(train or test, key=lambda image: image.identity), count)

    deep = (image for image in _decoded(sample(DEEP, RANGE_SAMPLE)) if isinstance(image, Deep))
    rule = PixelRule(range_of(deep))
    rule = rule._replace(ground=ground_for(_decoded(sample(TRANSPARENT, SAMPLE)), rule))
    for image in chain.from_iterable(splits):
        image.rule = rule


def keep_pixels(task: Task, rule: PixelRule) -> None:
    """Gives a task's images the rule that a run recorded, whichever of them are still there."""
    for image in _ruled(task.train, task.test):
        image.rule = rule


def follow_pixels(task: Task, earlier: Sequence[tuple[Task, PixelRule]]) -> Task:
    """Gives a task the range and the ground of the first task that needed one.

    A served image comes with no task, so all tasks must share them.
    """
    measured = rule_of(task)
    # "type" is measured on no image, so a set may have it and hold no deep one.
    ranges = (rule.range for _, rule in earlier if rule.range not in (None, "type"))
    grounds = (rule.ground for other, rule in earlier if rule.ground != WHITE or _has(other, TRANSPARENT))
    rule = PixelRule(next(ranges, measured.range), next(grounds, measured.ground))
    keep_pixels(task, rule)
    if measured.range is None or measured.range == rule.range:
        return task
    note = f"its deep images span {measured.range}, but get the range of the earlier tasks, {rule.range}"
    return replace(task, notes=[*task.notes, note])


def _has(task: Task, trait: str) -> bool:
    return any(trait in image.traits for image in _ruled(task.train, task.test))


def rule_of(task: Task) -> PixelRule:
    return next((image.rule for image in _ruled(task.train, task.test)), PixelRule())


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Returns at most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def glance(images: Iterable[ImageSource]) -> Iterator[tuple[ImageSource, Image.Image]]:
    """Yields the images that can be read, with large JPEGs reduced."""
    for image in images:
        with suppress(OSError):
            yield image, image.open(PREVIEW_SIDE) if isinstance(image, EncodedImage) else image.open()


def elongation(sizes: Iterable[tuple[int, int]]) -> float:
    """Returns the median ratio of the long side to the short one."""
    return statistics.median([max(size) / min(size) for size in sizes] or [1])


def fit_for(ratio: float) -> str:
    return "crop" if ratio < WIDE else "pad" if ratio < VERY_WIDE else "squash"


def fit_line(datasets: Iterable[Dataset]) -> str:
    """Returns the `fit` line of a new profile. One fit serves all tasks, so the widest decides."""
    ratio = 1.0
    for dataset in datasets:
        examples = spread(list(dataset.examples()), SAMPLE // 2)
        ratio = max(ratio, elongation(image.size for _, image in glance(e.image for e in examples)))
    if (fit := fit_for(ratio)) == "crop":
        return '# fit = "pad"  # Or "squash". Both keep the whole of a wide image, and "crop" its centre.\n'
    return f'fit = "{fit}"  # "crop" would discard {1 - 1 / ratio:.0%} of these {ratio:.3g}:1 images.\n'


def _ruled(*splits: Split) -> list[EncodedImage]:
    images = chain.from_iterable(split.images for split in splits)
    return [image for image in images if isinstance(image, EncodedImage) and image.traits]


def _decoded(images: Iterable[EncodedImage]) -> Iterator[Decoded]:
    for image in images:
        # One that has gone since it was verified is named when it is needed.
        with suppress(OSError):
            yield image.stored()
