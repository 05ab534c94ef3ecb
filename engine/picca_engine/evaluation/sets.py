"""The sets that a model is scored on, and their embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from picca_engine.data.tasks import Split, Stream, Task, class_words, fill
from picca_engine.host.text import class_key
from picca_engine.protocols import Protocol
from picca_engine.settings.profile import Profile


@dataclass(frozen=True, eq=False)
class TestSet:
    __test__ = False  # It is no test, whatever pytest makes of its name.

    task: Task
    split: Split
    rows: np.ndarray | None = None
    """For a sample, its images' rows in the set that it was taken from."""

    @property
    def name(self) -> str:
        return self.task.name

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """Every class's prompts, or the distinct captions."""
        task = self.task
        if task.kind == "classes":
            return tuple(fill(template, name) for name in class_words(task) for template in task.templates)
        return tuple(dict.fromkeys(caption for captions in self.split.captions for caption in captions))

    @cached_property
    def text_rows(self) -> dict[str, int]:
        return {text: row for row, text in enumerate(self.texts)}

    def pooled(self, embeddings: Tensor) -> Tensor:
        """Turns the embeddings of `texts` into one vector for each class or caption."""
        if self.task.kind != "classes":
            return embeddings
        return functional.normalize(embeddings.unflatten(0, (len(self.task.classes), -1)).mean(dim=1))

    def matches(self) -> list[int]:
        """Returns, for each image, the row of its class or first caption among the pooled vectors."""
        if self.task.kind == "classes":
            return list(self.split.labels)
        return [self.text_rows[captions[0]] for captions in self.split.captions]

    def sample(self, rows: np.ndarray) -> Self:
        return replace(self, split=self.split.take(rows.tolist()), rows=rows)


class EmbeddedSet(NamedTuple):
    """A set under one model. `images` is None where it is not scored, though its classes may compete."""

    set: TestSet
    images: Tensor | None
    texts: Tensor | None
    head_features: Tensor | None = None
    base_texts: Tensor | None = None
    """Its classes' vectors in the base model, for a head that `reads_hidden_states`."""

    @property
    def is_finite(self) -> bool:
        return all(are_unit_rows(rows) for rows in (self.images, self.texts) if rows is not None)

    def sample(self, sample: TestSet) -> "EmbeddedSet":
        """Returns what embedding that sample of the set would give."""
        texts = self.texts
        if texts is not None and self.set.task.kind != "classes":
            texts = texts[[self.set.text_rows[text] for text in sample.texts]]
        images = None if self.images is None else self.images[sample.rows]
        head_features = None if self.head_features is None else self.head_features[sample.rows]
        return EmbeddedSet(sample, images, texts, head_features, self.base_texts)


def are_unit_rows(embeddings: Tensor) -> bool:
    """Returns False for NaN, and for the zeros that normalising leaves of a row whose length overflowed."""
    return bool(((embeddings.norm(dim=1) - 1).abs() < 0.5).all())


@dataclass(frozen=True, eq=False)
class TestSets:
    """A stream's sets, with the profile whose protocol scores them. A set with no images is never scored."""

    __test__ = False

    tasks: Sequence[TestSet]
    holdout: Sequence[TestSet]
    rivals: Sequence[TestSet]
    profile: Profile

    @classmethod
    def of(cls, stream: Stream, profile: Profile) -> Self:
        groups = (stream.tasks, stream.holdout, stream.rivals)
        tasks, holdout, rivals = ([TestSet(task, task.test) for task in group] for group in groups)
        return cls(tasks, holdout, rivals, profile)

    @property
    def all(self) -> list[TestSet]:
        return [*self.tasks, *self.holdout, *self.rivals]

    @property
    def rules(self) -> Protocol:
        return self.profile.benchmark.rules

    @cached_property
    def first_task_of(self) -> dict[str, int]:
        """For the key of each of the tasks' classes, the index of the first task that has it."""
        return {
            class_key(name): index
            for index, test_set in reversed(list(enumerate(self.tasks)))
            for name in test_set.task.classes
        }

    def due_after(self, row: int) -> set[str]:
        """Returns the names of the sets that a run scores after that task, by its `[evaluation]`."""
        settings = self.profile.evaluation
        if row != len(self.tasks) - 1 and (row + 1) % settings.every:
            return set()
        tasks = self.tasks[: row + 1] if settings.tasks == "seen" else self.tasks
        return {test_set.name for test_set in (*tasks, *self.holdout) if test_set.split}

    def is_served(self, held_out: Task) -> bool:
        """Returns whether a held-out set has classes that a growing label space will hold."""
        return self.rules.grows and any(class_key(name) in self.first_task_of for name in held_out.classes)

    def has_no_choice(self, held_out: Task) -> bool:
        """Returns whether a held-out set meets a single label, so that any model would score 100."""
        return len(held_out.classes) == 1 and (not self.is_served(held_out) or len(self.first_task_of) == 1)
