"""Live estimates and drift, from a fixed sample of each test set. None of it reaches training."""

import copy
import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.texts import TextBank
from picca_engine.devices.placement import generator
from picca_engine.evaluation.scorer import Row, Scorer
from picca_engine.evaluation.scores import EmbeddedSet, TestSet
from picca_engine.geometry.drift import Movement, Probe

# However many tasks there are, the samples stay within this many images, at four or more for each.
MOST_IMAGES = 4096
# A shorter estimate shows no progress, which would only flicker between the steps.
QUIET_SECONDS = 5.0


class LiveSamples:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.model, settings = scorer, scorer.model, scorer.profile.monitor
        self.scored = sorted(scorer.wanted(-1))
        held_out = [place for place in self.scored if place in scorer.held_out]
        tasks = [place for place in self.scored if place < scorer.tasks]
        self.probed = next((one for one in (held_out, tasks) if _texts_vary(scorer, one)), [])
        samples = min(settings.samples, max(MOST_IMAGES // len(self.scored), 4))
        pairs = -(-settings.probe_pairs // max(len(self.probed), 1))
        self.rows = [
            _spread_sample(found, max(samples, pairs if place in self.probed else 0))
            for place, found in enumerate(scorer.sets)
        ]
        self.sets = [found.sample(rows) for found, rows in zip(scorer.sets, self.rows, strict=True)]
        self._banks = [
            bank if found.task.kind == "classes" else TextBank(self.model, found.texts)
            for found, bank in zip(self.sets, scorer.banks, strict=True)
        ]
        self._probe: Probe | None = None

    def embed_untouched(self) -> list[EmbeddedSet]:
        """The probe's pairs under the untouched model, which a resumed or continued run still holds."""
        with self.model.adapters.off():
            return self._embed(self.probed)

    def prepare(self, untouched: Sequence[EmbeddedSet]) -> None:
        if self.probed:
            self._probe = Probe(*self._pairs(untouched), self.scorer.profile.monitor.probe_directions)

    def glance(self) -> list[EmbeddedSet]:
        """One sample, which is enough to see that a model has diverged."""
        with self.model.adapters.merged():
            return self._embed(self.scored[:1])

    def fill_caches(self) -> None:
        """Decode the samples and prepare their texts. No adapted layer runs, except for a head."""
        for place in self.scored:
            found, what = self.sets[place], f"sampling {self.sets[place].task.name}"
            if self.scorer.profile.cache.enabled:
                deque(self.scorer.reader.chunks(found.split.images, what, cached=True, shared=True), maxlen=0)
            self._banks[place].warm_up()
        _ = self._untouched

    def embed(self, saved: Mapping[str, Tensor] | None = None) -> list[EmbeddedSet]:
        """Under the adapters as they stand, or `saved` ones."""
        with self.model.adapters.merged(saved):
            found = self._embed(self.scored)
        seen, texts = self._untouched, self.scorer.untouched_texts
        return [
            one._replace(untouched_images=seen.get(place), untouched_texts=texts(place))
            for place, one in enumerate(found)
        ]

    def within(self, whole: Sequence[EmbeddedSet]) -> list[EmbeddedSet]:
        """The samples' embeddings, for nothing where a full evaluation has just made them."""
        if any(whole[place].images is None for place in self.scored):
            return self.embed()
        return [found.sample(*sample) for found, *sample in zip(whole, self.sets, self.rows, strict=True)]  # type: ignore[arg-type]

    def estimate(self, samples: Sequence[EmbeddedSet], task: int) -> Row:
        return self.scorer.score(samples, self.scored, task)

    def drift(self, samples: Sequence[EmbeddedSet]) -> Movement | None:
        """The probe against the base model's. None if there is no probe."""
        return None if self._probe is None else self._probe.measure(*self._pairs(samples))

    def _pairs(self, samples: Sequence[EmbeddedSet]) -> tuple[Tensor, Tensor]:
        probed = [samples[place] for place in self.probed]
        images = [found.images for found in probed if found.images is not None]
        texts = [found.texts[found.set.own_texts()] for found in probed if found.texts is not None]
        return torch.cat(images), torch.cat(texts)

    def _embed(self, wanted: Sequence[int], *, hidden_states: bool = False) -> list[EmbeddedSet]:
        """The images come from the disk cache each time, so that memory does not grow with the tasks."""
        began, reader, embedded = time.monotonic(), copy.copy(self.scorer.reader), []

        def progress(what: str, done: int, total: int) -> None:
            if (self.probed and self._probe is None) or time.monotonic() - began > QUIET_SECONDS:
                self.scorer.reader.progress(what, done, total)

        reader.progress = progress
        for place, found in enumerate(self.sets):
            images = texts = None
            if place in wanted:
                images = reader.embed(
                    found.split.images,
                    f"sampling {found.task.name}",
                    cached=True,
                    hidden_states=hidden_states,
                )
            if place in wanted or (found.task.kind == "classes" and wanted is self.scored):
                texts = found.pooled(self._banks[place].embed_all())
            embedded.append(EmbeddedSet(found, images, texts))
        return embedded

    @cached_property
    def _untouched(self) -> dict[int, Tensor | None]:
        if self.scorer.head is None:
            return {}
        with self.model.adapters.off():
            embedded = self._embed(self.scored, hidden_states=self.scorer.reads_hidden_states)
        return {place: found.images for place, found in enumerate(embedded)}


def _texts_vary(scorer: Scorer, places: Sequence[int]) -> bool:
    """Nothing correlates with one text."""
    return len({(place, row) for place in places for row in scorer.sets[place].own_texts()}) > 1


def _spread_sample(found: TestSet, most: int) -> np.ndarray:
    """Rows that cover the classes evenly, the same in every run."""
    order = generator(0, "watched").permutation(len(found.split))
    if found.task.kind == "classes" and len(order) > most:
        by_class = order[np.argsort(np.asarray(found.split.labels)[order], kind="stable")]
        order = by_class[np.linspace(0, len(order), most, endpoint=False).astype(int)]
    return np.sort(order[:most])
