"""The model that is scored and served, as a value. Only this module switches adapters for scoring."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from picca_engine.data.tasks import HasClasses, Label
from picca_engine.evaluation.heads import Columns, Head, HeadInputs
from picca_engine.models.encoder import DualEncoder


@dataclass(frozen=True, eq=False)
class ServedModel:
    """The base model, a parent, a task's end and the live model are four values with one encoder."""

    encoder: DualEncoder
    adapter: Mapping[str, Tensor] | None = None
    """A state of the encoder's adapters, or None for the base model."""
    head: Head | None = None
    tasks: Sequence[HasClasses] = ()
    """The tasks that it has learned, whose classes are its labels."""
    open_base: Callable[[], DualEncoder] | None = None
    """Opens the base model's encoder, where an export's update is merged into `encoder`."""

    @cached_property
    def base(self) -> "ServedModel":
        return ServedModel(self.open_base() if self.open_base else self.encoder)

    @property
    def reads_hidden_states(self) -> bool:
        return self.head is not None and self.head.reads_hidden_states

    @contextmanager
    def loaded(self) -> Iterator[DualEncoder]:
        """Yields the encoder with this model's weights, and restores whatever it held."""
        adapters = self.encoder.adapters
        with adapters.off() if self.adapter is None else adapters.merged(self.adapter):
            yield self.encoder


class Predictions(NamedTuple):
    scores: Tensor
    """(images, labels), from 0 to 1."""
    label: Tensor
    """The index of each image's best label, or -1 for none of these."""
    confidence: Tensor
    """The chance in percent that the label is right, and 0 for none of these."""

    @classmethod
    def of(cls, scores: Tensor, is_refused: Tensor | None) -> "Predictions":
        best, labels = scores.max(dim=1)
        confidence = 100 * best.clamp(0, 1)
        if is_refused is not None:
            labels, confidence = labels.masked_fill(is_refused, -1), confidence.masked_fill(is_refused, 0)
        return cls(scores, labels, confidence)


@dataclass(frozen=True, eq=False)
class Classifier:
    """Scores images among labels. Evaluations, `predict`, `Model.classify` and ONNX graphs all call it."""

    model: ServedModel
    labels: Sequence[Label]
    vectors: Tensor
    """(labels, d): the mean embedding of each label's prompts, at unit length."""
    base_vectors: Tensor | None = None
    """The same in the base model, for a head that `reads_hidden_states`."""
    joined: bool = False
    """Whether equal names in several tasks are one class."""
    by_task: bool = False
    """Whether the head tells equal names apart by their tasks. A user's labels go by name alone."""

    def logits(self, embeddings: Tensor) -> Tensor:
        return self._logits(embeddings, self.vectors)

    def predict(self, embeddings: Tensor, head_features: Tensor | None = None) -> Predictions:
        """Answers images. Without `head_features` it answers as the merged model, which refuses none."""
        head, logits = self.model.head, self.logits(embeddings)
        scores, is_refused = logits.softmax(dim=1), None
        if head is not None and head_features is not None:
            base_logits = None
            if self.base_vectors is not None:
                base_logits = self._logits(head_features[:, : self.vectors.shape[1]], self.base_vectors)
            inputs = HeadInputs(logits, head_features, base_logits, self.by_task)
            scores, is_refused = head.blend(inputs, self._columns)
        return Predictions.of(scores, is_refused)

    @property
    def class_labels(self) -> Iterable[tuple[int, Label]]:
        """Each class that it was built from, with the index of its label."""
        return enumerate(self.labels)

    @property
    def uses_head(self) -> bool:
        return self.model.head is not None and any(self._columns)

    def _logits(self, embeddings: Tensor, vectors: Tensor) -> Tensor:
        logits = self.model.encoder.logit_scale * embeddings @ vectors.T
        # A copied column makes the tie exact: equal texts embedded apart can differ in their last bits.
        return logits if self._twins is None else logits[:, self._twins]

    @cached_property
    def _twins(self) -> Tensor | None:
        """For each label, the first that has the same prompts. None if all differ."""
        first: dict[tuple[str, ...], int] = {}
        twins = [first.setdefault(tuple(label.prompts), index) for index, label in enumerate(self.labels)]
        return None if len(first) == len(twins) else torch.tensor(twins).to(self.vectors.device)

    @cached_property
    def _columns(self) -> Columns:
        assert self.model.head is not None
        if self.by_task:
            return self.model.head.columns_by_task(self.labels)
        return self.model.head.columns_by_name([label.wording for label in self.labels], joined=self.joined)
