"""What the training loop asks of a method, and the state and teachers that methods share."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.batches.feed import Batch, Feed, TaskInputs
from picca_engine.batches.images import ImageReader
from picca_engine.errors import PiccaError
from picca_engine.geometry.certificate import Average, Certificate, Smooth
from picca_engine.geometry.drift import Movement
from picca_engine.models.encoder import DualEncoder, Texts
from picca_engine.settings.methods import MethodSettings
from picca_engine.settings.profile import Profile


def as_saved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Lays tensors out as a checkpoint gives them back, as a product's last bits depend on the strides."""
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


class RunningState:
    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self.proposed: dict[str, Tensor | Average] = {}

    def propose(self, name: str, value: Tensor | Average) -> None:
        """Proposes a value, which counts if the step does. One that is not set yet counts as zero."""
        self.proposed[name] = value.detach()

    def commit(self, finite: Tensor) -> None:
        """Takes the proposals if `finite`, which stays on the device so that the host never waits for it."""
        for name, value in self.proposed.items():
            if isinstance(value, Average):
                self.values[name] = value.counting_only_if(finite).formed()
            else:
                self.values[name] = torch.where(finite, value, self.values.get(name, 0))
        self.values = as_saved(self.values)
        self.proposed = {}

    def averages(self, group: str, rate: float, device: torch.device) -> Smooth:
        return _Averages(self, group, rate, device)


class _Averages:
    """Exponential averages that start at their first batch. Gradients reach the present batch only."""

    def __init__(self, running: RunningState, group: str, rate: float, device: torch.device) -> None:
        self.running, self.group = running, group
        flag = f"{group}.started"
        one = torch.ones((), device=device)
        self.keep = (1 - rate) * running.values.get(flag, 0 * one)
        self.share = 1 - self.keep
        running.propose(flag, one)

    def __call__(self, statistic: str, value: Tensor) -> Tensor:
        name = f"{self.group}.{statistic}"
        values = self.running.values
        average = values[name].lerp(value, self.share) if name in values else value
        self.running.propose(name, average)
        return average

    def moment(self, statistic: str, left: Tensor, right: Tensor) -> Average:
        name = f"{self.group}.{statistic}"
        weight = self.share / left.shape[-2]
        average = Average(self.keep, self.running.values.get(name), weight * left, right)
        self.running.propose(name, average)
        return average


@dataclass(frozen=True)
class Context:
    profile: Profile
    model: DualEncoder
    reader: ImageReader


