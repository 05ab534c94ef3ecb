"""Embeds test sets and scores them under a protocol."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from picca_engine.batches.images import ImageReader
from picca_engine.batches.texts import TextBank
from picca_engine.contract.metrics import Score
from picca_engine.contract.summary import WITHOUT_HEAD, further_matrices
from picca_engine.data.tasks import Stream, Task
from picca_engine.errors import PiccaError
from picca_engine.evaluation.answers import Answers, Classifier, gathered
from picca_engine.evaluation.heads import Head, HeadFit
from picca_engine.evaluation.scores import (
    MAIN,
    EmbeddedSet,
    TestSet,
    score_concepts,
    score_retrieval,
)
from picca_engine.host.text import class_key
from picca_engine.settings.profile import Profile


class Row(NamedTuple):
    scores: list[Score]
    further: dict[str, list[Score]]
    holdout: dict[str, Score]
    holdout_without_head: dict[str, Score]
    within: list[Score]
    """Each task's score among its own classes. Empty where no others compete."""
    answers: dict[str, Answers]
    """For each labelled set that was scored."""


def require_finite(embedded: Sequence[EmbeddedSet]) -> None:
    """Or such a model would score chance everywhere, and seem to have forgotten nothing."""
    for found in embedded:
        if not found.is_finite:
            raise PiccaError(
                f"the model's embeddings of {found.set.task.name} are not finite, so it has no scores. "
                "Its training has diverged; start again with a lower train.learning_rate "
                "or train.precision=fp32"
            )


