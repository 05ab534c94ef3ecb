"""From the values that a file stores to the eight-bit RGB that a model sees."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

WHITE, GREY, BLACK = 255, 128, 0
USUAL_TOPS = (1, 255, 65535)
# Hot pixels and glints would leave the rest dark.
CLIPPED_SHARE = 0.001
# What rasters hold where nothing was measured.
NO_DATA, HUGE = (-9999, -32768), 1e30
VALUES_PER_IMAGE = 16_384
FAINT = 32

Range = tuple[float, float]
"""The values that become black and white."""


class PixelRule(NamedTuple):
    """How a task's deep and transparent images become RGB. Opaque eight-bit ones stay as they are."""

    range: Range | Literal["type"] | None = None
    """The range of deep images. With None each image has its own, and with "type" that of its data type."""
    ground: int = WHITE
    """The grey that shows where an image is transparent."""


class Deep(NamedTuple):
    """An image with more than eight bits, or signed or floating-point values."""

    values: np.ndarray
    """The samples as float32: (height, width, 1 or 3)."""
    alpha: Image.Image | None = None
    top: int | None = None
    """The greatest value of its type, where that is unsigned."""

    @classmethod
    def of(cls, samples: np.ndarray, *, has_alpha: bool = False) -> "Deep":
        """Takes samples of (height, width) or (height, width, channels), with any alpha last."""
        samples = np.atleast_3d(samples)
        top = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
        alpha = Image.fromarray(_eight_bits(samples[..., -1], (0, top))) if has_alpha else None
        with np.errstate(over="ignore"):
            values = samples[..., : 3 if samples.shape[2] >= 3 else 1].astype(np.float32)
        return cls(values, alpha, top if top == USUAL_TOPS[-1] else None)

    def measured(self) -> np.ndarray:
        """Returns a seeded sample of its values, without those that stand for none."""
        values = self.values.ravel()
        if len(values) > VALUES_PER_IMAGE:
            values = values[np.random.default_rng(0).integers(len(values), size=VALUES_PER_IMAGE)]
        return values[(np.abs(values) < HUGE) & ~np.isin(values, NO_DATA)]


Decoded = Image.Image | Deep


def as_stored(image: Image.Image) -> Decoded:
    if image.mode.startswith(("I", "F")):
        return Deep.of(np.asarray(image))
    # It is converted now, so that an image whose mode cannot be converted counts as unreadable.
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def is_transparent(image: Decoded) -> bool:
    return image.alpha is not None if isinstance(image, Deep) else image.has_transparency_data


def to_rgb(image: Decoded, rule: PixelRule) -> Image.Image:
    if isinstance(image, Deep):
        span = (None if rule.range == "type" else rule.range or range_of([image])) or _range_by_type(image)
        pixels = _eight_bits(image.values, span)
        alpha = image.alpha
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if alpha is not None:
            image.putalpha(alpha)
    if image.has_transparency_data:
        ground = Image.new("RGBA", image.size, (rule.ground,) * 3)
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    return image.convert("RGB")


def range_of(images: Iterable[Deep]) -> Range | None:
    """Returns one range for all images, so that a darker one stays darker. None if they hold one value."""
    values = np.concatenate([np.zeros(0), *(image.measured() for image in images)])
    if not len(values) or values.min() == values.max():
        return None
    low, high = np.quantile(values, [CLIPPED_SHARE, 1 - CLIPPED_SHARE], method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    for top in USUAL_TOPS:
        # Data that fills most of a usual range was meant to be seen in it.
        if low >= 0 and high <= top and high - low >= top / 2:
            return 0.0, float(top)
    return float(low), float(high)


def ground_for(images: Iterable[Decoded], rule: PixelRule) -> int:
    """Returns white as the ground, unless another one hides fewer of the images."""
    hidden = dict.fromkeys((WHITE, BLACK, GREY), 0)
    for image in images:
        shown = {ground: contrast(to_rgb(image, rule._replace(ground=ground))) for ground in hidden}
        for ground in hidden:
            hidden[ground] += shown[ground] < FAINT <= max(shown.values()) / 2
    return min(hidden, key=hidden.__getitem__)


def contrast(image: Image.Image) -> int:
    """Returns the span from the darkest to the brightest pixel, in the channel where it is greatest."""
    return int(np.ptp(np.reshape(image.getextrema(), (-1, 2)), axis=1).max())


def _range_by_type(image: Deep) -> Range:
    greatest = float(np.nan_to_num(image.values).max())
    return 0, image.top or next((top for top in USUAL_TOPS if greatest <= top), greatest)


def _eight_bits(values: np.ndarray, span: Range) -> np.ndarray:
    low, high = span
    scaled = (values.astype(np.float32).clip(low, high) - low) * (255 / (high - low))
    return np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
