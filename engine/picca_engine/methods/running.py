"""State that steps change. A step that proves non-finite leaves none of its changes behind."""

import torch
from torch import Tensor

from picca_engine.geometry.average import Average, Smooth


def as_saved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Laid out as a checkpoint gives them back: a product's last bits depend on its operands' strides."""
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


class RunningState:
    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self.proposed: dict[str, Tensor | Average] = {}
        self.counted = torch.tensor(True)
        """Whether the last step was finite, for `after_step`."""

    def propose(self, name: str, value: Tensor | Average) -> None:
        """It counts if the step does. A value that is not set yet counts as zero."""
        self.proposed[name] = value.detach()

    def commit(self, finite: Tensor) -> None:
        """`finite` stays on the device, so that the host never waits for it."""
        for name, value in self.proposed.items():
            if isinstance(value, Average):
                self.values[name] = value.counting_only_if(finite).formed()
            else:
                self.values[name] = torch.where(finite, value, self.values.get(name, 0))
        self.values, self.proposed, self.counted = as_saved(self.values), {}, finite

    def averages(self, group: str, rate: float, device: torch.device) -> Smooth:
        return _Averages(self, group, rate, device)


class _Averages:
    """Exponential averages that start at their first batch. Gradients reach the present batch only."""

    def __init__(self, running: RunningState, group: str, rate: float, device: torch.device) -> None:
        self.running, self.group = running, group
        flag, one = f"{group}.started", torch.ones((), device=device)
        self.keep = (1 - rate) * running.values.get(flag, 0 * one)
        self.share = 1 - self.keep
        running.propose(flag, one)

    def __call__(self, statistic: str, value: Tensor) -> Tensor:
        name, values = f"{self.group}.{statistic}", self.running.values
        average = values[name].lerp(value, self.share) if name in values else value
        self.running.propose(name, average)
        return average

    def moment(self, statistic: str, left: Tensor, right: Tensor) -> Average:
        name, weight = f"{self.group}.{statistic}", self.share / left.shape[-2]
        average = Average(self.keep, self.running.values.get(name), weight * left, right)
        self.running.propose(name, average)
        return average
