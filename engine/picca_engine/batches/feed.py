"""A task's batches, and their task loss. Each is a function of the seed, the task's index and the step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.batches.images import ImageReader, Order
from picca_engine.batches.texts import Phrases, TextBank
from picca_engine.data.tasks import Label, Task, class_words, every_class, label_space
from picca_engine.devices.placement import draw_seed, generator, sample, seed_libraries
from picca_engine.errors import InputError
from picca_engine.host.text import class_key
from picca_engine.models.encoder import DualEncoder, Texts
from picca_engine.protocols import Kind
from picca_engine.settings.profile import Profile

MOST_IMBALANCE = 2


class Embedded(NamedTuple):
    """Unit-length fp32 embeddings of the whole batch, over all ranks."""

    images: Tensor
    texts: Tensor
    extra: list[Tensor]


@dataclass(frozen=True)
class Batch:
    model: DualEncoder
    kind: Kind
    step: int
    """The step within the task, from 0."""
    rng: np.random.Generator
    """A generator that depends only on the seed, the task and the step, so that resuming stays exact."""
    images: Tensor
    """This rank's share of the images, after the frozen stage."""
    texts: Texts
    """Class prompts or distinct captions; for concepts, each image's false caption follows."""
    matches: Tensor
    """Each image's row of `texts`."""
    phrases: np.ndarray
    """The index of each image's class or caption in the task's phrases."""
    indices: np.ndarray
    """Each image's index in the task's training split."""
    library_seed: int
    """The step's seed for the global generators."""
    label_smoothing: float = 0.0

    def __len__(self) -> int:
        return len(self.phrases)

    def embed(self, *extra: Texts) -> Embedded:
        """Embeds the batch. Further texts join its own in one pass."""
        parts = [self.texts, *extra]
        texts = self.model.embed_texts(Texts.join(parts), shared=True).split([len(part) for part in parts])
        return Embedded(self.embed_images(), texts[0], list(texts[1:]))

    def embed_images(self) -> Tensor:
        return self.model.embed_images(self.images, len(self))

    def task_loss(self, embedded: Embedded) -> Tensor:
        logits = self.model.logit_scale * embedded.images @ embedded.texts.T
        return task_loss(
            self.kind, logits, self.matches, self.label_smoothing, self.model.backbone.logit_bias
        )


class TaskInputs(ABC):
    """What a method sees of a task before and after its steps, whoever runs the loop."""

    phrases: Phrases
    """The task's class prompts, or its captions."""

    def __init__(self, index: int, reader: ImageReader, profile: Profile) -> None:
        self.index = index
        self.reader = reader
        self.model = reader.model
        self.profile = profile

    def rng(self, purpose: str, *position: int) -> np.random.Generator:
        return generator(self.profile.train.seed, purpose, self.index, *position)

    @abstractmethod
    def some_images(self, most: int, what: str) -> Iterator[Tensor]:
        """Yields chunks of features of a sample of the training images, not augmented."""

    def embed_held_images(self) -> Tensor | None:
        """Embeds every training image under the present adapters. Returns None unless steps reuse them."""
        return None

    @abstractmethod
    def release(self) -> None:
        """Frees the images now, as a method may keep this object until the next task's has been filled."""

    def seed_libraries(self, purpose: str) -> None:  # noqa: B027 (a user's own loop keeps its generators)
        """Seeds the global generators, so that a method which draws from them still resumes exactly."""


