"""`keeplora`: each task trains only the output factor of an adapter that avoids the protected inputs."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.batches.feed import Feed
from picca_engine.devices.placement import draw_seed, sample
from picca_engine.geometry.sums import most_directions
from picca_engine.methods.base import Method, prefixed, under
from picca_engine.methods.layer_inputs import (
    input_name,
    input_towers,
    private_images,
    show_texts,
    watching_inputs,
)
from picca_engine.settings.methods import KeepLoraSettings

SAMPLED_IMAGES, SAMPLED_PHRASES = 512, 1024
# Below this share of the largest, a singular value is rounding noise and its vector may lie anywhere.
NEGLIGIBLE = 1e-5


def principal_inputs(weight: Tensor, share: float) -> Tensor:
    """(in, m): the leading input directions whose energy stays below that share, and at least one."""
    _, sizes, inputs = torch.linalg.svd(weight, full_matrices=False)
    energy = sizes.square().cumsum(dim=0)
    return inputs[: max(int((energy < share * energy[-1]).sum()), 1)].T


def widened(basis: Tensor, moment: Tensor, share: float, most: int | None = None) -> Tensor:
    """With the fewest further directions by which it holds that share of a second moment, up to `most`."""
    outside = torch.eye(len(basis), device=basis.device) - basis @ basis.T
    energy, directions = (part.flip(-1) for part in torch.linalg.eigh(outside @ moment @ outside))
    left_out = energy.sum() - (energy.cumsum(dim=0) - energy)
    count = int((left_out > max(1 - share, NEGLIGIBLE) * moment.trace()).sum())
    return torch.cat([basis, directions[:, :count][:, :most]], dim=1)[:, : len(basis)]


class BatchMean:
    """KeepLoRA protects the elementwise mean of an epoch's batches, in which what images do not share fades.

    A sample of images is enough for that mean's expected second moment.
    """

    def __init__(self) -> None:
        self.count, self.by_place, self.squares = 0, torch.zeros(()), torch.zeros(())

    def add(self, inputs: Tensor, *, placed: bool) -> None:
        rows = inputs.flatten(0, 1).float()
        self.count, self.squares = self.count + len(inputs), self.squares + rows.T @ rows
        if placed:
            self.by_place = self.by_place + inputs.float().sum(dim=0)

    def moment(self, batches: int) -> Tensor:
        """Every batch has the same prompts, so theirs is the plain moment."""
        own = self.squares / self.count
        if self.count < 2 or not self.by_place.ndim:
            return own
        shared = (self.by_place.T @ self.by_place - self.squares) / (self.count * (self.count - 1))
        return shared.lerp(own, 1 / batches)


class KeepLora(Method):
    Settings = KeepLoraSettings
    settings: KeepLoraSettings

    def begin_task(self, feed: Feed) -> None:
        parameters = self.model.adapters.parameters()
        # While the output factors are zero this changes no output, and on resume it changes nothing at all.
        if any(factor.any() for name, factor in parameters.items() if "lora_B" in name):
            return
        most, rng = self._most_directions(feed, len(feed.task.train)), feed.rng("unaimed rows")
        for layer, gradient in self._gradients(feed).items():
            basis, down = self._basis(layer), parameters[f"{layer}.lora_A.weight"].flatten(1)
            _, sizes, inputs = torch.linalg.svd(gradient - gradient @ basis @ basis.T, full_matrices=False)
            free = inputs[sizes > NEGLIGIBLE * gradient.norm()][: len(down)]
            if len(surplus := free[most.get(layer, len(free)) :]):
                # The gradient spans the task's images, so a small task gets random directions in part.
                rows = torch.from_numpy(rng.standard_normal(surplus.shape)).to(surplus)
                surplus.copy_(functional.normalize(rows - rows @ basis @ basis.T))
            aimed = torch.zeros_like(down)
            aimed[: len(free)] = free
            # Ranks must start from the same bits.
            down.copy_(self.model.placement.world.sum(aimed * self.model.placement.world.leads))

    def trainable(self) -> Mapping[str, nn.Parameter]:
        return {name: one for name, one in self.model.adapters.parameters().items() if "lora_B" in name}

    def end_task(self, feed: Feed) -> None:
        adapters = self.model.adapters
        tower_of = input_towers(adapters)
        means: dict[str, BatchMean] = defaultdict(BatchMean)
        with watching_inputs(adapters, lambda name, x: means[name].add(x, placed=tower_of[name] == "image")):
            for features in feed.some_images(SAMPLED_IMAGES, "protecting the task's inputs"):
                self.model.embed_images(features)
            phrases = sample(feed.rng("protected phrases"), len(feed.phrases), SAMPLED_PHRASES)
            show_texts(self.model, feed.phrases.bank, phrases)
        moments = {name: mean.moment(len(feed.task.train) // feed.size) for name, mean in means.items()}
        most = self._most_directions(feed, min(SAMPLED_IMAGES, len(feed.task.train)))
        bases = {
            layer: widened(
                self._basis(layer), moments[input_name(layer)], self.settings.input_share, most.get(layer)
            )
            for layer in adapters.layers
        }
        self.carried |= prefixed("basis.", bases)
        adapters.absorb(1.0, draw_seed(feed.rng("fresh adapters")))

    def _most_directions(self, feed: Feed, images: int) -> dict[str, int]:
        """For each layer whose inputs tell of single images."""
        counts, towers = private_images(feed, images), self.model.adapters.tower_of
        return {layer: most_directions(counts[tower]) for layer, tower in towers.items() if tower in counts}

    def _weight(self, layer: str) -> Tensor:
        weight: Tensor = self.model.adapters.layers[layer].base_layer.weight
        return weight

    def _basis(self, layer: str) -> Tensor:
        """A layer that has not been trained yet protects its own weight's leading inputs."""
        if (basis := under("basis.", self.carried).get(layer)) is not None:
            return basis
        is_image = self.model.adapters.tower_of[layer] == "image"
        share = self.settings.image_share if is_image else self.settings.text_share
        return principal_inputs(self._weight(layer).flatten(1), share)

    def _gradients(self, feed: Feed) -> dict[str, Tensor]:
        """Of the task loss for each adapted layer's whole weight, summed over an epoch."""
        weights = {layer: self._weight(layer) for layer in self.model.adapters.layers}
        sums = [torch.zeros_like(weight) for weight in weights.values()]
        count = min(len(feed.task.train) // feed.size, feed.steps)
        try:
            for weight in weights.values():
                weight.requires_grad_(True)
            for done, batch in enumerate(feed.batches(feed.steps - count)):
                feed.reader.progress("measuring the task's gradient", done, count)
                with torch.enable_grad():
                    loss = batch.task_loss(batch.embed())
                    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
                torch._foreach_add_(sums, [gradient.nan_to_num(0, 0, 0) for gradient in found])
        finally:
            for weight in weights.values():
                weight.requires_grad_(False)
        world = self.model.placement.world
        return {layer: world.sum(total).flatten(1) for layer, total in zip(weights, sums, strict=True)}
