"""Embeds test sets and scores them under a protocol."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from picca_engine.batches.images import ImageReader
from picca_engine.batches.texts import TextBank
from picca_engine.contract.metrics import Score
from picca_engine.contract.summary import WITHOUT_HEAD, further_matrices
from picca_engine.data.tasks import Stream, class_key
from picca_engine.errors import PiccaError
from picca_engine.evaluation.heads import Head, HeadFit
from picca_engine.evaluation.scores import (
    MAIN,
    EmbeddedSet,
    TestSet,
    score_classes,
    score_concepts,
    score_retrieval,
)
from picca_engine.protocols import Kind
from picca_engine.settings.profile import Profile


class Row(NamedTuple):
    scores: list[Score]
    further: dict[str, list[Score]]
    holdout: dict[str, Score]
    holdout_without_head: dict[str, Score]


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
        self._classes = [(task.name, name) for task in stream.tasks for name in task.classes]
        self._untouched: dict[int, Tensor] = {}

    def wanted(self, row: int, *, always: bool = False) -> set[int]:
        """The sets that are scored after task `row`. `always` overrides `evaluation.every`."""
        settings = self.profile.evaluation
        if not always and row != self.tasks - 1 and (row + 1) % settings.every:
            return set()
        seen = row + 1 if settings.tasks == "seen" and row >= 0 else self.tasks
        return {
            place for place, found in enumerate(self.sets) if found.split and not seen <= place < self.tasks
        }

    def embed(self, wanted: Collection[int], *, untouched: bool = False) -> list[EmbeddedSet]:
        """Whole test sets under the adapters as they stand, or with none. Every rank must call it."""
        # A pooled gallery is the same in every row, whichever sets ask the queries.
        if self.profile.gallery == "pooled":
            wanted = {*wanted, *self.wanted(-1)}
        plain = [
            self.untouched_images(place) if place in wanted and self._has_head(place) else None
            for place in range(len(self.sets))
        ]
        embedded = []
        with self.model.adapters.off() if untouched else self.model.adapters.merged():
            for place, found in enumerate(self.sets):
                images = None
                if place in wanted:
                    images = self.untouched_images(place) if untouched else self._images(place)
                competes = images is not None or (self.rules.joint_labels and place not in self.held_out)
                texts = found.pooled(self.banks[place].embed_all()) if competes else None
                embedded.append(EmbeddedSet(found, images, texts, plain[place]))
        require_finite(embedded)
        return embedded

    def untouched_images(self, place: int) -> Tensor:
        if place in self._untouched:
            return self._untouched[place]
        with self.model.adapters.off():
            images = self._images(place)
        if self.keeps_untouched:
            self._untouched[place] = images
        return images

    def score(
        self, embedded: Sequence[EmbeddedSet], wanted: Collection[int], *, with_head: bool = True
    ) -> Row:
        head = self.head.fitted(self._classes) if self.head and with_head else None
        return self.score_with(head, embedded, wanted)

    def score_with(self, head: Head | None, embedded: Sequence[EmbeddedSet], wanted: Collection[int]) -> Row:
        competing = [one for place, one in enumerate(embedded) if place not in self.held_out]
        together = self.rules.joint_labels or self.profile.gallery == "pooled"
        found = self._scores(competing, self.rules.kind, head, together=together)[: self.tasks]
        found = [scores if place in wanted else {} for place, scores in enumerate(found)]
        held = {
            self.sets[place].task.name: self._score_alone(embedded[place], head) for place in self.held_out
        }
        names = further_matrices(self.profile.benchmark.protocol, self.head is not None)
        return Row(
            [scores.get(MAIN) for scores in found],
            {name: [scores.get(name, scores.get(MAIN)) for scores in found] for name in names},
            {name: scores.get(MAIN) for name, scores in held.items()},
            {name: scores[WITHOUT_HEAD] for name, scores in held.items() if WITHOUT_HEAD in scores},
        )

    def _has_head(self, place: int) -> bool:
        """It answers for a held-out set too, where that names classes of the tasks."""
        if self.head is None:
            return False
        learned = {class_key(name) for _, name in self._classes}
        return not learned.isdisjoint(map(class_key, self.sets[place].task.classes))

    def _images(self, place: int) -> Tensor:
        found = self.sets[place]
        return self.reader.embed(found.split.images, f"scoring {found.task.name}", cached=True)

    def _scores(
        self, sets: Sequence[EmbeddedSet], kind: Kind, head: Head | None, *, together: bool
    ) -> list[dict[str, float]]:
        """`together`: in one label space, or one gallery."""
        match kind:
            case "classes":
                return score_classes(sets, self.model.logit_scale, head, joint=together)
            case "captions":
                return score_retrieval(sets, pooled=together)
            case "concepts":
                return score_concepts(sets)

    def _score_alone(self, held: EmbeddedSet, head: Head | None) -> dict[str, float]:
        # With nothing to choose from, any model would score 100.
        if len(held.set.task.classes) == 1:
            return {}
        return self._scores([held], held.set.task.kind, head, together=False)[0]
