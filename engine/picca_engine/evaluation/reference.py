"""The model that a run is compared with, image by image: its parent's last, or else the untrained one.

What it answered for single images stays in memory. A resumed run works that out again, from the copy of the
parent's adapter and head in `checkpoints/parent/`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
from torch import Tensor

from picca_engine.contract.events import IndexRecall
from picca_engine.data.tasks import every_class
from picca_engine.evaluation.heads import Head
from picca_engine.evaluation.live import LiveSamples
from picca_engine.evaluation.scorer import Row
from picca_engine.evaluation.scores import EmbeddedSet, index_recall
from picca_engine.stored import verify_task_file

PARENT_FOLDER = "parent"
Hits = dict[str, np.ndarray]


class _Whole(NamedTuple):
    hits: Hits
    embedded: list[EmbeddedSet]


class Reference:
    """Every rank must call its methods, as they may embed."""

    def __init__(self, watch: LiveSamples, row: int, *, trains: bool) -> None:
        self.watch, self.scorer, self.row, self._trains = watch, watch.scorer, row, trains
        self.is_known = row < 0
        self._adapter: Mapping[str, Tensor] = {}
        self._head: Head | None = None
        self._whole: _Whole | None = None
        self._sampled: Hits | None = None

    def keep(self, embedded: Sequence[EmbeddedSet], found: Row) -> None:
        """Its whole test sets. The embeddings wait on the host until the run's end."""
        on_the_host = [
            EmbeddedSet(one.set, one.images.cpu(), one.texts.cpu())
            if one.images is not None and one.texts is not None
            else EmbeddedSet(one.set, None, None)
            for one in embedded
        ]
        self.is_known, self._whole = True, _Whole(_hits(found), on_the_host)

    def recall(self, checkpoints: Path) -> None:
        """On resume. A run that an earlier release began has no copy, and so goes without pairs."""
        folder, scorer = checkpoints / PARENT_FOLDER, self.scorer
        if self.is_known or not folder.is_dir():
            return
        self.is_known, self._adapter = True, _read(folder / "adapter.safetensors")
        if scorer.head is not None:
            put, stored = scorer.model.placement.put, _read(folder / "head.safetensors")
            learned = every_class(one.task for one in scorer.sets[: self.row + 1])
            self._head = replace(
                scorer.head.fitted([]),
                tensors={name.removeprefix("head."): put(one) for name, one in stored.items()},
                classes=[(label.task, label.name) for label in learned],
            )

    def hits(self) -> Hits:
        """For each labelled set, which of its images it got right."""
        return self._measured().hits if self.is_known else {}

    def sampled_hits(self) -> Hits:
        """The same for the live samples, which need not wait for the whole sets."""
        if self._whole is not None:
            rows = {one.task.name: own for one, own in zip(self.watch.sets, self.watch.rows, strict=True)}
            return {name: hits[rows[name]] for name, hits in self._whole.hits.items()}
        if self._sampled is None and self.is_known:
            samples = self.watch.embed(self._adapter)
            self._sampled = _hits(self.scorer.score_with(self._head, samples, self.watch.scored, self.row))
        return self._sampled or {}

    def index(self, embedded: Sequence[EmbeddedSet]) -> dict[str, IndexRecall]:
        pairs = zip(self._measured().embedded, embedded, strict=True) if self.is_known else ()
        return {new.set.task.name: found for old, new in pairs if (found := index_recall(old, new))}

    def _measured(self) -> _Whole:
        if self._whole is None:
            scorer, wanted = self.scorer, self.scorer.wanted(-1)
            embedded = scorer.embed(wanted, untouched=self.row < 0 or not self._trains, saved=self._adapter)
            self.keep(embedded, scorer.score_with(self._head, embedded, wanted, self.row))
        assert self._whole is not None
        return self._whole


def _hits(found: Row) -> Hits:
    return {name: answers.hits for name, answers in found.answers.items()}


def _read(file: Path) -> dict[str, Tensor]:
    verify_task_file(file)
    # Copied, as a product's last bits can depend on its input's alignment.
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
