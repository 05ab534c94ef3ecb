"""The `picca` method for a training loop that is not ours."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.api.runs import as_assignments
from picca_engine.batches.feed import Feed, TaskInputs
from picca_engine.batches.images import ImageReader
from picca_engine.batches.texts import Phrases
from picca_engine.data.prompts import DEFAULT_TEMPLATES
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, ignore_progress
from picca_engine.methods.base import Context
from picca_engine.methods.picca.method import Picca
from picca_engine.methods.picca.terms import Move
from picca_engine.models.encoder import Texts
from picca_engine.models.factory import adopt_model
from picca_engine.models.modes import OneDnnProducts
from picca_engine.settings.loading import build_profile
from picca_engine.settings.methods import PiccaSettings
from picca_engine.settings.overrides import apply_overrides
from picca_engine.settings.profile import Profile
from picca_engine.settings.section import explain, keys_of
from picca_engine.stored import FORMAT, check_format
from picca_engine.training.learner import Learner

TABLES = ("lora.", "method.")
OTHER_KEYS = ("train.seed", "train.precision", "train.micro_batch", "cache.enabled")


class SampledInputs(TaskInputs):
    """A task whose images the user's loop loads. It keeps an even sample of them, for the guard."""

    def __init__(self, index: int, context: Context, names: Sequence[str], template: str | None) -> None:
        super().__init__(index, context.reader, context.profile)
        self.phrases = Phrases(context.model, names, template)
        self._room: int = dict(context.profile.method)["guard_images"]
        self._sample: list[Tensor] = []
        self._count = 0

    def notice(self, images: Tensor, step: int) -> None:
        """Adds a step's images to the sample, by reservoir sampling."""
        slots = self.rng("sample", step).integers(self._count + 1 + np.arange(len(images)))
        for image, slot in zip(images, slots, strict=True):
            if len(self._sample) < self._room:
                self._sample.append(image.clone())
            elif slot < self._room:
                self._sample[slot] = image.clone()
        self._count += len(images)

    def some_images(self, most: int, what: str) -> Iterator[Tensor]:
        sample, chunk = self._sample[:most], self.reader.chunk
        return (torch.stack(sample[start : start + chunk]) for start in range(0, len(sample), chunk))

    def release(self) -> None:
        self._sample = []


