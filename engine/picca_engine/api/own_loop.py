"""The `picca` method for a training loop that is not ours."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.api.own_data import OwnBatch, OwnFeed
from picca_engine.api.runs import as_assignments
from picca_engine.batches.images import ImageReader
from picca_engine.data.prompts import PLAIN
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, ignore_progress
from picca_engine.methods.base import Context, as_saved, prefixed, under
from picca_engine.methods.picca.method import Picca
from picca_engine.models.factory import adopt_model
from picca_engine.settings.loading import build_profile
from picca_engine.settings.overrides import apply_overrides
from picca_engine.settings.profile import Profile
from picca_engine.settings.section import explain, keys_of
from picca_engine.stored import FORMAT, check_format

TABLES = ("lora.", "method.")
OTHER_KEYS = ("train.seed", "train.precision", "train.micro_batch", "cache.enabled")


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
        self._feed: OwnFeed | None = None
        self._tasks = self._step = 0
        self.terms: dict[str, Tensor] = {}
        """The weighted parts of the last loss, without gradients."""

    def parameters(self) -> list[nn.Parameter]:
        """The adapters, for the optimiser."""
        return list(self._encoder.adapters.parameters().values())

    @contextmanager
    def task(self, names: Sequence[str], template: str | None = PLAIN[0]) -> Iterator[None]:
        """Around one task's steps. `names` are its class names, or with no template its captions.

        Leaving it without an exception ends the task: what it taught is protected from then on, and the
        adapters begin afresh, so each task needs a new optimiser.
        """
        if self._feed is not None:
            raise InputError("task() was called inside another task(); end that one first")
        if isinstance(names, str) or not len(names) or (template is not None and "{}" not in template):
            raise InputError("task() takes a list of class names, and a template with {} for the name")
        try:
            with self._own_precision(), torch.no_grad():
                self._feed = feed = OwnFeed(self._context, self._tasks, list(dict.fromkeys(names)), template)
                if not self._method.carried:
                    self._method.start(feed)
                self._method.carried = as_saved(self._method.carried)
                self._method.begin_task(feed)
            yield
            with self._own_precision(), torch.no_grad():
                self._method.end_task(feed)
            self._tasks, self._step = self._tasks + 1, 0
        finally:
            self._feed = None

    def __call__(self, pixels: Tensor, image_embeddings: Tensor) -> Tensor:
        """The scalar to add to a step's loss, from the model's input and what the model made of it."""
        if self._feed is None:
            raise InputError("the loss was called outside a task; put the loop in `with picca.task(names):`")
        self._check_step(pixels, image_embeddings)
        with self._own_precision():
            backbone = self._encoder.backbone
            # Our towers take pixels as they were before the normalisation.
            features = pixels.detach().float() * backbone.pixel_std + backbone.pixel_mean
            embeddings = functional.normalize(image_embeddings.float())
            batch = OwnBatch(
                self._encoder, self._step, self._feed.rng("method", self._step), features, embeddings
            )
            losses = self._method.losses(batch)  # type: ignore[arg-type]
            del losses["task"]
            total = sum(losses.values(), embeddings.new_zeros(()))
            with torch.no_grad():
                self._method.running.commit(total.isfinite())
                self._method.after_step(batch)  # type: ignore[arg-type]
                self._feed.notice(features, self._step)
        self._step += 1
        self.terms = {name: loss.detach() for name, loss in losses.items()}
        return total

    def merged_state_dict(self) -> dict[str, Tensor]:
        """The trained weights, on the CPU, as the library's own model loads them."""
        return self._encoder.backbone.library_state(self._encoder.adapters.merged_state())

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the adapters and of all that the method carries."""
        method, counts = self._method, {"format": FORMAT, "tasks": self._tasks, "step": self._step}
        adapters = self._encoder.adapters
        state = (
            prefixed("adapter.", adapters.snapshot() | adapters.absorbed())
            | prefixed("method.", method.carried)
            | prefixed("running.", method.running.values)
        )
        copies = {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}
        return copies | {name: torch.tensor(count) for name, count in counts.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Before `task`. A state that was saved inside a task goes on with that task."""
        if self._feed is not None or "format" not in state:
            raise InputError("load_state_dict() takes what state_dict() gave, and comes before task()")
        check_format(int(state["format"]), "the state of PiccaLoss")
        own = {name: tensor.to(self._encoder.placement.device, copy=True) for name, tensor in state.items()}
        self._encoder.adapters.load_state_dict(under("adapter.", own))
        self._method.carried, self._method.running.values = under("method.", own), under("running.", own)
        self._tasks, self._step = int(state["tasks"]), int(state["step"])

    def _own_precision(self) -> torch.autocast:
        """The geometry needs fp32, whatever autocast the caller's loop is in."""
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
    table: dict[str, Any] = {"benchmark": {"tasks": [{"name": "own", "path": "."}]}}
    apply_overrides(table, as_assignments(overrides))
    try:
        return build_profile(table, Path.cwd())
    except ValidationError as error:
        keys = list(keys_of(Profile, {"method": Picca.Settings}))
        raise InputError(*(message for _, message in explain(error, keys))) from None
