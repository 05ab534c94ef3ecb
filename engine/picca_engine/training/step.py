"""AdamW for one task, in one fused kernel that skips a non-finite step without telling the host."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from picca_engine.devices.placement import Placement
from picca_engine.settings.profile import TrainSettings

# In fp16 small gradients would vanish. A task starts at this scale, and halves it at each overflow.
LOSS_SCALE = 1024.0


def learning_rate(settings: TrainSettings, peak: float, step: int, steps: int) -> float:
    """For `step`, counted from 0, of a task with `steps`."""
    warmup = round(settings.warmup * steps)
    if step < warmup:
        return peak * (step + 1) / warmup
    if settings.schedule == "constant":
        return peak
    return peak * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class Optimiser:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], settings: TrainSettings, placement: Placement
    ) -> None:
        self.parameters, self.settings, self.world = dict(parameters), settings, placement.world
        scaled = placement.precision == "fp16"
        self._scale = torch.full((), LOSS_SCALE, device=placement.device) if scaled else None
        self._first = [torch.zeros_like(parameter) for parameter in self.parameters.values()]
        self._second = [torch.zeros_like(parameter) for parameter in self.parameters.values()]
        self._counts = [parameter.new_zeros(()) for parameter in self.parameters.values()]

    def state(self) -> dict[str, Tensor]:
        """The live tensors: copying into them restores the optimiser."""
        kinds = {"first": self._first, "second": self._second, "count": self._counts}
        return ({} if self._scale is None else {"scale": self._scale}) | {
            f"{kind}.{name}": tensor
            for kind, tensors in kinds.items()
            for name, tensor in zip(self.parameters, tensors, strict=True)
        }

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Averaged over the ranks. In fp16 they carry the loss scale, which `update` takes out."""
        scaled = loss if self._scale is None else loss * self._scale
        parameters = list(self.parameters.values())
        found = [
            # The fused update needs the parameters' own layout.
            gradient.contiguous()
            for gradient in torch.autograd.grad(scaled, parameters, materialize_grads=True)
        ]
        if self.world.size == 1:
            return found
        flat = self.world.sum(torch.cat([gradient.flatten() for gradient in found])) / self.world.size
        return [
            part.view_as(one)
            for part, one in zip(flat.split([one.numel() for one in found]), found, strict=True)
        ]

    @torch.no_grad()
    def update(self, loss: Tensor, gradients: list[Tensor], rate: float) -> Tensor:
        """Returns whether the loss and the gradients were finite; if not, nothing has changed."""
        norm = nn.utils.get_total_norm(gradients)
        finite = (norm + loss).isfinite()
        excess = (norm / self.settings.clip_norm).clamp(min=1.0 if self._scale is None else self._scale)
        if self._scale is not None:
            self._scale.mul_(torch.where(loss.isfinite() & ~finite, 0.5, 1.0))
        if norm.device.type != "mps":
            self._adamw(gradients, rate, excess, (~finite).float())
        elif finite:
            # Apple's kernel has long ignored the scale and the flag, so there the host does wait.
            self._adamw([gradient / excess for gradient in gradients], rate, None, None)
        return finite

    def _adamw(self, gradients: list[Tensor], rate: float, scale: Tensor | None, skip: Tensor | None) -> None:
        adamw(
            list(self.parameters.values()),
            gradients,
            self._first,
            self._second,
            [],
            self._counts,
            fused=True,
            # The kernel divides the gradients by this, which clips their norm.
            grad_scale=scale,
            found_inf=skip,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=self.settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )
