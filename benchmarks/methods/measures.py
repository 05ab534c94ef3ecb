"""Figures of a finished run that its summary does not hold."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.trials import Figures
from picca_engine.api.restore import read_head
from picca_engine.api.task_ends import find_task_end
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.stream import load_entry, load_stream
from picca_engine.data.tasks import fill
from picca_engine.errors import ignore_progress
from picca_engine.evaluation.answers import classifier_of, percent
from picca_engine.evaluation.evaluate import evaluate
from picca_engine.jobs.prompts import merged_model


@torch.no_grad()
def among_learned(run: RunFolder) -> Figures:
    """Last, had only the classes with training images competed, as on the whole benchmark."""
    model, sets, cache = merged_model(run, None, ignore_progress)
    model = replace(model, head=read_head(find_task_end(run)))
    cache.hidden_states = model.reads_hidden_states
    embedded = list(evaluate(model, sets, cache).require_finite().embedded.values())
    classifier = classifier_of(model, embedded, joined=False, by_task=True)
    tasks = load_stream(run.profile().benchmark).tasks
    offsets = np.cumsum([0, *(len(task.classes) for task in tasks)])
    rows = np.concatenate(
        [start + np.unique(task.train.labels) for start, task in zip(offsets, tasks, strict=False)]
    )
    classifier = replace(
        classifier,
        labels=[classifier.labels[row] for row in rows],
        vectors=classifier.vectors[rows],
        base_vectors=None if classifier.base_vectors is None else classifier.base_vectors[rows],
    )
    scores = []
    for start, scored in zip(offsets, embedded, strict=False):
        answers = rows[classifier.predict(scored.images, scored.head_features).scores.argmax(dim=1).cpu()]
        scores.append(percent(answers == start + np.asarray(scored.set.split.labels)))
    return {"last_learned": round(fmean(scores), 3)}


@torch.no_grad()
def divergence(run: RunFolder) -> Figures:
    """The mean KL divergence of the merged model's answers from the base model's, on the first held-out set.

    A few hundred images show it far more finely than they show a change in accuracy.
    """
    if not (benchmark := run.profile().benchmark).holdout:
        return {}
    reader = merged_model(run, None, ignore_progress)[2].reader
    model = reader.model
    (task,) = load_entry(benchmark.holdout[0], benchmark, ignore_progress)
    prompts = model.prepare_texts([fill(task.templates[0], name) for name in task.classes])

    def answers() -> Tensor:
        images = reader.embed(task.test.images, "embedding", cached=True)
        return (model.logit_scale * images @ model.embed_texts(prompts).T).log_softmax(dim=1)

    with model.adapters.off():
        base = answers()
    mean = functional.kl_div(answers(), base, reduction="batchmean", log_target=True)
    return {"divergence": round(mean.item(), 5)}
