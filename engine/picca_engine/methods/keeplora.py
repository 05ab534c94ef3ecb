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
    is_fresh,
    private_images,
    show_texts,
    watching_inputs,
)
from picca_engine.settings.methods import KeepLoraSettings

SAMPLED_IMAGES, SAMPLED_PHRASES = 512, 1024
# Below this share of the largest, a singular value is rounding noise and its vector may lie anywhere.
NEGLIGIBLE = 1e-5


def principal_inputs(weight: Tensor, share: float) -> Tensor:
    """Returns the leading input directions, (in, m), whose energy stays below that share; at least one."""
    _, sizes, inputs = torch.linalg.svd(weight, full_matrices=False)
    energy = sizes.square().cumsum(dim=0)
    return inputs[: max(int((energy < share * energy[-1]).sum()), 1)].T


def widened(basis: Tensor, moment: Tensor, share: float, most: int | None = None) -> Tensor:
    """Adds the fewest directions, up to `most`, by which a basis holds that share of a second moment."""
    outside = torch.eye(len(basis), device=basis.device) - basis @ basis.T
    energy, directions = (part.flip(-1) for part in torch.linalg.eigh(outside @ moment @ outside))
    left_out = energy.sum() - (energy.cumsum(dim=0) - energy)
    count = int((left_out > max(1 - share, NEGLIGIBLE) * moment.trace()).sum())
    return torch.cat([basis, directions[:, :count][:, :most]], dim=1)[:, : len(basis)]


class BatchMean:
    """The elementwise mean of an epoch's batches, which KeepLoRA protects. What images do not share fades.

    A sample of images is enough for that mean's expected second moment.
    """

    def __init__(self) -> None:
        self.count = 0
        self.by_token = self.squares = torch.zeros(())

    def add(self, inputs: Tensor, *, per_token: bool) -> None:
        rows = inputs.flatten(0, 1).float()
        self.count += len(inputs)
        self.squares = self.squares + rows.T @ rows
        if per_token:
            self.by_token = self.by_token + inputs.float().sum(dim=0)

    def moment(self, batches: int) -> Tensor:
        """Returns that mean's second moment. All batches have the same prompts, so theirs is one batch's."""
        single = self.squares / self.count
        if self.count < 2 or not self.by_token.ndim:
            return single
        shared = (self.by_token.T @ self.by_token - self.squares) / (self.count * (self.count - 1))
        return shared.lerp(single, 1 / batches)


class KeepLora(Method):
    settings: KeepLoraSettings

    def begin_task(self, feed: Feed) -> None:
        if not is_fresh(self.model.adapters):
            return
        parameters = self.model.adapters.parameters()
        most = self._most_directions(feed, len(feed.task.train))
        rng = feed.rng("unaimed rows")
        for layer, gradient in self._gradients(feed).items():
            basis = self._basis(layer)
            down = parameters[f"{layer}.lora_A.weight"].flatten(1)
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
        return {name: up for name, up in self.model.adapters.parameters().items() if "lora_B" in name}

    def end_task(self, feed: Feed) -> None:
        adapters = self.model.adapters
        towers = input_towers(adapters)
        means: dict[str, BatchMean] = defaultdict(BatchMean)
        with watching_inputs(adapters, lambda name, x: means[name].add(x, per_token=towers[name] == "image")):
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
        """Returns the most directions to keep, for each layer whose inputs tell of single images."""
        counts = private_images(feed, images)
        towers = self.model.adapters.tower_of
        return {layer: most_directions(counts[tower]) for layer, tower in towers.items() if tower in counts}

    def _weight(self, layer: str) -> Tensor:
        weight: Tensor = self.model.adapters.layers[layer].base_layer.weight
        return weight

    def _basis(self, layer: str) -> Tensor:
        """Returns a layer's protected inputs. Before any training, those are its weight's leading ones."""
        if (basis := under("basis.", self.carried).get(layer)) is not None:
            return basis
        is_image = self.model.adapters.tower_of[layer] == "image"
        share = self.settings.image_share if is_image else self.settings.text_share
        return principal_inputs(self._weight(layer).flatten(1), share)

    def _gradients(self, feed: Feed) -> dict[str, Tensor]:
        """Returns the task loss's gradient for each adapted layer's whole weight, summed over an epoch."""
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
                    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
                torch._foreach_add_(sums, [gradient.nan_to_num(0, 0, 0) for gradient in gradients])
        finally:
            for weight in weights.values():
                weight.requires_grad_(False)
        world = self.model.placement.world
        return {layer: world.sum(total).flatten(1) for layer, total in zip(weights, sums, strict=True)}