class Scorer:
    """`sets` holds the tasks, the held-out sets and the rivals. One with no images is never scored."""

    def __init__(self, stream: Stream, reader: ImageReader, profile: Profile, head: HeadFit | None) -> None:
        self.sets = [TestSet(task, task.test) for task in (*stream.tasks, *stream.holdout, *stream.rivals)]
        self.tasks = len(stream.tasks)
        self.held_out = range(self.tasks, self.tasks + len(stream.holdout))
        self.reader, self.model, self.profile, self.head = reader, reader.model, profile, head
        self.rules = profile.benchmark.rules
        self.banks = [TextBank(self.model, found.texts) for found in self.sets]
        self.keeps_untouched = head is not None
        """Whether every row needs the untouched model's embeddings, which then are made only once."""
        self.reads_hidden_states = head is not None and head.kind.reads_hidden_states
        self._classes = [(task.name, name) for task in stream.tasks for name in task.classes]
        # For each class that the model will serve, the task that brings it.
        self._brought_by = {
            class_key(name): index
            for index, task in reversed(list(enumerate(stream.tasks if self.rules.grows else ())))
            for name in task.classes
        }
        self._untouched: dict[int, Tensor] = {}
        self._untouched_texts: dict[int, Tensor] = {}

    def wanted(self, row: int, *, always: bool = False) -> set[int]:
        """The sets that are scored after task `row`. `always` overrides `evaluation.every`."""
        settings = self.profile.evaluation
        if not always and row != self.tasks - 1 and (row + 1) % settings.every:
            return set()
        seen = row + 1 if settings.tasks == "seen" and row >= 0 else self.tasks
        return {
            place for place, found in enumerate(self.sets) if found.split and not seen <= place < self.tasks
        }

    def embed(
        self, wanted: Collection[int], *, untouched: bool = False, saved: Mapping[str, Tensor] | None = None
    ) -> list[EmbeddedSet]:
        """Whole test sets under the adapters as they stand, `saved` ones or none. Every rank must call it."""
        # A pooled gallery is the same in every row, whichever sets ask the queries.
        if self.profile.gallery == "pooled":
            wanted = {*wanted, *self.wanted(-1)}
        plain = [
            self.seen_by_head(place) if place in wanted and self._has_head(place) else None
            for place in range(len(self.sets))
        ]
        before, embedded = [self.untouched_texts(place) for place in range(len(self.sets))], []
        with self.model.adapters.off() if untouched else self.model.adapters.merged(saved):
            for place, found in enumerate(self.sets):
                images = None
                if place in wanted:
                    images = self.untouched_images(place) if untouched else self._images(place)
                rival = self.rules.joint_labels and place not in self.held_out and bool(found.task.classes)
                competes = images is not None or rival
                texts = found.pooled(self.banks[place].embed_all()) if competes else None
                embedded.append(EmbeddedSet(found, images, texts, plain[place], before[place]))
        require_finite(embedded)
        return embedded

    def untouched_images(self, place: int) -> Tensor:
        return self.seen_by_head(place)[:, : self.model.dim].contiguous()

    def seen_by_head(self, place: int) -> Tensor:
        """The untouched model's embeddings, and whatever else the head reads."""
        if place in self._untouched:
            return self._untouched[place]
        with self.model.adapters.off():
            images = self._images(
                place, hidden_states=self.reads_hidden_states and bool(self.sets[place].task.classes)
            )
        if self.keeps_untouched:
            self._untouched[place] = images
        return images

    def untouched_texts(self, place: int) -> Tensor | None:
        """That set's class vectors, if the head reads them."""
        if self.reads_hidden_states and self.sets[place].task.classes and place not in self._untouched_texts:
            with self.model.adapters.off():
                self._untouched_texts[place] = self.sets[place].pooled(self.banks[place].embed_all())
        return self._untouched_texts.get(place)

    def score(self, embedded: Sequence[EmbeddedSet], wanted: Collection[int], row: int | None = None) -> Row:
        """With the head as it stands. The untrained model, of row -1, has none."""
        head = self.head.fitted(self._classes) if self.head and row != -1 else None
        return self.score_with(head, embedded, wanted, row)

    def score_with(
        self,
        head: Head | None,
        embedded: Sequence[EmbeddedSet],
        wanted: Collection[int],
        row: int | None = None,
    ) -> Row:
        """`row` is the task that the model has learned last, or is learning. Default: the stream's last."""
        answers = self._answers(head, embedded, wanted, self.tasks - 1 if row is None else row)
        found = {name: own.scores() for name, own in answers.items()} | self._pair_scores(embedded)
        tasks = [
            one.task.name if place in wanted else "" for place, one in enumerate(self.sets[: self.tasks])
        ]
        own = [found.get(name, {}) for name in tasks]
        held = {name: found.get(name, {}) for name in (self.sets[place].task.name for place in self.held_out)}
        names = further_matrices(self.profile.benchmark.protocol, self.head is not None)
        within = [answers[name].score_within if name in answers else None for name in tasks]
        return Row(
            [scores.get(MAIN) for scores in own],
            {name: [scores.get(name, scores.get(MAIN)) for scores in own] for name in names},
            {name: scores.get(MAIN) for name, scores in held.items()},
            {name: scores[WITHOUT_HEAD] for name, scores in held.items() if WITHOUT_HEAD in scores},
            within if self.rules.joint_labels else [],
            answers,
        )

    def _answers(
        self, head: Head | None, embedded: Sequence[EmbeddedSet], wanted: Collection[int], row: int
    ) -> dict[str, Answers]:
        answers: dict[str, Answers] = {}
        among: list[int] = []
        for place, scored in enumerate(embedded):
            task, held_out = scored.set.task, place in self.held_out
            skipped = self.has_no_choice(task) if held_out else place not in wanted
            if task.kind != "classes" or scored.images is None or skipped:
                continue
            if held_out and self._is_served(task):
                answers[task.name] = self._served_answers(head, embedded, scored, row)
                continue
            if (competing := self._competing(place, row)) != among:
                among, joint = competing, self.rules.joint_labels and not held_out
                sets = [embedded[one] for one in among]
                classifier = Classifier.of(sets, head, merged=self.rules.grows, joint=joint)
            answers[task.name] = classifier.answer(scored, self.model.logit_scale)
        return answers

    def has_no_choice(self, held_out: Task) -> bool:
        """With nothing to choose from, any model would score 100."""
        if self._is_served(held_out):
            return len(self._brought_by) == len(held_out.classes) == 1
        return len(held_out.classes) == 1

    def _is_served(self, held_out: Task) -> bool:
        return any(class_key(name) in self._brought_by for name in held_out.classes)

    def _served_answers(
        self, head: Head | None, embedded: Sequence[EmbeddedSet], scored: EmbeddedSet, row: int
    ) -> Answers:
        """A held-out image of a task's class meets the labels that the task's own images meet.

        No served label is right for an image of any other class, so that meets its own set's classes.
        """
        task, scale, parts = scored.set.task, self.model.logit_scale, []
        bringers = [self._brought_by.get(class_key(name)) for name in task.classes]
        rows_met = np.array([self.tasks if index is None else max(index, row) for index in bringers])
        of_image = rows_met[np.asarray(scored.set.split.labels)]
        for met in np.unique(of_image).tolist():
            rows = np.flatnonzero(of_image == met)
            part = scored.sample(scored.set.sample(rows), rows)
            if met < self.tasks:
                served = Classifier.of(embedded[: met + 1], head, merged=True, joint=True)
                parts.append((rows, served.answer_by_name(part, scale)))
            else:
                parts.append(
                    (rows, Classifier.of([part], head, merged=True, joint=False).answer(part, scale))
                )
        return gathered(task, parts)

    def _competing(self, place: int, row: int) -> list[int]:
        """The sets among whose classes that one's images are classified."""
        if place in self.held_out or not self.rules.joint_labels:
            return [place]
        if self.rules.grows:
            # A task that is yet to come meets the labels that will be served once it is learned.
            return list(range(max(row, place) + 1))
        return [one for one in range(len(self.sets)) if one not in self.held_out]

    def _pair_scores(self, embedded: Sequence[EmbeddedSet]) -> dict[str, dict[str, float]]:
        """Of the sets that hold captions or concepts."""
        found: dict[str, dict[str, float]] = {}
        for held_out in (False, True):
            sets = [one for place, one in enumerate(embedded) if (place in self.held_out) == held_out]
            captions, concepts = (
                [one for one in sets if one.set.task.kind == kind] for kind in ("captions", "concepts")
            )
            pooled = self.profile.gallery == "pooled" and not held_out
            scores = [*score_retrieval(captions, pooled=pooled), *score_concepts(concepts)]
            found |= zip((one.set.task.name for one in (*captions, *concepts)), scores, strict=True)
        return found

    def _has_head(self, place: int) -> bool:
        """It answers for a held-out set too, where that names classes of the tasks."""
        if self.head is None:
            return False
        learned = {class_key(name) for _, name in self._classes}
        return not learned.isdisjoint(map(class_key, self.sets[place].task.classes))

    def _images(self, place: int, *, hidden_states: bool = False) -> Tensor:
        found = self.sets[place]
        return self.reader.embed(
            found.split.images, f"scoring {found.task.name}", cached=True, hidden_states=hidden_states
        )
