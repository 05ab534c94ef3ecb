"""The datasets known by name: where they lie under the root, and their official sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Sizes(NamedTuple):
    classes: int | None
    train: int | None
    test: int | None


@dataclass(frozen=True)
class Known:
    places: tuple[str, ...]
    """Folders or files under the root, in any case of letters."""
    origin: str
    """Where to get it."""
    sizes: Mapping[str, Sizes] = field(default_factory=dict)
    """By `Dataset.source`."""


CATALOGUE = {
    "caltech101": Known(("caltech-101", "caltech101"), "", {"coop": Sizes(100, 4128, 2465)}),
    "cifar100": Known(("cifar-100-python", "cifar100"), "", {"": Sizes(100, 50000, 10000)}),
    "dtd": Known(("dtd",), "", {"coop": Sizes(47, 2820, 1692)}),
    "eurosat": Known(("eurosat",), "", {"coop": Sizes(10, 13500, 8100)}),
    "flowers": Known(("oxford_flowers",), "", {"coop": Sizes(102, 4093, 2463)}),
    "food": Known(("food-101",), "", {"coop": Sizes(101, 50500, 30300)}),
    "mnist": Known(("MNIST", "mnist"), "", {"": Sizes(10, 60000, 10000)}),
    "pets": Known(("oxford_pets",), "", {"coop": Sizes(37, 2944, 3669)}),
}
