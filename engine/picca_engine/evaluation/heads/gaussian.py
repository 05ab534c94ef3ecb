"""The default head: a Gaussian for each class, and a gate between learned labels and all others.

Among learned labels, a discriminant with one shared covariance is added to the model's logits. The winner
then meets the other labels in the base model, with a bonus for an image that is usual for its class.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from picca_engine.evaluation.heads.base import ClosedFormFit, Columns, Head, HeadInputs, by_label
from picca_engine.geometry.cca import mean_variance, with_ridge
from picca_engine.geometry.sums import ClassSums, indices_in_class, sample_by_class, summable
from picca_engine.settings.profile import HeadSettings

# In units of the mean variance.
SHRINKAGE = 0.4
# Tasks count alike in the covariance, unless they have fewer degrees of freedom than about this.
ENOUGH_FREEDOM = 100
GATE_RANK, FOLDS, ROWS_FOR_ONE_FOLD = 32, 4, 500
# In logits: for a usual image, and for each standard deviation of its log distance and of its cosine.
BONUS, SLOPES = 6.75, (-3.5, 1.25)
GATHERED_ROWS = 256
LEAST_SPREAD, TINY = 0.05, 1e-9


class Domain(NamedTuple):
    """Tasks' own metrics, each of which discounts the directions in which that task's classes vary most."""

    centres: Tensor
    """(tasks, D)"""
    bases: Tensor
    """(tasks, rank, D). A squared length is ‖x‖² − ‖basis x‖²."""
    owners: Tensor
    """The task of each class."""
    pointers: Tensor
    """(classes, D): from the centre to a class's mean, times the metric."""
    lengths: Tensor
    """That vector's squared length."""

    @classmethod
    def of(cls, sums: ClassSums) -> Self:
        dim = sums.means.shape[1]
        images, root = sums.counts.sum().clamp(min=1), sums.root[: min(GATE_RANK, dim // 2)]
        floor, sizes = sums.energy / (images * dim) + TINY, root.norm(dim=1, keepdim=True)
        left = floor / (floor + sizes.square() / images)
        basis = root.new_zeros(GATE_RANK, dim)
        basis[: len(root)] = root / sizes * (1 - left.square()).sqrt()
        return cls.around(sums.means, sums.counts, basis)

    @classmethod
    def around(cls, means: Tensor, counts: Tensor, basis: Tensor) -> Self:
        centre = counts.float() @ means / counts.sum().clamp(min=1)
        offsets = (means - centre) * (counts > 0)[:, None]
        pointers = offsets - offsets @ basis.T @ basis
        owners = torch.zeros_like(counts, dtype=torch.long)
        return cls(centre[None], basis[None], owners, pointers, (offsets * pointers).sum(dim=1))

    def measure(self, features: Tensor, classes: Tensor) -> Tensor:
        """(n, 2): each image's log distance to its one of `classes`, and its cosine with that class."""
        owners, pointers, lengths = self.owners[classes], self.pointers[classes], self.lengths[classes]
        offsets = features - self.centres[owners]
        # One product with all tasks' bases is far quicker than a copy of its own basis for each image.
        along_bases = (offsets @ self.bases.flatten(0, 1).T).square().unflatten(1, self.bases.shape[:2])
        discounted = along_bases.sum(dim=2).gather(1, owners[:, None])[:, 0]
        reach, along = offsets.square().sum(dim=1) - discounted, (offsets * pointers).sum(dim=1)
        distances = (reach - 2 * along + lengths).clamp(min=TINY)
        return torch.stack([distances.log(), along / (reach * lengths).clamp(min=TINY).sqrt()], dim=1)


class GaussianHead(Head):
    name, reads_hidden_states = "gaussian", True
    TENSORS = ("means", "weights", "counts", "noise", "gates", *Domain._fields)

    def blend(self, inputs: HeadInputs, columns: Columns) -> Tensor:
        """Leaves a class that has had no image to the model."""
        counts, has_mean = self.tensors["counts"].tolist(), self.tensors["means"].any(dim=1).tolist()
        if not any(has_mean[column] for group in columns for column in group):
            return inputs.logits.softmax(dim=1)
        return super().blend(inputs, [[column for column in group if counts[column]] for group in columns])

    def _blend(
        self, tensors: Mapping[str, Tensor], inputs: HeadInputs, labels: Tensor, taken: Tensor
    ) -> Tensor:
        logits, features, base_logits = inputs
        assert base_logits is not None
        counts = tensors["counts"][taken] * tensors["means"][taken].any(dim=1)
        apart, pooled = _discriminants(tensors, features, labels, taken, counts, logits)
        # A class that came again is one Gaussian, unless a task's own fits better, as after a new camera.
        head_scores = torch.maximum(pooled, by_label(apart, labels, logits, "amax", -torch.inf))
        # The model alone ranks a class that is too small for a mean against the best of the others.
        best = head_scores.gather(1, (logits + head_scores).argmax(dim=1, keepdim=True))
        is_learned = by_label(torch.ones_like(apart), labels, logits, "amax", 0) > 0
        scores = torch.where(
            is_learned, logits + torch.where(head_scores > -torch.inf, head_scores - best, 0), -torch.inf
        )

        top, winner = scores.max(dim=1, keepdim=True)
        column = taken[torch.where(labels == winner, apart.clamp(min=-1e30), -torch.inf).argmax(dim=1)]
        domain = Domain(*(tensors[name] for name in Domain._fields))
        gates = tensors["gates"][column]
        # Never a penalty: in a new domain, a learned name does as well as it did in the base model.
        bonus = (gates[:, :1] + (gates[:, 1:] * domain.measure(features, column)).sum(1, keepdim=True)).relu()
        return torch.where(
            is_learned, scores - top, base_logits - base_logits.gather(1, winner) - bonus
        ).softmax(1)


def _discriminants(
    tensors: Mapping[str, Tensor],
    features: Tensor,
    labels: Tensor,
    taken: Tensor,
    counts: Tensor,
    like: Tensor,
) -> tuple[Tensor, Tensor]:
    """Scores each taken column, and each label's columns as one; minus infinity where there is no mean."""
    means, weights, noise = (tensors[name][taken] for name in ("means", "weights", "noise"))
    # Images of one domain are much alike, and far from the origin their differences would drown in rounding.
    origin = tensors["centres"].mean(dim=0)
    features, means = features - origin, means - origin

    def summed(rows: Tensor) -> Tensor:
        empty = rows.new_zeros(like.shape[1], rows.shape[1])
        return empty.scatter_add(0, labels[:, None].expand_as(rows), rows)

    totals = summed(counts[:, None])[:, 0]
    shares, products = counts / totals[labels].clamp(min=1), features @ weights.T
    # The mean of few images lies further from the class's others than the true one, by its `noise`.
    apart = products + (noise - (means * weights).sum(dim=1)) / 2
    squares = (summed(shares[:, None] * means) * summed(shares[:, None] * weights)).sum(dim=1)
    offsets = (summed((shares.square() * noise)[:, None])[:, 0] - squares) / 2
    pooled = by_label(shares * products, labels, like, "sum", 0) + offsets
    return torch.where(counts > 0, apart, -torch.inf), torch.where(totals > 0, pooled, -torch.inf)


class GaussianFit(ClosedFormFit):
    kind = GaussianHead

    def __init__(self, settings: HeadSettings, dim: int, device: torch.device) -> None:
        super().__init__(settings)
        shapes: dict[str, tuple[int, ...]] = {"scatter": (dim, dim), "tasks": (), "centres": (0, dim)}
        shapes |= {"bases": (0, GATE_RANK, dim)}
        shapes |= dict.fromkeys(("means", "weights", "pointers"), (0, dim)) | {"gates": (0, 3)}
        shapes |= dict.fromkeys(("counts", "spreads", "noise", "lengths"), (0,))
        self.carried = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
        self.carried["owners"] = torch.zeros(0, dtype=torch.long, device=device)

    @property
    def learned(self) -> int:
        return len(self.carried["counts"])

    def chosen(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return sample_by_class(labels, rng)

    def learn(self, features: Tensor, labels: Tensor, classes: int) -> None:
        state, counts = self.carried, labels.bincount(minlength=classes)
        features, labels = summable(features, labels)
        sums = ClassSums.of(features, labels, classes)
        freedom, domain = sums.freedom, Domain.of(sums)
        state["scatter"] = state["scatter"] + sums.scatter() / (freedom + ENOUGH_FREEDOM)
        state["tasks"] = state["tasks"] + freedom / (freedom + ENOUGH_FREEDOM)
        gate = _gate(features, labels, classes) if self.settings.gate and freedom else features.new_zeros(3)
        new = domain._replace(owners=domain.owners + len(state["centres"]))._asdict() | {
            "means": sums.means,
            "counts": counts.float(),
            "spreads": (sums.energy / max(freedom, 1)).expand(classes),
            "gates": gate * (sums.counts > 0)[:, None],
        }
        state |= {name: torch.cat([state[name], tensor]) for name, tensor in new.items()}
        self.solve()

    def solve(self) -> None:
        state = self.carried
        covariance = state["scatter"] / state["tasks"].clamp(min=TINY)
        ridge = (SHRINKAGE * mean_variance(covariance)).clamp(min=TINY)
        precision = torch.cholesky_inverse(torch.linalg.cholesky(with_ridge(covariance, ridge)))
        # Squared distances grow with the number of features.
        precision *= self.settings.weight * 512 / len(covariance)
        state["weights"] = (state["means"] - state["centres"].mean(dim=0)) @ precision
        per_spread = (precision * covariance).sum() / covariance.trace().clamp(min=TINY)
        state["noise"] = per_spread * state["spreads"] / state["counts"].clamp(min=1)


def _gate(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Fits the bonus's constant and its two slopes to what is usual for images held out of the sums."""
    folds = torch.from_numpy(indices_in_class(labels.cpu().numpy()) % FOLDS).to(labels.device)
    folds_measured: list[Tensor] = []
    for fold in range(1 if len(features) > ROWS_FOR_ONE_FOLD else FOLDS):
        held = folds == fold
        domain = Domain.of(ClassSums.of(features[~held], labels[~held], classes))
        folds_measured += map(
            domain.measure, features[held].split(GATHERED_ROWS), labels[held].split(GATHERED_ROWS)
        )
    measured = torch.cat(folds_measured)
    slopes = features.new_tensor(SLOPES) / measured.std(dim=0).clamp(min=LEAST_SPREAD)
    return torch.cat([BONUS - slopes[None] @ measured.quantile(0.5, dim=0), slopes])
