"""`picca-paper`: PI-CCA as published. The present task's statistics are held to the certificate."""

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.feed import Batch, Feed, TaskInputs
from picca_engine.batches.texts import Phrases
from picca_engine.devices.placement import sample
from picca_engine.geometry.cca import Covariances, Measured, centred, moment
from picca_engine.geometry.certificate import Certificate, anchor_covariances, prompt_invariant
from picca_engine.geometry.sums import most_directions, sample_by_class
from picca_engine.methods.anchors import anchor_names, as_prompts
from picca_engine.methods.picca.issuing import MOST_REFERENCE_PAIRS, Certified, Pairs
from picca_engine.settings.methods import PaperSettings
from picca_engine.settings.profile import Profile


class PiccaPaper(Certified):
    settings: PaperSettings

    @classmethod
    def check(cls, settings: PaperSettings, profile: Profile) -> None:  # type: ignore[override]
        if settings.reading == "anchors":
            anchor_names(settings.anchors)
        super().check(settings, profile)

    def measure(self, feed: TaskInputs) -> Certificate:
        assert isinstance(feed, Feed)
        rng = feed.rng("certificate")
        if measured := self.reference_pairs():
            return self._from_pairs(*measured, rng)
        if self.settings.reading == "first-task":
            train = feed.task.train
            if feed.task.kind == "classes":
                chosen = sample_by_class(np.array(train.labels), feed.rng("head"))
            else:
                chosen = np.sort(sample(rng, len(train), MOST_REFERENCE_PAIRS))
            pairs = self.embed_pairs(
                feed.task, train.take(chosen.tolist()), cached=feed.profile.cache.training
            )
            if (covariances := pairs.covariances()) is not None:
                return self._from_pairs(pairs, covariances, rng)
            self.model.warn(
                f"{feed.task.name} has too few images for a certificate, so it is made from anchors"
            )
        return self._from_anchors(rng)

    def _from_pairs(self, pairs: Pairs, covariances: Covariances, rng: np.random.Generator) -> Certificate:
        perturbed = Covariances.of(pairs.images, self._perturbed(pairs.phrases, rng)[:, pairs.matches])
        return prompt_invariant(self.certify(covariances, shared_sketch=False), perturbed)

    def _from_anchors(self, rng: np.random.Generator) -> Certificate:
        """Issues a certificate in which an anchor's unperturbed prompt stands in for its image."""
        phrases = as_prompts(anchor_names(self.settings.anchors), self.context)
        prompts = phrases.bank.embed_all()
        certificate = self.certify(anchor_covariances(prompts), shared_sketch=False)
        perturbed = Covariances.of(prompts, self._perturbed(phrases, rng))
        return prompt_invariant(certificate, perturbed._replace(vv=certificate.reference.vv))

    def _perturbed(self, phrases: Phrases, rng: np.random.Generator) -> Tensor:
        """Embeds m perturbed forms of every phrase, (m, phrases, d)."""
        every = np.arange(len(phrases))
        strength = self.settings.perturbation_strength
        forms = (phrases.perturbed(every, strength, rng) for _ in range(self.settings.perturbations))
        return torch.stack([self.model.embed_texts(form) for form in forms])

    def begin_task(self, feed: TaskInputs) -> None:
        super().begin_task(feed)
        self.phrases = feed.phrases
        assert isinstance(feed, Feed)
        # A refresh adds the task's canonical directions to the target, and they would span so few images.
        is_small = most_directions(len(feed.task.train)) < len(self.terms.target.correlations)
        if self.settings.alpha and is_small:
            self.model.warn(f"{feed.task.name} has too few images for a refresh, so method.alpha is off")
            self.terms.settings = self.settings.model_copy(update={"alpha": 0.0})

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
            texts = centred(texts)
            smooth = self.running.averages(group, settings.beta, placement.device)
            return Measured(
                Covariances(vv, smooth("tt", moment(texts, texts)), smooth("vt", moment(images, texts)))
            )

        if self.terms.needs_alignment:
            losses |= self.terms.alignment(view("plain", embedded.texts[batch.matches]), batch.step)
        if slots:
            perturbed = torch.stack(embedded.extra)[:, placement.put(matches)]
            losses |= self.terms.prompts(view("perturbed", perturbed), batch.step)
        return losses
