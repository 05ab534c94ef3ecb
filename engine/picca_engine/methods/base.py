"""What the training loop asks of a method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from picca_engine.contract.method_settings import MethodSettings
from picca_engine.contract.settings import Profile
from picca_engine.feeding.batch import Batch
from picca_engine.feeding.feed import Feed
from picca_engine.feeding.images import ImageReader
from picca_engine.geometry.certificate import Certificate
from picca_engine.methods.running import RunningState
from picca_engine.models.encoder import DualEncoder


@dataclass(frozen=True)
class Context:
    profile: Profile
    model: DualEncoder
    reader: ImageReader


class Method:
    """Plain fine-tuning, to be overridden. Whatever must survive a resume goes in `carried` or `running`."""

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    trains: ClassVar[bool] = True

    def __init__(self, settings: Any, context: Context) -> None:
        self.settings, self.context, self.model = settings, context, context.model
        self.carried: dict[str, Tensor] = {}
        """Changed by `start` and `end_task` alone, and written once for each task."""
        self.running = RunningState()
        """Changed by steps, and written with every checkpoint."""

    @classmethod
    def check(cls, settings: Any, profile: Profile) -> None:
        """Raise InputError if something that the method needs is missing."""

    def start(self, feed: Feed) -> None:
        """Once, on the untouched model, with the first task. Not called on resume or under --from."""

    def begin_task(self, feed: Feed) -> None:
        """Derive what the steps need. It is called again on resume, so it must not change the state."""

    def parameters(self) -> Mapping[str, nn.Parameter]:
        """Trained beside the adapters during the present task."""
        return {}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named, weighted scalars. The loop sums and logs them."""
        return {"task": batch.task_loss(batch.embed())}

    def after_step(self, batch: Batch) -> None:
        """Called without gradients once the weights have moved, or the step was skipped."""

    def end_task(self, feed: Feed) -> None:
        """Called without gradients, before the task is scored: the last sight of its images."""

    def certificate(self) -> Certificate | None:
        """Saved beside each task's adapter."""
        return None


class RemembersAdapters(Method):
    """Keeps the adapters as they were when the task began."""

    @property
    def previous(self) -> dict[str, Tensor]:
        return under("previous.", self.carried)

    def start(self, feed: Feed) -> None:
        self._remember()

    def end_task(self, feed: Feed) -> None:
        self._remember()

    def _remember(self) -> None:
        self.carried |= prefixed("previous.", self.model.adapters.snapshot())


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
