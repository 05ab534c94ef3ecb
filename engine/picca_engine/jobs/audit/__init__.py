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
    """The `audit` as --json prints it, its `verdicts`, and the `run` that is to keep those under `scope`."""
    theirs, ours = subjects(tuned, base, after, Path(logs))
    request = AuditRequest(theirs, ours, pairs_named(pairs, theirs, ours, root))
    names = [name for one in request.pairs for name in one.entry.part_names()]
    keys = [*FIGURES, *(f"set.{name}.{key}" for name in names for key in FIGURES)]
    requirements = parse_requirements(require, keys)
    with showing_progress() as progress:
        found = _measure(request, _read_sets(request, limit, progress), directions, device, progress)
    means = {key: mean_of_all(one["figures"][key] for one in found["sets"]) for key in FIGURES}
    each = {f"set.{one['name']}.{key}": one["figures"][key] for one in found["sets"] for key in FIGURES}
    verdicts = [requirement.judge(means | each) for requirement in requirements]
    audit = {
        "format": FORMAT,
        "model": model_name(theirs or ours),
        "base": theirs.label if theirs else "its untrained model",
        "tuned": ours.label,
        "figures": means,
        **found,
        "requirements": [one.model_dump(include={"requirement", "value", "holds"}) for one in verdicts],
    }
    return {
        "audit": audit,
        "verdicts": [one.model_dump() for one in verdicts],
        "run": ours.run,
        "scope": request.scope,
    }


def _read_sets(request: AuditRequest, limit: int | None, progress: Progress) -> list[Task]:
    sets, problems = [], []
    for pairs in request.pairs:
        records = read_task_records(Path(pairs.run)) if pairs.run else None
        try:
            found = load_scored(pairs.entry, pairs.benchmark, progress, records)
            sets += [_sampled(task, limit) for task in found]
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
    """As the run would score them: its tasks in its label space or gallery, and the others as held out."""
    if not (folder := request.tuned.run or (request.base and request.base.run)):
        alone = request.pairs[0].benchmark.model_copy(update={"protocol": "mtil"})
        return Stream([], sets), Profile(benchmark=alone)
    profile, task_records = RunFolder(Path(folder)).profile(), read_task_records(Path(folder))
    benchmark, names = profile.benchmark, profile.benchmark.task_names()
    own = {
        one.name: one
        for one in sets
        if one.name in names and task_records[one.name].same_classes(TaskRecord.of(one))
    }
    others = [one for one in sets if one.name not in own]
    if not own and not benchmark.rules.grows:
        names = []
    elif own and profile.gallery == "pooled":
        # Where --root says that the run's data lies now.
        root = next(one.benchmark.root for one in request.pairs if own.keys() & set(one.entry.part_names()))
        for entry in (entry for entry in benchmark.tasks if not own.keys() >= set(entry.part_names())):
            found = load_scored(entry, benchmark.model_copy(update={"root": root}), progress, task_records)
            own = {task.name: task for task in found} | own
    tasks = [own.get(name) or task_records[name].without_images() for name in names]
    return Stream(tasks, others, rivals(benchmark) if tasks else []), profile


def _measure(
    request: AuditRequest, sets: list[Task], directions: int, device: str, progress: Progress
) -> dict[str, Any]:
    stream, profile = _stream_of(request, sets, progress)
    progress("loading torch", 0, 0)
    from picca_engine.api.restore import in_full_precision
    from picca_engine.jobs.audit.models import compare_views, open_subject, open_weights, view_sets

    placement, base, tuned = in_full_precision(device), request.base, request.tuned
    with _about(base or tuned):
        base_model = open_subject(base or tuned, placement, progress)
    with _about(tuned):
        if base is None:
            tuned_model, base_model = base_model, base_model.untrained
        elif tuned.file:
            tuned_model = open_weights(tuned.file, base, base_model.encoder, progress)
        else:
            tuned_model = open_subject(tuned, placement, progress)
        if tuned_model.encoder.dim != base_model.encoder.dim:
            raise InputError(
                f"its embeddings have {tuned_model.encoder.dim} dimensions, and the base's "
                f"{base_model.encoder.dim}; give --base the model that it was fine-tuned from"
            )
    if not stream.tasks and (served := next((one for one in (tuned_model, base_model) if one.joined), None)):
        # An export has no run, but brings the labels that it serves.
        stream = Stream([task.without_images() for task in served.tasks], stream.holdout)
        benchmark = profile.benchmark.model_copy(update={"protocol": "incremental"})
        profile = profile.model_copy(update={"benchmark": benchmark})
    # Deep images get the range that a run recorded for them.
    models = (base_model, tuned_model)
    rules = {one.name: one.pixel_rule for model in models for one in (*model.other_sets, *model.tasks)}
    for task in (*stream.tasks, *stream.holdout):
        if task.name in rules:
            keep_pixels(task, rules[task.name])
    names = [task.name for task in sets]
    with _about(base or tuned):
        before = view_sets(base_model, stream, names, profile, progress)
    with _about(tuned):
        after = view_sets(tuned_model, stream, names, profile, progress)
    views = zip(sets, before.values(), after.values(), strict=True)
    return {
        "device": placement.describe(),
        "sets": [compare_views(*each, directions) for each in views],
        "skipped_images": {task.name: len(task.skipped) for task in sets if task.skipped},
    }


@contextmanager
def _about(subject: Subject) -> Iterator[None]:
    """Says which of the two models a problem is with."""
    try:
        yield
    except PiccaError as error:
        named = (one if subject.label in one else f"{subject.label}: {one}" for one in error.problems)
        raise type(error)(*named) from None
