"""Trains many short runs on CLIP in one process, and keeps each one's figures as it comes.

A run lies under logs/ as `picca-tui study` would have made it, so that command takes it up.
"""

import copy
import gc
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import xxhash
from torch.nn.utils.rnn import pad_sequence

from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.run_folder import RunFolder
from picca_engine.models import factory
from picca_engine.models.encoder import DualEncoder, Texts
from picca_engine.process.engine import run_engine
from picca_engine.settings.profile import ModelSettings
from picca_engine.training.step import TaskTraining
from picca_tui.studies.planning import plan_arms
from picca_tui.studies.study import Variant

LOGS = Path("logs")
SEEDS = (0, 1, 2)
METRICS = ("transfer", "average", "last", "last_t2i_r1", "forgetting", "holdout", "holdout_change")
METRICS += tuple(f"{name}_without_head" for name in ("transfer", "average", "last", "forgetting"))
IMAGES_AT_ONCE, TEXTS_AT_ONCE, MOST_TEXTS = 4, 32, 60_000
Overrides = tuple[str, ...]
Figures = dict[str, Any]


class Stored:
    """Figures by key, in a file of JSON lines. A key's last line counts."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def get(self, *key: Any) -> Figures | None:
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        by_key = {json.dumps(line["key"]): line["figures"] for line in map(json.loads, lines)}
        return by_key.get(json.dumps(key))

    def put(self, figures: Figures, *key: Any) -> None:
        with self.file.open("a") as file:
            file.write(json.dumps({"key": key, "figures": figures}) + "\n")


def trial(
    stored: Stored,
    profile: Path,
    overrides: Sequence[str],
    seed: int,
    *paths: str,
    name: str = "",
    measure: Callable[[RunFolder], Figures] = lambda _: {},
) -> Figures:
    """Returns a run's figures, trained unless stored. `paths` name local folders; `measure` adds some."""
    if (figures := stored.get(name or profile.stem, seed, overrides)) is None:
        given = [*overrides, *paths]
        (arm,) = plan_arms(plan_run(profile, given), given, [Variant("trial")], [seed], LOGS)
        with _timing_steps() as seconds:
            run = train(arm.plans[0])
        figures = figures_of(run) | measure(run)
        if seconds:
            figures |= {"step_ms": round(1000 * float(np.mean(seconds)), 1), "steps": len(seconds)}
        stored.put(figures, name or profile.stem, seed, overrides)
    return figures


@contextmanager
def _timing_steps() -> Iterator[list[float]]:
    """Times each step in processor time, which other work on the machine hardly changes."""
    seconds, steps = [], TaskTraining.steps

    def timed(*arguments: Any) -> Iterator[None]:
        began = time.process_time()
        for _ in steps(*arguments):
            seconds.append(time.process_time() - began)
            yield
            began = time.process_time()

    with patch.object(TaskTraining, "steps", timed):
        yield seconds


def train(plan: PlannedRun) -> RunFolder:
    run, began = RunFolder(LOGS / plan.label), time.process_time()
    run = run if run.is_run() else plan.create(LOGS)
    if run.state().status == "finished":
        return run
    with run.liveness.held():
        if run_engine(run):
            raise SystemExit(f"{run.path}: {run.summary()['message']}")
    # A run's model is held by cycles.
    gc.collect()
    scores = {name: round(score, 1) for name, score in run.summary()["scored"].items() if score is not None}
    print(f"{run.name} {' '.join(plan.overrides)} {scores} {time.process_time() - began:.0f} s", flush=True)
    return run


def figures_of(run: RunFolder) -> Figures:
    summary = run.summary()
    return {
        **{name: round(value, 3) for name in METRICS if (value := summary["metrics"].get(name)) is not None},
        **{name: summary[name] for name in ("zero_shot", "matrix", "drift", "skipped_steps")},
        "without_head": summary["further"].get("without_head", {}).get("matrix"),
        **{name: summary[name] for name in ("tasks", "holdout_without_head")},
        "code": run.record()["code"],
    }


def sharing_frozen_work(*, images: bool = True) -> ExitStack:
    """Lets runs share the loaded model, and the frozen blocks' output for texts and for `images`.

    The last bits of a feature may differ from those that it has in another batch.
    """
    stack = ExitStack()
    stack.enter_context(patch.object(factory, "load_backbone", _loading_once(factory.load_backbone)))
    if images:
        once = _images_once(DualEncoder.prepare_images)
        stack.enter_context(patch.object(DualEncoder, "prepare_images", once))
    stack.enter_context(patch.object(DualEncoder, "prepare_texts", _texts_once(DualEncoder.prepare_texts)))
    return stack


def _loading_once(load: Callable[..., Any]) -> Callable[..., Any]:
    backbones, generators = {}, {}

    def loading(settings: ModelSettings, *arguments: Any) -> Any:
        # Loading draws from the generator that then starts the adapters.
        key = settings.name, torch.initial_seed()
        if key not in generators or settings.name not in backbones:
            backbones.clear()
            backbones[settings.name] = load(settings, *arguments)
            generators[key] = torch.get_rng_state()
        torch.set_rng_state(generators[key])
        return copy.deepcopy(backbones[settings.name])

    return loading


def _images_once(prepare: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    by_model: dict[tuple[str, ...], dict[int, torch.Tensor]] = defaultdict(dict)

    def preparing(model: DualEncoder, pixels: torch.Tensor) -> torch.Tensor:
        known = by_model[*model.features_key]
        keys = [xxhash.xxh3_128_intdigest(image.numpy().tobytes()) for image in pixels]
        if new := {key: image for key, image in zip(keys, pixels, strict=True) if key not in known}:
            parts = [prepare(model, part) for part in torch.stack(list(new.values())).split(IMAGES_AT_ONCE)]
            known.update(zip(new, torch.cat(parts), strict=True))
        return torch.stack([known[key] for key in keys])

    return preparing


def _texts_once(prepare: Callable[..., Texts]) -> Callable[..., Texts]:
    by_model: dict[tuple[str, ...], dict[str, torch.Tensor]] = defaultdict(dict)

    def preparing(model: DualEncoder, texts: Sequence[str]) -> Texts:
        known = by_model[model.weights_hash, *model.features_key]
        if len(known) > MOST_TEXTS:
            known.clear()
        new = sorted(set(texts) - known.keys(), key=lambda text: (len(text), text))
        for start in range(0, len(new), TEXTS_AT_ONCE):
            made = prepare(model, part := new[start : start + TEXTS_AT_ONCE])
            rows = (row[:length].clone() for row, length in zip(made.features, made.lengths, strict=True))
            known.update(zip(part, rows, strict=True))
        rows = [known[text] for text in texts]
        return Texts(pad_sequence(rows, batch_first=True), np.array([len(row) for row in rows]))

    return preparing
