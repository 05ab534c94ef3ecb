"""Runs the three races on one workload, and gathers their figures."""

from collections.abc import Callable
from typing import Any

import torch

from picca_engine.bench.clock import Clock
from picca_engine.bench.evaluation import race_evaluation
from picca_engine.bench.geometry import race_geometry
from picca_engine.bench.plain import Plain
from picca_engine.bench.steps import StepRace
from picca_engine.bench.workload import Workload
from picca_engine.contract.errors import Progress, ignore_progress
from picca_engine.contract.method_settings import PiccaSettings
from picca_engine.contract.stored import FORMAT
from picca_engine.feeding.images import ImageReader
from picca_engine.models.factory import build_model

CPU_ROUNDS, GPU_ROUNDS = 3, 7


def run_races(
    workload: Workload, rounds: int | None, progress: Progress, warn: Callable[[str], None]
) -> dict[str, Any]:
    profile, placement, settings = workload.profile, workload.placement, workload.profile.method
    assert isinstance(settings, PiccaSettings)
    rounds = rounds or (CPU_ROUNDS if placement.on_cpu else GPU_ROUNDS)
    model = build_model(profile, placement, progress)
    reader, plain = ImageReader(model, profile, ignore_progress), Plain(workload, model)
    clock = Clock(placement, has_workers=reader.workers > 0)
    geometry = race_geometry(profile, model.dim, clock, rounds, progress)
    evaluation = race_evaluation(workload, reader, plain, clock, rounds, progress)
    steps = StepRace(workload, reader, plain, clock, progress).run(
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
