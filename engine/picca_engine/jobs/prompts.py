"""`picca-tui study prompts`: finished runs' accuracy under perturbed templates, familiar and unseen."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from picca_engine.api.restore import restore_encoder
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
from picca_engine.evaluation.scorer import Scorer
from picca_engine.evaluation.scores import EmbeddedSet, TestSet
from picca_engine.jobs.progress import showing_progress
from picca_engine.stored import write_json

TEMPLATES = {"familiar": FAMILIAR_TEMPLATES, "unseen": UNSEEN_TEMPLATES}
Curves = dict[str, list[float]]
"""For each kind of template, the accuracy at each strength."""


def drawn_templates(kind: str, strength: float, draws: int) -> list[str]:
    """The same for every run, and perturbed from the same templates at every strength."""
    templates = TEMPLATES[kind]
    order = generator(0, "scored templates").permutation(len(templates))
    return [
        perturb_words(templates[order[draw % len(order)]], strength, generator(draw, f"scored {kind}"))
        for draw in range(draws)
    ]


def prompt_curves(
    scorer: Scorer, strengths: Sequence[float], draws: int, progress: Progress, *, untouched: bool
) -> Curves:
    """The mean over the tasks, under the run's protocol and without a head."""
    model, wanted = scorer.model, range(scorer.tasks)
    embedded = scorer.embed(wanted, untouched=untouched)
    drawn = {kind: [drawn_templates(kind, strength, draws) for strength in strengths] for kind in TEMPLATES}
    distinct = list(dict.fromkeys(one for points in drawn.values() for point in points for one in point))

    def in_template(found: EmbeddedSet, template: str) -> EmbeddedSet:
        reworded = TestSet(replace(found.set.task, templates=(template,)), found.set.split)
        return EmbeddedSet(
            reworded, found.images, reworded.pooled(TextBank(model, reworded.texts).embed_all())
        )

    accuracy: dict[str, float] = {}
    with model.adapters.off() if untouched else model.adapters.merged():
        for template in distinct:
            progress("scoring perturbed prompts", len(accuracy), len(distinct))
            row = scorer.score([in_template(found, template) for found in embedded], wanted)
            accuracy[template] = fmean(score for score in row.scores if score is not None)
    return {
        kind: [fmean(map(accuracy.__getitem__, point)) for point in points] for kind, points in drawn.items()
    }


def main(files: dict[str, str], strengths: list[float], draws: int, gpu: int | None = None) -> int:
    """`files` says where each run's scores go. They share their tasks. One's failure spares the rest."""
    # So that `gpu` counts as --devices does.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    untrained: dict[str, Curves] = {}
    code = ExitCode.DONE
    for number, (folder, file) in enumerate(files.items(), 1):
        run = RunFolder(Path(folder))
        try:
            with showing_progress() as show:

                def progress(what: str, done: int, total: int, number: int = number) -> None:
                    show(f"run {number}/{len(files)}: {what}", done, total)

                scorer = scorer_of(run, gpu, progress)
                weights = scorer.model.weights_hash
                if weights not in untrained:
                    untrained[weights] = prompt_curves(scorer, strengths, draws, progress, untouched=True)
                trained = prompt_curves(scorer, strengths, draws, progress, untouched=False)
            made_for = {"strengths": strengths, "draws": draws, "run_created": run.record().get("created")}
            Path(file).parent.mkdir(exist_ok=True)
            write_json(Path(file), made_for | {"trained": trained, "untrained": untrained[weights]})
        except (PiccaError, OSError) as error:
            code = PiccaError(f"{run.name} cannot be scored: {error}").report()
    return code


def scorer_of(run: RunFolder, gpu: int | None, progress: Progress) -> Scorer:
    profile = run.profile()
    train = profile.train
    if gpu is not None and train.device in ("auto", "cuda") and torch.cuda.is_available():
        train = train.model_copy(update={"device": f"cuda:{gpu}"})
    model = restore_encoder(find_task_end(run), choose_placement(train), progress)
    benchmark, records = profile.benchmark, read_task_records(run.path)
    tasks = [task for entry in benchmark.tasks for task in load_scored(entry, benchmark, progress, records)]
    return Scorer(Stream(tasks), ImageReader(model, profile, progress), profile, None)
