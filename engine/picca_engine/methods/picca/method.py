"""`picca`: the certificate's terms, feature distillation, the guard on weight changes, and the boundary."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.feed import Batch, Feed, TaskInputs
from picca_engine.batches.texts import MOST_KEPT, Phrases, Rewordings, TextBank
from picca_engine.devices.placement import draw_seed, generator, sample
from picca_engine.geometry.certificate import Certificate, anchor_covariances
from picca_engine.methods.anchors import anchor_names, as_prompts
from picca_engine.methods.base import Context, RemembersAdapters, Teacher, prefixed, under
from picca_engine.methods.layer_inputs import is_fresh, show_texts
from picca_engine.methods.picca import memory
from picca_engine.methods.picca.issuing import Certified
from picca_engine.methods.picca.terms import (
    Boundary,
    Guard,
    Move,
    TransportedLosses,
    feature_distillation,
    score_change,
    text_score_change,
    wording_change,
)
from picca_engine.models.encoder import Texts
from picca_engine.settings.methods import PiccaSettings
from picca_engine.settings.profile import Profile

GUARDED_ANCHORS = 500
STRAINED = ("spec", "sub", "score", "guard", "tether", "names")
# Few enough that all their perturbed forms are prepared once.
PERTURBED_ANCHORS, REWORDED_NAMES = 128, 256


class TextGroup(NamedTuple):
    """Texts that a step embeds beside its task's own, and the embeddings that they are compared with."""

    texts: Texts
    before: Tensor | None = None


