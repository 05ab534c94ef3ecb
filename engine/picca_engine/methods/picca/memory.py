"""What `picca` takes from a task to the next, none of which grows with its images."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.batches.feed import Feed
from picca_engine.batches.texts import TextBank
from picca_engine.devices.placement import World, sample, without_autocast
from picca_engine.geometry.cca import mean_variance, moment, with_ridge
from picca_engine.methods.base import RunningState, prefixed, under
from picca_engine.models.adapters import Adapters, squared_change, with_rank
from picca_engine.models.encoder import DualEncoder

OVERSAMPLING = 16
POWER_STEPS = 1


class SecondMoment:
    """Holds at most about two d × d matrices, and none while it has seen fewer than d rows."""

    def __init__(self) -> None:
        self.count = 0
        self._folded: Tensor | None = None
        self._rows: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self.count += len(rows)
        self._rows.append(rows.float())
        if sum(map(len, self._rows)) >= rows.shape[1]:
            held = torch.cat(self._rows)
            self._folded = held.T @ held if self._folded is None else self._folded.addmm_(held.T, held)
            self._rows = [held.new_empty(0, held.shape[1])]

    def root(self, rank: int, earlier: Tensor | None, generator: torch.Generator) -> Tensor:
        """R, (d, min(rank, d)), with RRᵀ the top of these rows' mean outer product plus earlier's own."""
        rows = torch.cat(self._rows)
        d = rows.shape[1]

        def times(thin: Tensor) -> Tensor:
            product = rows.T @ (rows @ thin)
            if self._folded is not None:
                product += self._folded @ thin
            return product / self.count + (0 if earlier is None else earlier @ (earlier.T @ thin))

        basis = torch.randn(d, min(d, rank + OVERSAMPLING), generator=generator).to(rows)
        for _ in range(1 + POWER_STEPS):
            basis = torch.linalg.qr(times(basis)).Q
        values, vectors = torch.linalg.eigh(basis.T @ times(basis))
        return (basis @ (vectors * values.clamp(min=0).sqrt()))[:, -rank:].flip(-1).contiguous()


SAME_INPUT = re.compile(r"\.([qkv]_proj|query|key|value)$")
TEXTS_AT_ONCE = 256


def input_name(layer: str) -> str:
    """q, k and v read the same input, so they share a root."""
    return SAME_INPUT.sub(".qkv", layer)


@contextmanager
def recording(adapters: Adapters) -> Iterator[dict[str, SecondMoment]]:
    """Collects the inputs of every adapted layer, with each token or patch a row."""
    moments: dict[str, SecondMoment] = defaultdict(SecondMoment)

    def record(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        rows, base = inputs[0], layer.base_layer
        if isinstance(base, nn.Conv2d):
            rows = functional.unfold(rows, base.kernel_size, base.dilation, base.padding, base.stride).mT  # type: ignore[arg-type]
        with without_autocast(rows.device):
            moments[name].add(rows.flatten(end_dim=-2))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in {input_name(name): layer for name, layer in adapters.layers.items()}.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        yield moments


def show_texts(model: DualEncoder, bank: TextBank, indices: np.ndarray) -> None:
    """Pass texts through the model, those of one length together, so that no padding is recorded."""
    for part in np.split(indices, range(TEXTS_AT_ONCE, len(indices), TEXTS_AT_ONCE)):
        texts = bank.take(part)
        for length in np.unique(texts.lengths):
            model.embed_texts(texts.rows(np.flatnonzero(texts.lengths == length)))


def widened(
    roots: Mapping[str, Tensor], moments: Mapping[str, SecondMoment], rank: int, seed: int
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {name: moment.root(rank, roots.get(name), generator) for name, moment in moments.items()}


class _Group(NamedTuple):
    """Layers of one shape, so that a step takes a few large products and not hundreds of small ones."""

    layers: list[str]
    roots: Tensor
    """(inputs, in, rank); each serves as many consecutive layers."""
    energy: Tensor
    """‖W C^½‖² of each layer."""


class Guard:
    """The penalty for one task."""

    def __init__(
        self, adapters: Adapters, roots: Mapping[str, Tensor], previous: Mapping[str, Tensor]
    ) -> None:
        self.adapters = adapters
        readers: dict[str, list[str]] = defaultdict(list)
        for layer in adapters.layers:
            if input_name(layer) in roots:
                readers[input_name(layer)].append(layer)
        alike: dict[object, list[str]] = defaultdict(list)
        for name, layers in readers.items():
            alike[roots[name].shape, *(self._weight(layer).shape for layer in layers)].append(name)
        self._groups = [
            self._group({name: readers[name] for name in names}, roots) for names in alike.values()
        ]
        self._previous = [
            _through_roots(group, *adapters.stacked_factors(group.layers, previous)) for group in self._groups
        ]

    def penalty(self) -> Tensor | None:
        """The mean over all adapted layers of ‖(ΔW − ΔW_prev) C^½‖² / ‖W C^½‖². None while C is empty."""
        changes = []
        for group, previous in zip(self._groups, self._previous, strict=True):
            now = self.adapters.stacked([self.adapters.layers[name] for name in group.layers])
            changes.append(squared_change(_through_roots(group, *now), previous) / group.energy)
        return torch.cat(changes).sum() / len(self.adapters.layers) if changes else None

    def _weight(self, layer: str) -> Tensor:
        return self.adapters.layers[layer].base_layer.weight.detach().flatten(1)

    def _group(self, readers: Mapping[str, list[str]], roots: Mapping[str, Tensor]) -> _Group:
        layers = [layer for sharing in readers.values() for layer in sharing]
        energy = [(self._weight(layer) @ roots[input_name(layer)]).square().sum() for layer in layers]
        return _Group(layers, torch.stack([roots[name] for name in readers]), torch.stack(energy) + 1e-12)


def _through_roots(group: _Group, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """(up, down C^½) of each layer."""
    through = down.reshape(len(group.roots), -1, down.shape[-1]) @ group.roots
    return up, through.reshape(*down.shape[:2], -1)


IMAGES = 64
LEAST_RANK = 64
# The expected length of a row of peft's random start.
ROW_LENGTH = 3**-0.5
# Below this share of the strongest direction's gain, a direction is rounding noise.
NEGLIGIBLE = 1e-5


def is_fresh(adapters: Adapters) -> bool:
    """Then aiming changes no output, and doing it again on resume changes nothing at all."""
    return not any(factor.any() for name, factor in adapters.parameters().items() if "lora_B" in name)


def aim(adapters: Adapters, used: Mapping[str, Tensor], guarded: Mapping[str, Tensor], world: World) -> None:
    """Both hold roots of the inputs' second moments. A layer that `used` lacks keeps its random start."""
    found = {name: free_directions(root, guarded.get(name)) for name, root in used.items()}
    parameters = adapters.parameters()
    for layer in adapters.layers:
        if (directions := found.get(input_name(layer))) is not None:
            down = parameters[f"{layer}.lora_A.weight"].flatten(1)
            rows, aimed = min(len(down), len(directions)), down.clone()
            # Aimed blocks all push an embedding one way. At full length, one step of twelve wrecks CLIP.
            aimed[:rows] = ROW_LENGTH / adapters.blocks_beside(layer) * directions[:rows]
            # Ranks must start from the same bits.
            down.copy_(world.sum(aimed * world.leads))


