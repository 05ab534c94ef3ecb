"""`picca-tui audit`: measures two models on the same pairs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from picca_engine.contract.audit_request import AuditRequest, Subject
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.splits import draw
from picca_engine.data.stream import load_scored, rivals
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.data.tasks import Stream, Task
from picca_engine.errors import InputError, PiccaError, Progress
from picca_engine.jobs.progress import showing_progress
from picca_engine.settings.profile import Profile

FEWEST_PAIRS = 4


def main(**arguments: Any) -> dict[str, Any]:
    request = AuditRequest.model_validate(arguments)
    with showing_progress() as progress:
        return _measure(request, _read_sets(request, progress), progress)


def _read_sets(request: AuditRequest, progress: Progress) -> list[Task]:
    sets, problems = [], []
    for pairs in request.pairs:
        try:
            sets += [
                _sampled(task, request.limit) for task in load_scored(pairs.entry, pairs.benchmark, progress)
            ]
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
    """A run's own tasks are scored in its label space or gallery. Any other set is scored by itself."""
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
    if not own:
        names = []
    elif profile.gallery == "pooled":
        # Where --root says that the run's data lies now.
        root = next(one.benchmark.root for one in request.pairs if own.keys() & set(one.entry.part_names()))
        for entry in (entry for entry in benchmark.tasks if not own.keys() >= set(entry.part_names())):
            found = load_scored(entry, benchmark.model_copy(update={"root": root}), progress)
            own = {task.name: task for task in found} | own
    tasks = [own.get(name) or task_records[name].without_images() for name in names]
    return Stream(tasks, others, rivals(benchmark) if tasks else []), profile


def _measure(request: AuditRequest, sets: list[Task], progress: Progress) -> dict[str, Any]:
    stream, profile = _stream_of(request, sets, progress)
    progress("loading torch", 0, 0)
    from picca_engine.api.restore import in_full_precision
    from picca_engine.jobs.audit.models import compare_views, open_subject, open_weights, view_sets

    placement, base, tuned = in_full_precision(request.device), request.base, request.tuned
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
    names = [task.name for task in sets]
    with _about(base or tuned):
        before = view_sets(base_model, stream, names, profile, progress)
    with _about(tuned):
        after = view_sets(tuned_model, stream, names, profile, progress)
    views = zip(sets, before, after, strict=True)
    return {
        "device": placement.describe(),
        "sets": [compare_views(*each, request.directions) for each in views],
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
