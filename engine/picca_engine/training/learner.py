"""Everything that learns in a run (adapters, method and head), its step, and its state as tensors."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from picca_engine.batches.feed import Batch, Feed
from picca_engine.contract.checkpoints import Checkpoint, write_task_files
from picca_engine.devices.placement import seed_libraries
from picca_engine.errors import PiccaError
from picca_engine.evaluation.heads import RidgeHead
from picca_engine.methods.base import Method, as_saved, prefixed, under
from picca_engine.methods.picca.issuing import dump_certificate
from picca_engine.stored import FORMAT
from picca_engine.training.step import Optimiser


def dump(tensors: dict[str, Tensor]) -> bytes:
    # Copies, as safetensors refuses tensors that share their memory.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, {"format": str(FORMAT)})


class Learner:
    def __init__(self, method: Method) -> None:
        self.method, self.model, self.profile = method, method.model, method.context.profile
        self.device = self.model.placement.device
        self.head = None
        if self.profile.has_head:
            self.head = RidgeHead(self.profile.head, self.model.dim, self.profile.train.seed, self.device)
        self.optimiser: Optimiser | None = None
        self.settled = True
        """False while a step has changed only a part of the state."""
        self._restored: dict[str, Tensor] = {}

    @torch.no_grad()
    def start(self, feed: Feed) -> None:
        seed_libraries(feed.rng("start"), self.device)
        self.method.start(feed)
        self.method.carried = as_saved(self.method.carried)

    @torch.no_grad()
    def begin_task(self, feed: Feed) -> None:
        self._feed = feed
        seed_libraries(feed.rng("begin"), self.device)
        self.method.begin_task(feed)
        parameters = {**self.model.adapters.parameters(), **self.method.parameters()}
        self.optimiser = Optimiser(parameters, self.profile.train, self.model.placement)
        for name, tensor in self._within_task().items() if self._restored else ():
            # A run that resumes on another card may newly need a loss scale.
            tensor.copy_(
                self._restored.get(name, tensor) if name == "optimiser.scale" else self._restored[name]
            )
        self._restored = {}

    def step(self, batch: Batch, rate: float) -> tuple[dict[str, Tensor], Tensor]:
        """The named losses, and whether the step counted. Nothing here waits for the device."""
        assert self.optimiser is not None
        drawn = batch.rng.bit_generator.state
        while True:
            try:
                losses, total, gradients = self._forward_and_backward(batch)
                break
            except torch.OutOfMemoryError:
                # The other ranks would be left waiting in a collective.
                if self.model.placement.world.size > 1 or not self.model.halve_chunk(len(batch)):
                    raise
            batch.rng.bit_generator.state, self.method.running.proposed = drawn, {}
        self.settled = False
        with torch.no_grad():
            finite = self.optimiser.update(total, gradients, rate)
            self.method.running.commit(finite)
            self.method.after_step(batch)
        return {name: loss.detach() for name, loss in losses.items()}, finite

    def _forward_and_backward(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor, list[Tensor]]:
        assert self.optimiser is not None
        seed_libraries(self._feed.rng("libraries", batch.step), self.device)
        with self.model.stepping():
            losses = self.method.losses(batch)
            if not (isinstance(losses, dict) and losses and all(map(_is_scalar, losses.values()))):
                raise PiccaError(
                    f"{self.profile.method.name}: losses() must return a dict of scalar tensors, "
                    'such as {"task": loss}; correct it and resume'
                )
            total = torch.stack(list(losses.values())).sum()
            with self.model.placement.tensor_cores():
                return losses, total, self.optimiser.gradients(total)

    @torch.no_grad()
    def end_task(self, feed: Feed) -> None:
        seed_libraries(feed.rng("end"), self.device)
        self.model.recorder.drop()
        self.method.end_task(feed)
        self.method.carried = as_saved(self.method.carried)
        self.optimiser = None
        feed.release()
        if self.head is not None:
            train = feed.task.train
            with self.model.adapters.off():
                embeddings = feed.reader.embed(
                    train.images, "fitting the head", cached=self.profile.cache.training
                )
            self.head.learn(embeddings, torch.tensor(train.labels).to(self.device), len(feed.task.classes))

    def state(self) -> dict[str, Tensor]:
        adapters = prefixed("adapter.", self.model.adapters.snapshot())
        return adapters | prefixed("running.", self.method.running.values) | self._within_task()

    def carried(self) -> dict[str, Tensor]:
        """What changes only at task ends."""
        head = prefixed("head.", self.head.carried) if self.head else {}
        return (
            prefixed("adapter.", self.model.adapters.absorbed())
            | prefixed("method.", self.method.carried)
            | head
        )

    def carried_bytes(self) -> int:
        """All that passes from one task to the next, beside the adapter in training."""
        return sum(
            tensor.nbytes for tensor in (*self.carried().values(), *self.method.running.values.values())
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        found: dict[str, Tensor] = {}
        for file in (checkpoint.carried_file, checkpoint.state_file):
            found |= {
                name: tensor.to(self.device, copy=True)
                for name, tensor in safetensors.torch.load_file(file).items()
            }
        self.model.adapters.load_state_dict(under("adapter.", found))
        self.method.carried = under("method.", found)
        self.method.running.values = under("running.", found)
        if self.head is not None:
            self.head.carried = under("head.", found)
        self._restored = {
            name: tensor for name, tensor in found.items() if name.startswith(("optimiser.", "own."))
        }

    def write_results(self, folder: Path) -> None:
        files = {"adapter.safetensors": dump(self.model.adapters.state_dict())}
        if (certificate := self.method.certificate()) is not None:
            files["certificate.safetensors"] = dump_certificate(certificate)
        if self.head is not None:
            served = {name: self.head.carried[name] for name in ("expansion", "weights")}
            files["head.safetensors"] = dump(prefixed("head.", served))
        write_task_files(folder, files)

    def _within_task(self) -> dict[str, Tensor]:
        if self.optimiser is None:
            return {}
        return prefixed("optimiser.", self.optimiser.state()) | prefixed("own.", self.method.parameters())


def _is_scalar(loss: object) -> bool:
    return isinstance(loss, Tensor) and loss.ndim == 0
