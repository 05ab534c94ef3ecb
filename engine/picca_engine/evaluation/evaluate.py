"""`evaluate` embeds test sets under a served model, and `compare` pairs two models' evaluations."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from torch import Tensor

from picca_engine.batches.images import ImageReader
from picca_engine.batches.texts import TextBank
from picca_engine.contract.breakdown import SetFigures
from picca_engine.contract.events import IndexRecall, Serving
from picca_engine.contract.metrics import Score
from picca_engine.errors import PiccaError, Progress
from picca_engine.evaluation.answers import MAIN, Answers, answer_sets
from picca_engine.evaluation.retrieval import index_recall, score_pairs
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.serving import measure_serving
from picca_engine.evaluation.sets import EmbeddedSet, TestSet, TestSets
from picca_engine.models.encoder import DualEncoder


class FeatureCache:
    """Embeds test sets, and keeps what training never changes: prepared texts and the base's features.

    Other images come from the disk cache each time, so that memory does not grow with the evaluations.
    """

    def __init__(self, reader: ImageReader, *, hidden_states: bool = False) -> None:
        """`hidden_states` says whether a head will read them, so that one pass of the base serves all."""
        self.reader, self.hidden_states = reader, hidden_states
        self._verb = "scoring"
        self._banks: dict[tuple[DualEncoder, Sequence[str]], TextBank] = {}
        self._base_texts: dict[tuple[DualEncoder, Sequence[str]], Tensor] = {}
        self._base_images: dict[tuple[DualEncoder, TestSet], Tensor] = {}

    def reporting(self, verb: str, progress: Progress) -> Self:
        """Returns a view of the same cache that shows its progress in another way."""
        view = copy.copy(self)
        view._verb = verb
        view.reader = copy.copy(self.reader)
        view.reader.progress = progress
        return view

    def bank(self, encoder: DualEncoder, test_set: TestSet) -> TextBank:
        if (key := (encoder, test_set.texts)) not in self._banks:
            self._banks[key] = TextBank(encoder, test_set.texts)
        return self._banks[key]

    def images(self, encoder: DualEncoder, test_set: TestSet, *, hidden_states: bool = False) -> Tensor:
        reader = copy.copy(self.reader)
        reader.model = encoder
        what = f"{self._verb} {test_set.name}"
        return reader.embed(test_set.split.images, what, cached=True, hidden_states=hidden_states)

    def base_images(self, base: ServedModel, test_set: TestSet, *, hidden_states: bool = False) -> Tensor:
        if (key := (base.encoder, test_set)) not in self._base_images:
            has_head = self.hidden_states and bool(test_set.task.classes)
            with base.loaded() as encoder:
                self._base_images[key] = self.images(encoder, test_set, hidden_states=has_head)
        features = self._base_images[key]
        return features if hidden_states else features[:, : base.encoder.dim].contiguous()

    def base_texts(self, base: ServedModel, test_set: TestSet) -> Tensor:
        if (key := (base.encoder, test_set.texts)) not in self._base_texts:
            with base.loaded() as encoder:
                self._base_texts[key] = self.bank(encoder, test_set).embed_all()
        return test_set.pooled(self._base_texts[key])


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's embeddings of some sets. Answers and scores follow on demand, with no other rank's help."""

    model: ServedModel
    sets: TestSets
    names: Collection[str]
    """The sets that are scored."""
    embedded: dict[str, EmbeddedSet]

    @cached_property
    def answers(self) -> dict[str, Answers]:
        """Each image's answer, for the labelled sets."""
        return answer_sets(self.model, self.sets, self.embedded, self.names)

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each set's scores by their names, of which `MAIN` is the protocol's."""
        scores = {name: answers.scores() for name, answers in self.answers.items()}
        pooled = self.sets.profile.gallery == "pooled"
        scores |= score_pairs([self.embedded[task.name] for task in self.sets.tasks], pooled=pooled)
        scores |= score_pairs([self.embedded[held_out.name] for held_out in self.sets.holdout], pooled=False)
        return {name: scores[name] for name in self.names if name in scores}

    @cached_property
    def serving(self) -> Serving | None:
        """How the learned labels would be served: the confidence's error, and the shares refused."""
        return measure_serving(self.model, self.sets, self.embedded)

    def score(self, name: str, kind: str = MAIN) -> Score:
        scores = self.scores.get(name, {})
        return scores.get(kind, scores.get(MAIN))

    @property
    def is_finite(self) -> bool:
        return all(embedded.is_finite for embedded in self.embedded.values())

    def require_finite(self) -> Self:
        """Raises for a diverged model, which would score chance everywhere and seem to forget nothing."""
        for name in (name for name, embedded in self.embedded.items() if not embedded.is_finite):
            raise PiccaError(
                f"the model's embeddings of {name} are not finite, so it has no scores. "
                "Its training has diverged; start again with a lower train.learning_rate "
                "or train.precision=fp32"
            )
        return self

    def sample(self, samples: TestSets) -> Self:
        """Returns the evaluation of samples of its sets, with no further pass through the model."""
        embedded = {sample.name: self.embedded[sample.name].sample(sample) for sample in samples.all}
        return replace(self, sets=samples, embedded=embedded)


