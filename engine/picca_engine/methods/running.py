"""State that steps change. A step that proves non-finite leaves none of its changes behind."""

import torch
from torch import Tensor

from picca_engine.geometry.transport import Smooth


def as_saved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Laid out as a checkpoint gives them back: a product's last bits depend on its operands' strides."""
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


class RunningState:
    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self.proposed: dict[str, Tensor] = {}
        self.counted = torch.tensor(True)
        """Whether the last step was finite, for `after_step`."""

    def propose(self, name: str, value: Tensor) -> None:
        """It counts if the step does. A value that is not set yet counts as zero."""
        self.proposed[name] = value.detach()

    def commit(self, finite: Tensor) -> None:
        """`finite` stays on the device, so that the host never waits for it."""
        for name, value in self.proposed.items():
            self.values[name] = torch.where(finite, value, self.values.get(name, 0))
        self.values, self.proposed, self.counted = as_saved(self.values), {}, finite

    def averages(self, group: str, rate: float, device: torch.device) -> Smooth:
        """Exponential averages that start at their first batch. Gradients reach the present batch only."""
        flag = f"{group}.started"
        one = torch.ones((), device=device)
        share = 1 - (1 - rate) * self.values[flag] if flag in self.values else one
        self.propose(flag, one)

        def smooth(statistic: str, value: Tensor) -> Tensor:
            name = f"{group}.{statistic}"
            average = self.values[name].lerp(value, share) if name in self.values else value
            self.propose(name, average)
            return average

        return smooth
