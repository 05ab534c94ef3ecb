"""Estimates earlier tasks' scores with none of their images, from samples of their Gaussians.

An estimate starts at the score that was measured at its task's end, and follows the samples' answers.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.feed import Feed
from picca_engine.contract.breakdown import EstimatedClass
from picca_engine.contract.events import EstimatedScore
from picca_engine.data.tasks import Split
from picca_engine.evaluation.answers import IMAGES_AT_ONCE, Answers
from picca_engine.evaluation.evaluate import Evaluation, FeatureCache
from picca_engine.evaluation.gaussians import (
    IMAGES_FOR_PATCHES,
    ClassGaussians,
    nearest,
    rows_to_sum,
    typical_patches,
)
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.sets import TestSet
from picca_engine.geometry.sums import class_totals

# The model has learned its training images, so they lie closer to their classes than others do.
TRAINING_SPREAD = 1.3
# The variance of an estimate's error for each share of changed answers, beside that of its few test images.
TEST_VARIANCE, TRAINING_VARIANCE = 0.005, 0.015
# The same for each degree by which the estimate rests on other images' moves, squared.
VARIANCE_PER_DEGREE = 1e-4
# The share of answers that may have changed where no sample shows it.
UNSEEN_CHANGES = 0.01
NINE_IN_TEN = 1.645
SERVED, WITHIN, MERGED = range(3)


class TaskStandIn(NamedTuple):
    """All that a run keeps of a task for its estimates."""

    gaussians: ClassGaussians
    images: Tensor
    """Each class's test images."""
    scores: Tensor
    """(3, classes): their shares of right answers at the task's end, `SERVED`, `WITHIN` and `MERGED`."""
    sample_hits: Tensor
    """(3, samples): whether each sample was answered rightly then."""
    variance: Tensor

    def tensors(self) -> dict[str, Tensor]:
        return self.gaussians._asdict() | dict(zip(self._fields[1:], self[1:], strict=True))

    def only(self, kept: Tensor) -> "TaskStandIn":
        """Returns that of the classes that are marked as `kept`."""
        hits = self.sample_hits[:, kept[self.gaussians.labels]]
        return TaskStandIn(
            self.gaussians.only(kept), self.images[kept], self.scores[:, kept], hits, self.variance
        )

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "TaskStandIn":
        gaussians = ClassGaussians(*(tensors[name] for name in ClassGaussians._fields))
        return cls(gaussians, *(tensors[name] for name in cls._fields[1:]))


class TaskEstimate(NamedTuple):
    served: EstimatedScore
    merged: EstimatedScore
    classes: list[EstimatedClass]


