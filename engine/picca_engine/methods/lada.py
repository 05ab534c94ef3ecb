"""`lada`: class vectors from a throwaway text adapter, and a memory of image features."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.batches.feed import Batch, Feed
from picca_engine.data.tasks import class_key, class_words
from picca_engine.devices.placement import draw_seed, seeded
from picca_engine.errors import InputError
from picca_engine.methods.base import Method, as_bytes, from_bytes, prefixed, under
from picca_engine.models.adapters import ATTENTION, BLOCK, adaptable_layers
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.lada_memory import remembered
from picca_engine.settings.methods import LadaSettings
from picca_engine.settings.profile import LoraSettings

BRANCH_SCALE = 0.1
# In open_clip and in transformers.
MLP_NORMS = ("ln_2", "layer_norm2")


class Mlp(NamedTuple):
    norm: nn.Module
    """What reads the residual stream on the MLP's behalf. In a post-norm block that is its first layer."""
    first: nn.Linear
    last: nn.Module


def text_mlps(model: DualEncoder, blocks: int) -> list[Mlp]:
    """Returns the MLP in each of the text tower's last blocks."""
    net = model.backbone.net
    mlps: dict[str, list[Any]] = defaultdict(list)
    for name in adaptable_layers(net, model.backbone.text_tower, LoraSettings(targets="all", blocks=blocks)):
        if not ATTENTION.search(name):
            layer = re.sub(r"\.(base_layer|lora_[AB]\.default)$", "", name)
            mlps[BLOCK.findall(name)[0]].append(net.get_submodule(layer))
    if not mlps:
        raise InputError("model.name: its text tower has no MLP for lada's adapter; choose another method")
    children = {block: dict(net.get_submodule(block).named_children()) for block in mlps}
    return [
        Mlp(next(filter(None, map(children[block].get, MLP_NORMS)), layers[0]), layers[0], layers[-1])
        for block, layers in mlps.items()
    ]


class Branch(nn.Sequential):
    """A text adapter that runs beside an MLP, and adds nothing at first."""

    def __init__(self, width: int, settings: LadaSettings) -> None:
        up = nn.Linear(settings.bottleneck, width)
        super().__init__(nn.LayerNorm(width), nn.Linear(width, settings.bottleneck), nn.ReLU(), up)
        for parameter in up.parameters():
            nn.init.zeros_(parameter)
        self.is_published = settings.adapter == "published"
        self.gain = nn.Parameter(torch.ones(1)) if self.is_published else 1.0

    def forward(self, hidden: Tensor) -> Tensor:
        return BRANCH_SCALE * self.gain * super().forward(hidden)

    def attach(self, mlp: Mlp, hooks: ExitStack) -> None:
        read: list[Tensor] = []
        reader = mlp.norm if self.is_published else mlp.first
        hooks.enter_context(reader.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])))
        hooks.enter_context(mlp.last.register_forward_hook(lambda _, __, out: out + self(read.pop())))


def _padded(rows: np.ndarray, count: int) -> Tensor:
    """Pads a class's vectors with zeros, as one with few images has fewer than the others."""
    padding = [(0, count - len(rows)), *[(0, 0)] * (rows.ndim - 1)]
    return torch.from_numpy(np.pad(rows, padding)).float()


def _centres(features: np.ndarray, count: int, seed: int) -> np.ndarray:
    if len(features) <= count:
        return features
    return np.asarray(KMeans(count, n_init=1, random_state=seed).fit(features).cluster_centers_)


