"""Everything that learns in a run (adapters, method and head): its life over tasks, and its state as tensors.

The engine's `Trainer` and a user's `PiccaLoss` both take a method through its tasks with this.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from picca_engine.batches.feed import Feed
from picca_engine.data.tasks import HasClasses, every_class
from picca_engine.evaluation.estimates import TaskStandIn
from picca_engine.evaluation.heads import BaseTexts, ClosedFormFit, GaussianFit, HeadFit, LadaFit, RidgeFit
from picca_engine.evaluation.served import ServedModel
from picca_engine.geometry.sums import FEWEST_IMAGES
from picca_engine.methods.anchors import anchor_names, as_prompts
from picca_engine.methods.base import Method, as_saved, prefixed, under
from picca_engine.methods.picca.issuing import dump_certificate
from picca_engine.methods.picca.method import Picca
from picca_engine.stored import FORMAT

RULE = "fewest_images"
"""Among the carried tensors, it says that their sums obey `geometry/sums.py`."""


def dump(tensors: Mapping[str, Tensor]) -> bytes:
    # Copies, as safetensors refuses tensors that share their memory.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, {"format": str(FORMAT)})


def _head_for(method: Method) -> HeadFit | None:
    profile, model = method.context.profile, method.model
    match profile.head_name:
        case "gaussian":
            return GaussianFit(profile.head, model.head_feature_dim, model.placement.device)
        case "ridge":
            return RidgeFit(profile.head, model.dim, profile.train.seed, model.placement.device)
        case "lada":
            return LadaFit(profile.head, method.head)  # type: ignore[attr-defined]
    return None


class Learner:
    def __init__(self, method: Method) -> None:
        self.method, self.model = method, method.model
        self.head = _head_for(method)
        self.stand_ins: dict[int, TaskStandIn] = {}
        """What later estimates of each finished task rest on, by its index."""
        self._head_before_task: dict[str, Tensor] | None = None
        self.obeys_rule = True
        """False for restored sums that do not say so, which `training/migration.py` then thins."""

    @torch.no_grad()
    def start(self, feed: Feed) -> None:
        feed.seed_libraries("start")
        self.method.start(feed)
        self.method.carried = as_saved(self.method.carried)

    @torch.no_grad()
    def begin_task(self, feed: Feed) -> None:
        feed.seed_libraries("begin")
        self.method.begin_task(feed)
        # The head reads the base model, so live estimates can have it from the first step on.
        if isinstance(self.head, ClosedFormFit) and feed.task.kind == "classes":
            self._head_before_task = dict(self.head.carried)
            self._fit_head(self.head, feed)

    @torch.no_grad()
    def end_task(self, feed: Feed) -> None:
        feed.seed_libraries("end")
        self.model.recorder.drop()
        self.method.end_steps()
        self.method.end_task(feed)
        self.method.carried = as_saved(self.method.carried)
        head = self.head
        if (
            isinstance(head, GaussianFit)
            and feed.task.classes
            and head.has_small_class(len(feed.task.classes))
        ):
            self._handicap_small_classes(head, feed)
        self._head_before_task = None

    def state(self) -> dict[str, Tensor]:
        """Returns the tensors that steps change."""
        adapters = prefixed("adapter.", self.model.adapters.snapshot())
        return adapters | prefixed("running.", self.method.running.values)

    def carried(self) -> dict[str, Tensor]:
        """Returns what changes only at task ends. A resumed task fits its own part of the head again."""
        head = prefixed("head.", self._head_before_task or self.head.carried) if self.head else {}
        return (
            prefixed("adapter.", self.model.adapters.absorbed())
            | prefixed("method.", self.method.carried)
            | head
            | {
                f"stand_in.{index}.{name}": tensor
                for index, stand_in in self.stand_ins.items()
                for name, tensor in stand_in.tensors().items()
            }
            | ({RULE: torch.tensor(FEWEST_IMAGES)} if self.obeys_rule else {})
        )

    def carried_bytes(self) -> int:
        """Counts all that passes from one task to the next, beside the adapter in training."""
        return sum(
            tensor.nbytes for tensor in (*self.carried().values(), *self.method.running.values.values())
        )

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Restores copies of what `state` and `carried` returned."""
        tensors = {name: tensor.to(self.model.placement.device, copy=True) for name, tensor in saved.items()}
        self.model.adapters.load_state_dict(under("adapter.", tensors))
        self.method.carried, self.method.running.values = (
            under("method.", tensors),
            under("running.", tensors),
        )
        for index in sorted({int(name.partition(".")[0]) for name in under("stand_in.", tensors)}):
            self.stand_ins[index] = TaskStandIn.from_tensors(under(f"stand_in.{index}.", tensors))
        self.obeys_rule = RULE in saved
        if self.head is not None:
            self.head.carried = under("head.", tensors)

    def served(self, tasks: Sequence[HasClasses]) -> ServedModel:
        """Returns the model as it stands, which has learned these tasks or is learning their last."""
        classes = [(label.task, label.wording) for label in every_class(tasks)]
        adapter = self.model.adapters.state_dict() if self.method.changes_model else None
        return ServedModel(self.model, adapter, self.head.fitted(classes) if self.head else None, tasks)

    def model_files(self) -> dict[str, bytes]:
        """Returns the files that serving the model as it stands takes."""
        files = {"adapter.safetensors": dump(self.model.adapters.state_dict())}
        if self.head is not None:
            files["head.safetensors"] = dump(prefixed("head.", self.head.served()))
        return files

    def task_files(self) -> dict[str, bytes]:
        files = self.model_files()
        if (certificate := self.method.certificate()) is not None:
            files["certificate.safetensors"] = dump_certificate(certificate)
        return files

    def _handicap_small_classes(self, head: GaussianFit, feed: Feed) -> None:
        rows, labels = self._head_rows(head, feed)
        with self.model.adapters.merged():
            images = feed.embed_training_images(rows, "weighing small classes")
            prompts = feed.phrases.bank.embed_all()
        head.handicap_small_classes(self.model.logit_scale * images @ prompts.T, labels)

    def _head_rows(self, head: ClosedFormFit, feed: Feed) -> tuple[np.ndarray, Tensor]:
        labels = np.array(feed.task.train.labels)
        rows = head.chosen(labels, feed.rng("head"))
        return rows, self.model.placement.put(labels[rows])

    def _fit_head(self, head: ClosedFormFit, feed: Feed) -> None:
        rows, labels = self._head_rows(head, feed)
        with self.model.adapters.off():
            features = feed.embed_training_images(
                rows, "fitting the head", hidden_states=head.kind.reads_hidden_states
            )
        classes, texts = len(feed.task.classes), None
        if isinstance(head, GaussianFit):
            scale = self.model.logit_scale
            texts = BaseTexts(scale * feed.phrases.bank.base(np.arange(classes)), scale * self._anchors)
        head.learn(features, labels, classes, texts)

    @cached_property
    def _anchors(self) -> Tensor:
        """The default anchors in the base model, whatever the method's are, as a few names would not do."""
        if isinstance(self.method, Picca) and self.method.settings.anchors is None:
            bank = self.method.anchors
        else:
            bank = as_prompts(anchor_names(None), self.method.context).bank
        return bank.base(np.arange(len(bank)))
