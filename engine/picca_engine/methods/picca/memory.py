"""What `picca` takes from a task to the next, none of which grows with its images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from picca_engine.batches.feed import Feed, TaskInputs
from picca_engine.devices.placement import World, draw_seed, sample
from picca_engine.geometry.cca import with_ridge
from picca_engine.geometry.sums import (
    ClassSums,
    fingerprints,
    most_directions,
    sample_by_class,
    shared_root,
    summable,
    without_lone_directions,
)
from picca_engine.methods.base import as_bytes, from_bytes
from picca_engine.methods.layer_inputs import (
    input_name,
    input_towers,
    private_images,
    show_texts,
    watching_inputs,
)
from picca_engine.models.adapters import Adapters, with_rank

OVERSAMPLING = 16
POWER_STEPS = 1
GUARDED_PHRASES = 1024


class SecondMoment:
    """A layer's inputs, summed. It holds a row for each image, and at most about two d × d matrices."""

    def __init__(self) -> None:
        self.count = 0
        self._folded: Tensor | None = None
        self._rows: list[Tensor] = []
        self._images: list[Tensor] = []

    def add(self, inputs: Tensor) -> None:
        """Adds each token or patch as a row: (images, tokens, d)."""
        rows = inputs.flatten(0, 1).float()
        self.count += len(rows)
        self._rows.append(rows)
        # The outer product of this row is the part of the sum that an image's mean token makes.
        self._images.append(inputs.float().sum(dim=1) / inputs.shape[1] ** 0.5)
        if sum(map(len, self._rows)) >= rows.shape[1]:
            held = torch.cat(self._rows)
            self._folded = held.T @ held if self._folded is None else self._folded.addmm_(held.T, held)
            self._rows = [held.new_empty(0, held.shape[1])]

    def root(self, rank: int, earlier: Tensor | None, generator: torch.Generator) -> Tensor:
        """Returns R, (d, min(rank, d)), with RRᵀ the top of the mean outer product plus `earlier`'s."""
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

    def thin(self, images: int, generator: torch.Generator) -> None:
        """Leaves only the directions that a sum over so many images may keep."""
        if self._folded is None and self.count <= 2 * images:
            rows = shared_root(torch.cat(self._rows), images)
        else:
            leading = self.count**0.5 * self.root(most_directions(images), None, generator).T
            rows = without_lone_directions(leading, torch.cat(self._images))
        self._rows = [rows]
        self._images = []
        self._folded = None


@contextmanager
def recording_inputs(adapters: Adapters) -> Iterator[dict[str, SecondMoment]]:
    """Collects the inputs of every adapted layer, with each token or patch a row."""
    moments: dict[str, SecondMoment] = defaultdict(SecondMoment)
    with watching_inputs(adapters, lambda name, inputs: moments[name].add(inputs), every_token=False):
        yield moments


def task_inputs(feed: TaskInputs, most_images: int, what: str) -> dict[str, SecondMoment]:
    """Returns what may be kept of each adapted layer's inputs, from a task's images and texts."""
    model = feed.model
    distinct: set[tuple[float, ...]] = set()
    phrases = sample(feed.rng("guarded phrases"), len(feed.phrases), GUARDED_PHRASES)
    with recording_inputs(model.adapters) as moments:
        for features in feed.some_images(most_images, what):
            # Copies count as one, or an outlier's would share its direction and so keep it.
            rows = {tuple(key): row for row, key in enumerate(fingerprints(features))}
            if new := [row for key, row in rows.items() if key not in distinct]:
                model.embed_images(features if len(new) == len(features) else features[new])
            distinct.update(rows)
        show_texts(model, feed.phrases.bank, phrases)
    images = private_images(feed, len(distinct))
    generator = torch.Generator().manual_seed(draw_seed(feed.rng("kept directions")))
    for name, tower in input_towers(model.adapters).items():
        if tower in images and name in moments:
            if most_directions(images[tower]):
                moments[name].thin(images[tower], generator)
            else:
                del moments[name]
    return moments