def free_directions(used: Tensor, guarded: Tensor | None) -> Tensor:
    """Unit rows a, best first, by aᵀNa / aᵀ(C + εI)a, where N and C have these roots and ε is C's mean."""
    solved = used
    if guarded is not None:
        # Woodbury's identity, up to the factor ε.
        gram = with_ridge(guarded.T @ guarded, guarded.square().sum() / len(guarded))
        solved = used - guarded @ torch.linalg.solve(gram, guarded.T @ used)
    gains, mixes = torch.linalg.eigh(used.T @ solved)
    directions = (solved @ mixes[:, gains > NEGLIGIBLE * gains[-1]]).T.flip(0)
    # A sign that does not depend on the solver.
    largest = directions.gather(1, directions.abs().argmax(dim=1, keepdim=True))
    return directions / (largest.sign() * directions.norm(dim=1, keepdim=True))


MOST_BOUNDARY_IMAGES = 8192
# In units of the prompts' mean second moment.
BOUNDARY_RIDGE = 0.1


def with_task(sums: Mapping[str, Tensor], feed: Feed) -> dict[str, Tensor]:
    """A task counts by its classes, however many images it has. Every rank must call it."""
    train, images = feed.task.train, feed.embed_held_images()
    if images is None:
        train = train.take(np.sort(sample(feed.rng("boundary"), len(train), MOST_BOUNDARY_IMAGES)).tolist())
        images = feed.reader.embed(
            train.images, "embedding training images", cached=feed.profile.cache.training
        )
    prompts = feed.phrases.plain.embed_all()[feed.model.placement.put(np.array(train.labels))]
    own = {
        "tt": moment(prompts, prompts),
        "tv": moment(prompts, images),
        "vv": moment(images, images),
        "count": images.new_ones(()),
    }
    return {name: len(feed.phrases) * value + sums.get(name, 0) for name, value in own.items()}


