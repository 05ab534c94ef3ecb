"""The one rule for every sum over training images that a run or an export stores.

No sum is over fewer than `FEWEST_IMAGES` images, as a mean of very few gives them away.
No second moment keeps more than one direction for every `IMAGES_PER_DIRECTION` images. With all of them,
it would span its images exactly, and so tell them from any others.

Each task's part obeys the rule before it joins a total, as one total can be subtracted from the next.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from picca_engine.geometry.cca import Covariances, centred
from picca_engine.limits import FEWEST_IMAGES, IMAGES_PER_DIRECTION

# An image with a leverage of 1 lies in the span of the kept directions.
MOST_LEVERAGE = 0.8
# Below this share of the largest, an eigenvalue is rounding noise.
NEGLIGIBLE = 1e-6
MOST_IMAGES, LEAST_CAP = 32_768, 16


def most_directions(images: int) -> int:
    return images // IMAGES_PER_DIRECTION if images >= FEWEST_IMAGES else 0


def sample_by_class(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the rows of a task that its class sums take, as further images would hardly move a mean.

    All sums take the same rows, or the difference of two could be a single image.
    """
    cap = max(LEAST_CAP, MOST_IMAGES // len(np.unique(labels)))
    order = rng.permutation(len(labels))
    return np.sort(order[indices_in_class(labels[order]) < cap])


def indices_in_class(labels: np.ndarray) -> np.ndarray:
    """Returns for each row how many earlier rows have its label."""
    order = np.argsort(labels, kind="stable")
    return (np.arange(len(labels)) - np.searchsorted(labels[order], labels[order]))[np.argsort(order)]


def fingerprints(features: Tensor) -> np.ndarray:
    """Returns two numbers for each image, (n, 2), that are equal for its copies, which count as one."""
    rows = features.flatten(1).float()
    return torch.stack([rows.sum(dim=1), rows[:, ::2].square().sum(dim=1)], dim=1).cpu().numpy()


def summable(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the features and labels that may enter a sum: no copies, and no classes that are too small."""
    keys = np.column_stack([labels.cpu().numpy(), fingerprints(features)])
    rows = torch.from_numpy(np.sort(np.unique(keys, axis=0, return_index=True)[1])).to(labels.device)
    rows = rows[labels[rows].bincount()[labels[rows]] >= FEWEST_IMAGES]
    return features[rows], labels[rows]


def shared_root(rows: Tensor, images: int) -> Tensor:
    """Returns R, (k, d), strongest first, with RᵀR the part of rowsᵀrows that so many images may leave.

    A row that is unlike all others would get a direction to itself, so it is left out.
    """
    while count := min(most_directions(images), *rows.shape):
        is_wide = len(rows) <= rows.shape[1]
        values, vectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
        count = min(count, int((values > NEGLIGIBLE * values[-1]).sum()))
        sizes, vectors = values.flip(0)[:count].sqrt(), vectors.flip(1)[:, :count]
        mixes = vectors if is_wide else rows @ vectors / sizes
        is_shared = mixes.square().sum(dim=1) <= MOST_LEVERAGE
        if is_shared.all():
            return mixes.T @ rows
        rows, images = rows[is_shared], images - int((~is_shared).sum())
    return rows[:0]


def without_lone_directions(root: Tensor, images: Tensor) -> Tensor:
    """Drops from a sum's root, (k, d) with orthogonal rows, each direction that one of its `images` makes.

    It does for rows that are summed already what `shared_root` does for rows at hand.
    """
    energies = root.square().sum(dim=1)
    mixes = images @ root.T / energies.clamp(min=NEGLIGIBLE * float(energies.max()))
    lone = mixes[mixes.square().sum(dim=1) > MOST_LEVERAGE]
    # What is left lies across those images' mixes, so no other image's leverage can rise.
    return torch.linalg.qr(lone.T, mode="complete").Q[:, len(lone) :].T @ root if len(lone) else root


class ClassSums(NamedTuple):
    """All that may be kept of a task's `summable` images."""

    means: Tensor
    """The class means, (classes, d), and zero for a class without images."""
    counts: Tensor
    root: Tensor
    """The `shared_root` of the images' offsets from their means."""
    energy: Tensor
    """The sum of those offsets' squared lengths."""

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, classes: int) -> Self:
        counts = labels.bincount(minlength=classes)
        means = class_totals(features, labels, classes) / counts.clamp(min=1)[:, None]
        offsets = features - means[labels]
        root = shared_root(offsets, len(features) - int(counts.count_nonzero()))
        return cls(means, counts, root, offsets.square().sum())

    @property
    def freedom(self) -> int:
        return int(self.counts.sum() - self.counts.count_nonzero())

    def scatter(self) -> Tensor:
        return add_scatter(self.root.new_zeros(2 * self.root.shape[1:]), self.root, self.energy)

    def moments(self, prompts: Tensor) -> Covariances:
        """Returns the mean outer products of the images and their classes' `prompts`, (classes, d)."""
        total = self.counts.sum()
        shares = self.counts[:, None] / total
        vv = self.means.T @ (shares * self.means) + self.scatter() / total
        return Covariances(vv, prompts.T @ (shares * prompts), self.means.T @ (shares * prompts))


def pair_covariances(images: Tensor, texts: Tensor, matches: Tensor, *, labelled: bool) -> Covariances | None:
    """Returns what may be kept of `Covariances.of(images, texts[matches])`, or None if that is nothing."""
    if labelled:
        sums = ClassSums.of(*summable(images, matches), len(texts))
        if not sums.counts.any():
            return None
        shares = sums.counts / sums.counts.sum()
        return sums._replace(means=sums.means - shares @ sums.means).moments(texts - shares @ texts)
    # A caption describes a single image, so both sides share their few directions.
    sides = centred(images), centred(texts[matches])
    root = shared_root(torch.cat(sides, dim=1), len(np.unique(fingerprints(images), axis=0)))
    if not len(root):
        return None
    roots = root.chunk(2, dim=1)
    dim = images.shape[1]
    vv, tt = (
        add_scatter(root.new_zeros(dim, dim), part, side.square().sum())
        for part, side in zip(roots, sides, strict=True)
    )
    return Covariances(vv / len(images), tt / len(images), roots[0].T @ roots[1] / len(images))


def thinned(moment: Tensor, images: int) -> Tensor:
    """Returns what may be kept of a second moment whose rows are gone."""
    count = most_directions(images)
    if count >= len(moment):
        return moment
    root = moment[:0]
    if count:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            vectors, values, _ = torch.svd_lowrank(moment.cpu(), min(count + 8, len(moment)))
        root = (vectors * values.sqrt())[:, :count].T.to(moment.device)
    return add_scatter(torch.zeros_like(moment), root, moment.trace())


def class_totals(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    # The sum is taken on the host, where its order is fixed.
    totals = torch.zeros(classes, features.shape[1]).index_add_(0, labels.cpu(), features.cpu())
    return totals.to(features.device)


def add_scatter(total: Tensor, root: Tensor, energy: Tensor) -> Tensor:
    """Adds RᵀR in place, and spreads the rest of the `energy` evenly over all directions."""
    total.addmm_(root.T, root).diagonal().add_((energy - root.square().sum()).clamp(min=0) / len(total))
    return total
