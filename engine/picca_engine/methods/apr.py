"""`apr`: a frozen adapter for each task, and adversarial pseudo-replay (ConStruct-VL) for a dual encoder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from picca_engine import limits
from picca_engine.batches.feed import Batch, Feed, TaskInputs, true_against_false
from picca_engine.devices.placement import draw_seed
from picca_engine.errors import InputError
from picca_engine.methods.base import Context, Method, Teacher
from picca_engine.models.encoder import TEXT_ATTENTION, DualEncoder, Texts
from picca_engine.settings.methods import AprSettings

TOKEN_TABLES = ("token_embedding", "word_embeddings", "embed_tokens")
CPU_PAIRS, GPU_PAIRS = 32, 256
# A task starts at its latest teacher, and differs from it by rounding alone. A gap below this has no
# gradient at all, as AdamW's first step would make a step of full size out of even a small one.
ROUNDING = 1e-4


class Shifted(NamedTuple):
    """Texts whose token embeddings have been moved. Either part has the effect, as the frozen stage ends."""

    texts: Texts
    """The texts after the frozen stage, with the shift in them if that stage embeds the tokens."""
    shift: Tensor
    """The move of each token embedding, (n, L, width)."""

    def take(self, rows: np.ndarray, model: DualEncoder) -> Self:
        lengths = self.texts.lengths[rows]
        indices = model.placement.put(rows)
        features, shift = (part[indices, : lengths.max()] for part in (self.texts.features, self.shift))
        return type(self)(Texts(features, lengths), shift)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        shifts = Texts.join([Texts(part.shift, part.texts.lengths) for part in parts])
        return cls(Texts.join([part.texts for part in parts]), shifts.features)


class TextAttack:
    """Moves a text's token embeddings until its image matches it less."""

    def __init__(self, model: DualEncoder, settings: AprSettings) -> None:
        self.model = model
        self.steps = settings.attack_steps
        modules = model.backbone.net.named_modules(remove_duplicate=False)
        tables = [module for name, module in modules if name.endswith(TOKEN_TABLES)]
        if not tables or not isinstance(tables[0], nn.Embedding):
            raise InputError("method apr: this model has no token embeddings that we know; choose another")
        self.table = tables[0]
        self.size = settings.attack_size * self.table.weight.detach().std()

    def __call__(self, images: Tensor, texts: Sequence[str]) -> Shifted:
        """Attacks pairs of an image's embedding and a text, under the adapters as they stand.

        A true text's probability rises with its cosine whatever its rivals are, so both gradients have
        the same signs. The cosine's needs no rivals, and does not vanish where the model is sure.
        """
        model, backbone, put = self.model, self.model.backbone, self.model.placement.put
        tokens, lengths = backbone.tokenize([text[: limits.TOKENISED_LENGTH] for text in texts])
        tokens = put(tokens[:, : int(lengths.numpy().max())])

        def shifted(shift: Tensor) -> Shifted:
            with self._shifting(shift):
                return Shifted(Texts(backbone.text_features(tokens, put(lengths)), lengths.numpy()), shift)

        shift = self.table.weight.new_zeros(*tokens.shape, self.table.embedding_dim)
        for _ in range(self.steps):
            with torch.enable_grad():
                match = (self._embed(shifted(shift.requires_grad_())) * images).sum()
                # The scale keeps fp16's gradients from vanishing.
                (slope,) = torch.autograd.grad(model.logit_scale * match, shift)
            shift = shift.detach() - self.size * slope.sign()
        return shifted(shift)

    def embed(self, shifted: Shifted) -> Tensor:
        """Embeds shifted texts, (n, d)."""
        if self.model.micro_batch and torch.is_grad_enabled():
            return checkpoint(self._embed, shifted, use_reentrant=False, preserve_rng_state=False)
        return self._embed(shifted)

    def _embed(self, shifted: Shifted) -> Tensor:
        texts, model = shifted.texts, self.model
        with self._shifting(shifted.shift):
            embeddings = model.backbone.embed_texts(texts.features, model.placement.put(texts.lengths))
        return functional.normalize(embeddings.float())

    @contextmanager
    def _shifting(self, shift: Tensor) -> Iterator[None]:
        hook = self.table.register_forward_hook(lambda _table, _tokens, embedded: embedded + shift)
        with hook, self.model.placement.autocast(), sdpa_kernel(TEXT_ATTENTION):
            yield


def match_drop(batch: Batch, images: Tensor, texts: Tensor, attacked: Tensor) -> Tensor:
    """p(e) − p(e′) for each image, where p is its true text's probability among its rivals."""
    scale = batch.model.logit_scale
    logits, matches = scale * images @ texts.T, batch.matches
    if batch.kind == "concepts":
        logits, matches = true_against_false(logits, matches)
    after = logits.scatter(1, matches[:, None], scale * (images * attacked).sum(dim=1, keepdim=True))
    return (logits.softmax(dim=1) - after.softmax(dim=1)).gather(1, matches[:, None]).squeeze(1)


