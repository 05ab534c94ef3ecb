"""`picca-tui study prompts`: finished runs' accuracy under perturbed templates, familiar and unseen."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from picca_engine.api.restore import served_at
from picca_engine.api.task_ends import find_task_end
from picca_engine.batches.images import ImageReader
from picca_engine.batches.texts import TextBank
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.perturb import FAMILIAR_TEMPLATES, UNSEEN_TEMPLATES, perturb_words
from picca_engine.data.stream import load_scored
from picca_engine.data.task_records import read_task_records
from picca_engine.data.tasks import Stream
from picca_engine.devices.choosing import choose_placement
from picca_engine.devices.placement import generator
from picca_engine.errors import ExitCode, PiccaError, Progress
from picca_engine.evaluation.evaluate import Evaluation, FeatureCache, evaluate
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.sets import EmbeddedSet, TestSet, TestSets
from picca_engine.jobs.progress import showing_progress
from picca_engine.stored import write_json

TEMPLATES = {"familiar": FAMILIAR_TEMPLATES, "unseen": UNSEEN_TEMPLATES}
Curves = dict[str, list[float]]
"""For each kind of template, the accuracy at each strength."""


def drawn_templates(kind: str, strength: float, draws: int) -> list[str]:
    """Draws the same templates for every run and strength, and perturbs them."""
    templates = TEMPLATES[kind]
    order = generator(0, "scored templates").permutation(len(templates))
    return [
        perturb_words(templates[order[draw % len(order)]], strength, generator(draw, f"scored {kind}"))
        for draw in range(draws)
    ]


def prompt_curves(
    evaluation: Evaluation, strengths: Sequence[float], draws: int, progress: Progress
) -> Curves:
    """Scores an evaluation's images under each drawn template, as the mean over the tasks."""
    drawn = {kind: [drawn_templates(kind, strength, draws) for strength in strengths] for kind in TEMPLATES}
    distinct = list(dict.fromkeys(each for points in drawn.values() for point in points for each in point))
    accuracy: dict[str, float] = {}
    with evaluation.model.loaded() as encoder:
        for template in distinct:
            progress("scoring perturbed prompts", len(accuracy), len(distinct))
            reworded = {}
            for name, embedded in evaluation.embedded.items():
                test_set = TestSet(replace(embedded.set.task, templates=(template,)), embedded.set.split)
                texts = test_set.pooled(TextBank(encoder, test_set.texts).embed_all())
                reworded[name] = EmbeddedSet(test_set, embedded.images, texts)
            scored = replace(evaluation, embedded=reworded)
            accuracy[template] = fmean(score for score in map(scored.score, reworded) if score is not None)
    return {
        kind: [fmean(map(accuracy.__getitem__, point)) for point in points] for kind, points in drawn.items()
    }


def main(files: dict[str, str], strengths: list[float], draws: int, gpu: int | None = None) -> int:
    """Scores runs that share their tasks into `files`. One run's failure spares the rest."""
    # So that `gpu` counts as --devices does.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    of_base: dict[str, Curves] = {}
    code = ExitCode.DONE
    for number, (folder, file) in enumerate(files.items(), 1):
        run = RunFolder(Path(folder))
        try:
            with showing_progress() as show:

                def progress(what: str, done: int, total: int, number: int = number) -> None:
                    show(f"run {number}/{len(files)}: {what}", done, total)

                model, sets, cache = merged_model(run, gpu, progress)
                curves = partial(prompt_curves, strengths=strengths, draws=draws, progress=progress)
                if (weights := model.encoder.weights_hash) not in of_base:
                    of_base[weights] = curves(evaluate(replace(model.base, tasks=model.tasks), sets, cache))
                trained = curves(evaluate(model, sets, cache).require_finite())
            made_for = {"strengths": strengths, "draws": draws, "run_created": run.record().get("created")}
            Path(file).parent.mkdir(exist_ok=True)
            write_json(Path(file), made_for | {"trained": trained, "untrained": of_base[weights]})
        except (PiccaError, OSError) as error:
            code = PiccaError(f"{run.name} cannot be scored: {error}").report()
    return code


def merged_model(
    run: RunFolder, gpu: int | None, progress: Progress
) -> tuple[ServedModel, TestSets, FeatureCache]:
    """Returns what `evaluate` takes to score a finished run's tasks without its head."""
    profile = run.profile()
    train = profile.train
    if gpu is not None and train.device in ("auto", "cuda") and torch.cuda.is_available():
        train = train.model_copy(update={"device": f"cuda:{gpu}"})
    model = replace(served_at(find_task_end(run), choose_placement(train), progress), head=None)
    benchmark, records = profile.benchmark, read_task_records(run.path)
    tasks = [task for entry in benchmark.tasks for task in load_scored(entry, benchmark, progress, records)]
    return (
        model,
        TestSets.of(Stream(tasks), profile),
        FeatureCache(ImageReader(model.encoder, profile, progress)),
    )