def input_roots(
    roots: Mapping[str, Tensor], moments: Mapping[str, SecondMoment], rank: int, seed: int
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {name: moment.root(rank, roots.get(name), generator) for name, moment in moments.items()}


AIMING_IMAGES = 256
LEAST_AIMING_RANK = 64
# The expected length of a row of peft's random start.
ROW_LENGTH = 3**-0.5
# Below this share of the strongest direction's gain, a direction is rounding noise.
NEGLIGIBLE = 1e-5


def aim(adapters: Adapters, used: Mapping[str, Tensor], guarded: Mapping[str, Tensor], world: World) -> None:
    """Points a fresh adapter at the inputs that its task uses and the guard does not.

    Both hold roots of the inputs' second moments. A layer that `used` lacks keeps its random start.
    """
    free = {name: free_directions(root, guarded.get(name)) for name, root in used.items()}
    parameters = adapters.parameters()
    for layer in adapters.layers:
        if (directions := free.get(input_name(layer))) is not None:
            down = parameters[f"{layer}.lora_A.weight"].flatten(1)
            rows, aimed = min(len(down), len(directions)), down.clone()
            # Aimed blocks all push an embedding one way. At full length, one step of twelve wrecks CLIP.
            aimed[:rows] = ROW_LENGTH / adapters.blocks_beside(layer) * directions[:rows]
            # Ranks must start from the same bits.
            down.copy_(world.sum(aimed * world.leads))


def free_directions(used: Tensor, guarded: Tensor | None) -> Tensor:
    """Returns unit rows a, best first, by aᵀNa / aᵀ(C + εI)a. N and C have these roots, and ε is C's mean."""
    solved = used
    if guarded is not None:
        # Woodbury's identity, up to the factor ε.
        gram = with_ridge(guarded.T @ guarded, guarded.square().sum() / len(guarded))
        solved = used - guarded @ torch.linalg.solve(gram, guarded.T @ used)
    gains, mixes = torch.linalg.eigh(used.T @ solved)
    directions = (solved @ mixes[:, gains > NEGLIGIBLE * gains[-1]]).T.flip(0)
    # The sign must not depend on the solver.
    largest = directions.gather(1, directions.abs().argmax(dim=1, keepdim=True))
    return directions / (largest.sign() * directions.norm(dim=1, keepdim=True))


def boundary_sums(sums: Mapping[str, Tensor], feed: Feed) -> dict[str, Tensor]:
    """Adds a task to the boundary's sums, weighted by its classes. Every rank must call it."""
    labels = np.array(feed.task.train.labels)
    rows = sample_by_class(labels, feed.rng("head"))
    images = feed.embed_training_images(rows, "embedding training images")
    kept = ClassSums.of(*summable(images, feed.model.placement.put(labels[rows])), len(feed.phrases))
    if not kept.counts.any():
        return dict(sums)
    vv, tt, vt = kept.moments(feed.phrases.bank.embed_all())
    added = {"tt": tt, "tv": vt.T, "vv": vv, "count": images.new_ones(())}
    return {name: len(feed.phrases) * value + sums.get(name, 0) for name, value in added.items()}


def read_prompts(stored: Tensor | None) -> list[str]:
    """Decodes finished tasks' class prompts. They are names, so they keep nothing of any image."""
    return [] if stored is None else from_bytes(stored)


def add_prompts(stored: Tensor | None, prompts: Sequence[str]) -> Tensor:
    return as_bytes(list(dict.fromkeys([*read_prompts(stored), *prompts])))


def fold(adapters: Adapters, rank: int, seed: int) -> None:
    """Absorbs the adapters into a store of that rank, so that the next task gets all of a fresh one's."""
    adapters.absorb(1.0, seed)
    kept = adapters.absorbed()
    fitted: dict[str, torch.Tensor] = {}
    for layer in adapters.layers:
        names = f"{layer}.kept_up", f"{layer}.kept_down"
        fitted |= zip(names, with_rank(kept[names[0]], kept[names[1]], rank), strict=True)
    adapters.load_state_dict(adapters.snapshot() | fitted)
