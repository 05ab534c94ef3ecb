"""Looks at a task's images as the model will get them, before anything is trained on them."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from picca_engine.data.images import DEEP, EncodedImage
from picca_engine.data.pixels import BLACK, WHITE, PixelRule, contrast, to_rgb
from picca_engine.data.task_pixels import SAMPLE, WIDE, elongation, fit_for, glance, rule_of, spread
from picca_engine.data.tasks import ImageSource, Task
from picca_engine.errors import InputError
from picca_engine.models.encoder import Resizer

# Rounding and compression leave this many grey levels in an even image.
INVISIBLE = 2
MOST_BLANK, MOST_FLATTENED = 0.75, 0.25
Sample = list[tuple[ImageSource, Image.Image]]


def inspect_images(tasks: Sequence[Task], resizer: Resizer) -> list[str]:
    """Returns notes on what is done to the images. Raises for all tasks that show nothing."""
    notes, problems = [], []
    for task in tasks:
        images = [*task.train.images, *task.test.images]
        if not (sample := list(glance(spread(images, SAMPLE)))):
            continue
        ratio = elongation(image.size for _, image in sample)
        rule = rule_of(task)
        other_fit = f'set model.fit = "{fit_for(max(ratio, WIDE))}"'
        if fault := _flattened(sample, rule):
            problems.append(f"{task.name}: {fault}")
        elif fault := _blank(sample, resizer) or _alike(images, sample, resizer):
            whole = Resizer(lambda image: image.resize(resizer.size), resizer.size, "")
            if resizer.crops and not (_blank(sample, whole) or _alike([], sample, whole)):
                lost = f"the crop to the centre discards {1 - 1 / ratio:.0%} of each; {other_fit}"
                problems.append(f"{task.name}: {fault} to the model, as {lost}")
            else:
                problems.append(f"{task.name}: {fault} (see {sample[0][0].name}); check how they were saved")
        elif resizer.crops and ratio >= WIDE:
            notes.append(
                f"{task.name}: the crop to the centre discards {1 - 1 / ratio:.0%} of its {ratio:.3g}:1 "
                f"images; to keep them whole, {other_fit}"
            )
        notes += [f"{task.name}: {note}" for note in rule_in_words(rule)]
    if problems:
        raise InputError(*problems)
    return notes


def rule_in_words(rule: PixelRule) -> Iterator[str]:
    if isinstance(rule.range, tuple):
        yield f"its deep images go from black at {rule.range[0]:.6g} to white at {rule.range[1]:.6g}"
    if rule.ground != WHITE:
        ground = "black" if rule.ground == BLACK else "grey"
        yield f"its transparent images are laid on {ground}, as white would hide some"


def _flattened(sample: Sample, rule: PixelRule) -> str:
    """Returns a fault for images of several scales, of which the task's one range suits only some."""
    lost = [
        source.name
        for source, image in sample
        if isinstance(source, EncodedImage)
        and DEEP in source.traits
        and contrast(image) <= INVISIBLE < contrast(to_rgb(source.stored(), PixelRule()))
    ]
    if len(lost) <= MOST_FLATTENED * len(sample) or not isinstance(rule.range, tuple):
        return ""
    return (
        f"{len(lost)} of {len(sample)} sampled images, such as {lost[0]}, come out blank in the task's range "
        f"of {rule.range[0]:.6g} to {rule.range[1]:.6g}; save all its images on one scale"
    )


def _blank(sample: Sample, resizer: Resizer) -> str:
    """Returns a fault if most images are blank. Even images of different colours are not."""
    # Padding's bars would count as something to see.
    shown = [resizer.resize(image) if resizer.crops else image for _, image in sample]
    colours = Counter(
        tuple(np.asarray(image)[0, 0] // (4 * INVISIBLE)) for image in shown if contrast(image) <= INVISIBLE
    )
    count = max(colours.values(), default=0)
    is_blank = count > max(1, MOST_BLANK * len(sample))
    return f"{count} of {len(sample)} sampled images are blank" if is_blank else ""


def _alike(images: Sequence[ImageSource], sample: Sample, resizer: Resizer) -> str:
    first = resizer(sample[0][1]).int()

    def is_like(image: Image.Image) -> bool:
        return bool((resizer(image) - first).abs().max() <= INVISIBLE)

    # The few that differ may be the point, so only all of them can tell.
    alike = all(is_like(image) for _, image in sample) and all(is_like(image) for _, image in glance(images))
    return "all its images look alike" if alike and len(sample) > 1 else ""
