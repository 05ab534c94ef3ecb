"""`picca-tui study prompts`: scores finished runs under perturbed templates."""

import os
from pathlib import Path

import torch

from picca_engine.analysis.prompt_robustness import Curves, prompt_curves
from picca_engine.api.milestone import find_milestone
from picca_engine.api.restore import restore_encoder
from picca_engine.compute.placement import place
from picca_engine.contract.errors import ExitCode, PiccaError, Progress
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.stored import write_json
from picca_engine.data.stream import load_scored
from picca_engine.data.tasks import Stream
from picca_engine.evaluation.scorer import Scorer
from picca_engine.feeding.images import ImageReader
from picca_engine.jobs.progress import showing_progress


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

                scorer = _scorer(run, gpu, progress)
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


def _scorer(run: RunFolder, gpu: int | None, progress: Progress) -> Scorer:
    profile = run.profile()
    train = profile.train
    if gpu is not None and train.device in ("auto", "cuda") and torch.cuda.is_available():
        train = train.model_copy(update={"device": f"cuda:{gpu}"})
    model = restore_encoder(find_milestone(run), place(train), progress)
    tasks = [
        task for entry in profile.benchmark.tasks for task in load_scored(entry, profile.benchmark, progress)
    ]
    return Scorer(Stream(tasks), ImageReader(model, profile, progress), profile, None)
