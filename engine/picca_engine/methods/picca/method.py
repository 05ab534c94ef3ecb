"""`picca`: the certificate's losses on transported covariances, with the guard and the tethers."""

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.feed import Batch, Feed
from picca_engine.batches.texts import MOST_KEPT, TextBank
from picca_engine.data.tasks import pair_texts
from picca_engine.devices.placement import draw_seed, generator, sample
from picca_engine.geometry.cca import Covariances
from picca_engine.geometry.certificate import Certificate, anchor_covariances
from picca_engine.methods.anchors import anchor_names, as_prompts
from picca_engine.methods.base import Context, RemembersAdapters, Teacher, prefixed, under
from picca_engine.methods.picca.issuing import Certified
from picca_engine.methods.picca.memory import (
    IMAGES,
    LEAST_RANK,
    Boundary,
    Guard,
    SecondMoment,
    add_prompts,
    adopt_average,
    aim,
    average_in,
    fold,
    is_fresh,
    read_prompts,
    recording,
    show_texts,
    widened,
    with_task,
)
from picca_engine.methods.picca.terms import TransportedLosses
from picca_engine.models.encoder import Texts
from picca_engine.settings.methods import PiccaSettings
from picca_engine.settings.profile import Profile

GUARDED_ANCHORS = 500
GUARDED_PHRASES = 1024
# Few enough that all their perturbed forms are prepared once.
PERTURBED_ANCHORS = 128


