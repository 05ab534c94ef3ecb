"""`picca-tui check`: shows what a profile would train on, and everything that stands in its way."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.caveats import skipped_caveats
from picca_engine.data.locate import NotOnDiskError, download_entry
from picca_engine.data.stream import load_entry, rivals
from picca_engine.data.task_records import read_task_records
from picca_engine.data.tasks import HasClasses, Task, every_class
from picca_engine.errors import ExitCode, InputError, Progress, collecting, counted, printable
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
    plan = planned()
    download_problems = []
    if download:
        download_problems = _download(plan)
        # What was to be skipped may be there now.
        plan = planned()
    # With --download the weights are still to be fetched, perhaps on the only host that can.
    with collecting(download_problems) if download else nullcontext():
        plan.refuse_missing_data()
    problems: list[str] = []
    with showing_progress() as progress:
        tasks, notes = _check_data(plan, download, problems, progress)
    if tasks:
        console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH)
        console.print(_table(tasks, plan, wide=console.width >= WIDE))
    _say(*notes, *(note for task in tasks for note in _notes(task)), *_shared_names(tasks, plan))
    if kept := kept_features(plan.profile.method.name):
        _say(kept)
    with showing_progress() as progress:
        progress("Checking the model", 0, 0)
        # This imports torch, so the table is shown first.
        from picca_engine.jobs.check_model import try_model

        notes, is_loaded = try_model(plan, tasks, problems, progress, download=download, preview=preview)
    _say(*notes)
    if problems := [*problems, *download_problems]:
        raise InputError(*(as_typed(problem, plan.check_command) for problem in problems))
    is_ready = is_loaded and not _unfetched_in(plan.profile.benchmark)
    _say("Ready to run." if is_ready else "No problems in what is on disk.")
    return ExitCode.DONE


def _inherited(plan: PlannedRun) -> list[TaskSettings]:
    """Returns the entries that the run given by --from knew, whose data may be gone."""
    if plan.parent is None:
        return []
    benchmark = plan.profile.benchmark
    added = added_sets(benchmark, RunFolder(plan.parent).profile().benchmark)
    return [e for e in benchmark.entries if e not in (*added.tasks, *added.holdout)]


def _download(plan: PlannedRun) -> list[str]:
    """Fetches the catalogue sets that are missing, skipped ones too. Returns the problems."""
    benchmark = plan.profile.benchmark.skipping(())
    inherited = _inherited(plan)
    problems: list[str] = []
    with showing_progress() as progress:
        for entry in benchmark.entries:
            with collecting(problems):
                if entry.path is None and entry not in inherited and is_missing(entry, benchmark):
                    download_entry(entry, benchmark, progress)
    return problems


def _check_data(
    plan: PlannedRun, download: bool, problems: list[str], progress: Progress
) -> tuple[list[Task], list[str]]:
    """Returns the sets that can be scored and notes on them, and adds to `problems`."""
    benchmark = plan.profile.benchmark
    parent = RunFolder(plan.parent) if plan.parent else None
    sets = Sets(plan.profile, bequest(parent, plan.profile) if parent else {}, progress)
    notes = skipped_caveats(benchmark, rivals(benchmark))
    for entry in (inherited := _inherited(plan)):
        sets.add_inherited(entry)
    unfetched = [] if download else _unfetched_in(benchmark)
    for entry in (e for e in benchmark.entries if e not in inherited and not is_missing(e, benchmark)):
        if entry in unfetched:
            notes.append(f"{entry.name}: not downloaded yet; a run or --download fetches {entry.path}")
            continue
        with collecting(problems):
            sets.add_own(entry, _load(entry, benchmark, download, progress))
    with collecting(problems):
        sets.keep_apart(parent)
    notes += [*sets.warnings, *sets.altered, *sets.leaks]
    notes += changes_from(parent, plan.profile) if parent else ()
    return [task for task in sets.tasks if task.test], notes


def _unfetched_in(benchmark: BenchmarkSettings) -> list[TaskSettings]:
    root = benchmark.root_folder
    return [e for e in benchmark.entries if e.path and is_remote(e.path) and not fetched_copy(e.path, root)]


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
        return every_class([task])[0].prompts[0]
    captions = [text[:SAMPLE_LENGTH] + "..." * (len(text) > SAMPLE_LENGTH) for text in task.test.captions[0]]
    return captions[0] if task.kind == "captions" else f"{captions[0]} (false: {captions[1]})"


def _notes(task: Task) -> Iterator[str]:
    if task.skipped:
        yield f"{task.name}: {counted(len(task.skipped), 'unreadable image')} skipped:"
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
    shared = [by_task for by_task in holders.values() if len(by_task) > 1]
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
