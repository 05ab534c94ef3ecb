"""`gift`: distil the previous model on synthetic pairs, align them, and consolidate what they depend on."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.feed import Batch, Feed, TaskInputs, contrastive_loss, same_text
from picca_engine.batches.texts import TextBank
from picca_engine.data.stream import load_pairs
from picca_engine.data.tasks import Task, pair_texts
from picca_engine.devices.placement import sample
from picca_engine.errors import InputError, Progress, ignore_progress
from picca_engine.methods.base import Context, RemembersAdapters, distillation
from picca_engine.methods.gift_drawing import check_generator, draw_pairs
from picca_engine.methods.picca.memory import add_prompts, read_prompts
from picca_engine.settings.methods import GiftSettings
from picca_engine.settings.profile import Profile

# Small gradients would vanish in fp16. The task's own scale falls when it overflows, and this one cannot.
FP16_SCALE = 64.0


def consolidation(gradient: Tensor, change: Tensor) -> Tensor:
    """Σ F change², where F = g² / mean(g²). A fresh adapter's input factor has no gradient, so no F."""
    # It is scaled first, as the square of a small gradient underflows.
    squares = (gradient / gradient.abs().max().clamp(min=1e-30)).square()
    return (squares * change.square()).sum() / squares.mean().clamp(min=1e-30)


def load_replay(settings: GiftSettings, profile: Profile, progress: Progress = ignore_progress) -> Task:
    assert settings.replay is not None
    try:
        task = load_pairs(settings.replay, profile.benchmark.root, progress, settings.pairs)
    except InputError as error:
        raise type(error)(*(f"method.replay: {problem}" for problem in error.problems)) from None
    if len(set(pair_texts(task, task.test))) < 2:
        raise InputError(f"method.replay: {settings.replay} has only one text; give two or more to contrast")
    return task


def require_one_source(settings: GiftSettings) -> None:
    if settings.replay and settings.generator:
        raise InputError("method.replay and method.generator are both set; keep one")
    if not (settings.replay or settings.generator):
        raise InputError(
            "method gift needs pairs to replay; set method.replay to captioned images, or method.generator "
            'to a diffusers pipeline such as "stable-diffusion-v1-5/stable-diffusion-v1-5"'
        )
    if settings.generator:
        check_generator(settings.generator)


class Gift(RemembersAdapters):
    settings: GiftSettings

    def __init__(self, settings: GiftSettings, context: Context) -> None:
        super().__init__(settings, context)
        require_one_source(settings)

    @classmethod
    def check(cls, settings: GiftSettings, profile: Profile) -> None:
        require_one_source(settings)
        if settings.replay:
            load_replay(settings, profile)

    def begin_task(self, feed: Feed) -> None:
        model, put = self.model, self.model.placement.put
        self._start = self.previous
        self._features, self._texts, self._matches = (
            self._given if self.settings.replay else self._drawn(feed)
        )
        with model.adapters.as_of(self._start):
            images = []
            for span in feed.reader.spans(len(self._features)):
                feed.reader.progress("embedding replayed pairs", span.start, len(self._features))
                images.append(model.embed_images(put(self._features[span.start : span.stop])))
            self._teacher_images = torch.cat(images)
            self._teacher_texts = self._texts.embed_all()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        terms = self.replay_terms(batch)
        parameters = self.model.adapters.parameters()
        gradients = self._gradients(terms["distil"] + terms["align"])
        # Consolidation needs their gradient now, so this zero hands it on, and spares a second backward pass.
        carrier = sum((gradients[name] * (now - now.detach())).sum() for name, now in parameters.items())
        terms = {"distil": terms["distil"].detach() + carrier, "align": terms["align"].detach()}
        pulls = [consolidation(gradients[name], now - self._start[name]) for name, now in parameters.items()]
        pull = self.settings.consolidation * torch.stack(pulls).sum()
        return {"task": batch.task_loss(batch.embed()), **terms, "pull": pull}

    def replay_terms(self, batch: Batch) -> dict[str, Tensor]:
        """Returns L_CD and L_ITA, weighted, on a sample of the pairs."""
        model, settings, put = self.model, self.settings, self.model.placement.put
        world = model.placement.world
        chosen = sample(batch.rng, len(self._features), max(settings.pairs_per_step, world.size))
        rows, matches = np.unique(self._matches[chosen], return_inverse=True)
        images = model.embed_images(put(self._features[chosen[world.share(len(chosen))]]), len(chosen))
        texts = model.embed_texts(self._texts.take(rows), shared=True)[put(matches)]
        student = model.logit_scale * images @ texts.T
        before = self._teacher_images[put(chosen)] @ self._teacher_texts[put(self._matches[chosen])].T
        both_ways = 2 * contrastive_loss(student, same_text(put(matches)), settings.alignment_smoothing)
        return {
            "distil": settings.weight
            * distillation(model.logit_scale * before, student, settings.temperature),
            "align": settings.alignment * both_ways,
        }

    def end_task(self, feed: TaskInputs) -> None:
        # Captions describe single images, so they are not kept.
        if self.settings.generator and feed.phrases.template is not None:
            self.carried["prompts"] = add_prompts(self.carried.get("prompts"), feed.phrases.bank.texts)
        super().end_task(feed)

    def _gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """Returns a loss's gradients for the adapters, averaged over the ranks."""
        placement, parameters = self.model.placement, self.model.adapters.parameters()
        scale = FP16_SCALE if placement.precision == "fp16" else 1.0
        with placement.tensor_cores():
            # The step's passes share the stacked factors, so the graph is kept.
            gradients = torch.autograd.grad(
                scale * loss, list(parameters.values()), retain_graph=True, materialize_grads=True
            )
        total = placement.world.sum(torch.cat([gradient.flatten() for gradient in gradients]))
        parts = (total / (scale * placement.world.size)).split([gradient.numel() for gradient in gradients])
        return {name: part.view_as(parameters[name]) for name, part in zip(parameters, parts, strict=True)}

    @cached_property
    def _given(self) -> tuple[Tensor, TextBank, np.ndarray]:
        reader = self.context.reader
        task = load_replay(self.settings, self.context.profile, reader.progress)
        chunks = reader.chunks(task.test.images, "reading replayed images", cached=True)
        return self._pairs([chunk.cpu() for _, chunk in chunks], pair_texts(task, task.test))

    def _drawn(self, feed: Feed) -> tuple[Tensor, TextBank, np.ndarray]:
        pixels, prompts = draw_pairs(self.settings, feed, read_prompts(self.carried.get("prompts")))
        features = []
        for span in feed.reader.spans(len(pixels)):
            feed.reader.progress("reading drawn images", span.start, len(pixels))
            features.append(self.model.prepare_images(pixels[span.start : span.stop]).cpu())
        return self._pairs(features, prompts)

    def _pairs(self, features: list[Tensor], texts: list[str]) -> tuple[Tensor, TextBank, np.ndarray]:
        """Returns the images' features on the host, the distinct texts, and each image's index in those."""
        distinct, matches = np.unique(np.array(texts, dtype=object), return_inverse=True)
        return torch.cat(features), TextBank(self.model, distinct.tolist()), matches