class Feed(TaskInputs):
    """One task's batches. Every image and feature of that task goes with it."""

    def __init__(
        self,
        task: Task,
        index: int,
        steps: int,
        earlier: Sequence[Task],
        reader: ImageReader,
        profile: Profile,
    ) -> None:
        super().__init__(index, reader, profile)
        self.task, self.steps = task, steps
        entry = profile.benchmark.entry_of(task.name)
        self.augments = profile.train.augment if entry.augment is None else entry.augment
        self.with_images = True
        """Whether batches hold images. A method that has embedded them beforehand turns it off."""
        self.size = min(profile.train.batch_size, len(task.train))
        if self.size < self.model.placement.world.size:
            raise InputError(f"{task.name} has {self.size} training images; use no more devices than that")
        if task.kind == "classes":
            self.phrases = Phrases(self.model, class_words(task), task.templates[0])
        else:
            captions = list(dict.fromkeys(text for texts in task.train.captions for text in texts))
            self._caption_index = {caption: row for row, caption in enumerate(captions)}
            self.phrases = Phrases(self.model, captions, None)
        self.earlier = self._earlier_labels(earlier)
        """The learned labels that compete with this task's classes, and are none of them."""
        negatives = dict.fromkeys(
            label.prompts[0] for label in self.earlier if profile.train.earlier_negatives
        )
        self._negatives = TextBank(self.model, list(negatives))
        room = max(profile.train.max_prompts - len(self.phrases), 0) if task.kind == "classes" else 0
        self.negatives = min(len(negatives), room)
        """How many earlier class prompts follow a batch's own."""
        self.with_negatives = True
        """Whether batches hold those. A method that has embedded them beforehand turns it off."""
        # An epoch that is counted must see every image. Otherwise the rest can wait for the next shuffle.
        rounded = math.ceil if profile.epochs_of(entry) else math.floor
        self._steps_per_epoch = rounded(len(task.train) / self.size)
        balances = profile.train.balance and not task.published
        labels = np.array(task.train.labels if balances else [], dtype=int)
        # It keeps two epochs, as the loader runs ahead of the steps.
        self._epoch_order = lru_cache(maxsize=2)(
            partial(_shuffle, profile.train.seed, index, len(task.train), labels)
        )

    def seed_libraries(self, purpose: str) -> None:
        seed_libraries(draw_seed(self.rng(purpose)), self.model.placement.device)

    def batches(self, first_step: int = 0) -> Iterator[Batch]:
        """Returns the batches from a step on. Caches are filled first, so that no step pays for them."""
        self.phrases.bank.warm_up()
        if self.negatives and self.with_negatives:
            self._negatives.warm_up()
        steps = range(first_step, self.steps)
        images: Iterator[Tensor]
        if not self.with_images:
            images = (torch.zeros(0) for _ in steps)
        elif self._held is None:
            images = self.reader.decode(self.task.train.images, map(self._order, steps), len(steps))
        else:
            share = self.model.placement.world.share(self.size)
            images = (self._take_held(self._indices(step)[share]) for step in steps)
        return (self._batch(step, features) for features, step in zip(images, steps, strict=True))

    def embed_held_images(self) -> Tensor | None:
        """Embeds the held images, if any. Every rank must call it."""
        rows = np.arange(len(self.task.train))
        return None if self._held is None else self.embed_training_images(rows, "embedding training images")

    def embed_training_images(self, rows: np.ndarray, what: str, *, hidden_states: bool = False) -> Tensor:
        """Embeds these rows of the training split, as `ImageReader.embed` does."""
        embed = self.model.head_features if hidden_states else self.model.embed_images
        return self.reader.gather(self.training_chunks(rows, what), len(rows), embed)

    def training_chunks(self, rows: np.ndarray, what: str) -> Iterator[tuple[slice, Tensor]]:
        """Yields this rank's share of these rows of the training split, as `ImageReader.chunks` does."""
        if self._held is None:
            sources = [self.task.train.images[row] for row in rows]
            yield from self.reader.chunks(sources, what, cached=self.profile.cache.training, shared=True)
            return
        for span in self.reader.spans(len(rows), shared=True):
            self.reader.progress(what, span.start, len(rows))
            yield slice(span.start, span.stop), self._take_held(rows[span])

    def release(self) -> None:
        vars(self).pop("_held", None)

    def some_images(self, most: int, what: str) -> Iterator[Tensor]:
        chosen = np.sort(sample(self.rng("sample"), len(self.task.train), most))
        if self._held is not None:
            return (self._take_held(chosen[span]) for span in self.reader.spans(len(chosen)))
        sources = [self.task.train.images[index] for index in chosen]
        return (features for _, features in self.reader.chunks(sources, what, cached=False))

    @cached_property
    def _held(self) -> Tensor | None:
        """Every training image after the frozen stage, if they fit and the steps or a head read each."""
        sources, cache = self.task.train.images, self.profile.cache
        size = len(sources) * self.model.image_bytes
        is_all_read = bool(self.steps and self.profile.has_head) or len(sources) <= self.steps * self.size
        if self.augments or size > cache.memory_gb * 1e9 or not is_all_read:
            return None
        home = self.model.placement.home_for(size)
        held = None
        for rows, features in self.reader.chunks(sources, "reading training images", cached=cache.training):
            if held is None:
                held = torch.empty(len(sources), *features.shape[1:], dtype=features.dtype, device=home)
            held[rows] = features
        return held

    def _take_held(self, indices: np.ndarray) -> Tensor:
        held, put = self._held, self.model.placement.put
        assert held is not None
        return put(held[torch.from_numpy(indices)]) if held.is_cpu else held[put(indices)]

    def _indices(self, step: int) -> np.ndarray:
        """Returns a step's images. An epoch's first images fill its last batch, so all have one shape."""
        epoch, offset = divmod(step, self._steps_per_epoch)
        return self._epoch_order(epoch).take(offset * self.size + np.arange(self.size), mode="wrap")

    def _order(self, step: int) -> Order:
        rng = self.rng("augment", step)
        order = [(int(index), draw_seed(rng) if self.augments else None) for index in self._indices(step)]
        return order[self.model.placement.world.share(self.size)]

    def _batch(self, step: int, images: Tensor) -> Batch:
        indices = self._indices(step)
        rng = self.rng("texts", step)
        choose_texts = self._class_prompts if self.task.kind == "classes" else self._captions
        phrases, texts, matches = choose_texts(indices, rng)
        if self.negatives and self.with_negatives:
            chosen = sample(rng, len(self._negatives), self.negatives)
            texts = Texts.join([texts, self._negatives.take(chosen)])
        return Batch(
            model=self.model,
            kind=self.task.kind,
            step=step,
            rng=self.rng("method", step),
            images=images,
            texts=texts,
            matches=self.model.placement.put(matches),
            phrases=phrases,
            indices=indices,
            library_seed=draw_seed(self.rng("libraries", step)),
            label_smoothing=self.profile.train.label_smoothing,
        )

    def _class_prompts(
        self, indices: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Texts, np.ndarray]:
        labels = np.array([self.task.train.labels[index] for index in indices])
        most = self.profile.train.max_prompts
        classes = np.arange(len(self.phrases))
        if len(classes) > most:
            present = np.unique(labels)
            absent = np.setdiff1d(classes, present)
            classes = np.union1d(present, absent[sample(rng, len(absent), max(most - len(present), 0))])
        return labels, self.phrases.bank.take(classes), np.searchsorted(classes, labels)

    def _captions(
        self, indices: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Texts, np.ndarray]:
        choices = [
            [self._caption_index[text] for text in self.task.train.captions[index]] for index in indices
        ]
        concepts = self.task.kind == "concepts"
        phrases = np.array([options[0 if concepts else rng.integers(len(options))] for options in choices])
        rows, matches = np.unique(phrases, return_inverse=True)
        if concepts:
            rows = np.concatenate([rows, [options[1] for options in choices]])
        return phrases, self.phrases.bank.take(rows), matches

    def _earlier_labels(self, earlier: Sequence[Task]) -> list[Label]:
        rules = self.profile.benchmark.rules
        if rules.grows:
            taught = set(map(class_key, class_words(self.task)))
            return [label for label in label_space(earlier) if class_key(label.wording) not in taught]
        taught = set(self.phrases.bank.texts)
        rivals = every_class(earlier) if rules.joint_labels else []
        return [label for label in rivals if label.prompts[0] not in taught]