class EarlierModel:
    """The model as an earlier task left it, and its attacks on the present task's true pairs."""

    def __init__(self, tasks: int, feed: Feed, attack: TextAttack, room: float) -> None:
        """`room` is the bytes in which it may keep attacks."""
        self.attack = attack
        self.model = feed.model
        self.phrases = feed.phrases.bank.texts
        rank = tasks * feed.profile.lora.rank
        self.teacher = Teacher(feed, lambda: feed.model.adapters.absorbed_up_to(rank))
        self.chunk = CPU_PAIRS if self.model.placement.on_cpu else GPU_PAIRS
        self._rows: dict[tuple[int, int], int] = {}
        self._attack_all(feed, room)

    def judge(self, batch: Batch) -> tuple[Shifted, Tensor]:
        """Returns this rank's share of the batch's attacked texts, and this model's `match_drop` on all."""
        world = self.model.placement.world
        images = self.teacher.images(batch)
        share = world.share(len(batch))
        with self.teacher.active():
            if self._rows:
                pairs = zip(batch.indices[share].tolist(), batch.phrases[share].tolist(), strict=True)
                shifted = self._kept.take(np.array([self._rows[pair] for pair in pairs]), self.model)
            else:
                shifted = self._attacked(images[share], batch.phrases[share].tolist())
            attacked = world.gather(self.attack.embed(shifted), len(batch))
            texts = self.model.embed_texts(batch.texts, shared=True)
        return shifted, match_drop(batch, images, texts, attacked)

    def _attacked(self, images: Tensor, phrases: Sequence[int]) -> Shifted:
        size = min(self.chunk, self.model.micro_batch or self.chunk)
        spans = [slice(start, start + size) for start in range(0, len(phrases), size)]
        return Shifted.join(
            [self.attack(images[span], [self.phrases[row] for row in phrases[span]]) for span in spans]
        )

    def _attack_all(self, feed: Feed, room: float) -> None:
        """Attacks each pair once where steps reuse the pairs, as an attack depends on its pair alone."""
        pairs = _true_pairs(feed)
        if len(pairs) * self.model.placement.world.size > feed.steps * feed.size:
            return
        # Texts of like length go together, as padding costs as much as words do.
        pairs.sort(key=lambda pair: len(self.phrases[pair[1]]))
        longest = int(self.model.backbone.tokenize([self.phrases[pairs[-1][1]]])[1].numpy().max())
        if len(pairs) * longest * 2 * self.attack.table.weight[0].nbytes > room:
            return
        with self.teacher.active():
            if (images := feed.embed_held_images()) is None:
                return
            parts = []
            for start in range(0, len(pairs), self.chunk):
                feed.reader.progress("attacking the task's texts", start, len(pairs))
                indices, phrases = np.array(pairs[start : start + self.chunk]).T.copy()
                parts.append(self._attacked(images[self.model.placement.put(indices)], phrases.tolist()))
        self._kept = Shifted.join(parts)
        self._rows = {pair: row for row, pair in enumerate(pairs)}


def _true_pairs(feed: Feed) -> list[tuple[int, int]]:
    """Returns the indices of each training image with each of its true phrases."""
    train = feed.task.train
    if feed.task.kind == "classes":
        return list(enumerate(train.labels))
    rows = {caption: row for row, caption in enumerate(feed.phrases.phrases)}
    true = slice(1 if feed.task.kind == "concepts" else None)
    pairs = ((image, rows[text]) for image, texts in enumerate(train.captions) for text in texts[true])
    return list(dict.fromkeys(pairs))


class Apr(Method):
    settings: AprSettings

    def __init__(self, settings: AprSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.attack = TextAttack(self.model, settings)
        self.earlier: list[EarlierModel] = []

    def begin_task(self, feed: Feed) -> None:
        ends = range(1, feed.index + 1)[-self.settings.teachers :] if self.settings.weight else ()
        room = 1e9 * feed.profile.cache.memory_gb / max(len(ends), 1)
        self.earlier = [EarlierModel(tasks, feed, self.attack, room) for tasks in ends]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        judged = [earlier.judge(batch) for earlier in self.earlier]
        embedded = batch.embed()
        gaps = []
        for shifted, teacher in judged:
            attacked = self.model.placement.world.gather(self.attack.embed(shifted), len(batch))
            student = match_drop(batch, embedded.images, embedded.texts, attacked)
            gaps.append(functional.hardshrink(student - teacher, ROUNDING).abs().mean())
        replay = {"apr": self.settings.weight * torch.stack(gaps).sum()} if gaps else {}
        return {"task": batch.task_loss(embedded), **replay}

    def end_task(self, feed: TaskInputs) -> None:
        self.earlier = []
        self.model.adapters.absorb(1.0, draw_seed(feed.rng("fresh adapters")))
