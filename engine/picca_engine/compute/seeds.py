"""Randomness as a function of the seed and the place in the run, so there is no state to lose."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def sample(rng: np.random.Generator, population: int, most: int) -> np.ndarray:
    """Up to `most` distinct indices."""
    return rng.choice(population, min(most, population), replace=False)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For library code that draws from torch's global CPU generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def seed_libraries(rng: np.random.Generator, device: torch.device) -> None:
    """So that a method which draws from a global generator still resumes exactly."""
    seed = draw_seed(rng)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