class Method:
    """LoRA fine-tuning, to be overridden. Whatever must survive a resume goes in `carried` or `running`."""

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    trains: ClassVar[bool] = True
    changes_model: ClassVar[bool] = True
    """Whether it moves the towers. If not, it learns only a head, and test sets are embedded only once."""

    def __init_subclass__(cls) -> None:
        """Takes a subclass's `Settings` from its annotation of `settings`, unless it names the class."""
        annotated = inspect.get_annotations(cls).get("settings")
        if "Settings" not in vars(cls) and isinstance(annotated, type(MethodSettings)):
            cls.Settings = annotated

    def __init__(self, settings: Any, context: Context) -> None:
        self.settings = settings
        self.context = context
        self.model = context.model
        self.carried: dict[str, Tensor] = {}
        """The state that `start` and `end_task` alone change. It is written once for each task."""
        self.running = RunningState()
        """The state that steps change. It is written with every checkpoint."""
        self.logged_figures: dict[str, Tensor] = {}

    def log_figure(self, name: str, value: Tensor | float) -> None:
        """Adds a figure to this step's event, and not to its loss. It is read late, so nothing waits."""
        is_scalar = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
        if not (isinstance(name, str) and is_scalar):
            raise PiccaError(
                f"{self.settings.name}: log_figure({name!r}, ...) takes a name and one number, "
                'as in log_figure("spread", values.mean()); correct it and resume'
            )
        self.logged_figures[name] = torch.as_tensor(value).detach().clone()

    @classmethod
    def check(cls, settings: Any, profile: Profile) -> None:
        """Raises InputError if something that the method needs is missing."""

    def start(self, feed: Feed) -> None:
        """Prepares on the base model, with the first task. It is not called on resume or under --from."""

    def begin_task(self, feed: Feed) -> None:
        """Derives what the steps need. It is called again on resume, so it must not change the state."""

    def parameters(self) -> Mapping[str, nn.Parameter]:
        """Returns what is trained beside the adapters during the present task."""
        return {}

    def trainable(self) -> Mapping[str, nn.Parameter]:
        """Returns all that the optimiser moves."""
        return {**self.model.adapters.parameters(), **self.parameters()}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Returns named, weighted scalars, which the loop sums and logs."""
        return {"task": batch.task_loss(batch.embed())}

    def rate_share(self, losses: Mapping[str, Tensor]) -> Tensor | float:
        """Returns the share of the scheduled learning rate that a step with these losses may take."""
        return 1.0

    def after_step(self, batch: Batch) -> None:
        """Runs without gradients once the weights have moved, or the step was skipped."""

    def end_steps(self) -> None:
        """Drops from `running` what only this task's steps needed. It may be called more than once."""

    def end_task(self, feed: Feed) -> None:
        """Runs without gradients before the task is scored, as the last sight of its images."""

    def certificate(self) -> Certificate | None:
        """Returns the certificate to save beside each task's adapter."""
        return None

    def certificate_drift(self) -> Movement | None:
        """Returns how far the last step found the model from its certificate, for the dashboard."""
        return None


class Frozen(Method):
    """The base model: a floor for the other methods, or the model under a head."""

    trains = changes_model = False


class RemembersAdapters(Method):
    """Keeps the adapters as they were when the task began."""

    @property
    def previous(self) -> dict[str, Tensor]:
        return under("previous.", self.carried)

    def start(self, feed: TaskInputs) -> None:
        self._remember()

    def end_task(self, feed: TaskInputs) -> None:
        self._remember()

    def _remember(self) -> None:
        self.carried |= prefixed("previous.", self.model.adapters.snapshot())


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def as_bytes(names: list[str]) -> Tensor:
    """Encodes names as a tensor, as a method's state holds only tensors."""
    return torch.frombuffer(bytearray(json.dumps(names).encode()), dtype=torch.uint8)


def from_bytes(stored: Tensor) -> list[str]:
    return list(json.loads(stored.cpu().numpy().tobytes()))


class Teacher:
    """An earlier model, for one task. Where steps reuse their images, it embeds each of them once."""

    def __init__(self, feed: TaskInputs, active: Callable[[], AbstractContextManager[None]]) -> None:
        self.model = feed.model
        self.active = active
        with active():
            self._images = feed.embed_held_images()

    @classmethod
    def base_model(cls, feed: TaskInputs) -> Self:
        return cls(feed, feed.model.adapters.off)

    @classmethod
    def as_of(cls, feed: Feed, snapshot: Mapping[str, Tensor]) -> Self:
        return cls(feed, lambda: feed.model.adapters.as_of(snapshot))

    def images(self, batch: Batch) -> Tensor:
        if self._images is not None:
            return self._images[self.model.placement.put(batch.indices)]
        with self.active():
            return batch.embed_images()

    def texts(self, texts: Texts) -> Tensor:
        with self.active():
            return self.model.embed_texts(texts, shared=True)


def distillation(teacher: Tensor, student: Tensor, temperature: float) -> Tensor:
    """D(P, Q) + D(Pᵀ, Qᵀ) of two (images, texts) logit matrices."""
    forth, back = (
        functional.cross_entropy(logits / temperature, (targets / temperature).softmax(dim=1))
        for targets, logits in ((teacher, student), (teacher.T, student.T))
    )
    return temperature**2 * (forth + back)
