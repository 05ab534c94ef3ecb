"""What a user of `predict` would meet: how far its confidence holds, and how many images it refuses."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from picca_engine.contract.events import Serving
from picca_engine.evaluation.answers import IMAGES_AT_ONCE, classifier_of, label_indices, percent
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.sets import EmbeddedSet, TestSets

BINS = 10


def measure_serving(
    model: ServedModel, sets: TestSets, embedded: Mapping[str, EmbeddedSet]
) -> Serving | None:
    """Answers the learned tasks' and the held-out sets' labelled images among all learned labels."""
    learned = [embedded[task.name] for task in model.tasks if task.classes]
    if not learned:
        return None
    classifier = replace(classifier_of(model, learned, joined=True), joined=sets.rules.grows)
    serving, known = Serving(), []
    for scored in (*learned, *(embedded[test_set.name] for test_set in sets.holdout)):
        test_set, images, _, features, _ = scored
        if images is None or not test_set.task.classes:
            continue
        parts = []
        for rows in torch.arange(len(images), device=images.device).split(IMAGES_AT_ONCE):
            scores, label, _ = classifier.predict(images[rows], None if features is None else features[rows])
            best, answer = scores.max(dim=1)
            parts.append(torch.stack([best.clamp(0, 1), answer, label < 0]))
        confidence, answers, is_refused = torch.cat(parts, dim=1).cpu().numpy()
        serving.refused_of[test_set.name] = percent(is_refused)
        if test_set not in sets.holdout:
            truth = label_indices(test_set.task.classes, classifier.labels)[np.asarray(test_set.split.labels)]
            serving.calibration_error_of[test_set.name] = calibration_error(confidence, answers == truth)
            known.append(np.stack([confidence, answers == truth, is_refused]))
    if known:
        confidence, hits, is_refused = np.concatenate(known, axis=1)
        serving.calibration_error, serving.refused = calibration_error(confidence, hits), percent(is_refused)
    return serving


def calibration_error(confidence: np.ndarray, hits: np.ndarray) -> float:
    """Returns the expected calibration error in points, over equal bins of a confidence from 0 to 1."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return round(100 * float(np.abs(np.bincount(bins, confidence - hits)).sum()) / len(hits), 3)
