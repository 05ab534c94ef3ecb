"""Whole training steps: `picca` with and without augmentation, our `lora`, and the plain loop."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import nn

from picca_engine.bench.clock import Clock, Spans, alternate, ratio
from picca_engine.bench.meter import Meter, matmul_peak
from picca_engine.bench.plain import Plain
from picca_engine.bench.settings import changed
from picca_engine.bench.workload import Workload
from picca_engine.contract.errors import Progress
from picca_engine.contract.method_settings import MethodSettings
from picca_engine.contract.settings import Profile
from picca_engine.feeding.batch import Batch
from picca_engine.feeding.feed import Feed
from picca_engine.feeding.images import ImageReader
from picca_engine.methods.base import Context
from picca_engine.methods.registry import build_method
from picca_engine.training.learner import Learner

ENDLESS = 10**6
# Inductor compiles again once it has seen a second shape, and a CUDA graph is recorded for each.
COMPILED_WARM_UP_ROUNDS = 3


class Contender:
    """One of our methods in its second task, where every term is at work, stepping as in a run."""

    def __init__(self, workload: Workload, reader: ImageReader, profile: Profile) -> None:
        self.profile = profile
        self.learner = learner = Learner(build_method(Context(profile, reader.model, reader)))
        # Under the same names the tether on earlier prompts would be idle.
        earlier = replace(workload.task, classes=[f"small {name}" for name in workload.task.classes])
        first, second = (
            Feed(task, index, ENDLESS, [], reader, profile)
            for index, task in enumerate((earlier, workload.task))
        )
        learner.start(first)
        learner.begin_task(first)
        learner.end_task(first)
        learner.begin_task(second)
        self._batches = second.batches()
        self._ready: list[Batch] = []

    def get_ready(self, steps: int) -> None:
        """Augmented batches are decoded beforehand, like the baseline's: in a run, loaders do that."""
        if self.profile.train.augment:
            self._ready = [next(self._batches) for _ in range(steps)]

    def step(self) -> None:
        batch = self._ready.pop(0) if self._ready else next(self._batches)
        self.learner.step(batch, self.profile.train.learning_rate)


class StepRace:
    def __init__(
        self, workload: Workload, reader: ImageReader, plain: Plain, clock: Clock, progress: Progress
    ) -> None:
        self.profile, self.model, self.plain = workload.profile, reader.model, plain
        self.clock, self.progress = clock, progress
        self.ours: dict[str, Contender] = {}
        self.flops: dict[str, int] = {}
        self.memory: dict[str, int] = {}
        for name, profile in {
            "picca": self.profile,
            "picca_augmented": changed(self.profile, train={"augment": True}),
            "lora": self.profile.model_copy(update={"method": MethodSettings(name="lora")}),
        }.items():
            progress(f"setting up {name}", 0, 0)
            with Meter() as meter:
                self.ours[name] = Contender(workload, reader, profile)
                self._first_step(name, self.ours[name].step, meter, self.model.backbone.net)
        with Meter() as meter:
            self._first_step("plain", plain.step, meter, plain.net)

    def run(self, rounds: int, refresh_ms: float, warn: Callable[[str], None]) -> dict[str, Any]:
        """A round spans one refresh. On a CPU that takes too long, so it is a step and its share of one."""
        interval, compiles = self.profile.method.refresh_every, self.profile.train.compile  # type: ignore[attr-defined]
        on_cpu = self.clock.placement.on_cpu
        warm_up = COMPILED_WARM_UP_ROUNDS if compiles else 0 if on_cpu else 1
        steps = 1 if on_cpu and warm_up + rounds < interval else interval
        refresh_share = refresh_ms / interval if steps < interval else 0.0
        if self.profile.train.cuda_graphs:
            self.model.record_graphs()
        if compiles:
            self._compile(warn)
        spans = Spans(self.clock)
        contenders = {name: self._round(name, steps, spans) for name in ("plain", *self.ours)}
        alternate(
            {name: self._round(name, steps, Spans(self.clock)) for name in contenders},
            warm_up,
            "warming up",
            self.progress,
        )
        times = alternate(contenders, rounds, "timing steps", self.progress)
        parts = self._parts(spans, rounds * steps, statistics.mean(times["picca"]), refresh_share)
        for name in ("picca", "picca_augmented"):
            times[name] = [ms + refresh_share for ms in times[name]]
        medians, peak = (
            {name: statistics.median(found) for name, found in times.items()},
            matmul_peak(self.clock),
        )
        return {
            "step_ratio": ratio(times["picca"], times["plain"]),
            "step_ratio_augmented": ratio(times["picca_augmented"], times["plain"]),
            "step_ratio_own_lora": ratio(times["picca"], times["lora"]),
            "step_ms": medians,
            "step_rounds_ms": times,
            "step_parts_ms": parts,
            "peak_memory_gb": {name: size / 1e9 for name, size in self.memory.items()},
            "matmul_peak_tflops": peak / 1e12,
            "matmul_peak_share": {
                name: self.flops[name] / (ms / 1000) / peak for name, ms in medians.items()
            },
            "cuda_graphs": self.model.recorder.enabled,
            "compiled": self.model.compiler is not None and not self.model.compiler.failed,
        }

    def _first_step(self, name: str, step: Callable[[], object], meter: Meter, net: nn.Module) -> None:
        meter.restart()
        step()
        self.flops[name] = meter.flops
        self.memory[name] = meter.peak + sum(
            tensor.nbytes for tensor in chain(net.parameters(), net.buffers())
        )

    def _compile(self, warn: Callable[[str], None]) -> None:
        """Both sides or neither."""
        self.progress("compiling", 0, 0)
        self.model.compile(warn)
        self.ours["lora"].step()
        if self.model.compiler and not self.model.compiler.failed:
            self.plain.compile(cuda_graphs=self.model.compiler.cuda_graphs)

    def _round(self, name: str, steps: int, spans: Spans) -> Callable[[], float]:
        def play() -> float:
            step = self.plain.step if name == "plain" else self.ours[name].step
            if name in self.ours:
                self.ours[name].get_ready(steps)
            with ExitStack() as stack:
                for part, (owner, method) in self._timed_parts().items() if name == "picca" else ():
                    stack.enter_context(spans.timing(part, owner, method))
                return self.clock.time(lambda: [step() for _ in range(steps)]) / steps

        return play

    def _timed_parts(self) -> dict[str, tuple[object, str]]:
        learner = self.ours["picca"].learner
        return {
            "image_forward": (self.model, "embed_images"),
            "text_forward": (self.model, "embed_texts"),
            "losses": (learner.method, "losses"),
            "backward": (learner.optimiser, "gradients"),
            "optimiser": (learner.optimiser, "update"),
        }

    def _parts(self, spans: Spans, steps: int, whole: float, refresh_share: float) -> dict[str, float]:
        parts = {name: spans.total(name) / steps for name in self._timed_parts()}
        # The towers are called from within the losses.
        parts["losses"] -= parts["image_forward"] + parts["text_forward"]
        parts["other"] = whole - sum(parts.values())
        parts["losses"] += refresh_share
        return parts
