"""Times training steps and evaluations against the plain loop, and gathers all figures."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from picca_engine.batches.feed import Feed
from picca_engine.batches.images import ImageReader
from picca_engine.batches.texts import Phrases, TextBank
from picca_engine.data.tasks import Stream
from picca_engine.errors import Progress, ignore_progress
from picca_engine.evaluation.evaluate import FeatureCache, evaluate
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.sets import TestSets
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
from picca_engine.jobs.bench.workload import EVALUATIONS, Plain, Workload
from picca_engine.methods.base import Context
from picca_engine.methods.picca.method import Picca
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
    profile, placement = workload.profile, workload.placement
    settings = profile.method
    assert isinstance(settings, PiccaSettings)
    rounds = rounds or (CPU_ROUNDS if placement.on_cpu else GPU_ROUNDS)
    model = build_model(profile, placement, progress)
    model.warn = warn
    reader = ImageReader(model, profile, ignore_progress)
    plain = Plain(workload, model)
    clock = Clock(placement, has_workers=reader.workers > 0)
    geometry = time_geometry(profile, model.dim, clock, rounds, progress)
    evaluation = time_evaluation(workload, reader, plain, clock, rounds, progress)
    # Without the paper's terms, a step has nothing to refresh.
    refreshes = bool(settings.lambda1 or settings.lambda2 or settings.holds_prompts_to_certificate)
    refresh_ms = geometry["geometry_ms"]["refresh"] * refreshes
    steps = StepTimer(workload, reader, plain, clock, progress).run(rounds, refresh_ms)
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
        "steps_per_cached_image": workload.epochs,
        "steps_per_cached_text": workload.task_steps,
        "evaluations_per_cache": EVALUATIONS,
        **steps,
        **geometry,
        **evaluation,
    }


def time_evaluation(
    workload: Workload, reader: ImageReader, plain: Plain, clock: Clock, rounds: int, progress: Progress
) -> dict[str, Any]:
    """Times evaluations from the files. Each of `picca`'s rounds bears its share of filling the caches.

    Images and prompts are timed apart too, as the whole depends on how many there are of each.
    """
    sets, cache = TestSets.of(Stream([workload.task]), workload.profile), FeatureCache(reader)
    model = ServedModel(reader.model, reader.model.adapters.state_dict())
    bank = cache.bank(reader.model, sets.tasks[0])
    spans = Spans(clock)

    def time_picca() -> float:
        return clock.time(lambda: evaluate(model, sets, cache).scores)

    def time_plain() -> float:
        return clock.time(lambda: plain.evaluate(reader.chunk, reader.workers))

    def charged(first: float, repeated: float) -> float:
        return (first + (EVALUATIONS - 1) * repeated) / EVALUATIONS

    if not clock.placement.on_cpu:
        time_plain()
        reader.embed(workload.task.test.images, "warming up", cached=False)
        TextBank(reader.model, bank.texts).embed_all()
    progress("filling the cache", 0, 0)
    with spans.timing("first", bank, "embed_all"):
        first = time_picca()
    with spans.timing("picca", bank, "embed_all"), spans.timing("plain", plain, "embed_classes"):
        times = alternate({"plain": time_plain, "picca": time_picca}, rounds, "timing evaluations", progress)
    repeated = statistics.median(times["picca"])
    times["picca"] = [charged(first, ms) for ms in times["picca"]]
    prompts = {name: spans.total(name) / rounds for name in times}
    prompts["picca"] = charged(spans.total("first"), prompts["picca"])
    images = {name: statistics.mean(times[name]) - prompts[name] for name in times}
    return {
        "evaluation_speedup": ratio(times["plain"], times["picca"]),
        "evaluation_speedup_images": images["plain"] / images["picca"],
        "evaluation_speedup_prompts": prompts["plain"] / prompts["picca"],
        "evaluation_ms": {name: statistics.median(ms) for name, ms in times.items()}
        | {"first": first, "repeated": repeated},
    }


ENDLESS = 10**6


class Contender:
    """One of our methods in its second task, where every term is at work, stepping as in a run."""

    def __init__(self, workload: Workload, reader: ImageReader, profile: Profile, pixels: Tensor) -> None:
        self.workload = workload
        self.model = reader.model
        self.pixels = pixels
        learner = Learner(build_method(Context(profile, reader.model, reader)))
        # Under the same names feature distillation on earlier prompts would be idle.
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
        # In a run loaders decode and crop, beside the steps. All that the model does is in the step.
        second.with_images = not second.augments
        self._feed = second
        self._batches = second.batches()

    def step(self) -> None:
        batch = next(self._batches)
        if self._feed.augments:
            batch = replace(batch, images=self.model.prepare_images(self.pixels))
        next(self.training.steps([batch], lambda *_: None))

    def cached_share(self, measure: Callable[[Callable[[], object]], float]) -> float:
        """Returns one step's share of the passes that a task makes once, for its steps to reuse."""
        images = 0.0 if self._feed.augments else measure(self._cache_images)
        return images / self.workload.epochs + measure(self._cache_texts) / self.workload.task_steps

    @torch.no_grad()
    def _cache_images(self) -> None:
        features = self.model.prepare_images(self.pixels)
        if isinstance(self.training.method, Picca):
            with self.model.adapters.off():
                self.model.embed_images(features)

    @torch.no_grad()
    def _cache_texts(self) -> None:
        model, method, phrases = self.model, self.training.method, self._feed.phrases
        if not isinstance(method, Picca):
            TextBank(model, phrases.bank.texts).warm_up()
            return
        settings = method.settings
        TextBank(model, phrases.bank.texts).warm_up(base=settings.holds_prompts_to_certificate)
        TextBank(model, method.anchors.texts).warm_up(base=True)
        if len(method.names):
            TextBank(model, method.names.texts).embed_all()
        if method.rewordings is not None:
            TextBank(model, method.rewordings.bank.texts).warm_up()
        if settings.holds_prompts_to_certificate:
            TextBank(model, method.perturbed_anchors.bank.texts).warm_up(base=True)
            for pool in (phrases, method.perturbed_anchors):
                fresh = Phrases(model, pool.phrases, pool.template)
                fresh.perturbed(np.arange(1), settings.perturbation_strength, self._feed.rng("warm-up"))


