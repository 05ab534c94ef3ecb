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
    most_directions,
    shared_root,
)
from picca_engine.models.encoder import DualEncoder

MOST_DIRECTIONS = 48
# A task's images and samples are shared out among its classes, within these bounds for each.
IMAGES, IMAGES_IN_CLASS = 1024, (8, 64)
SAMPLES, FEWEST_SAMPLES_IN_CLASS = 512, 16
MOST_IMAGES = 16_384
MOST_PATCHES, IMAGES_FOR_PATCHES, K_MEANS_STEPS = 48, 192, 5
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
    patches: Tensor
    """Typical patches that the last block attends to, from which changes in its attention are worked out."""
    patch_counts: Tensor
    """(classes, patches): how many of each an image of the class has."""
    draws: Tensor
    """(2, samples): each sample's class, and its row of random numbers. So answers can be paired."""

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
        noise = scale * torch.stack(left[:2]).clamp(min=0).sqrt()
        drawn = counts.nonzero()[:, 0]
        drawn = drawn.repeat_interleave(max(FEWEST_SAMPLES_IN_CLASS, SAMPLES // len(drawn)))
        return cls(
            inputs,
            head_features,
            shifts,
            noise,
            counts > 0,
            noise.new_zeros(0, 0),
            noise.new_zeros(classes, 0),
            torch.stack([drawn, torch.arange(len(drawn), device=drawn.device) % SAMPLES]),
        )

    def only(self, kept: Tensor) -> "ClassGaussians":
        """Returns those of the classes that are marked as `kept`, whose samples stay the same."""
        rows = functional.pad(kept, (0, len(self.inputs) - len(kept)), value=True)
        labels, numbers = self.draws[:, kept[self.labels]]
        return self._replace(
            **{name: getattr(self, name)[rows] for name in ("inputs", "head_features", "shifts")},
            **{name: getattr(self, name)[kept] for name in ("has_mean", "patch_counts")},
            draws=torch.stack([kept.cumsum(0)[labels] - 1, numbers]),
        )

    def with_patches(self, encoder: DualEncoder, patches: Tensor, counts: Tensor) -> "ClassGaussians":
        """Takes from its means what the patches explain in the loaded model. `inputs_for` adds it."""
        described = self._replace(patches=patches, patch_counts=counts)
        explained = described.inputs_for(encoder) - self.inputs
        return described._replace(inputs=(self.inputs - explained).bfloat16())

    def inputs_for(self, encoder: DualEncoder) -> Tensor:
        """Returns its `inputs` under the attention of the model that is loaded."""
        inputs, classes = self.inputs.to(torch.float32, copy=True), len(self.has_mean)
        if len(self.patches):
            inputs[:classes] += encoder.backbone.regathered(inputs[:classes], self.patches, self.patch_counts)
        return inputs

    @property
    def labels(self) -> Tensor:
        return self.draws[0]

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

    def shifted(self, encoder: DualEncoder, inputs: Tensor, moves: Tensor) -> "ClassGaussians":
        """Adds what a ridge regression from other images' `inputs` to their `moves` predicts for its rows."""
        kernel = inputs @ inputs.T
        kernel.diagonal().add_(MAP_RIDGE * kernel.trace())
        predicted = self.inputs_for(encoder) @ inputs.T @ torch.linalg.solve(kernel, moves)
        return self._replace(shifts=self.shifts + predicted)

    def _normal(self, width: int, purpose: str) -> Tensor:
        return _normal_pool(width, purpose).to(self.noise.device)[self.draws[1]]


@cache
def _normal_pool(width: int, purpose: str) -> Tensor:
    return torch.from_numpy(generator(0, purpose).standard_normal((SAMPLES, width), dtype=np.float32))


def typical_patches(patches: Tensor) -> Tensor:
    """Clusters some images' patches, (images, patches, width), and returns the means that may be stored."""
    images, rows = len(patches), patches.flatten(0, 1)
    count = min(MOST_PATCHES, most_directions(images))
    means = rows[torch.from_numpy(generator(0, "patches").permutation(len(rows))[:count]).to(rows.device)]
    for _ in range(K_MEANS_STEPS):
        members = nearest(patches, means)
        means = members.flatten(0, 1).T @ rows / members.sum(dim=(0, 1)).clamp(min=1)[:, None]
    # No image may count for more in a mean than it would in one of the fewest images.
    by_image = members.sum(dim=1)
    return means[(FEWEST_IMAGES * by_image.amax(dim=0) <= by_image.sum(dim=0)) & by_image.any(dim=0)]


def nearest(patches: Tensor, means: Tensor) -> Tensor:
    """Marks each patch's nearest mean: (images, patches, means)."""
    return functional.one_hot(
        (patches @ means.T - means.square().sum(dim=1) / 2).argmax(dim=2), len(means)
    ).float()


def rows_to_sum(labels: np.ndarray, identities: list[str]) -> np.ndarray:
    """Chooses distinct images, of the classes that have enough.

    A class gives all or leaves out enough, as the difference from a sum of all must not be a single image.
    """
    distinct = np.unique(np.array(identities), return_index=True)[1]
    labels = labels[distinct]
    counts = np.bincount(labels)[labels]
    cap = np.clip(IMAGES // len(np.unique(labels)), *IMAGES_IN_CLASS)
    is_taken = (indices_in_class(labels) < cap) | (counts < cap + FEWEST_IMAGES)
    # To bound the memory, the last of thousands of classes go without.
    is_taken &= labels < MOST_IMAGES // cap
    return np.sort(distinct[is_taken & (counts >= FEWEST_IMAGES)])
