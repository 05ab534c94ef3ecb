"""What every head does, while it learns and once it is fitted."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from picca_engine.data.tasks import Label, class_key
from picca_engine.evaluation.heads.calibration import BaseTexts
from picca_engine.models.encoder import DualEncoder
from picca_engine.settings.profile import HeadSettings

Columns = Sequence[Sequence[int]]
"""For each label, the head's columns that stand for it; none if it has not been learned."""


class HeadInputs(NamedTuple):
    logits: Tensor
    """The merged model's, (n, labels)."""
    features: Tensor
    """The head features: the base model's embeddings, and then any hidden states."""
    base_logits: Tensor | None = None
    """For a head that `reads_hidden_states`."""
    by_task: bool = False
    """Whether a label stands for one task's class, and not for all that has its name."""
    is_listed: Tensor | None = None
    """(labels,): whether a learned task lists the label, with images or without. The head fills it in."""


class Blend(NamedTuple):
    scores: Tensor
    """(n, labels), from 0 to 1."""
    is_refused: Tensor | None = None
    """(n,): whether an image is none of the labels. None where the head cannot tell."""


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """A fitted head. Scoring and serving both answer through it."""

    name: ClassVar[str]
    TENSORS: ClassVar[tuple[str, ...]]
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    reads_hidden_states: ClassVar[bool] = False
    """Whether it also takes the base model's hidden states, and its logits."""
    tensors: Mapping[str, Tensor]
    classes: Sequence[tuple[str, str]]
    """The task and the class of each column."""
    share: float

    @classmethod
    def read(cls, base: DualEncoder, images: Tensor) -> Tensor:
        """Returns the head features of prepared images. The adapters must be off."""
        return base.head_features(images) if cls.reads_hidden_states else base.embed_images(images)

    def columns_by_name(self, labels: Sequence[str], *, joined: bool = False) -> Columns:
        """Finds columns by name. Where tasks share a name, the one that holds the most labels is meant.

        Tasks that hold as many cannot be told apart, so all their columns count, as they do if `joined`.
        """
        keys = [class_key(label) for label in labels]
        holders: dict[str, list[tuple[str, int]]] = {key: [] for key in keys}
        for column, (task, name) in enumerate(self.classes):
            holders.get(class_key(name), []).append((task, column))
        fit = Counter(task for pairs in holders.values() for task in {task for task, _ in pairs})
        best = {key: max((fit[task] for task, _ in pairs), default=0) for key, pairs in holders.items()}
        return [[column for task, column in holders[key] if joined or fit[task] == best[key]] for key in keys]

    def columns_by_task(self, labels: Sequence[Label]) -> Columns:
        """Gives whole tasks' labels their own columns, whatever other tasks call their classes."""
        columns: list[list[int]] = []
        for task, count in Counter(label.task for label in labels).items():
            of_task = [[column] for column, (name, _) in enumerate(self.classes) if name == task]
            columns += (
                of_task
                if len(of_task) == count
                else [
                    [column for (column,) in of_task if self.classes[column][1] == label.wording]
                    for label in labels
                    if label.task == task
                ]
            )
        return columns

    def blend(self, inputs: HeadInputs, columns: Columns) -> Blend:
        logits = inputs.logits
        pairs = [(label, column) for label, group in enumerate(columns) for column in group]
        if not pairs:
            return Blend(logits.softmax(dim=1))
        labels, taken = torch.tensor(pairs, device=logits.device).T
        tensors = {name: tensor.to(logits.device) for name, tensor in self.tensors.items()}
        return self._blend(tensors, inputs, labels, taken)

    @abstractmethod
    def _blend(
        self, tensors: Mapping[str, Tensor], inputs: HeadInputs, labels: Tensor, taken: Tensor
    ) -> Blend:
        """Column `taken[i]` stands for label `labels[i]`."""


def by_label(scores: Tensor, labels: Tensor, like: Tensor, reduce: str, empty: float) -> Tensor:
    """Reduces (n, taken columns) to (n, labels)."""
    return torch.full_like(like, empty).scatter_reduce(1, labels.expand_as(scores), scores, reduce)


def picks_known(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns (n, 1): whether the best label has a column."""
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
        """Returns the head as it stands. `classes` are those of the whole stream."""
        return self.kind(self.served(), classes[: self.learned], self.settings.share)


class ClosedFormFit(HeadFit):
    def chosen(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the rows of a task's training split that it learns from."""
        return np.arange(len(labels))

    @abstractmethod
    def learn(self, features: Tensor, labels: Tensor, classes: int, texts: BaseTexts | None = None) -> None:
        """Adds a task, from the head features of its training images.

        It replaces tensors of `carried` and writes into none, as checkpoints hold the earlier ones until
        the task ends.
        """