class Picca(Certified, RemembersAdapters):
    Settings = PiccaSettings
    settings: PiccaSettings

    def __init__(self, settings: PiccaSettings, context: Context) -> None:
        super().__init__(settings, context)
        # Only there do one task's prompts compete for another's images.
        self.bounded = bool(settings.boundary) and context.profile.benchmark.protocol == "xtail"
        self.keeps_names = self.bounded or bool(settings.tether_names)
        names = anchor_names(settings.anchors)
        self.anchors = as_prompts(names, context).plain
        chosen = sample(generator(0, "perturbed anchors"), len(names), PERTURBED_ANCHORS)
        self.perturbed_anchors = as_prompts([names[index] for index in chosen], context)

    @classmethod
    def check(cls, settings: PiccaSettings, profile: Profile) -> None:  # type: ignore[override]
        anchor_names(settings.anchors)
        super().check(settings, profile)

    def start(self, feed: Feed) -> None:
        super().start(feed)
        if self.settings.guard:
            chosen = sample(feed.rng("guarded anchors"), len(self.anchors), GUARDED_ANCHORS)
            with recording(self.model.adapters) as moments:
                show_texts(self.model, self.anchors, chosen)
            self._widen_guard(moments, feed)

    def measure(self, feed: Feed) -> Certificate:
        if pairs := self.reference_pairs():
            images = self.context.reader.embed(pairs.test.images, "making the certificate", cached=True)
            reference = Covariances.of(
                images, TextBank(self.model, pair_texts(pairs, pairs.test)).embed_all()
            )
        else:
            reference = anchor_covariances(self.anchors.base(np.arange(len(self.anchors))))
        return self.certify(reference, shared_sketch=True)

    def begin_task(self, feed: Feed) -> None:
        super().begin_task(feed)
        settings, self.phrases = self.settings, feed.phrases
        if settings.aim and is_fresh(self.model.adapters):
            self._aim(feed)
        self.guard = Guard(self.model.adapters, under("guard.", self.carried), self.previous)
        self.untouched = Teacher.untouched(feed)
        self.geometry = TransportedLosses(self.terms.issued, settings, self.running, self.terms.iterates)
        self.anchors.warm_up(base=True)
        self._recall_names(feed)
        self.boundary, sums = None, under("boundary.", self.carried)
        if self.bounded and sums and len(self.names):
            self.boundary = Boundary(sums, self._learned_names, self.model.logit_scale)
        if settings.lambda3:
            self._perturbed(feed.rng("warm-up"))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        chosen = sample(batch.rng, len(self.anchors), settings.anchors_per_step)
        perturbed, plain = self._perturbed(batch.rng) if settings.lambda3 else ([], [])
        recalled = sample(batch.rng, len(self.names), settings.names_per_step if settings.tether_names else 0)
        names = [self.names.take(recalled)] if len(recalled) else []
        embedded = batch.embed(self.anchors.take(chosen), *perturbed, *names)
        images = self.untouched.images(batch), embedded.images
        anchors = self.anchors.base(chosen), embedded.extra[0]

        moves = {"image": images, "text": anchors}
        if perturbed:
            forms = embedded.extra[1 : 1 + len(perturbed)]
            changed = torch.cat([pool.unflatten(0, (settings.perturbations, -1)) for pool in forms], dim=1)
            moves["perturbed"] = torch.cat(plain), changed
        losses = {"task": batch.task_loss(embedded)}
        losses |= self.geometry(moves, batch.step, self.model.recorder)
        if settings.guard and (penalty := self.guard.penalty()) is not None:
            losses["guard"] = settings.guard * penalty
        if settings.tether_image or settings.tether_text:
            losses["tether"] = settings.tether_image * _moved(*images) + settings.tether_text * _moved(
                *anchors
            )
        if names:
            learned = self._learned_names[self.model.placement.put(recalled)]
            losses["names"] = settings.tether_names * _moved(learned, embedded.extra[-1])
        if self.boundary:
            losses["boundary"] = settings.boundary * self.boundary.loss(embedded.texts[: len(self.phrases)])
        return losses

    def after_step(self, batch: Batch) -> None:
        if self.settings.averaging:
            average_in(self.model.adapters, self.running, batch.step)

    def end_task(self, feed: Feed) -> None:
        adopt_average(self.model.adapters, self.running)
        if self.settings.guard:
            self._widen_guard(self._inputs(feed, self.settings.guard_images, "widening the guard"), feed)
        if self.bounded:
            self.carried |= prefixed("boundary.", with_task(under("boundary.", self.carried), feed))
        # Captions describe single images, so they are not kept.
        if self.keeps_names and feed.phrases.template is not None:
            self.carried["prompts"] = add_prompts(self.carried.get("prompts"), feed.phrases.plain.texts)
        if rank := self.settings.kept_adapters * self.context.profile.lora.rank:
            fold(self.model.adapters, rank, draw_seed(feed.rng("fresh adapters")))
        super().end_task(feed)

    def _inputs(self, feed: Feed, images: int, what: str) -> dict[str, SecondMoment]:
        """What each adapted layer reads of the task's images and prompts."""
        phrases = sample(feed.rng("guarded phrases"), len(feed.phrases), GUARDED_PHRASES)
        with recording(self.model.adapters) as moments:
            for features in feed.some_images(images, what):
                self.model.embed_images(features)
            show_texts(self.model, feed.phrases.plain, phrases)
        return moments

    def _aim(self, feed: Feed) -> None:
        inputs = self._inputs(feed, min(IMAGES, self.settings.guard_images), "aiming the adapters")
        rank = max(LEAST_RANK, self.context.profile.lora.rank)
        used = widened({}, inputs, rank, draw_seed(feed.rng("aim")))
        aim(self.model.adapters, used, under("guard.", self.carried), self.model.placement.world)

    def _recall_names(self, feed: Feed) -> None:
        """Earlier prompts, and where the last task left them. Those that this task teaches again may move."""
        own = set(feed.phrases.plain.texts)
        earlier = read_prompts(self.carried.get("prompts")) if self.keeps_names else []
        earlier = [prompt for prompt in earlier if prompt not in own]
        chosen = np.sort(sample(feed.rng("recalled names"), len(earlier), MOST_KEPT))
        self.names = TextBank(self.model, [earlier[index] for index in chosen])
        if len(self.names):
            with self.model.adapters.as_of(self.previous):
                self._learned_names = self.names.embed_all()

    def _widen_guard(self, moments: dict[str, SecondMoment], feed: Feed) -> None:
        feed.reader.progress("widening the guard", 0, 0)
        roots, seed = under("guard.", self.carried), draw_seed(feed.rng("guard"))
        self.carried |= prefixed("guard.", widened(roots, moments, self.settings.guard_rank, seed))

    def _perturbed(self, rng: np.random.Generator) -> tuple[list[Texts], list[Tensor]]:
        """For some anchors, then some current names: all their perturbed forms, and the untouched model's
        embeddings of them plain. Every perturbation has the same names, so only the wording differs."""
        settings, texts, plain = self.settings, [], []
        pools = (
            (self.perturbed_anchors, settings.perturbed_anchors),
            (self.phrases, settings.perturbed_names),
        )
        for phrases, most in pools:
            if most:
                chosen = sample(rng, len(phrases), most)
                repeated = np.tile(chosen, settings.perturbations)
                texts.append(phrases.perturbed(repeated, settings.perturbation_strength, rng))
                plain.append(phrases.plain.base(chosen))
        return texts, plain


def _moved(before: Tensor, after: Tensor) -> Tensor:
    return (after - before).square().sum(dim=1).mean()
