"""`picca-tui check`: shows what a profile would train on, and everything that stands in its way."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.caveats import skipped_caveats
from picca_engine.data.judging import judge_texts
from picca_engine.data.locate import NotOnDiskError, download_entry
from picca_engine.data.stream import load_entry, rivals
from picca_engine.data.task_records import read_task_records
from picca_engine.data.tasks import HasClasses, Task, every_class, fill
from picca_engine.errors import ExitCode, InputError, Progress, counted, printable
from picca_engine.host.text import class_key
from picca_engine.jobs.progress import showing_progress
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.changes import added_sets
from picca_engine.settings.methods import kept_features
from picca_engine.settings.presence import as_typed, fetched_copy, is_missing, is_remote
from picca_engine.training.preparation import Sets, bequest, changes_from

LOG_WIDTH = 1_000
WIDE = 130
SAMPLE_LENGTH = 100


def main(
    profile: str,
    overrides: list[str],
    download: bool,
    parent: str | None = None,
    logs: str = "logs",
    force: bool = False,
    trust_code: bool = False,
    preview: str | None = None,
) -> int:
    planned = partial(
        plan_run, profile, overrides, Path(logs), parent=parent, force=force, trust_code=trust_code
    )
    plan, problems = planned(), []
    if download:
        problems += _download(plan)
        # What was to be skipped may be there now.
        plan = planned()
    try:
        plan.refuse_missing_data()
    except InputError as error:
        # With --download the weights are still to be fetched, perhaps on the only host that can.
        if not download:
            raise
        problems += error.problems
    benchmark = plan.profile.benchmark
    with showing_progress() as progress:
        tasks, notes, data_problems = _check_data(plan, download, progress)
    if tasks:
        console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH)
        console.print(_table(tasks, plan, wide=console.width >= WIDE))
    _say(*notes, *(note for task in tasks for note in _notes(task)), *_shared_names(tasks, plan))
    if kept := kept_features(plan.profile.method.name):
        _say(kept)
    with showing_progress() as progress:
        notes, model_problems, loaded = _check_model(plan, tasks, download, preview, progress)
    _say(*notes)
    if problems := [*data_problems, *model_problems, *problems]:
        raise InputError(*(as_typed(problem, plan.check_command) for problem in problems))
    _say("No problems in what is on disk." if _unfetched_in(benchmark) or not loaded else "Ready to run.")
    return ExitCode.DONE


def _inherited(plan: PlannedRun) -> list[TaskSettings]:
    """The entries that the run given by --from knew, whose data may be gone."""
    if plan.parent is None:
        return []
    benchmark = plan.profile.benchmark
    added = added_sets(benchmark, RunFolder(plan.parent).profile().benchmark)
    return [e for e in (*benchmark.tasks, *benchmark.holdout) if e not in (*added.tasks, *added.holdout)]


def _download(plan: PlannedRun) -> list[str]:
    """Fetches the catalogue sets that are missing, skipped ones too. Returns the problems."""
    benchmark, inherited, problems = plan.profile.benchmark.skipping(()), _inherited(plan), []
    with showing_progress() as progress:
        for entry in (*benchmark.tasks, *benchmark.holdout):
            try:
                if entry.path is None and entry not in inherited and is_missing(entry, benchmark):
                    download_entry(entry, benchmark, progress)
            except InputError as error:
                problems += error.problems
    return problems


def _check_data(
    plan: PlannedRun, download: bool, progress: Progress
) -> tuple[list[Task], list[str], list[str]]:
    """(tasks, notes, problems)"""
    benchmark, inherited = plan.profile.benchmark, _inherited(plan)
    parent = RunFolder(plan.parent) if plan.parent else None
    sets = Sets(plan.profile, bequest(parent, plan.profile) if parent else {}, progress)
    notes, problems = skipped_caveats(benchmark, rivals(benchmark)), []
    for entry in inherited:
        sets.add_inherited(entry)
    unfetched = [] if download else _unfetched_in(benchmark)
    for entry in (*benchmark.tasks, *benchmark.holdout):
        if entry in inherited or is_missing(entry, benchmark):
            continue
        if entry in unfetched:
            notes.append(f"{entry.name}: not downloaded yet; a run or --download fetches {entry.path}")
            continue
        try:
            sets.add_own(entry, _load(entry, benchmark, download, progress))
        except InputError as error:
            problems += error.problems
    try:
        sets.keep_apart(parent)
    except InputError as error:
        problems += error.problems
    notes += [*sets.warnings, *sets.altered, *sets.leaks]
    notes += changes_from(parent, plan.profile) if parent else ()
    return [task for task in sets.tasks if task.test], notes, problems


def _unfetched_in(benchmark: BenchmarkSettings) -> list[TaskSettings]:
    root = Path(benchmark.root) if benchmark.root else None
    entries = (*benchmark.tasks, *benchmark.holdout)
    return [
        entry
        for entry in entries
        if entry.path and is_remote(entry.path) and not fetched_copy(entry.path, root)
    ]


def _load(
    entry: TaskSettings, benchmark: BenchmarkSettings, download: bool, progress: Progress
) -> list[Task]:
    try:
        return load_entry(entry, benchmark, progress)
    except NotOnDiskError:
        # Its folder is there, but not its images.
        if not (download and download_entry(entry, benchmark, progress)):
            raise
    return load_entry(entry, benchmark, progress)


def _check_model(
    plan: PlannedRun, tasks: list[Task], download: bool, preview: str | None, progress: Progress
) -> tuple[list[str], list[str], bool]:
    """(notes, problems, whether the model was loaded)"""
    progress("Checking the model", 0, 0)
    # These import torch, so the table is shown first.
    from picca_engine.jobs.check_machine import describe_machine
    from picca_engine.jobs.check_model import try_model
    from picca_engine.methods.registry import check_method, resolve_method

    profile = plan.profile
    tried = try_model(profile, tasks, progress, download=download, preview=preview, parent=plan.parent)
    notes, problems = [*tried.notes], [*tried.problems]
    inherited = {name for entry in _inherited(plan) for name in entry.part_names()}
    try:
        if tried.model is not None:
            notes += judge_texts((t for t in tasks if t.name not in inherited), tried.model.backbone.tokenize)
    except InputError as error:
        problems += error.problems
    try:
        # What a parent's method started from need not exist for ever.
        (resolve_method if plan.parent else check_method)(profile, plan.code)
    except InputError as error:
        problems += error.problems
    try:
        notes += describe_machine(profile, tasks)
    except InputError as error:
        # Downloads are often made on a login node, which has no GPU.
        if download:
            notes += str(error).splitlines()
        else:
            problems += error.problems
    return notes, problems, tried.model is not None


def _table(tasks: list[Task], plan: PlannedRun, *, wide: bool) -> Table:
    benchmark = plan.profile.benchmark
    figures = [
        Column(title, justify="right", no_wrap=True)
        for title in ("Classes", "Train", benchmark.split.title())
    ]
    words = ["Location", "Layout", "Sample prompt"] if wide else ["Location, layout and sample prompt"]
    table = Table(
        Column("Task", overflow="fold", max_width=None if wide else 20),
        *figures,
        *(Column(title, overflow="fold") for title in words),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    held_out = set(benchmark.holdout_names())
    for task in tasks:
        counts = (
            f"{len(task.classes):,}" if task.classes else "-",
            "held out" if task.name in held_out else f"{len(task.train):,}" if task.train else "done",
            f"{len(task.test):,}",
        )
        about = [printable(text) for text in (task.location, task.layout, _sample(task))]
        about = about if wide else [f"{about[0]}\n{about[1]}: {about[2]}"]
        table.add_row(*(Text(cell) for cell in (printable(task.name), *counts, *about)))
    return table


def _sample(task: Task) -> str:
    if task.kind == "classes":
        return fill(task.templates[0], task.classes[0])
    captions = [text[:SAMPLE_LENGTH] + "..." * (len(text) > SAMPLE_LENGTH) for text in task.test.captions[0]]
    return captions[0] if task.kind == "captions" else f"{captions[0]} (false: {captions[1]})"


def _notes(task: Task) -> Iterator[str]:
    if task.skipped:
        yield f"{task.name}: {len(task.skipped):,} unreadable image{'s' * (len(task.skipped) > 1)} skipped:"
        yield from (f"  {line}" for line in task.skipped)
    if task.caveats:
        yield f"{task.name}: not comparable with published results: {'; '.join(task.caveats)}"
    yield from (f"{task.name}: {note}" for note in task.notes)


def _shared_names(tasks: list[Task], plan: PlannedRun) -> Iterator[str]:
    benchmark = plan.profile.benchmark
    # A parent's task keeps its classes, also where its images are gone.
    sets: dict[str, HasClasses] = {**(read_task_records(plan.parent) if plan.parent else {})}
    sets |= {task.name: task for task in tasks}
    holders: dict[str, dict[str, str]] = {}
    for label in every_class(sets[name] for name in benchmark.task_names() if name in sets):
        holders.setdefault(class_key(label.name), {})[label.task] = label.name
    shared = [own for own in holders.values() if len(own) > 1]
    if shared and not benchmark.rules.grows:
        (first, name), (second, _) = list(shared[0].items())[:2]
        yield (
            f"{counted(len(shared), 'class name')} in several tasks, such as {name!r} in {first} and "
            f"{second}: {benchmark.protocol} keeps them apart, so its scores are not those of a model that "
            'serves all classes. For that model, set benchmark.protocol = "incremental"'
        )


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)