def _shuffle(seed: int, task: int, images: int, labels: np.ndarray, epoch: int) -> np.ndarray:
    """Orders an epoch's images. If `labels` are uneven, classes take turns, and small ones repeat."""
    rng = generator(seed, "order", task, epoch)
    order = rng.permutation(images)
    counts = np.unique(labels, return_counts=True)[1]
    if not len(counts) or counts.max() <= MOST_IMBALANCE * counts.min():
        return order
    by_class, starts = order[np.argsort(labels[order], kind="stable")], np.cumsum(counts) - counts
    turns, classes = np.divmod(np.arange(images), len(counts))
    classes = rng.permutation(len(counts))[classes]
    return rng.permutation(by_class[starts[classes] + turns % counts[classes]])


def task_loss(kind: Kind, logits: Tensor, matches: Tensor, smoothing: float, bias: float | None) -> Tensor:
    """Returns the protocol's loss of (images, texts) logits."""
    if kind == "concepts":
        logits, matches = true_against_false(logits, matches)
    if bias is not None:
        return sigmoid_loss(logits + bias, matches)
    if kind == "captions":
        return contrastive_loss(logits[:, matches], same_text(matches), smoothing)
    return functional.cross_entropy(logits, matches, label_smoothing=smoothing)


def true_against_false(logits: Tensor, matches: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each image's two logits, and its match. The last `images` columns are the false captions."""
    true = logits.gather(1, matches[:, None]).squeeze(1)
    return torch.stack([true, logits[:, -len(logits) :].diagonal()], dim=1), torch.zeros_like(matches)


def same_text(matches: Tensor) -> Tensor:
    """Returns (n, n) flags of whether two images have the same label, or the same caption."""
    return matches[:, None] == matches


def contrastive_loss(logits: Tensor, positives: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean of both directions' cross-entropy, shared evenly among a row's symmetric `positives`."""
    targets = positives / positives.sum(dim=1, keepdim=True)
    forth, back = (
        functional.cross_entropy(way, targets, label_smoothing=smoothing) for way in (logits, logits.T)
    )
    return (forth + back) / 2


def sigmoid_loss(logits: Tensor, matches: Tensor) -> Tensor:
    """SigLIP's loss, in which every image-text pair is a binary decision of its own."""
    is_match = matches[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return -functional.logsigmoid(torch.where(is_match, logits, -logits)).sum() / len(logits)
