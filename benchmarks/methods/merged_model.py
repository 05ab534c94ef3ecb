"""Two figures of a finished run's merged model that its summary does not hold."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.trials import Figures
from picca_engine.batches.images import ImageReader
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.perturb import UNSEEN_TEMPLATES
from picca_engine.data.stream import load_entry
from picca_engine.data.tasks import fill
from picca_engine.errors import ignore_progress
from picca_engine.evaluation.evaluate import evaluate
from picca_engine.jobs.prompts import merged_model, prompt_curves


@torch.no_grad()
def measure(run: RunFolder) -> Figures:
    """`unseen` is the tasks' mean accuracy under templates that training never saw."""
    model, sets, cache = merged_model(run, None, ignore_progress)
    curves = prompt_curves(evaluate(model, sets, cache), [0.0], len(UNSEEN_TEMPLATES), ignore_progress)
    figures = {"unseen": round(curves["unseen"][0], 3)}
    if sets.profile.benchmark.holdout:
        figures["divergence"] = round(divergence(run, cache.reader), 5)
    return figures


def divergence(run: RunFolder, reader: ImageReader) -> float:
    """The mean KL divergence from the base model's answers on the first held-out set.

    A few hundred images show it far more finely than they show a change in accuracy.
    """
    benchmark, model = run.profile().benchmark, reader.model
    (task,) = load_entry(benchmark.holdout[0], benchmark, ignore_progress)
    prompts = model.prepare_texts([fill(task.templates[0], name) for name in task.classes])

    def answers() -> Tensor:
        images = reader.embed(task.test.images, "embedding", cached=True)
        return (model.logit_scale * images @ model.embed_texts(prompts).T).log_softmax(dim=1)

    with model.adapters.off():
        base = answers()
    return functional.kl_div(answers(), base, reduction="batchmean", log_target=True).item()
