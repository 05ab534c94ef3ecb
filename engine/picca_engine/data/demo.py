"""Small datasets cut from the pictures inside scikit-image's and scikit-learn's wheels."""

import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from picca_engine.data.dataset import Dataset, Example, Splits
from picca_engine.data.images import FileImage, PixelImage
from picca_engine.data.readers.arrays import DIGITS
from picca_engine.errors import import_extra

SIDE = 128
COUNTS = {"train": 32, "test": 24}
Box = tuple[int, int, int, int]


class Picture(NamedTuple):
    """A picture that makes one class. Its training and test crops come from boxes that do not overlap."""

    name: str
    file: str
    train: Box
    test: Box


def _halves(name: str, file: str, box: Box) -> Picture:
    left, top, right, bottom = box
    middle = (left + right) // 2
    return Picture(name, file, (left, top, middle, bottom), (middle, top, right, bottom))


PICTURES = {
    "demo-textures": (
        _halves("brick wall", "brick.png", (0, 0, 512, 512)),
        _halves("grass", "grass.png", (0, 0, 512, 512)),
        _halves("gravel", "gravel.png", (0, 0, 512, 512)),
        _halves("printed page", "page.png", (0, 0, 384, 191)),
        _halves("handwriting", "text.png", (0, 0, 448, 172)),
        _halves("chessboard", "chessboard_GRAY.png", (0, 0, 200, 200)),
    ),
    "demo-science": (
        _halves("galaxy", "hubble_deep_field.jpg", (0, 0, 1000, 872)),
        _halves("retina", "retina.jpg", (250, 250, 1160, 1160)),
        _halves("stained tissue", "ihc.png", (0, 0, 512, 512)),
        _halves("moon crater", "moon.png", (0, 0, 512, 512)),
        _halves("living cell", "cell.png", (0, 0, 550, 660)),
        _halves("brain scan", "phantom.png", (50, 10, 350, 390)),
    ),
    "demo-photos": (
        _halves("cat", "chelsea.png", (30, 0, 451, 300)),
        _halves("cup of coffee", "coffee.png", (70, 10, 500, 390)),
        _halves("motorcycle", "motorcycle_left.png", (90, 80, 700, 460)),
        _halves("rocket launch pad", "rocket.jpg", (0, 100, 640, 427)),
        _halves("flower", "flower.jpg", (150, 80, 470, 380)),
        _halves("coin", "coins.png", (0, 0, 384, 303)),
        _halves("astronaut", "astronaut.png", (20, 150, 380, 512)),
        _halves("pagoda", "china.jpg", (40, 30, 360, 400)),
    ),
}
DEMO_SETS = ("demo-digits", *PICTURES)


def read_demo(name: str) -> Dataset:
    if name == "demo-digits":
        return Dataset(
            "built in", "scikit-learn", "classes", _digits(), [f"number {word}" for word in DIGITS]
        )
    splits: Splits = {split: [] for split in COUNTS}
    for label, picture in enumerate(PICTURES[name]):
        whole = FileImage(_bundled(picture.file)).open()
        for split, count in COUNTS.items():
            for number in range(count):
                key = f"{name}/{split}/{picture.name}/{number}"
                pixels = np.asarray(whole.crop(crop_box(getattr(picture, split), key)).resize((SIDE, SIDE)))
                splits[split].append(Example(PixelImage(key, pixels), key, label))
    return Dataset(
        "built in", "scikit-image", "classes", splits, [picture.name for picture in PICTURES[name]]
    )


def crop_box(within: Box, key: str) -> Box:
    left, top, right, bottom = within
    lots = random.Random(key)
    side = int(min(right - left, bottom - top) * lots.uniform(0.4, 1.0))
    x, y = lots.randint(left, right - side), lots.randint(top, bottom - side)
    return x, y, x + side, y + side


def _bundled(file: str) -> Path:
    package, folder = (
        ("sklearn", "datasets/images") if file in ("china.jpg", "flower.jpg") else ("skimage", "data")
    )
    return Path(str(import_extra(package, "demo", "The demo").__file__)).parent / folder / file


def _digits() -> Splits:
    bundle = import_extra("sklearn.datasets", "demo", "The demo").load_digits()
    splits: Splits = {"train": [], "test": []}
    for digit in range(10):
        digit_images = (bundle.images[bundle.target == digit] * (255 / 16)).astype(np.uint8)
        for split, chosen in (("train", digit_images[:28]), ("test", digit_images[-15:])):
            for number, pixels in enumerate(chosen):
                key = f"demo-digits/{split}/{digit}/{number}"
                larger = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BICUBIC)
                splits[split].append(Example(PixelImage(key, np.asarray(larger)), key, digit))
    return splits
