"""Texts that a run uses again and again, tokenised and taken through the frozen stage once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from picca_engine.data.perturb import perturb_caption, perturb_name, perturb_templates
from picca_engine.data.tasks import fill
from picca_engine.devices.placement import generator, sample
from picca_engine.models.disk_cache import DiskCache
from picca_engine.models.encoder import DualEncoder, Texts

MOST_KEPT = 4096
CHUNK = 64
EMBEDDED_AT_ONCE = 1024
VARIANTS = 8


class TextBank:
    """Keeps its texts' frozen features. Past `MOST_KEPT` texts it keeps none, and each call makes its own."""

    def __init__(self, model: DualEncoder, texts: Sequence[str], cache: DiskCache | None = None) -> None:
        self.model, self.texts, self._cache = model, texts, cache
        self._kept = len(texts) <= MOST_KEPT

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: np.ndarray) -> Texts:
        if not self._kept:
            return self.model.prepare_texts([self.texts[index] for index in indices])
        packed, starts, lengths = self._packed
        offsets = np.arange(lengths[indices].max())
        # Row 0 of `packed` is the padding.
        rows = np.where(offsets < lengths[indices, None], starts[indices, None] + offsets, 0)
        return Texts(packed[self.model.placement.put(rows)], lengths[indices])

    @torch.no_grad()
    def embed_all(self) -> Tensor:
        """Embeds all texts under the adapters as they stand, (n, d). Every rank must call it."""
        parts = np.split(np.arange(len(self)), range(EMBEDDED_AT_ONCE, len(self), EMBEDDED_AT_ONCE))
        return torch.cat([self.model.embed_texts(self.take(part), shared=True) for part in parts])

    def base(self, indices: np.ndarray) -> Tensor:
        """Returns the base model's embeddings of these texts."""
        if self._kept:
            return self._base[self.model.placement.put(indices)]
        with self.model.adapters.off():
            return self.model.embed_texts(self.take(indices), shared=True)

    def warm_up(self, *, base: bool = False) -> None:
        """Does now what the first step would have to."""
        if self._kept and len(self):
            (self.base if base else self.take)(np.arange(1))

    @cached_property
    def _base(self) -> Tensor:
        with self.model.adapters.off():
            return self.embed_all()

    @cached_property
    def _packed(self) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """All real tokens' features end to end, each text's first row, and its length."""
        model = self.model
        if self._cache is not None and model.backbone.frozen_stage:
            made = self._cache.remember([*model.features_key, *self.texts], self._pack)
        else:
            made = self._pack()
        lengths = made["lengths"].numpy()
        return model.placement.put(made["packed"]), 1 + np.cumsum(lengths) - lengths, lengths

    def _pack(self) -> dict[str, Tensor]:
        # The chunks are fixed, as a product's last bits depend on its shape and resuming is exact.
        parts = [
            self.model.prepare_texts(self.texts[start : start + CHUNK])
            for start in range(0, len(self), CHUNK)
        ]
        rows = [
            row[:length] for part in parts for row, length in zip(part.features, part.lengths, strict=True)
        ]
        lengths = torch.from_numpy(np.concatenate([part.lengths for part in parts]))
        return {"packed": torch.cat([torch.zeros_like(rows[0][:1]), *rows]), "lengths": lengths}


class Phrases:
    """Class names in a template, or captions if there is none, with their perturbed forms."""

    def __init__(
        self, model: DualEncoder, phrases: Sequence[str], template: str | None, cache: DiskCache | None = None
    ) -> None:
        self.model, self.phrases, self.template, self.cache = model, phrases, template, cache
        self.bank = TextBank(
            model, [fill(template, name) for name in phrases] if template else phrases, cache
        )
        self._variants: dict[float, TextBank] = {}

    def __len__(self) -> int:
        return len(self.phrases)

    def perturbed(self, indices: np.ndarray, strength: float, rng: np.random.Generator) -> Texts:
        """Returns a perturbed form of each phrase. Names draw from a fixed pool, so that it can be kept."""
        if self.template is None:
            return self.model.prepare_texts(
                [perturb_caption(self.phrases[index], strength, rng) for index in indices]
            )
        if len(self) * VARIANTS > MOST_KEPT:
            return self.model.prepare_texts(
                [perturb_name(self.phrases[index], strength, rng) for index in indices]
            )
        if strength not in self._variants:
            pool_rng = generator(0, "variants")
            forms = [perturb_name(name, strength, pool_rng) for name in self.phrases for _ in range(VARIANTS)]
            self._variants[strength] = TextBank(self.model, forms, self.cache)
        return self._variants[strength].take(indices * VARIANTS + rng.integers(VARIANTS, size=len(indices)))


class Rewordings:
    """Class names in their own template, and in `VARIANTS` perturbed ones that all of them share."""

    def __init__(self, names: Phrases, strength: float, rng: np.random.Generator) -> None:
        assert names.template is not None
        templates = [names.template, *perturb_templates(VARIANTS, strength, rng)]
        prompts = [fill(template, name) for template in templates for name in names.phrases]
        self.bank = TextBank(names.model, prompts, names.cache)
        self._names = len(names)

    def draw(self, names: int, wordings: int, rng: np.random.Generator) -> Texts:
        """Draws at most so many names in their own template, and then again in each of so many others."""
        templates = np.append(0, 1 + np.resize(rng.permutation(VARIANTS), wordings))
        return self.bank.take((templates[:, None] * self._names + sample(rng, self._names, names)).ravel())
