"""Classifiers beside the model. They read the untouched model, so what they have learned never goes stale."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.data.tasks import class_key
from picca_engine.devices.placement import generator
from picca_engine.geometry.kernels import remembered
from picca_engine.models.encoder import DualEncoder
from picca_engine.settings.profile import HeadSettings

ROWS_AT_ONCE = 4096
Columns = Sequence[Sequence[int]]
"""For each label, the head's columns that stand for it; none if it has not been learned."""


def read_by(head: str, untouched: DualEncoder, features: Tensor) -> Tensor:
    """What that kind of head sees of some images. The model's adapters must be off."""
    return untouched.embed_images(features)


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """A fitted head. Scoring and serving both answer through it."""

    name: ClassVar[str]
    TENSORS: ClassVar[tuple[str, ...]]
    tensors: Mapping[str, Tensor]
    classes: Sequence[tuple[str, str]]
    """The task and the class of each column."""
    share: float

    def columns_for(self, labels: Sequence[str], *, joined: bool = False) -> Columns:
        """By name. Where tasks share a name, the task that holds the most of the labels is meant.

        Tasks that hold as many cannot be told apart, so all their columns count, as they do if `joined`.
        """
        wanted = [class_key(label) for label in labels]
        holders: dict[str, list[tuple[str, int]]] = {key: [] for key in wanted}
        for column, (task, name) in enumerate(self.classes):
            holders.get(class_key(name), []).append((task, column))
        fit = Counter(task for found in holders.values() for task in {task for task, _ in found})
        best = {key: max((fit[task] for task, _ in found), default=0) for key, found in holders.items()}
        return [
            [column for task, column in holders[key] if joined or fit[task] == best[key]] for key in wanted
        ]

    def columns_of(self, task: str, classes: int) -> Columns:
        """That task's own, whatever other tasks call theirs."""
        own = [[column] for column, (name, _) in enumerate(self.classes) if name == task]
        return own if len(own) == classes else [[]] * classes

    def blend(self, logits: Tensor, seen: Tensor, columns: Columns) -> Tensor:
        """(n, labels) scores, from the model's logits and from what the head has `seen` of the images."""
        pairs = [(label, column) for label, own in enumerate(columns) for column in own]
        if not pairs:
            return logits.softmax(dim=1)
        labels, taken = torch.tensor(pairs, device=logits.device).T
        tensors = {name: tensor.to(logits.device) for name, tensor in self.tensors.items()}
        return self._blend(tensors, logits, seen, labels, taken)

    @abstractmethod
    def _blend(
        self, tensors: Mapping[str, Tensor], logits: Tensor, seen: Tensor, labels: Tensor, taken: Tensor
    ) -> Tensor:
        """Column `taken[i]` stands for label `labels[i]`."""


def _by_label(scores: Tensor, labels: Tensor, like: Tensor, reduce: str, empty: float) -> Tensor:
    """From (n, taken columns) to (n, labels)."""
    return torch.full_like(like, empty).scatter_reduce(1, labels.expand_as(scores), scores, reduce)


def _picks_known(logits: Tensor, labels: Tensor) -> Tensor:
    """(n, 1): whether the best label has a column."""
    return (logits.argmax(dim=1, keepdim=True) == labels).any(dim=1, keepdim=True)


class RidgeHead(Head):
    """RAIL's. Where the model picks a label that has no column, its answer stands."""

    name, TENSORS = "ridge", ("expansion", "weights")

    def _blend(
        self, tensors: Mapping[str, Tensor], logits: Tensor, seen: Tensor, labels: Tensor, taken: Tensor
    ) -> Tensor:
        scores = (seen @ tensors["expansion"]).relu() @ tensors["weights"][:, taken]
        own, probabilities = _by_label(scores, labels, logits, "sum", 0), logits.softmax(dim=1)
        return torch.where(_picks_known(logits, labels), probabilities.lerp(own, self.share), probabilities)


class LadaHead(Head):
    """Learned classes compete with their tuned vectors. If one wins, the memory has a say in which."""

    name, TENSORS = "lada", ("vectors", "memory", "weights", "sharpness")

    def _blend(
        self, tensors: Mapping[str, Tensor], logits: Tensor, seen: Tensor, labels: Tensor, taken: Tensor
    ) -> Tensor:
        tuned = seen @ tensors["vectors"][taken].T
        near = remembered(seen, tensors["memory"][taken], tensors["weights"][taken], tensors["sharpness"])
        gate, own = (
            _by_label(scores, labels, logits, "amax", -torch.inf) for scores in (tuned, tuned + near)
        )
        gate = torch.where(gate.isfinite(), gate, logits)
        return torch.where(_picks_known(gate, labels), own, gate).softmax(dim=1)


HEADS: dict[str, type[Head]] = {kind.name: kind for kind in (RidgeHead, LadaHead)}


class HeadFit(ABC):
    """A head while it learns, with one column for each class so far, in task order."""

    kind: type[Head]
    carried: dict[str, Tensor]

    def __init__(self, settings: HeadSettings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def learned(self) -> int: ...

    def served(self) -> dict[str, Tensor]:
        return {name: self.carried[name] for name in self.kind.TENSORS}

    def fitted(self, classes: Sequence[tuple[str, str]]) -> Head:
        """As it stands. `classes` are those of the whole stream."""
        return self.kind(self.served(), classes[: self.learned], self.settings.share)


class LadaFit(HeadFit):
    """Its method trains and carries it."""

    kind = LadaHead

    def __init__(self, settings: HeadSettings, trained: Callable[[], dict[str, Tensor]]) -> None:
        super().__init__(settings)
        self.carried, self._trained = {}, trained

    @property
    def learned(self) -> int:
        return len(self._trained().get("vectors", ()))

    def served(self) -> dict[str, Tensor]:
        return self._trained()


class ClosedFormFit(HeadFit):
    @abstractmethod
    def learn(self, seen: Tensor, labels: Tensor, classes: int) -> None:
        """Add a task, from what the head sees of its training images."""


class RidgeFit(ClosedFormFit):
    """Its sums give exactly the ridge regression on all tasks at once."""

    kind = RidgeHead

    def __init__(self, settings: HeadSettings, dim: int, seed: int, device: torch.device) -> None:
        super().__init__(settings)
        spread = generator(seed, "head").uniform(-1, 1, (dim, settings.features)) / dim**0.5
        self.carried = {
            "expansion": torch.from_numpy(spread).float().to(device),
            "gram": torch.zeros(settings.features, settings.features, device=device),
            "targets": torch.zeros(settings.features, 0, device=device),
            "weights": torch.zeros(settings.features, 0, device=device),
        }

    @property
    def learned(self) -> int:
        return self.carried["weights"].shape[1]

    def expand(self, embeddings: Tensor) -> Tensor:
        return (embeddings @ self.carried["expansion"]).relu()

    def learn(self, seen: Tensor, labels: Tensor, classes: int) -> None:
        state, embeddings = self.carried, seen
        targets = embeddings.new_zeros(self.settings.features, classes)
        for rows, own in zip(embeddings.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
            features = self.expand(rows)
            state["gram"].addmm_(features.T, features)
            targets.addmm_(features.T, functional.one_hot(own, classes).float())
        state["targets"] = torch.cat([state["targets"], targets], dim=1)
        # Apple's GPUs have no double precision.
        device = embeddings.device if embeddings.is_cuda else "cpu"
        gram = state["gram"].to(device).double()
        gram.diagonal().add_(self.settings.ridge)
        state["weights"] = (
            torch.linalg.solve(gram, state["targets"].to(device).double())
            .float()
            .to(embeddings.device)
            .contiguous()
        )