class Boundary:
    """The loss for one task. `earlier` holds the earlier classes' prompts, (n, d)."""

    def __init__(self, sums: Mapping[str, Tensor], earlier: Tensor, logit_scale: float) -> None:
        tt, tv, vv = (sums[name] / sums["count"] for name in ("tt", "tv", "vv"))
        to_image = torch.linalg.solve(with_ridge(tt, BOUNDARY_RIDGE * mean_variance(tt)), tv)
        scatter = vv - to_image.T @ tv - tv.T @ to_image + to_image.T @ tt @ to_image
        means = logit_scale * earlier @ to_image
        # For a Gaussian image x, log E exp(xᵀu) = meanᵀu + uᵀ scatter u / 2. Here u is a new prompt less
        # an earlier one, and the terms are sorted by whether they hold the new one twice, once or not at all.
        self._quadratic = logit_scale**2 / 2 * scatter
        scattered = earlier @ self._quadratic
        self._linear = means - 2 * scattered
        self._constant = ((scattered - means) * earlier).sum(dim=1, keepdim=True)

    def loss(self, prompts: Tensor) -> Tensor:
        """A bound on the cross-entropy of earlier images between their own prompt and these, (c, d)."""
        gaps = ((prompts @ self._quadratic) * prompts).sum(dim=1) + self._linear @ prompts.T + self._constant
        return functional.softplus(gaps.logsumexp(dim=1)).mean()


def read_prompts(stored: Tensor | None) -> list[str]:
    return [] if stored is None else json.loads(stored.cpu().numpy().tobytes())


def add_prompts(stored: Tensor | None, prompts: Sequence[str]) -> Tensor:
    """As the bytes of a JSON list, since a method's state is tensors."""
    listed = json.dumps(list(dict.fromkeys([*read_prompts(stored), *prompts])))
    return torch.frombuffer(bytearray(listed.encode()), dtype=torch.uint8)


# Step t counts as t to this power, which is about the last third of a task of any length.
RECENCY = 4


def average_in(adapters: Adapters, running: RunningState, step: int) -> None:
    if not (mean := under("mean.", running.values)):
        running.values |= prefixed("mean.", adapters.snapshot())
        return
    now = adapters.parameters()
    moves = torch._foreach_sub([now[name] for name in mean], list(mean.values()))
    torch._foreach_mul_(moves, running.counted * ((RECENCY + 1) / (step + RECENCY + 1)))
    torch._foreach_add_(list(mean.values()), moves)


def adopt_average(adapters: Adapters, running: RunningState) -> None:
    if mean := under("mean.", running.values):
        adapters.load_state_dict(mean)
    for name in prefixed("mean.", mean):
        del running.values[name]


def fold(adapters: Adapters, rank: int, seed: int) -> None:
    """The next task gets a fresh adapter, and all of that adapter's rank."""
    adapters.absorb(1.0, seed)
    kept = adapters.absorbed()
    fitted: dict[str, torch.Tensor] = {}
    for layer in adapters.layers:
        names = f"{layer}.kept_up", f"{layer}.kept_down"
        fitted |= zip(names, with_rank(kept[names[0]], kept[names[1]], rank), strict=True)
    adapters.load_state_dict(adapters.snapshot() | fitted)
