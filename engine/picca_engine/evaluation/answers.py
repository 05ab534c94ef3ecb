"""Which labels an image competes among, the answer that it is served, and what those answers add up to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from picca_engine.contract.breakdown import MOST_MISTAKES, ClassFigures, Mistake, SetFigures
from picca_engine.contract.summary import PER_CLASS, WITHOUT_HEAD
from picca_engine.data.tasks import Label, Task, every_class, label_space
from picca_engine.evaluation.heads import Asked, Columns, Head, untouched_logits
from picca_engine.evaluation.scores import MAIN, EmbeddedSet, percent
from picca_engine.host.text import class_key

IMAGES_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class Answers:
    """For each image of a set, an index into `labels`. They are never stored."""

    task: str
    labels: Sequence[Label]
    own: np.ndarray
    """The label of each of the set's classes."""
    truth: np.ndarray
    served: np.ndarray
    within: np.ndarray
    """The best of the set's own classes, by the same scores."""
    without_head: np.ndarray | None
    """None where no head took part."""

    @property
    def hits(self) -> np.ndarray:
        return self.served == self.truth

    @property
    def score_within(self) -> float:
        return percent(self.within == self.truth)

    def scores(self) -> dict[str, float]:
        images, hits = np.bincount(self.truth), np.bincount(self.truth, self.hits)
        # Over the classes that have scored images, so that a large class hides no small one.
        per_class = 100 * float(np.mean(hits[images > 0] / images[images > 0]))
        found = {MAIN: percent(self.hits), PER_CLASS: per_class}
        if self.without_head is not None:
            found[WITHOUT_HEAD] = percent(self.without_head == self.truth)
        return found

    def figures(self, hits_before: np.ndarray | None = None) -> SetFigures:
        """`hits_before` are another model's on the same images."""
        hits, (mistakes, answered_by) = self.hits, self._mistakes()
        counted = [np.ones_like(hits), hits]
        counted += [] if hits_before is None else [hits_before & ~hits, ~hits_before & hits]
        present, of_image = np.unique(self.truth, return_inverse=True)
        counts = (np.bincount(of_image[chosen], minlength=len(present)).tolist() for chosen in counted)
        return SetFigures(
            images=len(hits),
            hits=int(hits.sum()),
            hits_within=int((self.within == self.truth).sum()),
            answered_by=dict(answered_by.most_common()),
            classes=[
                ClassFigures(self.labels[label].name, images, right, mistakes.get(label, []), *paired)
                for label, images, right, *paired in zip(present.tolist(), *counts, strict=True)
            ],
        )

    def _mistakes(self) -> tuple[dict[int, list[Mistake]], Counter[str]]:
        """For each label, and by the other task. Only pairs that occur are counted, never a whole matrix."""
        pairs, counts = np.unique(
            (self.truth * len(self.labels) + self.served)[~self.hits], return_counts=True
        )
        truths, answers = np.divmod(pairs, len(self.labels))
        columns = np.stack([truths, answers, counts, np.isin(answers, self.own)])
        mistakes: dict[int, list[Mistake]] = {}
        answered_by: Counter[str] = Counter()
        for truth, answer, count, is_own in zip(
            *columns[:, np.lexsort((-counts, truths))].tolist(), strict=True
        ):
            label = self.labels[answer]
            if not is_own:
                answered_by[label.task] += count
            if len(listed := mistakes.setdefault(truth, [])) < MOST_MISTAKES:
                listed.append(Mistake(self.task if is_own else label.task, label.name, count))
        return mistakes, answered_by


