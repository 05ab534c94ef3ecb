"""A labelled task's stand-in for its test images: a Gaussian for each class, within the rule on stored sums.

They lie where the image tower's last stage begins, so later models run that stage on their samples for real.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.devices.placement import generator
from picca_engine.geometry.sums import (
    FEWEST_IMAGES,
    MOST_LEVERAGE,
    class_totals,
    indices_in_class,
    shared_root,
)

MOST_DIRECTIONS = 48
# A task's images and samples are shared out among its classes, within these bounds for each.
IMAGES, IMAGES_IN_CLASS = 1024, (8, 64)
SAMPLES, FEWEST_SAMPLES_IN_CLASS = 512, 16
# Relative to the kernel's trace.
MAP_RIDGE = 0.01


class ClassGaussians(NamedTuple):
    """Each matrix has a row for every class's mean, and then one for every direction that they share."""

    inputs: Tensor
    """Of the image tower's last stage."""
    head_features: Tensor
    """It has no columns without a head."""
    shifts: Tensor
    """How far embeddings have moved since, beyond what the last stage explains."""
    noise: Tensor
    """The standard deviation that the directions leave, in an embedding's and a head feature's entries."""
    has_mean: Tensor
    """False for a class with too few images for a sum."""

    @classmethod
    def of(
        cls,
        inputs: Tensor,
        embeddings: Tensor,
        head_features: Tensor,
        labels: Tensor,
        classes: int,
        spread: float,
    ) -> "ClassGaussians":
        """Fits them to the rows that `rows_to_sum` chose, and widens them by `spread`."""
        counts = labels.bincount(minlength=classes)
        freedom = len(labels) - int(counts.count_nonzero())
        parts = (embeddings, head_features, inputs)
        means = [class_totals(part, labels, classes) / counts.clamp(min=1)[:, None] for part in parts]
        offsets = [part - mean[labels] for part, mean in zip(parts, means, strict=True)]
        # Answers turn on the embeddings, so those choose how images are mixed into directions.
        root = shared_root(offsets[0], freedom)[:MOST_DIRECTIONS]
        mixes = offsets[0] @ root.T / root.square().sum(dim=1)
        is_shared = (mixes.square().sum(dim=1, keepdim=True) <= MOST_LEVERAGE).float()
        # An outlier is in its class's mean too, which cancels where the others' mixes sum to zero.
        shared = class_totals(is_shared, labels, classes).clamp(min=1)
        mixes = is_shared * (mixes - (class_totals(is_shared * mixes, labels, classes) / shared)[labels])
        roots = [mixes.T @ offset for offset in offsets]
        left = [
            (offset.square().sum() - root.square().sum()) / max(offset.shape[1], 1)
            for offset, root in zip(offsets, roots, strict=True)
        ]
        scale = spread / freedom**0.5
        # Half the size, and far finer than a class's spread.
        _, head_features, inputs = (
            torch.cat([mean, scale * root]).bfloat16() for mean, root in zip(means, roots, strict=True)
        )
        shifts = embeddings.new_zeros(len(inputs), embeddings.shape[1])
        return cls(
            inputs, head_features, shifts, scale * torch.stack(left[:2]).clamp(min=0).sqrt(), counts > 0
        )

    @property
    def labels(self) -> Tensor:
        """The class of each sample. The samples are the same at every call, so answers can be paired."""
        classes = self.has_mean.nonzero()[:, 0]
        return classes.repeat_interleave(max(FEWEST_SAMPLES_IN_CLASS, SAMPLES // len(classes)))

    def sample(self, rows: Tensor, part: slice = slice(None)) -> Tensor:
        """Draws the samples, or a `part` of them, of one of its matrices."""
        labels, directions = self.labels, rows[len(self.has_mean) :].float()
        return rows[labels[part]].float() + self._normal(len(directions), "directions")[part] @ directions

    def embeddings(self, outputs: Tensor, *, shifted: bool) -> Tensor:
        """Turns the last stage's `outputs` for the samples into their embeddings."""
        embeddings = outputs + self.noise[0] * self._normal(outputs.shape[1], "embeddings")
        return functional.normalize(embeddings + self.sample(self.shifts) if shifted else embeddings)

    def sampled_head_features(self) -> Tensor:
        noise = self.noise[1] * self._normal(self.head_features.shape[1], "head features")
        return self.sample(self.head_features) + noise

    def shifted(self, inputs: Tensor, moves: Tensor) -> "ClassGaussians":
        """Adds what a ridge regression from other images' `inputs` to their `moves` predicts for its rows."""
        kernel = inputs @ inputs.T
        kernel.diagonal().add_(MAP_RIDGE * kernel.trace())
        predicted = self.inputs.float() @ inputs.T @ torch.linalg.solve(kernel, moves)
        return self._replace(shifts=self.shifts + predicted)

    def _normal(self, width: int, purpose: str) -> Tensor:
        pool = _normal_pool(width, purpose).to(self.noise.device)
        return pool[torch.arange(len(self.labels), device=pool.device) % len(pool)]


@cache
def _normal_pool(width: int, purpose: str) -> Tensor:
    return torch.from_numpy(generator(0, purpose).standard_normal((SAMPLES, width), dtype=np.float32))


def rows_to_sum(labels: np.ndarray, identities: list[str]) -> np.ndarray:
    """Chooses distinct images, of the classes that have enough.

    A class gives all or leaves out enough, as the difference from a sum of all must not be a single image.
    """
    distinct = np.unique(np.array(identities), return_index=True)[1]
    labels = labels[distinct]
    counts = np.bincount(labels)[labels]
    cap = np.clip(IMAGES // len(np.unique(labels)), *IMAGES_IN_CLASS)
    is_taken = (indices_in_class(labels) < cap) | (counts < cap + FEWEST_IMAGES)
    return np.sort(distinct[is_taken & (counts >= FEWEST_IMAGES)])
