"""Which labels an image competes among, the answer that it is served, and what those answers add up to."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from picca_engine.contract.breakdown import MOST_MISTAKES, ClassFigures, Mistake, SetFigures
from picca_engine.contract.summary import PER_CLASS, WITHOUT_HEAD
from picca_engine.data.tasks import Label, Task, every_class, label_space
from picca_engine.evaluation.merged_classes import merging
from picca_engine.evaluation.served import Classifier, ServedModel
from picca_engine.evaluation.sets import EmbeddedSet, TestSets
from picca_engine.host.text import class_key

MAIN = "main"
IMAGES_AT_ONCE = 512


def percent(hits: Tensor | np.ndarray) -> float:
    return 100 * int(hits.sum()) / len(hits)


@dataclass(frozen=True, eq=False)
class Answers:
    """For each image of a set, an index into `labels`. They are never stored."""

    task: str
    labels: Sequence[Label]
    class_labels: np.ndarray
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
        scores = {MAIN: percent(self.hits), PER_CLASS: per_class}
        if self.without_head is not None:
            scores[WITHOUT_HEAD] = percent(self.without_head == self.truth)
        return scores

    def figures(self, hits_before: np.ndarray | None = None) -> SetFigures:
        """Counts the answers by class. `hits_before` are another model's for the same images."""
        hits = self.hits
        mistakes, answered_by = self._mistakes()
        counted = [np.ones_like(hits), hits]
        counted += [] if hits_before is None else [hits_before & ~hits, ~hits_before & hits]
        present, of_image = np.unique(self.truth, return_inverse=True)
        counts = (np.bincount(of_image[chosen], minlength=len(present)).tolist() for chosen in counted)
        merged = self.served if self.without_head is None else self.without_head
        return SetFigures(
            images=len(hits),
            hits=int(hits.sum()),
            hits_within=int((self.within == self.truth).sum()),
            answered_by=dict(answered_by.most_common()),
            within_by_class=np.bincount(of_image, self.within == self.truth).astype(int).tolist(),
            merged_by_class=np.bincount(of_image, merged == self.truth).astype(int).tolist(),
            classes=[
                ClassFigures(self.labels[label].name, images, right, mistakes.get(label, []), *paired)
                for label, images, right, *paired in zip(present.tolist(), *counts, strict=True)
            ],
        )

    def _mistakes(self) -> tuple[dict[int, list[Mistake]], Counter[str]]:
        """Counts mistakes by label and by the answering task, over the pairs that occur, never a matrix."""
        pairs, counts = np.unique(
            (self.truth * len(self.labels) + self.served)[~self.hits], return_counts=True
        )
        truths, answers = np.divmod(pairs, len(self.labels))
        columns = np.stack([truths, answers, counts, np.isin(answers, self.class_labels)])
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


def answer_sets(
    model: ServedModel, sets: TestSets, embedded: Mapping[str, EmbeddedSet], names: Collection[str]
) -> dict[str, Answers]:
    """Classifies the images of the named, labelled sets, each among the labels that the protocol gives it."""
    rules, answers = sets.rules, {}
    tasks = [embedded[test_set.name] for test_set in sets.tasks]
    rivals = [embedded[test_set.name] for test_set in sets.rivals]
    learned = _tasks_learned(model, sets)
    competing, classifier = range(0), None
    for index, scored in enumerate(tasks):
        if scored.set.task.kind != "classes" or scored.set.name not in names:
            continue
        if rules.grows:
            # A task that is yet to come meets the labels that will be served once it is learned.
            among = range(max(learned, index + 1))
        else:
            among = range(len(tasks) + len(rivals)) if rules.joint_labels else range(index, index + 1)
        if classifier is None or among != competing:
            competing = among
            by_task = rules.joint_labels and not rules.grows
            chosen = [*tasks, *rivals][among.start : among.stop]
            classifier = classifier_of(model, chosen, joined=rules.grows, by_task=by_task)
        answers[scored.set.name] = answer(classifier, scored)
    for scored in (embedded[test_set.name] for test_set in sets.holdout if test_set.name in names):
        task = scored.set.task
        if sets.is_served(task) and not sets.has_no_choice(task):
            answers[task.name] = _gathered(task, list(_served_parts(model, sets, tasks, scored, learned)))
        elif task.kind == "classes" and not sets.has_no_choice(task):
            answers[task.name] = answer(classifier_of(model, [scored], joined=rules.grows), scored)
    return answers