class Classifier(NamedTuple):
    """The classes of some sets, as one list of labels to choose from."""

    labels: Sequence[Label]
    own: dict[str, list[int]]
    """For each set, the label of each of its classes."""
    vectors: Tensor
    tied: Tensor
    """For each label, the first that has the same prompts."""
    head: Head | None
    columns: Columns
    untouched_vectors: Tensor | None

    @classmethod
    def of(cls, sets: Sequence[EmbeddedSet], head: Head | None, *, merged: bool, joint: bool) -> "Classifier":
        """`merged`: equal names are one label. Else, if `joint`, the head tells equal names apart by task."""
        sets = [one for one in sets if one.set.task.kind == "classes"]
        tasks = [one.set.task for one in sets]
        classes = every_class(tasks)
        labels = label_space(tasks) if merged else classes
        by_key = {class_key(label.name): place for place, label in enumerate(labels)} if merged else {}
        own: dict[str, list[int]] = {}
        source = [0] * len(labels)
        for row, one in enumerate(classes):
            place = by_key[class_key(one.name)] if merged else row
            own.setdefault(one.task, []).append(place)
            # The last of a name is the one that `label_space` keeps.
            source[place] = row
        vectors = torch.cat([one.texts for one in sets if one.texts is not None])[source]
        prompts = [prompts for one in sets for prompts in one.set.class_prompts]
        first: dict[tuple[str, ...], int] = {}
        tied = [first.setdefault(prompts[row], place) for place, row in enumerate(source)]
        columns: Columns = ()
        if head is not None and joint and not merged:
            columns = [column for task in tasks for column in head.columns_of(task.name, len(task.classes))]
        elif head is not None:
            # As a user is served who gives these names as the labels.
            columns = head.columns_for([label.name for label in labels], joined=merged)
        untouched = [one.untouched_texts for one in sets if one.untouched_texts is not None]
        before = torch.cat(untouched)[source] if untouched else None
        return cls(labels, own, vectors, torch.tensor(tied).to(vectors.device), head, columns, before)

    def answer(self, scored: EmbeddedSet, logit_scale: float) -> Answers:
        """For one of its sets. Of labels with equal prompts the first wins."""
        return self._answer(scored, np.array(self.own[scored.set.task.name]), logit_scale)

    def answer_by_name(self, scored: EmbeddedSet, logit_scale: float) -> Answers:
        """For any set, if its images' classes are among the labels. Its other classes count as absent."""
        return self._answer(scored, _indices(scored.set.task.classes, self.labels), logit_scale)

    def _answer(self, scored: EmbeddedSet, own: np.ndarray, logit_scale: float) -> Answers:
        assert scored.images is not None
        name, seen = scored.set.task.name, scored.untouched_images
        among = torch.from_numpy(np.unique(own[own >= 0])).to(self.vectors.device)
        head, found = None if seen is None else self.head, []
        for start in range(0, len(scored.images), IMAGES_AT_ONCE):
            rows = slice(start, start + IMAGES_AT_ONCE)
            # A copied column makes the tie exact: equal texts embedded apart can differ in their last bits.
            scores = cosines = (scored.images[rows] @ self.vectors.T)[:, self.tied]
            if head is not None and seen is not None:
                untouched = untouched_logits(seen[rows], self.untouched_vectors, logit_scale)
                untouched = None if untouched is None else untouched[:, self.tied]
                scores = head.blend(Asked(logit_scale * cosines, seen[rows], untouched), self.columns)
            # Where the own classes' probabilities have all underflowed, the cosines still rank them.
            ours = scores[:, among]
            best = cosines[:, among].masked_fill(ours < ours.amax(dim=1, keepdim=True), -torch.inf)
            answers = scores.argmax(dim=1)
            within = torch.where(torch.isin(answers, among), answers, among[best.argmax(dim=1)])
            found.append(torch.stack([answers, within, cosines.argmax(dim=1)]))
        served, within_own, plain = torch.cat(found, dim=1).cpu().numpy()
        truth = own[np.asarray(scored.set.split.labels)]
        return Answers(name, self.labels, own, truth, served, within_own, plain if head else None)


def gathered(task: Task, parts: Sequence[tuple[np.ndarray, Answers]]) -> Answers:
    """A set's answers from (rows, their answers), where the parts met other labels. A name is one label."""
    labels: dict[str, Label] = {}
    for label in (label for _, part in parts for label in part.labels):
        labels.setdefault(class_key(label.name), label)
    # A class without images is in no part.
    for label in every_class([task]):
        labels.setdefault(class_key(label.name), label)
    every = list(labels.values())
    choices = np.zeros((4, sum(len(rows) for rows, _ in parts)), dtype=np.int64)
    for rows, part in parts:
        merged = part.served if part.without_head is None else part.without_head
        indices = _indices([label.name for label in part.labels], every)
        choices[:, rows] = indices[np.stack([part.truth, part.served, part.within, merged])]
    answers = Answers(task.name, every, _indices(task.classes, every), *choices)
    has_head = any(part.without_head is not None for _, part in parts)
    return answers if has_head else replace(answers, without_head=None)


def _indices(names: Sequence[str], labels: Sequence[Label]) -> np.ndarray:
    """Of each name's label, or -1."""
    by_key = {class_key(label.name): index for index, label in enumerate(labels)}
    return np.array([by_key.get(class_key(name), -1) for name in names])
