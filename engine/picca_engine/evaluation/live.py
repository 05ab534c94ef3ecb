"""The fixed sample of each test set that live estimates and drift come from. None of it reaches training."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from picca_engine.devices.placement import generator
from picca_engine.evaluation.evaluate import Evaluation, FeatureCache, evaluate
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.sets import TestSet, TestSets
from picca_engine.geometry.drift import Movement, Probe

# However many tasks there are, the samples stay within this many images, at four or more for each.
MOST_IMAGES = 4096
# A shorter estimate shows no progress, which would only flicker between the steps.
QUIET_SECONDS = 5.0


class LiveSamples:
    def __init__(self, whole: TestSets, cache: FeatureCache) -> None:
        self.settings, self.cache = whole.profile.monitor, cache
        self.scored = [test_set.name for test_set in whole.all if test_set.split]
        self.probed = _probed(whole.holdout) or _probed(whole.tasks)
        """The sets whose pairs drift is measured on."""
        images = min(self.settings.samples, max(MOST_IMAGES // max(len(self.scored), 1), 4))
        pairs = -(-self.settings.probe_pairs // max(len(self.probed), 1))
        tasks, holdout, rivals = (
            [_spread_sample(each, max(images, pairs * (each.name in self.probed))) for each in group]
            for group in (whole.tasks, whole.holdout, whole.rivals)
        )
        self.sets = replace(whole, tasks=tasks, holdout=holdout, rivals=rivals)
        self._probe: Probe | None = None

    def set_probe(self, base: Evaluation) -> None:
        if self.probed:
            self._probe = Probe(*self._pairs(base), self.settings.probe_directions)

    def fill_caches(self, base: ServedModel, *, has_head: bool) -> None:
        """Decodes the samples and prepares their texts. No adapted layer runs, except for a head."""
        for sample in (sample for sample in self.sets.all if sample.split):
            if self.sets.profile.cache.enabled:
                what = f"sampling {sample.name}"
                deque(self.cache.reader.chunks(sample.split.images, what, cached=True, shared=True), maxlen=0)
            self.cache.bank(base.encoder, sample).warm_up()
        if has_head:
            self.evaluate(base)

    def evaluate(self, model: ServedModel, names: Sequence[str] | None = None) -> Evaluation:
        began = time.monotonic()

        def progress(what: str, done: int, total: int) -> None:
            if (self.probed and self._probe is None) or time.monotonic() - began > QUIET_SECONDS:
                self.cache.reader.progress(what, done, total)

        return evaluate(model, self.sets, self.cache.reporting("sampling", progress), names)

    def within(self, whole: Evaluation) -> Evaluation:
        """Returns the samples' evaluation, at no cost where `whole` has just embedded all their images."""
        is_whole = whole.sets is not self.sets and set(self.scored) <= set(whole.names)
        return whole.sample(self.sets) if is_whole else self.evaluate(whole.model)

    def drift(self, samples: Evaluation) -> Movement | None:
        """Measures the probe against the base model's, if there is a probe."""
        return None if self._probe is None else self._probe.measure(*self._pairs(samples))

    def _pairs(self, samples: Evaluation) -> tuple[Tensor, Tensor]:
        probed = [samples.embedded[name] for name in self.probed]
        images = [sample.images for sample in probed if sample.images is not None]
        texts = [sample.texts[sample.set.matches()] for sample in probed if sample.texts is not None]
        return torch.cat(images), torch.cat(texts)


def _probed(sets: Sequence[TestSet]) -> list[str]:
    """Returns the names of the sets with images, unless all share one text, with which nothing correlates."""
    texts = {(test_set.name, row) for test_set in sets for row in test_set.matches()}
    return [test_set.name for test_set in sets if test_set.split] if len(texts) > 1 else []


def _spread_sample(test_set: TestSet, most: int) -> TestSet:
    """Draws a sample that covers the classes evenly, the same in every run."""
    order = generator(0, "watched").permutation(len(test_set.split))
    if test_set.task.kind == "classes" and len(order) > most:
        by_class = order[np.argsort(np.asarray(test_set.split.labels)[order], kind="stable")]
        order = by_class[np.linspace(0, len(order), most, endpoint=False).astype(int)]
    return test_set.sample(np.sort(order[:most]))
