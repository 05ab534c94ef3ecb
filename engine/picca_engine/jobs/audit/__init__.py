"""`picca-tui audit`: measures two models on the same pairs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from picca_engine.contract.metrics import mean_of_all
from picca_engine.contract.requirements import parse_requirements
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.splits import draw
from picca_engine.data.stream import load_scored, rivals
from picca_engine.data.task_pixels import keep_pixels
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.data.tasks import Stream, Task
from picca_engine.errors import InputError, PiccaError, Progress
from picca_engine.jobs.audit.request import AuditRequest, Subject, model_name, pairs_named, subjects
from picca_engine.jobs.progress import showing_progress
from picca_engine.settings.profile import Profile
from picca_engine.stored import FORMAT

FEWEST_PAIRS = 4
FIGURES = (
    "image_angle",
    "text_angle",
    "spectral",
    "image_cka",
    "text_cka",
    "base_accuracy",
    "accuracy",
    "accuracy_change",
)


def main(
    tuned: str,
    base: str | None,
    after: str | None,
    logs: str,
    pairs: list[str],
    root: str | None,
    require: list[str],
    limit: int | None,
    directions: int,
    device: str,
) -> dict[str, Any]:
    """Returns the `audit` as --json prints it, its `verdicts`, and the `run` to keep them under `scope`."""
    base_subject, subject = subjects(tuned, base, after, Path(logs))
    request = AuditRequest(base_subject, subject, pairs_named(pairs, base_subject, subject, root))
    names = [name for source in request.pairs for name in source.entry.part_names()]
    keys = [*FIGURES, *(f"set.{name}.{key}" for name in names for key in FIGURES)]
    requirements = parse_requirements(require, keys)
    with showing_progress() as progress:
        measured = _measure(request, _read_sets(request, limit, progress), directions, device, progress)
    by_set = {entry["name"]: entry["figures"] for entry in measured["sets"]}
    means = {key: mean_of_all(figures[key] for figures in by_set.values()) for key in FIGURES}
    each = {f"set.{name}.{key}": figures[key] for name, figures in by_set.items() for key in FIGURES}
    verdicts = [requirement.judge(means | each) for requirement in requirements]
    audit = {
        "format": FORMAT,
        "model": model_name(base_subject or subject),
        "base": base_subject.label if base_subject else "its base model",
        "tuned": subject.label,
        "figures": means,
        **measured,
        "requirements": [each.model_dump(include={"requirement", "value", "holds"}) for each in verdicts],
    }
    stored = [verdict.model_dump() for verdict in verdicts]
    return {"audit": audit, "verdicts": stored, "run": subject.run, "scope": request.scope}


def _read_sets(request: AuditRequest, limit: int | None, progress: Progress) -> list[Task]:
    sets, problems = [], []
    for pairs in request.pairs:
        records = read_task_records(Path(pairs.run)) if pairs.run else None
        try:
            parts = load_scored(pairs.entry, pairs.benchmark, progress, records)
            sets += [_sampled(task, limit) for task in parts]
        except InputError as error:
            problems += [f"--pairs {problem}" for problem in error.problems]
    for task in sets:
        texts = len(set(task.test.labels or (captions[0] for captions in task.test.captions)))
        if len(task.test) < FEWEST_PAIRS or texts < 2:
            problems.append(
                f"--pairs {task.name}: it has {len(task.test)} images with {texts} distinct texts; "
                f"a correlation needs at least {FEWEST_PAIRS} and 2, and a few hundred images to mean much"
            )
    if problems:
        raise InputError(*problems)
    return sets


def _sampled(task: Task, limit: int | None) -> Task:
    rows = sorted(range(len(task.test)), key=lambda row: draw("audit", str(row)))[:limit]
    return replace(task, test=task.test.take(sorted(rows)))


def _stream_of(request: AuditRequest, sets: list[Task], progress: Progress) -> tuple[Stream, Profile]:
    """Arranges the sets as the run would: its tasks in its label space or gallery, the others held out."""
    if not (folder := request.tuned.run or (request.base and request.base.run)):
        alone = request.pairs[0].benchmark.model_copy(update={"protocol": "mtil"})
        return Stream([], sets), Profile(benchmark=alone)
    profile, task_records = RunFolder(Path(folder)).profile(), read_task_records(Path(folder))
    benchmark, names = profile.benchmark, profile.benchmark.task_names()
    learned = {
        task.name: task
        for task in sets
        if task.name in names and task_records[task.name].same_classes(TaskRecord.of(task))
    }
    others = [task for task in sets if task.name not in learned]
    if not learned and not benchmark.rules.grows:
        names = []
    elif learned and profile.gallery == "pooled":
        # Where --root says that the run's data lies now.
        root = next(
            each.benchmark.root for each in request.pairs if learned.keys() & set(each.entry.part_names())
        )
        for entry in (entry for entry in benchmark.tasks if not learned.keys() >= set(entry.part_names())):
            parts = load_scored(entry, benchmark.model_copy(update={"root": root}), progress, task_records)
            learned = {task.name: task for task in parts} | learned
    tasks = [learned.get(name) or task_records[name].without_images() for name in names]
    return Stream(tasks, others, rivals(benchmark) if tasks else []), profile


def _measure(
    request: AuditRequest, sets: list[Task], directions: int, device: str, progress: Progress
) -> dict[str, Any]:
    stream, profile = _stream_of(request, sets, progress)
    progress("loading torch", 0, 0)
    from picca_engine.api.restore import in_full_precision
    from picca_engine.batches.images import ImageReader
    from picca_engine.evaluation.evaluate import FeatureCache, compare, evaluate
    from picca_engine.evaluation.sets import TestSets
    from picca_engine.jobs.audit.models import measure_set, open_subject, open_weights

    placement, base, tuned = in_full_precision(device), request.base, request.tuned
    with _about(base or tuned):
        base_model = open_subject(base or tuned, placement, progress)
    with _about(tuned):
        if base is None:
            tuned_model, base_model = base_model, base_model.untrained
        elif tuned.file:
            tuned_model = open_weights(tuned.file, base, base_model.served.encoder, progress)
        else:
            tuned_model = open_subject(tuned, placement, progress)
        if tuned_model.served.encoder.dim != base_model.served.encoder.dim:
            raise InputError(
                f"its embeddings have {tuned_model.served.encoder.dim} dimensions, and the base's "
                f"{base_model.served.encoder.dim}; give --base the model that it was fine-tuned from"
            )
    if not stream.tasks and (
        export := next((model for model in (tuned_model, base_model) if model.joined), None)
    ):
        # An export has no run, but brings the labels that it serves.
        stream = Stream([task.without_images() for task in export.tasks], stream.holdout)
        benchmark = profile.benchmark.model_copy(update={"protocol": "incremental"})
        profile = profile.model_copy(update={"benchmark": benchmark})
    # Deep images get the range that a run recorded for them.
    models = (base_model, tuned_model)
    rules = {entry.name: entry.pixel_rule for model in models for entry in (*model.other_sets, *model.tasks)}
    for task in (*stream.tasks, *stream.holdout):
        if task.name in rules:
            keep_pixels(task, rules[task.name])
    # Pairs from elsewhere may be named like one of the model's tasks.
    taken = {task.name for task in (*stream.tasks, *stream.rivals)}
    renamed = {task.name: f"{task.name} (held out)" for task in stream.holdout if task.name in taken}
    holdout = [replace(task, name=renamed.get(task.name, task.name)) for task in stream.holdout]
    test_sets = TestSets.of(replace(stream, holdout=holdout), profile)
    names = [renamed.get(task.name, task.name) for task in sets]
    reader = ImageReader(tuned_model.served.encoder, profile, progress)
    cache = FeatureCache(reader, hidden_states=any(model.served.reads_hidden_states for model in models))
    evaluations = []
    for subject, model in zip((base, tuned), models, strict=True):
        # A model from elsewhere has no labels of its own, so it meets all of the stream's.
        served = replace(model.served, tasks=model.served.tasks or stream.tasks) if subject else model.served
        with _about(subject or tuned):
            evaluations.append(evaluate(served, test_sets, cache, names).require_finite())
    pairs = compare(*evaluations)
    scores = {name: [evaluation.score(name) for evaluation in evaluations] for name in names}
    return {
        "device": placement.describe(),
        "sets": [
            measure_set(task, pairs[name], scores[name], directions)
            for task, name in zip(sets, names, strict=True)
        ],
        "skipped_images": {task.name: len(task.skipped) for task in sets if task.skipped},
    }


@contextmanager
def _about(subject: Subject) -> Iterator[None]:
    """Says which of the two models a problem is with."""
    try:
        yield
    except PiccaError as error:
        named = (text if subject.label in text else f"{subject.label}: {text}" for text in error.problems)
        raise type(error)(*named) from None
