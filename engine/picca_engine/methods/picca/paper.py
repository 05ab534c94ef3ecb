"""`picca-paper`: PI-CCA as published. The present task's statistics are held to the certificate."""

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.feed import Batch, Feed, TaskInputs
from picca_engine.batches.texts import Phrases
from picca_engine.data.tasks import pair_phrases, pair_template
from picca_engine.devices.placement import sample
from picca_engine.geometry.cca import Covariances, Measured, centred, moment
from picca_engine.geometry.certificate import Certificate, prompt_invariant
from picca_engine.methods.picca.issuing import MOST_REFERENCE_PAIRS, Certified


class PiccaPaper(Certified):
    def measure(self, feed: TaskInputs) -> Certificate:
        assert isinstance(feed, Feed)
        model, settings, rng = self.model, self.settings, feed.rng("certificate")
        if reference := self.reference_pairs():
            task, split, cached = reference, reference.test, True
        else:
            chosen = np.sort(sample(rng, len(feed.task.train), MOST_REFERENCE_PAIRS))
            task, split, cached = (
                feed.task,
                feed.task.train.take(chosen.tolist()),
                self.context.profile.cache.training,
            )
        images = self.context.reader.embed(split.images, "making the certificate", cached=cached)
        distinct, matches = np.unique(np.array(pair_phrases(task, split), dtype=object), return_inverse=True)
        phrases, rows = Phrases(model, distinct.tolist(), pair_template(task)), model.placement.put(matches)
        certificate = self.certify(
            Covariances.of(images, phrases.plain.embed_all()[rows]), shared_sketch=False
        )
        perturbed = [
            model.embed_texts(phrases.perturbed(np.arange(len(phrases)), settings.perturbation_strength, rng))
            for _ in range(settings.perturbations)
        ]
        return prompt_invariant(certificate, Covariances.of(images, torch.stack(perturbed)[:, rows]))

    def begin_task(self, feed: TaskInputs) -> None:
        super().begin_task(feed)
        self.phrases = feed.phrases

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        settings, placement = self.settings, self.model.placement
        distinct, matches = np.unique(batch.phrases, return_inverse=True)
        slots = range(settings.perturbations if settings.lambda3 else 0)
        embedded = batch.embed(
            *(self.phrases.perturbed(distinct, settings.perturbation_strength, batch.rng) for _ in slots)
        )
        losses = {"task": batch.task_loss(embedded)}
        smooth = self.running.averages("batch", settings.beta, placement.device)
        images = centred(embedded.images)
        vv = smooth("vv", moment(images, images))

        def view(group: str, texts: Tensor) -> Measured:
            texts, smooth = centred(texts), self.running.averages(group, settings.beta, placement.device)
            return Measured(
                Covariances(vv, smooth("tt", moment(texts, texts)), smooth("vt", moment(images, texts)))
            )

        if self.terms.needs_alignment:
            losses |= self.terms.alignment(view("plain", embedded.texts[batch.matches]), batch.step)
        if slots:
            perturbed = torch.stack(embedded.extra)[:, placement.put(matches)]
            losses |= self.terms.prompts(view("perturbed", perturbed), batch.step)
        return losses
