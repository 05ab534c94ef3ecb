"""Times training steps and evaluations against the plain loop, and gathers all figures."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from picca_engine.batches.feed import Batch, Feed
from picca_engine.batches.images import ImageReader
from picca_engine.data.tasks import Stream
from picca_engine.errors import Progress, ignore_progress
from picca_engine.evaluation.scorer import Scorer
from picca_engine.jobs.bench.clock import (
    Clock,
    MemoryMeter,
    Spans,
    alternate,
    flop_counter,
    matmul_peak,
    ratio,
)
from picca_engine.jobs.bench.geometry import time_geometry
from picca_engine.jobs.bench.settings import changed
from picca_engine.jobs.bench.workload import Plain, Workload
from picca_engine.methods.base import Context
from picca_engine.methods.registry import build_method
from picca_engine.models.factory import build_model
from picca_engine.settings.methods import MethodSettings, PiccaSettings
from picca_engine.settings.profile import Profile
from picca_engine.stored import FORMAT
from picca_engine.training.learner import Learner
from picca_engine.training.step import TaskTraining

CPU_ROUNDS, GPU_ROUNDS = 3, 7


def time_all(
    workload: Workload, rounds: int | None, progress: Progress, warn: Callable[[str], None]
) -> dict[str, Any]:
    profile, placement, settings = workload.profile, workload.placement, workload.profile.method
    assert isinstance(settings, PiccaSettings)
    rounds = rounds or (CPU_ROUNDS if placement.on_cpu else GPU_ROUNDS)
    model = build_model(profile, placement, progress)
    reader, plain = ImageReader(model, profile, ignore_progress), Plain(workload, model)
    clock = Clock(placement, has_workers=reader.workers > 0)
    geometry = time_geometry(profile, model.dim, clock, rounds, progress)
    evaluation = time_evaluation(workload, reader, plain, clock, rounds, progress)
    steps = StepTimer(workload, reader, plain, clock, progress).run(
        rounds, geometry["geometry_ms"]["refresh"], warn
    )
    return {
        "format": FORMAT,
        "model": profile.model.name,
        "device": placement.describe(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "clock": clock.name,
        "rounds": rounds,
        "batch_size": profile.train.batch_size,
        "classes": len(workload.task.classes),
        "anchors_per_step": settings.anchors_per_step,
        "test_images": len(workload.task.test),
        "refresh_every": settings.refresh_every,
        **steps,
        **geometry,
        **evaluation,
    }


def time_evaluation(
    workload: Workload, reader: ImageReader, plain: Plain, clock: Clock, rounds: int, progress: Progress
) -> dict[str, Any]:
    """Images and prompts are timed apart too, as the whole depends on how many there are of each."""
    scorer, spans = Scorer(Stream([workload.task]), reader, workload.profile, None), Spans(clock)

    def ours() -> float:
        return clock.time(lambda: scorer.score(scorer.embed({0}), {0}))

    def theirs() -> float:
        return clock.time(lambda: plain.evaluate(reader.chunk, reader.workers))

    progress("filling the cache", 0, 0)
    ours()
    if not clock.placement.on_cpu:
        theirs()
    with spans.timing("picca", scorer.banks[0], "embed_all"), spans.timing("plain", plain, "embed_classes"):
        times = alternate({"plain": theirs, "picca": ours}, rounds, "timing evaluations", progress)
    images = {name: sum(found) - spans.total(name) for name, found in times.items()}
    return {
        "evaluation_speedup": ratio(times["plain"], times["picca"]),
        "evaluation_speedup_images": images["plain"] / images["picca"],
        "evaluation_speedup_prompts": spans.total("plain") / spans.total("picca"),
        "evaluation_ms": {name: statistics.median(found) for name, found in times.items()},
    }


ENDLESS = 10**6
# Inductor compiles again once it has seen a second shape, and a CUDA graph is recorded for each.
COMPILED_WARM_UP_ROUNDS = 3


class Contender:
    """One of our methods in its second task, where every term is at work, stepping as in a run."""

    def __init__(self, workload: Workload, reader: ImageReader, profile: Profile) -> None:
        self.profile = profile
        learner = Learner(build_method(Context(profile, reader.model, reader)))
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
        self.training = TaskTraining(learner.method, lambda step: profile.train.learning_rate)
        self._batches = second.batches()
        self._ready: list[Batch] = []

    def get_ready(self, steps: int) -> None:
        """Augmented batches are decoded beforehand, like the baseline's: in a run, loaders do that."""
        if self.profile.train.augment:
            self._ready = [next(self._batches) for _ in range(steps)]

    def step(self) -> None:
        batch = self._ready.pop(0) if self._ready else next(self._batches)
        next(self.training.steps([batch], lambda *_: None))


class StepTimer:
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
            with MemoryMeter() as meter:
                self.ours[name] = Contender(workload, reader, profile)
                self._first_step(name, self.ours[name].step, meter, self.model.backbone.net)
        with MemoryMeter() as meter:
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

    def _first_step(self, name: str, step: Callable[[], object], meter: MemoryMeter, net: nn.Module) -> None:
        meter.restart()
        with flop_counter() as arithmetic:
            step()
        self.flops[name] = arithmetic.get_total_flops()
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
        training = self.ours["picca"].training
        return {
            "image_forward": (self.model, "embed_images"),
            "text_forward": (self.model, "embed_texts"),
            "losses": (training.method, "losses"),
            "backward": (training.optimiser, "gradients"),
            "optimiser": (training.optimiser, "update"),
        }

    def _parts(self, spans: Spans, steps: int, whole: float, refresh_share: float) -> dict[str, float]:
        parts = {name: spans.total(name) / steps for name in self._timed_parts()}
        # The towers are called from within the losses.
        parts["losses"] -= parts["image_forward"] + parts["text_forward"]
        parts["other"] = whole - sum(parts.values())
        parts["losses"] += refresh_share
        return parts
