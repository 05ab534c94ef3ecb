"""Embeds test sets and scores them under a protocol."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from picca_engine.contract.metrics import Score
from picca_engine.contract.settings import Profile
from picca_engine.contract.summary import further_matrices
from picca_engine.data.tasks import Stream
from picca_engine.evaluation import concepts, mtil, retrieval, xtail
from picca_engine.evaluation.classification import Classifier
from picca_engine.evaluation.test_set import MAIN, Embedded, TestSet
from picca_engine.feeding.images import ImageReader
from picca_engine.feeding.texts import TextBank
from picca_engine.methods.ridge_head import RidgeHead

METRICS = {
    "mtil": "Accuracy",
    "xtail": "Accuracy",
    "retrieval": "Image-to-text R@1",
    "concepts": "Pair accuracy",
}


class Row(NamedTuple):
    scores: list[Score]
    further: dict[str, list[Score]]
    holdout: dict[str, Score]


class Scorer:
    """`sets` holds the tasks, the held-out sets and the rivals. One with no images is never scored."""

    def __init__(self, stream: Stream, reader: ImageReader, profile: Profile, head: RidgeHead | None) -> None:
        self.sets = [TestSet(task, task.test) for task in (*stream.tasks, *stream.holdout, *stream.rivals)]
        self.tasks = len(stream.tasks)
        self.held_out = range(self.tasks, self.tasks + len(stream.holdout))
        self.reader, self.model, self.profile, self.head = reader, reader.model, profile, head
        self.protocol = profile.benchmark.protocol
        self.banks = [TextBank(self.model, found.texts, reader.cache) for found in self.sets]
        self.keeps_untouched = head is not None
        """Whether every row needs the untouched model's embeddings, which then are made only once."""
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

    def embed(self, wanted: Collection[int], *, untouched: bool = False) -> list[Embedded]:
        """Whole test sets under the adapters as they stand, or with none. Every rank must call it."""
        # A pooled gallery is the same in every row, whichever sets ask the queries.
        if self.protocol == "retrieval" and self.profile.evaluation.gallery == "pooled":
            wanted = {*wanted, *self.wanted(-1)}
        plain = [
            self.untouched_images(place) if self._has_head(place) and place in wanted else None
            for place in range(len(self.sets))
        ]
        embedded = []
        with self.model.adapters.off() if untouched else self.model.adapters.merged():
            for place, found in enumerate(self.sets):
                images = None
                if place in wanted:
                    images = self.untouched_images(place) if untouched else self._images(place)
                competes = images is not None or (self.protocol == "xtail" and place not in self.held_out)
                texts = found.pooled(self.banks[place].embed_all()) if competes else None
                embedded.append(Embedded(found, images, texts, plain[place]))
        return embedded

    def untouched_images(self, place: int) -> Tensor:
        if place in self._untouched:
            return self._untouched[place]
        with self.model.adapters.off():
            images = self._images(place)
        if self.keeps_untouched:
            self._untouched[place] = images
        return images

    def score(self, embedded: Sequence[Embedded], wanted: Collection[int], *, with_head: bool = True) -> Row:
        competing = [one for place, one in enumerate(embedded) if place not in self.held_out]
        found = self._score_tasks(competing, self.head if with_head else None)[: self.tasks]
        found = [scores if place in wanted else {} for place, scores in enumerate(found)]
        names = further_matrices(self.protocol, self.head is not None)
        return Row(
            [scores.get(MAIN) for scores in found],
            {name: [scores.get(name, scores.get(MAIN)) for scores in found] for name in names},
            {
                held.set.task.name: self._score_alone(held)
                for held in embedded[self.tasks : self.held_out.stop]
            },
        )

    def _has_head(self, place: int) -> bool:
        return self.head is not None and place < self.tasks

    def _images(self, place: int) -> Tensor:
        found = self.sets[place]
        return self.reader.embed(found.split.images, f"scoring {found.task.name}", cached=True)

    def _score_tasks(self, tasks: Sequence[Embedded], head: RidgeHead | None) -> list[dict[str, float]]:
        if self.protocol == "retrieval":
            return retrieval.score(tasks, pooled=self.profile.evaluation.gallery == "pooled")
        if self.protocol == "concepts":
            return concepts.score(tasks)
        return (xtail if self.protocol == "xtail" else mtil).score(
            tasks, Classifier(self.model.logit_scale, head)
        )

    def _score_alone(self, held: Embedded) -> Score:
        """A held-out set is scored by itself, as its kind of data allows."""
        match held.set.task.kind:
            case "classes":
                found = mtil.score([held], Classifier(self.model.logit_scale))
            case "captions":
                found = retrieval.score([held], pooled=False)
            case "concepts":
                found = concepts.score([held])
        return found[0].get(MAIN)