def _flops_of(work: Callable[[], object]) -> float:
    with flop_counter() as arithmetic:
        work()
    return float(arithmetic.get_total_flops())


class StepTimer:
    def __init__(
        self, workload: Workload, reader: ImageReader, plain: Plain, clock: Clock, progress: Progress
    ) -> None:
        self.profile = workload.profile
        self.model = reader.model
        self.plain = plain
        self.clock, self.progress = clock, progress
        self.contenders: dict[str, Contender] = {}
        self.flops: dict[str, float] = {}
        self.memory: dict[str, int] = {}
        for name, profile in {
            "picca": self.profile,
            "picca_augmented": changed(self.profile, train={"augment": True}),
            "lora": self.profile.model_copy(update={"method": MethodSettings(name="lora")}),
        }.items():
            progress(f"setting up {name}", 0, 0)
            with MemoryMeter() as meter:
                self.contenders[name] = Contender(workload, reader, profile, plain.pixels)
                self._first_step(name, self.contenders[name].step, meter, self.model.backbone.net)
            self.flops[name] += self.contenders[name].cached_share(_flops_of)
        with MemoryMeter() as meter:
            self._first_step("plain", plain.step, meter, plain.net)

    def run(self, rounds: int, refresh_ms: float) -> dict[str, Any]:
        """Times the steps. A round spans one refresh, or on a CPU a step and its share of one."""
        interval = dict(self.profile.method)["refresh_every"]
        on_cpu = self.clock.placement.on_cpu
        warm_up = 0 if on_cpu else 1
        steps = 1 if on_cpu and warm_up + rounds < interval else interval
        refresh_share = refresh_ms / interval if steps < interval else 0.0
        if self.profile.train.cuda_graphs:
            self.model.record_graphs()
        spans = Spans(self.clock)
        contenders = {name: self._round(name, steps, spans) for name in ("plain", *self.contenders)}
        alternate(
            {name: self._round(name, steps, Spans(self.clock)) for name in contenders},
            warm_up,
            "warming up",
            self.progress,
        )
        times = alternate(contenders, rounds, "timing steps", self.progress)
        parts = self._parts(spans, rounds * steps, statistics.mean(times["picca"]), refresh_share)
        cached = alternate(
            {name: partial(side.cached_share, self.clock.time) for name, side in self.contenders.items()},
            rounds,
            "timing the cached passes",
            self.progress,
        )
        parts["cached"] = statistics.mean(cached["picca"])
        for name, shares in cached.items():
            times[name] = [ms + share for ms, share in zip(times[name], shares, strict=True)]
        for name in ("picca", "picca_augmented"):
            times[name] = [ms + refresh_share for ms in times[name]]
        medians = {name: statistics.median(ms) for name, ms in times.items()}
        peak = matmul_peak(self.clock)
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
        }

    def _first_step(self, name: str, step: Callable[[], object], meter: MemoryMeter, net: nn.Module) -> None:
        meter.restart()
        self.flops[name] = _flops_of(step)
        self.memory[name] = meter.peak + sum(
            tensor.nbytes for tensor in chain(net.parameters(), net.buffers())
        )

    def _round(self, name: str, steps: int, spans: Spans) -> Callable[[], float]:
        def play() -> float:
            step = self.plain.step if name == "plain" else self.contenders[name].step
            with ExitStack() as stack:
                for part, (owner, method) in self._timed_parts().items() if name == "picca" else ():
                    stack.enter_context(spans.timing(part, owner, method))
                return self.clock.time(lambda: [step() for _ in range(steps)]) / steps

        return play

    def _timed_parts(self) -> dict[str, tuple[object, str]]:
        training = self.contenders["picca"].training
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