def evaluate(
    model: ServedModel, sets: TestSets, cache: FeatureCache, names: Collection[str] | None = None
) -> Evaluation:
    """Embeds the named sets, by default all that have images, their rival labels and the model's.

    Ranks share each pass, so all must call it alike. It goes by the order of `sets`, never that of `names`.
    """
    with_images = {test_set.name for test_set in sets.all if test_set.split}
    names = with_images if names is None else names
    # A pooled gallery is the same in every row, whichever sets ask the queries.
    imaged = with_images if sets.profile.gallery == "pooled" else names
    rivals = [test_set for test_set in (*sets.tasks, *sets.rivals) if test_set.task.classes]
    learned = {task.name for task in model.tasks}
    competing = {
        *imaged,
        *(test_set.name for test_set in rivals if sets.rules.joint_labels or test_set.name in learned),
    }
    needed = [test_set for test_set in sets.all if test_set.name in competing]
    embedded = {test_set.name: EmbeddedSet(test_set, None, None) for test_set in sets.all}
    is_base = model.adapter is None
    with model.loaded() as encoder:
        for test_set in needed:
            images = None
            if test_set.name in imaged:
                images = cache.base_images(model, test_set) if is_base else cache.images(encoder, test_set)
            if is_base:
                texts = cache.base_texts(model, test_set)
            else:
                texts = test_set.pooled(cache.bank(encoder, test_set).embed_all())
            embedded[test_set.name] = EmbeddedSet(test_set, images, texts)
    if model.head is not None:
        hidden_states = model.reads_hidden_states
        for test_set in (test_set for test_set in needed if test_set.task.classes):
            features = base_texts = None
            if test_set.name in imaged:
                features = cache.base_images(model.base, test_set, hidden_states=hidden_states)
            if hidden_states:
                base_texts = cache.base_texts(model.base, test_set)
            embedded[test_set.name] = embedded[test_set.name]._replace(
                head_features=features, base_texts=base_texts
            )
    return Evaluation(model, sets, names, embedded)


class Comparison(NamedTuple):
    """Two models on the same images of one set."""

    before: EmbeddedSet
    after: EmbeddedSet
    answers_before: Answers | None
    answers_after: Answers | None

    def figures(self) -> SetFigures | None:
        """Counts the later model's answers by class, with the images that it broke and fixed."""
        hits_before = self.answers_before.hits if self.answers_before else None
        return self.answers_after.figures(hits_before) if self.answers_after else None

    def index_recall(self) -> IndexRecall | None:
        return index_recall(self.before, self.after)


def compare(before: Evaluation | None, after: Evaluation) -> dict[str, Comparison]:
    """Pairs two evaluations of the same sets, for each set that the later one scores."""
    embedded, answers = (before.embedded, before.answers) if before else ({}, {})
    return {
        name: Comparison(
            embedded.get(name, EmbeddedSet(now.set, None, None)),
            now,
            answers.get(name),
            after.answers.get(name),
        )
        for name, now in after.embedded.items()
        if name in after.names
    }
