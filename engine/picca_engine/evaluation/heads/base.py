"""What every head does, while it learns and once it is fitted."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from picca_engine.data.tasks import class_key
from picca_engine.models.encoder import DualEncoder
from picca_engine.settings.profile import HeadSettings

ROWS_AT_ONCE = 4096
Columns = Sequence[Sequence[int]]
"""For each label, the head's columns that stand for it; none if it has not been learned."""


class Asked(NamedTuple):
    """What a head answers from."""

    logits: Tensor
    """The model's, (n, labels)."""
    seen: Tensor
    """What `Head.read` gave."""
    untouched_logits: Tensor | None = None
    """For a head that `reads_hidden_states`."""


def untouched_logits(seen: Tensor, vectors: Tensor | None, logit_scale: float) -> Tensor | None:
    """From what a head has seen, and the labels' vectors in the untouched model."""
    return None if vectors is None else logit_scale * seen[:, : vectors.shape[1]] @ vectors.T


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """A fitted head. Scoring and serving both answer through it."""

    name: ClassVar[str]
    TENSORS: ClassVar[tuple[str, ...]]
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    reads_hidden_states: ClassVar[bool] = False
    """Whether it also takes the untouched model's inner layers, and its logits."""
    tensors: Mapping[str, Tensor]
    classes: Sequence[tuple[str, str]]
    """The task and the class of each column."""
    share: float

    @classmethod
    def read(cls, untouched: DualEncoder, features: Tensor) -> Tensor:
        """What it sees of some images, which begins with their embeddings. The adapters must be off."""
        return (
            untouched.head_features(features) if cls.reads_hidden_states else untouched.embed_images(features)
        )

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

    def blend(self, asked: Asked, columns: Columns) -> Tensor:
        """(n, labels) scores."""
        logits = asked.logits
        pairs = [(label, column) for label, own in enumerate(columns) for column in own]
        if not pairs:
            return logits.softmax(dim=1)
        labels, taken = torch.tensor(pairs, device=logits.device).T
        tensors = {name: tensor.to(logits.device) for name, tensor in self.tensors.items()}
        return self._blend(tensors, asked, labels, taken)

    @abstractmethod
    def _blend(self, tensors: Mapping[str, Tensor], asked: Asked, labels: Tensor, taken: Tensor) -> Tensor:
        """Column `taken[i]` stands for label `labels[i]`."""


def by_label(scores: Tensor, labels: Tensor, like: Tensor, reduce: str, empty: float) -> Tensor:
    """From (n, taken columns) to (n, labels)."""
    return torch.full_like(like, empty).scatter_reduce(1, labels.expand_as(scores), scores, reduce)


def picks_known(logits: Tensor, labels: Tensor) -> Tensor:
    """(n, 1): whether the best label has a column."""
    return (logits.argmax(dim=1, keepdim=True) == labels).any(dim=1, keepdim=True)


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
        names = (*self.kind.TENSORS, *(name for name in self.kind.OPTIONAL if name in self.carried))
        return {name: self.carried[name] for name in names}

    def fitted(self, classes: Sequence[tuple[str, str]]) -> Head:
        """As it stands. `classes` are those of the whole stream."""
        return self.kind(self.served(), classes[: self.learned], self.settings.share)


class ClosedFormFit(HeadFit):
    def chosen(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The rows of a task's training split that it learns from."""
        return np.arange(len(labels))

    @abstractmethod
    def learn(self, seen: Tensor, labels: Tensor, classes: int) -> None:
        """Add a task, from what the head sees of its training images.

        It replaces tensors of `carried` and writes into none, as checkpoints hold the earlier ones until
        the task ends.
        """