def _tasks_learned(model: ServedModel, sets: TestSets) -> int:
    """A model from the middle of the stream meets the labels of its time, and one of another stream all."""
    learned = [task.name for task in model.tasks]
    is_ours = learned == [test_set.name for test_set in sets.tasks[: len(learned)]]
    return len(learned) if is_ours else len(sets.tasks)


def _served_parts(
    model: ServedModel, sets: TestSets, tasks: Sequence[EmbeddedSet], scored: EmbeddedSet, learned: int
) -> Iterator[tuple[np.ndarray, Answers]]:
    """A held-out image of a task's class meets the labels that the task's own images meet.

    No served label is right for an image of any other class, so that meets its own set's classes.
    """
    firsts = [sets.first_task_of.get(class_key(name)) for name in scored.set.task.classes]
    tasks_met = np.array([0 if index is None else max(index + 1, learned) for index in firsts])
    of_image = tasks_met[np.asarray(scored.set.split.labels)]
    for count in sorted(set(of_image.tolist()), key=lambda count: count or np.inf):
        rows = np.flatnonzero(of_image == count)
        part = scored.sample(scored.set.sample(rows))
        yield rows, answer(classifier_of(model, tasks[:count] or [part], joined=True), part)


def classifier_of(
    model: ServedModel, sets: Sequence[EmbeddedSet], *, joined: bool, by_task: bool = False
) -> Classifier:
    """Builds the classifier among all classes of these sets."""
    sets = [embedded for embedded in sets if embedded.set.task.kind == "classes"]
    tasks = [embedded.set.task for embedded in sets]
    classes = every_class(tasks)
    # The last of a name is the one that `label_space` keeps.
    last_rows = {class_key(label.wording) if joined else row: row for row, label in enumerate(classes)}
    rows = list(last_rows.values())
    vectors = torch.cat([embedded.texts for embedded in sets if embedded.texts is not None])[rows]
    base_texts = [embedded.base_texts for embedded in sets if embedded.base_texts is not None]
    base_vectors = torch.cat(base_texts)[rows] if base_texts else None
    labels = label_space(tasks) if joined else classes
    return merging(Classifier(model, labels, vectors, base_vectors, joined, by_task))


def answer(classifier: Classifier, scored: EmbeddedSet) -> Answers:
    """Classifies a set whose images' classes are all among the labels. Of equal prompts the first wins."""
    assert scored.images is not None
    task, labels, head_features = scored.set.task, classifier.labels, scored.head_features
    if classifier.joined:
        class_labels = label_indices(task.classes, labels)
    else:
        class_labels = np.array(
            [index for index, label in classifier.class_labels if label.task == task.name]
        )
    among = torch.from_numpy(np.unique(class_labels[class_labels >= 0])).to(scored.images.device)
    choices = []
    for start in range(0, len(scored.images), IMAGES_AT_ONCE):
        rows = slice(start, start + IMAGES_AT_ONCE)
        scores = classifier.predict(
            scored.images[rows], None if head_features is None else head_features[rows]
        ).scores
        logits = classifier.logits(scored.images[rows])
        # Where the probabilities of the set's classes have all underflowed, the logits still rank them.
        is_behind = scores[:, among] < scores[:, among].amax(dim=1, keepdim=True)
        best_within = among[logits[:, among].masked_fill(is_behind, -torch.inf).argmax(dim=1)]
        best = scores.argmax(dim=1)
        choices.append(
            torch.stack([best, torch.where(torch.isin(best, among), best, best_within), logits.argmax(dim=1)])
        )
    served, within, merged = torch.cat(choices, dim=1).cpu().numpy()
    truth = class_labels[np.asarray(scored.set.split.labels)]
    without_head = merged if classifier.uses_head else None
    return Answers(task.name, labels, class_labels, truth, served, within, without_head)


def _gathered(task: Task, parts: Sequence[tuple[np.ndarray, Answers]]) -> Answers:
    """Joins (rows, their answers) of a set whose parts met other labels. A name is one label."""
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
        indices = label_indices([label.name for label in part.labels], every)
        choices[:, rows] = indices[np.stack([part.truth, part.served, part.within, merged])]
    answers = Answers(task.name, every, label_indices(task.classes, every), *choices)
    has_head = any(part.without_head is not None for _, part in parts)
    return answers if has_head else replace(answers, without_head=None)


def label_indices(names: Sequence[str], labels: Sequence[Label]) -> np.ndarray:
    """Returns the index of each name's label, or -1."""
    by_key = {class_key(label.name): index for index, label in enumerate(labels)}
    return np.array([by_key.get(class_key(name), -1) for name in names])