class Estimator:
    """Every rank must call its methods alike, as they embed."""

    def __init__(self, stand_ins: dict[int, TaskStandIn], cache: FeatureCache) -> None:
        self.stand_ins, self.cache = stand_ins, cache
        """By the task's index. They are the learner's, which saves them."""
        self.previous: ServedModel | None = None
        """The model that the present task began with, unless the last stage shows all its changes."""
        self._inputs_before: Tensor | None = None

    def end_task(self, evaluation: Evaluation, sample: TestSet, index: int, feed: Feed) -> None:
        """Moves the earlier tasks' Gaussians, and adds this task's. `sample` is of its test set."""
        images = evaluation.embedded[sample.name].sample(sample).images
        self.stand_ins |= self._moved(evaluation, sample, images, self.stand_ins)
        self.add(evaluation, index, feed)

    def begin_task(self, previous: ServedModel | None) -> None:
        self.previous, self._inputs_before = previous, None

    @torch.no_grad()
    def add(self, evaluation: Evaluation, index: int, feed: Feed | None = None) -> None:
        """Fits a scored task's Gaussians to its test images, or to the `feed`'s where those are too few."""
        test_set, model = evaluation.sets.tasks[index], evaluation.model
        if (answers := evaluation.answers.get(test_set.name)) is None:
            return
        classes, test_labels = len(test_set.task.classes), np.asarray(test_set.split.labels)
        splits = [test_set.split, *([feed.task.train] if feed else [])]
        choices = [
            rows_to_sum(np.asarray(split.labels), [each.identity for each in split.images])
            for split in splits
        ]
        covered = [
            np.isin(test_labels, np.asarray(split.labels)[rows]).sum()
            for split, rows in zip(splits, choices, strict=True)
        ]
        if not max(covered):
            return
        source = int(np.argmax(covered))
        rows = choices[source]

        def read(reader: ServedModel, compute: Callable[[Tensor], Tensor], rows: np.ndarray = rows) -> Tensor:
            what = f"summing {test_set.name}"
            chunks = (
                feed.training_chunks(rows, what) if feed and source else self._chunks(test_set, rows, what)
            )
            with reader.loaded():
                return self.cache.reader.gather(chunks, len(rows), compute)

        inputs = read(model, model.encoder.last_inputs)
        with model.loaded() as encoder:
            embeddings = encoder.embed_last_inputs(inputs)
        put = encoder.placement.put
        head_features = inputs[:, :0]
        if not source and (scored := evaluation.embedded[test_set.name].head_features) is not None:
            head_features = scored[put(rows)]
        elif head := model.head:
            head_features = read(model.base, lambda images: head.read(model.encoder, images))
        labels = put(np.asarray(splits[source].labels)[rows])
        gaussians = ClassGaussians.of(
            inputs, embeddings, head_features, labels, classes, TRAINING_SPREAD if source else 1.0
        )
        if encoder.backbone.has_last_stage and encoder.adapts_last_stage_only:
            some = rows[:: -(-len(rows) // IMAGES_FOR_PATCHES)]
            width = encoder.last_patches(encoder.blank_image).shape[2]
            flat = read(model, lambda images: encoder.last_patches(images).flatten(1), some)
            if len(patches := typical_patches(flat.unflatten(1, (-1, width)))):
                counts = read(model, lambda images: nearest(encoder.last_patches(images), patches).sum(dim=1))
                counts = (
                    class_totals(counts, labels, classes)
                    / labels.bincount(minlength=classes).clamp(min=1)[:, None]
                )
                with model.loaded():
                    gaussians = gaussians.with_patches(encoder, patches, counts)
        (sampled,) = _sample_answers(evaluation, {index: gaussians}, [False])[index]
        scores = np.stack([_by_class(hits, test_labels, classes) for hits in _hits(answers)])
        variance = np.array([TRAINING_VARIANCE if source else TEST_VARIANCE], np.float32)
        arrays: tuple[np.ndarray, ...] = (
            np.bincount(test_labels, minlength=classes),
            scores.astype(np.float32),
            _hits(sampled),
            variance,
        )
        self.stand_ins[index] = TaskStandIn(gaussians, *map(put, arrays))

    def estimate(self, evaluation: Evaluation) -> dict[str, TaskEstimate]:
        """Estimates every task that has Gaussians, under a model at a task's end."""
        return _estimates(evaluation, self.stand_ins)

    def estimate_live(self, samples: Evaluation, task: int, *, has_ended: bool) -> dict[str, TaskEstimate]:
        """Estimates the earlier tasks that have no images to sample, while `task` trains or at its end."""
        tasks = samples.sets.tasks
        missing = {index: each for index, each in self.stand_ins.items() if not tasks[index].split}
        if not has_ended:
            missing = self._moved(samples, tasks[task], samples.embedded[tasks[task].name].images, missing)
        return _estimates(samples, missing)

    def _moved(
        self,
        evaluation: Evaluation,
        sample: TestSet,
        images: Tensor | None,
        stand_ins: Mapping[int, TaskStandIn],
    ) -> dict[int, TaskStandIn]:
        """Shifts Gaussians as the present task's `images`, which training has not seen, have moved."""
        if not stand_ins or self.previous is None or self.previous.adapter is None or images is None:
            return dict(stand_ins)
        if self._inputs_before is None:
            assert sample.rows is not None
            chunks = self._chunks(
                TestSet(sample.task, sample.task.test), sample.rows, f"sampling {sample.name}"
            )
            with self.previous.loaded() as encoder:
                self._inputs_before = self.cache.reader.gather(chunks, len(sample.rows), encoder.last_inputs)
        with evaluation.model.loaded() as encoder:
            moves = images - encoder.embed_last_inputs(self._inputs_before)
            return {
                index: each._replace(gaussians=each.gaussians.shifted(encoder, self._inputs_before, moves))
                for index, each in stand_ins.items()
            }

    def _chunks(self, test_set: TestSet, rows: np.ndarray, what: str) -> Iterator[tuple[slice, Tensor]]:
        """Yields this rank's share of some of a set's prepared images. The disk cache holds whole sets."""
        reader, images = self.cache.reader, test_set.split.images
        if not reader.cache.settings.enabled:
            yield from reader.chunks([images[row] for row in rows], what, cached=False, shared=True)
            return
        for span, features in reader.chunks(images, what, cached=True, shared=True):
            start, stop = np.searchsorted(rows, [span.start, span.stop])
            if stop > start:
                yield slice(start, stop), features[reader.model.placement.put(rows[start:stop] - span.start)]


def _sample_answers(
    evaluation: Evaluation, gaussians: Mapping[int, ClassGaussians], shifts: Collection[bool]
) -> dict[int, list[Answers]]:
    """Classifies each task's samples as its test images would be, with their shifts or without, or both."""
    model, tasks = evaluation.model, evaluation.sets.tasks
    samples, outputs = {}, {}
    with model.loaded() as encoder:
        for index, each in gaussians.items():
            labels, inputs = each.labels.tolist(), each.inputs_for(encoder)
            parts = (slice(start, start + IMAGES_AT_ONCE) for start in range(0, len(labels), IMAGES_AT_ONCE))
            outputs[index] = torch.cat(
                [encoder.embed_last_inputs(each.sample(inputs, part)) for part in parts]
            )
            samples[index] = evaluation.embedded[tasks[index].name]._replace(
                set=TestSet(tasks[index].task, Split(labels=labels)),
                head_features=each.sampled_head_features() if model.head else None,
            )
    answers: dict[int, list[Answers]] = {index: [] for index in gaussians}
    for shifted in shifts:
        embedded = {
            sample.set.name: sample._replace(
                images=gaussians[index].embeddings(outputs[index], shifted=shifted)
            )
            for index, sample in samples.items()
        }
        scored = replace(evaluation, names=set(embedded), embedded=evaluation.embedded | embedded)
        for index in gaussians:
            answers[index].append(scored.answers[tasks[index].name])
    return answers


def _estimates(evaluation: Evaluation, stand_ins: Mapping[int, TaskStandIn]) -> dict[str, TaskEstimate]:
    gaussians = {index: stand_in.gaussians for index, stand_in in stand_ins.items()}
    shifts = [False, True] if any(each.shifts.any() for each in gaussians.values()) else [False]
    answers = _sample_answers(evaluation, gaussians, shifts) if gaussians else {}
    return {
        evaluation.sets.tasks[index].name: _estimate(stand_in, answers[index])
        for index, stand_in in stand_ins.items()
    }


def _estimate(stand_in: TaskStandIn, answers: list[Answers]) -> TaskEstimate:
    """Turns the samples' answers into scores. If they were shifted, intervals span the unshifted too."""
    gaussians = stand_in.gaussians
    labels, has_mean = gaussians.labels.cpu().numpy(), gaussians.has_mean.cpu().numpy()
    images, start, hits_then, (variance,) = (tensor.cpu().numpy() for tensor in stand_in[1:])
    hits = np.stack([_hits(each) for each in answers])

    def by_class(values: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(_by_class, -1, values, labels, len(images))

    # Each is (1 or 2, 3, classes). A score falls to 0 or rises to 1 in step with its samples'.
    now, then, changed = by_class(hits), by_class(hits_then), by_class(hits != hits_then)
    fallen = start * now / np.maximum(then, 1e-9)
    scores = np.where(now < then, fallen, start + (1 - start) * (now - then) / np.maximum(1 - then, 1e-9))
    degrees = np.degrees(float(gaussians.sample(gaussians.shifts).norm(dim=1).mean()))

    def with_interval(kind: int, classes: np.ndarray) -> tuple[float, float, float]:
        count = images[classes].sum()
        weights = np.where(has_mean[classes], images[classes], 0) / count
        # Nothing is known of a class without a mean: it may have lost all its images, or won them.
        unknown = images[classes] / count - weights
        ends = scores[:, kind, classes] @ weights
        flips = (changed[:, kind, classes] @ weights).max() + 1 / count + UNSEEN_CHANGES
        margin = NINE_IN_TEN * np.sqrt(flips * (1 / count + variance) + VARIANCE_PER_DEGREE * degrees**2)
        shares = (
            scores[-1, kind, classes] @ (weights + unknown),
            ends.min() - margin,
            ends.max() + margin + unknown.sum(),
        )
        score, low, high = np.round(100 * np.clip(shares, 0, 1), 2).tolist()
        return score, low, high

    scored = np.flatnonzero(images)
    served, within, merged = (with_interval(kind, scored) for kind in (SERVED, WITHIN, MERGED))
    shifted = answers[-1]
    mistakes = {figures.name: figures.mistakes for figures in shifted.figures().classes}
    classes = []
    owners = shifted.class_labels[scored]
    for label in dict.fromkeys(owners.tolist()):
        # A merged class has a Gaussian for each of its parts.
        name, parts = shifted.labels[label].name, scored[owners == label]
        score, low, high = with_interval(SERVED, parts) if has_mean[parts].any() else (None, 0, 100)
        mistaken_for = [(task, answer) for task, answer, _ in mistakes.get(name, [])]
        classes.append(EstimatedClass(name, int(images[parts].sum()), score, low, high, mistaken_for))
    return TaskEstimate(
        EstimatedScore(score=served[0], low=served[1], high=served[2], within=max(within[0], served[0])),
        EstimatedScore(score=merged[0], low=merged[1], high=merged[2]),
        classes,
    )


def _hits(answers: Answers) -> np.ndarray:
    merged = answers.served if answers.without_head is None else answers.without_head
    return np.stack([answers.served, answers.within, merged]) == answers.truth


def _by_class(values: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels, values, classes) / np.bincount(labels, minlength=classes).clip(min=1)
