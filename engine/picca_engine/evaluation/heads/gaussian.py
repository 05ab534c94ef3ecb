"""The default head: a Gaussian for each class, and a gate between learned labels and all others.

Among learned labels, a discriminant is added to the model's logits. One covariance, shared by all tasks, says
which task an image belongs to, and that task's own says which class. The winner then meets the other labels
in the base model, through the gate.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.evaluation.heads.base import Blend, ClosedFormFit, Columns, Head, HeadInputs, by_label
from picca_engine.evaluation.heads.calibration import (
    LIMITS,
    USUAL_SHARPNESS,
    BaseTexts,
    fit_limits,
    fit_sharpness,
    likeness,
    strangeness,
)
from picca_engine.evaluation.heads.gate import SLOPES, bonus, claim, fit_gate, looseness, rarity
from picca_engine.geometry.cca import mean_variance, with_ridge
from picca_engine.geometry.sums import ClassSums, indices_in_class, sample_by_class, summable
from picca_engine.settings.profile import HeadSettings

# In units of the mean variance.
SHRINKAGE = 0.4
# Tasks count alike in the covariance, unless they have fewer degrees of freedom than about this.
ENOUGH_FREEDOM = 100
GATE_RANK, FOLDS, ROWS_FOR_ONE_FOLD = 32, 4, 500
# A class too small for a mean is refused this much further from the leading class than that class's own.
SMALL_CLASS_LIMIT = 1.75
CALIBRATING_IMAGES = 64
TINY = 1e-9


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

    def measure(self, features: Tensor, classes: Tensor, means: Tensor, meanings: Tensor | None) -> Tensor:
        """Measures each image against its one of `classes`: (n, 2), or (n, 4) with `meanings`.

        These are its log distance, its cosine, its likeness, and its log distance in the middle layer.
        """
        owners, pointers, lengths = self.owners[classes], self.pointers[classes], self.lengths[classes]
        offsets = features - self.centres[owners]
        reach, along = self._squared_length(offsets, owners), (offsets * pointers).sum(dim=1)
        distances = (reach - 2 * along + lengths).clamp(min=TINY)
        measures = [distances.log(), along / (reach * lengths).clamp(min=TINY).sqrt()]
        if meanings is not None:
            means, dim, width = means[classes], len(meanings), means.shape[1]
            # The middle layer is the first of two hidden states. Without them, the embedding stands in.
            middle = slice(dim, (dim + width) // 2) if width > dim else slice(None)
            measures += [
                likeness(features[:, :dim], means[:, :dim], meanings),
                self._squared_length((features - means)[:, middle], owners, middle).clamp(min=TINY).log(),
            ]
        return torch.stack(measures, dim=1)

    def _squared_length(self, offsets: Tensor, owners: Tensor, part: slice = slice(None)) -> Tensor:
        # One product with all tasks' bases is far quicker than a copy of its own basis for each image.
        along = (offsets @ self.bases.flatten(0, 1)[:, part].T).square().unflatten(1, self.bases.shape[:2])
        return offsets.square().sum(dim=1) - along.sum(dim=2).gather(1, owners[:, None])[:, 0]


class GaussianHead(Head):
    name, reads_hidden_states = "gaussian", True
    TENSORS = ("means", "weights", "counts", "noise", "gates", *Domain._fields)
    OPTIONAL = (
        "sharpness",
        "limits",
        "handicaps",
        "meanings",
        "anchor_mean",
        "own_weights",
        "own_offsets",
    )

    def blend(self, inputs: HeadInputs, columns: Columns) -> Blend:
        """Leaves a class that has had no image to the model."""
        counts, has_mean = self.tensors["counts"].tolist(), self.tensors["means"].any(dim=1).tolist()
        if not any(has_mean[column] for group in columns for column in group):
            return super().blend(inputs, [])
        is_listed = torch.tensor([bool(group) for group in columns], device=inputs.logits.device)
        inputs = inputs._replace(is_listed=is_listed)
        return super().blend(inputs, [[column for column in group if counts[column]] for group in columns])

    def _blend(
        self, tensors: Mapping[str, Tensor], inputs: HeadInputs, labels: Tensor, taken: Tensor
    ) -> Blend:
        logits, features, base_logits, by_task, is_listed = inputs
        assert base_logits is not None and is_listed is not None
        counts = tensors["counts"][taken] * tensors["means"][taken].any(dim=1)
        apart, head_scores = _discriminants(tensors, features, labels, taken, counts, logits)
        has_mean = head_scores > -torch.inf
        leader = (logits + head_scores).argmax(dim=1, keepdim=True)
        column = taken[torch.where(labels == leader, apart.clamp(min=-1e30), -torch.inf).argmax(dim=1)]
        domain = Domain(*(tensors[name] for name in Domain._fields))
        measures = domain.measure(features, column, tensors["means"], tensors.get("meanings"))

        sharpness = tensors["sharpness"][column, None] if "sharpness" in tensors else 1
        handicaps = logits.new_zeros(())
        if "handicaps" in tensors:
            handicaps = by_label(tensors["handicaps"][taken].expand_as(apart), labels, logits, "amax", 0)
        # Both are gaps to the leader. A class too small for a mean has only the model's logits to go by.
        gaps = logits - logits.gather(1, leader)
        gaps = torch.where(
            has_mean, sharpness * (gaps + head_scores - head_scores.gather(1, leader)), gaps - handicaps
        )
        is_learned = by_label(torch.ones_like(apart), labels, logits, "amax", 0) > 0
        top, winner = gaps.masked_fill(~is_learned, -torch.inf).max(dim=1, keepdim=True)
        is_leader = winner == leader
        unlearned = base_logits - base_logits.gather(1, winner)
        favour = unlearned.masked_fill(~is_learned, -torch.inf).amax(dim=1, keepdim=True)
        claimed: Tensor | float = 0.0
        if "anchor_mean" in tensors:
            # A class that a task lists with no image is rare there, and no sign of another task.
            rival = base_logits.masked_fill(is_listed, -torch.inf).amax(dim=1, keepdim=True)
            anchor_mean = tensors["anchor_mean"]
            claimed = claim(rival, features[:, : len(anchor_mean)], anchor_mean, tensors["meanings"])
            favour = favour + rarity(is_listed & ~is_learned, tensors["counts"][column, None])
        gained = bonus(tensors["gates"][column], measures, favour, claimed, by_task)
        unlearned = unlearned - gained * is_leader
        scores = torch.where(is_learned, gaps - top, unlearned).softmax(1)
        if "limits" not in tensors:
            return Blend(scores)

        limits = tensors["limits"][column]
        limit = limits[:, -1] * torch.where(is_leader[:, 0], 1.0, SMALL_CLASS_LIMIT)
        is_strange = (limit > 0) & (strangeness(measures, limits) > limit)
        return Blend(scores, is_strange & (scores.argmax(dim=1) == winner[:, 0]))


def _discriminants(
    tensors: Mapping[str, Tensor],
    features: Tensor,
    labels: Tensor,
    taken: Tensor,
    counts: Tensor,
    like: Tensor,
) -> tuple[Tensor, Tensor]:
    """Scores each taken column, and each label; minus infinity where there is no mean."""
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
    apart = torch.where(counts > 0, apart, -torch.inf)
    came_again = summed((counts > 0)[:, None].float())[:, 0] > 1
    if "own_weights" in tensors:
        apart = _within_tasks(tensors, features, origin, taken, apart, (counts > 0) & ~came_again[labels])
    # A class that came again is one Gaussian, unless a task's own fits better, as after a new camera.
    pooled = torch.where(came_again, pooled, -torch.inf)
    return apart, torch.maximum(pooled, by_label(apart, labels, like, "amax", -torch.inf))


def _within_tasks(
    tensors: Mapping[str, Tensor],
    features: Tensor,
    origin: Tensor,
    taken: Tensor,
    shared: Tensor,
    chosen: Tensor,
) -> Tensor:
    """Scores the `chosen` columns anew by their task's own covariance. Each task keeps its best score."""
    means, weights, offsets, owners = (
        tensors[name][taken] for name in ("means", "own_weights", "own_offsets", "owners")
    )
    own = features @ weights.T + offsets - ((means - origin) * weights).sum(dim=1)
    chosen = chosen & (weights.abs().sum(dim=1) > 0)

    def best(scores: Tensor) -> Tensor:
        by_task = features.new_zeros(features.shape[0], len(tensors["centres"]))
        return by_label(scores.masked_fill(~chosen, -torch.inf), owners, by_task, "amax", -torch.inf)[
            :, owners
        ]

    return torch.where(chosen, own - best(own) + best(shared), shared)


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

    def learn(self, features: Tensor, labels: Tensor, classes: int, texts: BaseTexts | None = None) -> None:
        state, counts = self.carried, labels.bincount(minlength=classes)
        features, labels = summable(features, labels)
        sums = ClassSums.of(features, labels, classes)
        gate = features.new_zeros(3 if texts is None else 1 + len(SLOPES))
        calibration = {
            "sharpness": features.new_tensor(USUAL_SHARPNESS),
            "limits": features.new_zeros(LIMITS),
            "handicaps": features.new_zeros(()),
        }
        if texts is not None:
            if "anchor_mean" not in state:
                state |= {"meanings": texts.meanings, "anchor_mean": texts.anchors.mean(dim=0)}
            # Classes that were learned with no calibration get the usual sharpness, and refuse nothing.
            for name, default in calibration.items():
                state.setdefault(name, default.expand(self.learned, *default.shape))
        if len(features):
            held, of_answer, logits = self._by_folds(features, labels, classes, texts)
            # A large class would decide for the small ones.
            even = torch.from_numpy(indices_in_class(held.cpu().numpy()) < CALIBRATING_IMAGES).to(held.device)
            if self.settings.gate:
                loose = features.new_ones(())
                if texts is not None:
                    offsets = (features - sums.means[labels])[:, : len(state["meanings"])]
                    loose = looseness(offsets, sums.freedom, state["meanings"])
                gate = fit_gate(of_answer, loose)
            if texts is not None:
                calibration["sharpness"] = fit_sharpness(logits[even], held[even])
                calibration["limits"] = fit_limits(of_answer[even], self.settings.refuse)
        self._add(sums, counts)
        # Earlier gates may go by fewer measures.
        state["gates"] = functional.pad(state["gates"], (0, len(gate) - state["gates"].shape[1]))
        added = {"gates": gate * (sums.counts > 0)[:, None]}
        if texts is not None:
            added |= {name: value.expand(classes, *value.shape) for name, value in calibration.items()}
        state |= {name: torch.cat([state[name], tensor]) for name, tensor in added.items()}

    def has_small_class(self, classes: int) -> bool:
        """Whether the latest task has a class that is too small for a mean, beside one that is not."""
        has_mean = self.carried["means"][-classes:].any(dim=1)
        return bool(has_mean.any() and (~has_mean & (self.carried["counts"][-classes:] > 0)).any())

    def handicap_small_classes(self, logits: Tensor, labels: Tensor) -> None:
        """Keeps the latest task's small classes off the others' images, given the trained model's logits."""
        state, classes = self.carried, logits.shape[1]
        has_mean = state["means"][-classes:].any(dim=1)
        leads = logits - logits.gather(1, labels[:, None])
        shares = leads.new_tensor([0.5, 0.95])
        by_class = [leads[labels == label].quantile(shares, dim=0) for label in has_mean.nonzero()[:, 0]]
        # Twice as far out as the 95th percentile: new images vary more, and a mislabelled one has no say.
        handicaps = (
            torch.stack([2 * high - median for median, high in by_class]).amax(dim=0).relu() * ~has_mean
        )
        state["handicaps"] = torch.cat([state["handicaps"][:-classes], handicaps])

    def _add(self, sums: ClassSums, counts: Tensor) -> None:
        state, freedom, domain = self.carried, sums.freedom, Domain.of(sums)
        weights, offsets = self._own_discriminant(sums, domain.centres)
        own = {"own_weights": weights, "own_offsets": offsets}
        state["scatter"] = state["scatter"] + sums.scatter() / (freedom + ENOUGH_FREEDOM)
        state["tasks"] = state["tasks"] + freedom / (freedom + ENOUGH_FREEDOM)
        # Classes that were learned with no covariance of their own keep to the shared one.
        for name, rows in own.items():
            state.setdefault(name, rows.new_zeros(self.learned, *rows.shape[1:]))
        added = domain._replace(owners=domain.owners + len(state["centres"]))._asdict() | {
            "means": sums.means,
            "counts": counts.float(),
            "spreads": (sums.energy / max(freedom, 1)).expand(len(counts)),
            **own,
        }
        state |= {name: torch.cat([state[name], tensor]) for name, tensor in added.items()}
        self.solve()

    def _own_discriminant(self, sums: ClassSums, centre: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weights and offsets by which a new task's class scores (x − mean) · weight + offset."""
        scatter, spread = sums.scatter() / (sums.freedom + ENOUGH_FREEDOM), sums.energy / max(sums.freedom, 1)
        # The shared covariance, at this task's size, makes up for the degrees of freedom that it lacks.
        shared = self.carried["scatter"] + scatter
        covariance = scatter + (spread - scatter.trace()) / shared.trace().clamp(min=TINY) * shared
        pointers = (sums.means - centre) * (sums.counts > 0)[:, None]
        weights, per_spread = self._solved(covariance, pointers)
        return weights, ((pointers * weights).sum(dim=1) + per_spread * spread / sums.counts.clamp(min=1)) / 2

    def _by_folds(
        self, features: Tensor, labels: Tensor, classes: int, texts: BaseTexts | None
    ) -> tuple[Tensor, ...]:
        """Answers each fold's images by a head that has learned the other folds, among the task's classes.

        Returns their labels, their measures against their answer, and their logits.
        """
        folds = torch.from_numpy(indices_in_class(labels.cpu().numpy()) % FOLDS).to(labels.device)
        results = []
        for fold in range(1 if len(features) > ROWS_FOR_ONE_FOLD else FOLDS):
            is_held = folds == fold
            images, truth = features[is_held], labels[is_held]
            sums = ClassSums.of(features[~is_held], labels[~is_held], classes)
            domain = Domain.of(sums)
            weights, offsets = self._own_discriminant(sums, domain.centres)
            offsets -= ((sums.means - domain.centres) * weights).sum(dim=1)
            logits = ((images - domain.centres) @ weights.T + offsets).masked_fill(
                sums.counts == 0, -torch.inf
            )
            if texts is not None:
                logits = logits + images[:, : texts.classes.shape[1]] @ texts.classes.T
            meanings = None if texts is None else self.carried["meanings"]
            of_answer = domain.measure(images, logits.argmax(dim=1), sums.means, meanings)
            results.append((truth, of_answer, logits))
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def solve(self) -> None:
        state = self.carried
        covariance = state["scatter"] / state["tasks"].clamp(min=TINY)
        state["weights"], per_spread = self._solved(covariance, state["means"] - state["centres"].mean(dim=0))
        state["noise"] = per_spread * state["spreads"] / state["counts"].clamp(min=1)

    def _solved(self, covariance: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weights of means at these offsets, and the squared distance of a unit of spread."""
        ridge = (SHRINKAGE * mean_variance(covariance)).clamp(min=TINY)
        precision = torch.cholesky_inverse(torch.linalg.cholesky(with_ridge(covariance, ridge)))
        # Squared distances grow with the number of features.
        precision *= self.settings.weight * 512 / len(covariance)
        return offsets @ precision, (precision * covariance).sum() / covariance.trace().clamp(min=TINY)
