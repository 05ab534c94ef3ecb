"""A training step, top to bottom, and its optimiser. Nothing here waits for the device."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from picca_engine.batches.feed import Batch
from picca_engine.devices.placement import Placement, seed_libraries
from picca_engine.errors import PiccaError
from picca_engine.methods.base import Method, prefixed
from picca_engine.settings.profile import TrainSettings

Losses = dict[str, Tensor]
Log = Callable[[Batch, float, Losses, Tensor, dict[str, Tensor]], None]
"""Takes the batch, the learning rate, the named losses, whether the step counted, and the logged figures."""

# In fp16 small gradients would vanish. A task starts at this scale, and halves it at each overflow.
LOSS_SCALE = 1024.0


class TaskTraining:
    """The steps of one task, once the method has begun it. `rate` gives each step's learning rate."""

    def __init__(self, method: Method, rate: Callable[[int], float], steps_done: int = 0) -> None:
        self.method, self.rate, self.steps_done = method, rate, steps_done
        self.optimiser = Optimiser(method.trainable(), method.context.profile.train, method.model.placement)
        self.is_between_steps = True
        """False while a step has changed only a part of the state."""

    def steps(self, batches: Iterable[Batch], log: Log) -> Iterator[None]:
        """Takes a step for each batch, and yields after it."""
        method, model, optimiser = self.method, self.method.model, self.optimiser
        for batch in batches:
            drawn = batch.rng.bit_generator.state
            while True:
                seed_libraries(batch.library_seed, model.placement.device)
                try:
                    with model.stepping():
                        losses = method.losses(batch)
                        total = _total(losses, method)
                        gradients = optimiser.gradients(total)
                    break
                except torch.OutOfMemoryError:
                    if not model.halve_chunk(len(batch)):
                        raise
                    # The same batch again, with nothing left of this attempt.
                    losses, total = {}, torch.zeros(())
                    batch.rng.bit_generator.state = drawn
                    method.running.proposed = {}

            self.is_between_steps = False
            rate = self.rate(batch.step)
            with torch.no_grad():
                finite = optimiser.update(total, gradients, rate * method.rate_share(losses))
                method.running.commit(finite)
                method.after_step(batch)
            self.steps_done = batch.step + 1
            self.is_between_steps = True

            losses, total = {name: loss.detach() for name, loss in losses.items()}, total.detach()
            log(batch, rate, losses, finite, method.logged_figures)
            method.logged_figures = {}
            yield

    def state(self) -> dict[str, Tensor]:
        """Returns the live tensors that last for this task alone."""
        return prefixed("optimiser.", self.optimiser.state()) | prefixed("own.", self.method.parameters())

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            # A run that resumes on another card may newly need a loss scale.
            if name != "optimiser.scale" or name in saved:
                tensor.copy_(saved[name])


def _total(losses: object, method: Method) -> Tensor:
    terms = list(losses.values()) if isinstance(losses, dict) else []
    if not (terms and all(isinstance(term, Tensor) and term.ndim == 0 for term in terms)):
        raise PiccaError(
            f"{method.settings.name}: losses() must return a dict of scalar tensors, "
            'such as {"task": loss}; correct it and resume'
        )
    return torch.stack(terms).sum()


def learning_rate(settings: TrainSettings, peak: float, step: int, steps: int) -> float:
    """Returns the rate for `step`, counted from 0, of a task with `steps`."""
    warmup = settings.warmup_steps(steps)
    if step < warmup:
        return peak * (step + 1) / warmup
    if settings.schedule == "constant":
        return peak
    return peak * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class Optimiser:
    """torch's fused AdamW, which clips the gradient and skips a non-finite step without telling the host."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], settings: TrainSettings, placement: Placement
    ) -> None:
        self.parameters, self.settings, self.placement = dict(parameters), settings, placement
        self._adamw = torch.optim.AdamW(
            self.parameters.values(), weight_decay=settings.weight_decay, fused=True
        )
        # Made now and not at the first step, so that a checkpoint can be copied into it.
        for parameter in self.parameters.values():
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[parameter] = moments | {"step": parameter.new_zeros(())}
        scaled = placement.precision == "fp16"
        self._scale = torch.full((), LOSS_SCALE, device=placement.device) if scaled else None

    def state(self) -> dict[str, Tensor]:
        """Returns the live tensors: copying into them restores the optimiser."""
        return ({} if self._scale is None else {"scale": self._scale}) | {
            f"{kind}.{name}": self._adamw.state[parameter][key]
            for kind, key in (("first", "exp_avg"), ("second", "exp_avg_sq"), ("count", "step"))
            for name, parameter in self.parameters.items()
        }

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Averages the gradients over the ranks. In fp16 they carry a loss scale until `update`."""
        world = self.placement.world
        scaled = loss if self._scale is None else loss * self._scale
        with self.placement.tensor_cores():
            gradients = torch.autograd.grad(scaled, list(self.parameters.values()), materialize_grads=True)
        if world.size == 1:
            # The fused update needs the parameters' own layout.
            return [gradient.contiguous() for gradient in gradients]
        flat = world.sum(torch.cat([gradient.flatten() for gradient in gradients])) / world.size
        return [
            part.view_as(gradient)
            for part, gradient in zip(
                flat.split([gradient.numel() for gradient in gradients]), gradients, strict=True
            )
        ]

    @torch.no_grad()
    def update(self, loss: Tensor, gradients: list[Tensor], rate: Tensor | float) -> Tensor:
        """Returns whether the loss and the gradients were finite; if not, nothing has changed."""
        norm = nn.utils.get_total_norm(gradients)
        finite = (norm + loss).isfinite()
        most = self.settings.clip_norm or math.inf
        excess = (norm / most).clamp(min=1.0 if self._scale is None else self._scale)
        if self._scale is not None:
            self._scale.mul_(torch.where(loss.isfinite() & ~finite, 0.5, 1.0))
        if norm.device.type != "mps":
            # As a GradScaler tells it: the kernel divides the gradients by the first, or skips the step.
            vars(self._adamw).update(grad_scale=excess, found_inf=(~finite).float())
        elif finite:
            # Apple's kernel has long ignored both, so there the host does wait.
            gradients = [gradient / excess for gradient in gradients]
            rate = float(rate)
        else:
            return finite
        for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
            parameter.grad = gradient
        self._adamw.param_groups[0]["lr"] = rate
        self._adamw.step()
        self._adamw.zero_grad()
        return finite