class PiccaLoss:
    """Adds LoRA to an open_clip or transformers model, in place, and freezes the rest of it.

    `tokenizer` is open_clip's tokenizer, or transformers' processor. `overrides` are profile keys.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, overrides: Mapping[str, Any] | None = None) -> None:
        profile = _profile(overrides or {})
        Picca.check(profile.method, profile)  # type: ignore[arg-type]
        placement = Placement(
            next(model.parameters()).device, profile.train.precision.replace("auto", "fp32")
        )
        self._encoder = adopt_model(model, tokenizer, profile, placement)
        self._context = Context(profile, self._encoder, ImageReader(self._encoder, profile, ignore_progress))
        self._method = Picca(profile.method, self._context)  # type: ignore[arg-type]
        self._learner = Learner(self._method)
        self._feed: SampledInputs | None = None
        self._tasks = self._step = 0
        self.terms: dict[str, Tensor] = {}
        """The weighted parts of the last loss, without gradients."""

    def parameters(self) -> list[nn.Parameter]:
        """Returns the adapters' parameters, for the optimiser."""
        return list(self._encoder.adapters.parameters().values())

    @contextmanager
    def task(self, names: Sequence[str], template: str | None = DEFAULT_TEMPLATES[0]) -> Iterator[None]:
        """Encloses one task's steps. `names` are its class names, or with no template its captions.

        Leaving it without an exception ends the task: what it taught is protected from then on, and the
        adapters begin afresh, so each task needs a new optimiser.
        """
        if self._feed is not None:
            raise InputError("task() was called inside another task(); end that one first")
        if isinstance(names, str) or not len(names) or (template is not None and "{}" not in template):
            raise InputError("task() takes a list of class names, and a template with {} for the name")
        try:
            with self._in_fp32():
                self._feed = SampledInputs(self._tasks, self._context, list(dict.fromkeys(names)), template)
                # Without a head, `picca` reads no more of a feed than any `TaskInputs` has.
                feed = cast(Feed, self._feed)
                if not self._method.carried:
                    self._learner.start(feed)
                self._learner.begin_task(feed)
            yield
            with self._in_fp32():
                self._learner.end_task(feed)
            feed.release()
            self._tasks += 1
            self._step = 0
        finally:
            self._feed = None

    def __call__(self, pixels: Tensor, image_embeddings: Tensor) -> Tensor:
        """Returns the scalar to add to a step's loss, from the model's input and what it made of that."""
        if self._feed is None:
            raise InputError("the loss was called outside a task; put the loop in `with picca.task(names):`")
        self._check_step(pixels, image_embeddings)
        with self._in_fp32():
            encoder, method = self._encoder, self._method
            # Our towers take pixels as they were before the normalisation.
            levels = pixels.detach().float() * encoder.backbone.pixel_std + encoder.backbone.pixel_mean
            with OneDnnProducts():
                features = encoder.prepare_images(levels)
            with encoder.adapters.off():
                before = encoder.embed_images(features)
            images = Move(before, functional.normalize(image_embeddings.float()))
            groups = method.draw_texts(self._feed.rng("method", self._step))
            parts = [group.texts for group in groups.values()]
            embedded = encoder.embed_texts(Texts.join(parts)).split([len(part) for part in parts])
            losses = method.protection(self._step, images, groups, embedded)
            total = sum(losses.values(), before.new_zeros(()))
            with torch.no_grad():
                method.running.commit(total.isfinite())
                self._feed.notice(features, self._step)
        self._step += 1
        self.terms = {name: loss.detach() for name, loss in losses.items()}
        return total

    def merged_state_dict(self) -> dict[str, Tensor]:
        """Returns the merged model's weights, on the CPU, as the library's own model loads them."""
        return self._encoder.backbone.library_state(self._encoder.adapters.merged_state())

    def state_dict(self) -> dict[str, Tensor]:
        """Returns copies of the adapters and of all that the method carries."""
        counts = {"format": FORMAT, "tasks": self._tasks, "step": self._step}
        state = self._learner.state() | self._learner.carried()
        copies = {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}
        return copies | {name: torch.tensor(count) for name, count in counts.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restores a state, before `task`. One that was saved inside a task goes on with that task."""
        if self._feed is not None or "format" not in state:
            raise InputError("load_state_dict() takes what state_dict() gave, and comes before task()")
        check_format(int(state["format"]), "the state of PiccaLoss")
        self._learner.restore(state)
        self._tasks, self._step = int(state["tasks"]), int(state["step"])

    def _in_fp32(self) -> torch.autocast:
        """Turns off the caller's autocast, as the geometry needs fp32."""
        return torch.autocast(self._encoder.placement.device.type, enabled=False)

    def _check_step(self, pixels: Tensor, embeddings: Tensor) -> None:
        shape = (len(pixels), self._encoder.dim)
        if not (isinstance(embeddings, Tensor) and pixels.ndim == 4 and embeddings.shape == shape):
            got = tuple(embeddings.shape) if isinstance(embeddings, Tensor) else type(embeddings).__name__
            raise InputError(
                f"the loss takes pixels (n, 3, H, W) and a tensor of their embeddings {shape}, and got "
                f"{tuple(pixels.shape)} and {got}"
            )
        adapts_images = "image" in self._encoder.adapters.tower_of.values()
        if not torch.is_grad_enabled() or (adapts_images and not embeddings.requires_grad):
            raise InputError("the image embeddings carry no gradient; call the loss in training steps only")


def _profile(overrides: Mapping[str, Any]) -> Profile:
    for key in overrides:
        if key == "method.name" or not (key.startswith(TABLES) or key in OTHER_KEYS):
            raise InputError(
                f"{key} has no meaning in your own loop; set lora.*, method.*, {', '.join(OTHER_KEYS)}"
            )
    # The user's loop decides which labels compete, so no part of the loss may assume one label space.
    benchmark = {"protocol": "mtil", "tasks": [{"name": "own", "path": "."}]}
    table: dict[str, Any] = {"head": {"name": "none"}, "benchmark": benchmark}
    apply_overrides(table, as_assignments(overrides))
    try:
        return build_profile(table, Path.cwd())
    except ValidationError as error:
        keys = list(keys_of(Profile, {"method": PiccaSettings}))
        raise InputError(*(message for _, message in explain(error, keys))) from None