class Picca(Certified, RemembersAdapters):
    settings: PiccaSettings

    def __init__(self, settings: PiccaSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.bounded = bool(settings.boundary) and context.profile.benchmark.rules.joint_labels
        self.keeps_names = self.bounded or bool(settings.tether_names)
        names = anchor_names(settings.anchors)
        self.anchors = as_prompts(names, context).bank
        chosen = sample(generator(0, "perturbed anchors"), len(names), PERTURBED_ANCHORS)
        self.perturbed_anchors = as_prompts([names[index] for index in chosen], context)

    @classmethod
    def check(cls, settings: PiccaSettings, profile: Profile) -> None:  # type: ignore[override]
        anchor_names(settings.anchors)
        super().check(settings, profile)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        groups = self.draw_texts(batch.rng)
        embedded = batch.embed(*(group.texts for group in groups.values()))
        images = Move(self.base_model.images(batch), embedded.images)
        texts = torch.cat([embedded.texts, self._negatives])
        losses = {"task": batch.task_loss(embedded._replace(texts=texts))}
        losses |= self.protection(batch.step, images, groups, embedded.extra)
        if self.boundary:
            losses["boundary"] = self.settings.boundary * self.boundary.loss(embedded.texts)
        return losses

    def rate_share(self, losses: Mapping[str, Tensor]) -> Tensor | float:
        """Brakes steps that strain the protection. Adam's steps keep their size however steep the loss is."""
        terms = [losses[name] for name in STRAINED if name in losses]
        if not (self.settings.brake and terms):
            return 1.0
        strain = torch.stack(terms).sum()
        # What earlier tasks left is no sign that this one's rate is too high.
        start = self.running.values.get("strain", strain)
        self.running.propose("strain", start)
        return 1 / ((strain - start) / self.settings.brake).clamp(min=1)

    def draw_texts(self, rng: np.random.Generator) -> dict[str, TextGroup]:
        settings = self.settings
        chosen = sample(rng, len(self.anchors), settings.anchors_per_step)
        groups = {"anchors": TextGroup(self.anchors.take(chosen), self.anchors.base(chosen))}
        pools = {
            "perturbed anchors": (self.perturbed_anchors, settings.perturbed_anchors),
            "perturbed names": (self.phrases, settings.perturbed_names),
        }
        for name, (phrases, most) in pools.items():
            if settings.holds_prompts_to_certificate and most:
                # Every perturbation has the same names, so only the wording differs.
                chosen = sample(rng, len(phrases), most)
                forms = phrases.perturbed(
                    np.tile(chosen, settings.perturbations), settings.perturbation_strength, rng
                )
                groups[name] = TextGroup(forms, phrases.bank.base(chosen))
        if self.rewordings is not None:
            most = settings.perturbed_names if self._rewords_names else settings.perturbed_anchors
            groups["reworded"] = TextGroup(self.rewordings.draw(most, settings.perturbations, rng))
        if settings.tether_names and len(self.names):
            chosen = sample(rng, len(self.names), settings.names_per_step)
            learned = self._learned_names[self.model.placement.put(chosen)]
            groups["earlier names"] = TextGroup(self.names.take(chosen), learned)
        return groups

    def protection(
        self, step: int, images: Move, groups: Mapping[str, TextGroup], embedded: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Returns the weighted terms that need no labels. `embedded` holds each group's texts as they are."""
        settings = self.settings
        reference = self.terms.issued.reference
        now = dict(zip(groups, embedded, strict=True))
        texts = {name: Move(before, now[name]) for name, (_, before) in groups.items() if before is not None}
        moves = {"image": images, "text": texts["anchors"]}
        if pools := [texts[name] for name in ("perturbed anchors", "perturbed names") if name in texts]:
            after = [pool.after.unflatten(0, (settings.perturbations, -1)) for pool in pools]
            moves["perturbed"] = Move(torch.cat([pool.before for pool in pools]), torch.cat(after, dim=1))
        losses = self.geometry(moves, step, self.model.recorder)
        if "reworded" in now:
            prompts = now["reworded"].unflatten(0, (1 + settings.perturbations, -1))
            losses["pi"] = settings.lambda3 * wording_change(prompts, reference.vv)
        if settings.score_image or settings.score_text:
            of_images = score_change(images.after - images.before, reference.tt)
            of_anchors = text_score_change(texts["anchors"], images.before)
            losses["score"] = settings.score_image * of_images + settings.score_text * of_anchors
        if settings.guard and (penalty := self.guard.penalty()) is not None:
            losses["guard"] = settings.guard * penalty
        if settings.tether_image or settings.tether_text:
            of_images, of_anchors = feature_distillation(images), feature_distillation(texts["anchors"])
            losses["tether"] = settings.tether_image * of_images + settings.tether_text * of_anchors
        if "earlier names" in texts:
            losses["names"] = settings.tether_names * feature_distillation(texts["earlier names"])
        return losses

    def start(self, feed: TaskInputs) -> None:
        RemembersAdapters.start(self, feed)
        Certified.start(self, feed)
        if self.settings.guard:
            chosen = sample(feed.rng("guarded anchors"), len(self.anchors), GUARDED_ANCHORS)
            with memory.recording_inputs(self.model.adapters) as moments:
                show_texts(self.model, self.anchors, chosen)
            self._widen_guard(moments, feed)

    def measure(self, feed: TaskInputs) -> Certificate:
        if measured := self.reference_pairs():
            _, reference = measured
        else:
            reference = anchor_covariances(self.anchors.base(np.arange(len(self.anchors))))
        return self.certify(reference, shared_sketch=True)

    def begin_task(self, feed: TaskInputs) -> None:
        super().begin_task(feed)
        settings = self.settings
        self.phrases = feed.phrases
        if settings.aim and is_fresh(self.model.adapters):
            self._aim(feed)
        self.guard = Guard(self.model.adapters, under("guard.", self.carried), self.previous)
        self.base_model = Teacher.base_model(feed)
        self.geometry = TransportedLosses(self.terms.issued, settings, self.running, self.terms.iterates)
        self._recall_names(feed)
        self._negatives = self._learned_names[:0]
        if isinstance(feed, Feed) and feed.negatives and len(self.names):
            # Earlier prompts are to stay where they are, so the tower need not embed them again.
            feed.with_negatives = False
            self._negatives = self._learned_names
        self.rewordings = self._rewordings(feed)
        self.boundary = None
        sums = under("boundary.", self.carried)
        # Captions are no labels, so they take no class's images.
        if self.bounded and sums and len(self.names) and feed.phrases.template is not None:
            self.boundary = Boundary(sums, self._learned_names, self.model.logit_scale)
        # It prepares the texts, so that no step pays for that.
        self.draw_texts(feed.rng("warm-up"))

    def end_task(self, feed: TaskInputs) -> None:
        if self.settings.guard:
            self._widen_guard(
                memory.task_inputs(feed, self.settings.guard_images, "widening the guard"), feed
            )
        if self.bounded and isinstance(feed, Feed) and feed.task.kind == "classes":
            self.carried |= prefixed(
                "boundary.", memory.boundary_sums(under("boundary.", self.carried), feed)
            )
        # Captions describe single images, so they are not kept.
        if self.keeps_names and feed.phrases.template is not None:
            self.carried["prompts"] = memory.add_prompts(self.carried.get("prompts"), feed.phrases.bank.texts)
        if rank := self.settings.kept_adapters * self.context.profile.lora.rank:
            memory.fold(self.model.adapters, rank, draw_seed(feed.rng("fresh adapters")))
        super().end_task(feed)

    def _aim(self, feed: TaskInputs) -> None:
        inputs = memory.task_inputs(
            feed, min(memory.AIMING_IMAGES, self.settings.guard_images), "aiming the adapters"
        )
        rank = max(memory.LEAST_AIMING_RANK, self.context.profile.lora.rank)
        used = memory.input_roots({}, inputs, rank, draw_seed(feed.rng("aim")))
        memory.aim(self.model.adapters, used, under("guard.", self.carried), self.model.placement.world)

    @property
    def _rewords_names(self) -> bool:
        """Whether class names are reworded. Anchors stand in for captions, whose meaning could change."""
        return self.phrases.template is not None and min(len(self.phrases), self.settings.perturbed_names) > 1

    def _rewordings(self, feed: TaskInputs) -> Rewordings | None:
        settings = self.settings
        if not settings.lambda3 or settings.prompt_target != "model":
            return None
        if not self._rewords_names:
            return Rewordings(
                self.perturbed_anchors, settings.perturbation_strength, generator(0, "wordings")
            )
        rng = feed.rng("wordings")
        names = [self.phrases.phrases[index] for index in sample(rng, len(self.phrases), REWORDED_NAMES)]
        return Rewordings(
            Phrases(self.model, names, self.phrases.template), settings.perturbation_strength, rng
        )

    def _recall_names(self, feed: TaskInputs) -> None:
        """Embeds earlier prompts where the last task left them, but for those that this one teaches again."""
        taught = set(feed.phrases.bank.texts)
        earlier = memory.read_prompts(self.carried.get("prompts")) if self.keeps_names else []
        earlier = [prompt for prompt in earlier if prompt not in taught]
        if isinstance(feed, Feed) and feed.profile.benchmark.rules.grows:
            # A class that came again in other words would be its own rival.
            served = {label.prompts[0] for label in feed.earlier}
            earlier = [prompt for prompt in earlier if prompt in served]
        chosen = np.sort(sample(feed.rng("recalled names"), len(earlier), MOST_KEPT))
        self.names = TextBank(self.model, [earlier[index] for index in chosen])
        self._learned_names = torch.zeros(0, self.model.dim, device=self.model.placement.device)
        if len(self.names):
            with self.model.adapters.as_of(self.previous):
                self._learned_names = self.names.embed_all()

    def _widen_guard(self, moments: dict[str, memory.SecondMoment], feed: TaskInputs) -> None:
        feed.reader.progress("widening the guard", 0, 0)
        roots = under("guard.", self.carried)
        seed = draw_seed(feed.rng("guard"))
        self.carried |= prefixed("guard.", memory.input_roots(roots, moments, self.settings.guard_rank, seed))