def _mixture(features: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits spherical Gaussians, and returns their means, variances and weights."""
    if len(features) <= count:
        return features, np.zeros(len(features)), np.ones(len(features)) / max(len(features), 1)
    fit = GaussianMixture(count, covariance_type="spherical", random_state=seed).fit(features.astype(float))
    return fit.means_, fit.covariances_, fit.weights_


class Lada(Method):
    settings: LadaSettings
    changes_model = False
    _is_learning_classes = False

    def start(self, feed: Feed) -> None:
        settings, d, zeros = self.settings, self.model.dim, self.model.backbone.pixel_mean.new_zeros
        head = {"vectors": (0, d), "memory": (0, settings.memory, d), "weights": (0, settings.memory)}
        mixture = (0, settings.components)
        replay = {"means": (*mixture, d), "variances": mixture, "weights": mixture}
        self.carried = prefixed("head.", {name: zeros(shape) for name, shape in head.items()})
        self.carried |= prefixed("replay.", {name: zeros(shape) for name, shape in replay.items()})
        self.carried |= {"head.sharpness": zeros(()) + settings.beta, "classes": as_bytes([])}

    def begin_task(self, feed: Feed) -> None:
        settings, model = self.settings, self.model
        self.feed = feed
        self._mlps = text_mlps(model, feed.profile.lora.blocks)
        self._hooks = ExitStack()
        with seeded(draw_seed(feed.rng("branches"))):
            branches = [Branch(mlp.first.in_features, settings) for mlp in self._mlps]
        self.branches = nn.ModuleList(branches).to(model.placement.device)
        self.memory = nn.Parameter(torch.zeros(0, settings.memory, model.dim, device=model.placement.device))
        if feed.task.kind != "classes":
            return
        self._is_learning_classes = True
        self._features = self._raw_features(feed)
        feed.with_images = feed.augments
        self._units = functional.normalize(self._features)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            centres = [_centres(rows, settings.memory, self._seed) for rows in self._by_class(self._units)]
        self.memory.data = self._stacked(centres, settings.memory)
        self._weights = settings.alpha * self._stacked(
            [np.ones(len(rows)) for rows in centres], settings.memory
        )
        # A class that is taught again must not be its own rival.
        again = set(map(class_key, class_words(feed.task))) if feed.profile.benchmark.rules.grows else set()
        rivals = [index for index, key in enumerate(from_bytes(self.carried["classes"])) if key not in again]
        self._earlier = {name: tensor[rivals] for name, tensor in self.carried.items() if tensor.ndim > 1}

    def parameters(self) -> Mapping[str, nn.Parameter]:
        branches = dict(self.branches.named_parameters(prefix="branches"))
        return branches | {"memory": self.memory} if len(self.memory) else branches

    def trainable(self) -> Mapping[str, nn.Parameter]:
        return self.parameters()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        # The hooks stay until `after_step`, as the backward pass may run the tower again.
        self._attach()
        if batch.kind != "classes":
            return {"task": batch.task_loss(batch.embed())}
        put = self.model.placement.put
        earlier = under("head.", self._earlier)
        with self.model.adapters.off():
            images = batch.embed_images() if self.feed.augments else self._units[put(batch.indices)]
        samples, classes, weights = self._replayed()
        rows = torch.cat([images, samples])
        logits = rows @ torch.cat([earlier["vectors"], self._vectors()]).T
        with self.model.placement.autocast():
            memories = [(earlier["memory"], earlier["weights"]), (self.memory, self._weights)]
            near = [remembered(rows, *memory, self.settings.beta) for memory in memories]
        targets = torch.cat([len(earlier["vectors"]) + put(batch.phrases), classes])
        logits = logits + torch.cat(near, dim=1)
        errors = functional.cross_entropy(logits, targets, reduction="none") / len(rows)
        return {"task": errors[: len(images)].sum(), "replay": errors[len(images) :] @ weights}

    def after_step(self, batch: Batch) -> None:
        self._hooks.close()

    def end_task(self, feed: Feed) -> None:
        if feed.task.kind != "classes":
            return
        self.carried |= prefixed("head.", self.head())
        self._is_learning_classes = False
        count = self.settings.components
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixtures = [_mixture(rows, count, self._seed) for rows in self._by_class(self._features)]
        for name, parts in zip(("means", "variances", "weights"), zip(*mixtures, strict=True), strict=True):
            key = f"replay.{name}"
            self.carried[key] = torch.cat([self.carried[key], self._stacked(list(parts), count)])
        keys = [*from_bytes(self.carried["classes"]), *map(class_key, class_words(feed.task))]
        self.carried["classes"] = as_bytes(keys)
        del self._features, self._units

    @torch.no_grad()
    def head(self) -> dict[str, Tensor]:
        """Returns the head's tensors as if the task ended now. Every rank must call it."""
        head = under("head.", self.carried)
        if not self._is_learning_classes:
            return head
        self._attach()
        with self._hooks:
            new = {"vectors": self._vectors(), "memory": self.memory, "weights": self._weights}
        return head | {name: torch.cat([head[name], tensor]) for name, tensor in new.items()}

    @property
    def _seed(self) -> int:
        return draw_seed(self.feed.rng("clusters")) % 2**32

    def _attach(self) -> None:
        self._hooks.close()
        for branch, mlp in zip(self.branches, self._mlps, strict=True):
            branch.attach(mlp, self._hooks)  # type: ignore[operator]

    def _vectors(self) -> Tensor:
        prompts = self.feed.phrases.bank
        return self.model.logit_scale * self.model.embed_texts(
            prompts.take(np.arange(len(prompts))), shared=True
        )

    def _replayed(self) -> tuple[Tensor, Tensor, Tensor]:
        """Draws one sample of every stored Gaussian, with its class and its weight."""
        replay = under("replay.", self._earlier)
        means = replay["means"]
        samples = means + replay["variances"].sqrt()[..., None] * torch.randn_like(means)
        classes = torch.arange(len(means), device=means.device).repeat_interleave(means.shape[1])
        return (
            functional.normalize(samples.flatten(0, 1)),
            classes,
            self.settings.replay * replay["weights"].flatten(),
        )

    def _raw_features(self, feed: Feed) -> Tensor:
        """Returns the base model's embedding of every training image, before it is brought to unit length."""
        model, images = self.model, feed.task.train.images
        features = torch.zeros(len(images), model.dim, device=model.placement.device)
        chunks = feed.reader.chunks(
            images, "embedding training images", cached=feed.profile.cache.training, shared=True
        )
        with model.adapters.off():
            for rows, chunk in chunks:
                with model.placement.autocast():
                    features[rows] = model.backbone.embed_images(chunk).float()
        return model.placement.world.sum(features)

    def _by_class(self, features: Tensor) -> list[np.ndarray]:
        labels = np.array(self.feed.task.train.labels)
        rows = features.cpu().numpy()
        return [rows[labels == label] for label in range(len(self.feed.task.classes))]

    def _stacked(self, by_class: list[np.ndarray], count: int) -> Tensor:
        return self.model.placement.put(torch.stack([_padded(rows, count) for rows in by_class]))
