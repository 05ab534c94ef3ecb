"""`picca-tui check`: shows what a profile would train on, and everything that stands in its way."""

import sys
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from picca_engine.contract.benchmark_settings import BenchmarkSettings, TaskSettings
from picca_engine.contract.errors import ExitCode, InputError, Progress
from picca_engine.contract.presence import fetched_copy, is_remote
from picca_engine.contract.profile import load_profile
from picca_engine.contract.settings import Profile
from picca_engine.contract.text import printable
from picca_engine.data.dataset import are_numbers
from picca_engine.data.locate import NotOnDiskError, download_entry
from picca_engine.data.stream import load_entry
from picca_engine.data.tasks import Task, fill
from picca_engine.jobs.progress import showing_progress

LOG_WIDTH = 1_000
WIDE = 130
SAMPLE_LENGTH = 100


def main(profile: str, overrides: list[str], download: bool) -> int:
    settings = load_profile(profile, overrides)
    with showing_progress() as progress:
        tasks, notes, problems = _check_data(settings.benchmark, download, progress)
    if tasks:
        console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH)
        console.print(_table(tasks, settings.benchmark, wide=console.width >= WIDE))
    _say(*notes, *(note for task in tasks for note in _notes(task)))
    with showing_progress() as progress:
        notes, model_problems = _check_model(settings, download, progress)
    _say(*notes)
    if problems or model_problems:
        raise InputError(*problems, *model_problems)
    _say("No problems in what is on disk." if _unfetched_in(settings.benchmark) else "Ready to run.")
    return ExitCode.DONE


def _check_data(
    benchmark: BenchmarkSettings, download: bool, progress: Progress
) -> tuple[list[Task], list[str], list[str]]:
    """(tasks, notes, problems)"""
    tasks, notes, problems = [], [], []
    unfetched = [] if download else _unfetched_in(benchmark)
    for entry in (*benchmark.tasks, *benchmark.holdout):
        if entry in unfetched:
            notes.append(f"{entry.name}: not downloaded yet; a run or --download fetches {entry.path}")
            continue
        try:
            tasks += _load(entry, benchmark, download, progress)
        except InputError as error:
            problems += error.problems
    return tasks, notes, problems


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
        if not (download and download_entry(entry, benchmark, progress)):
            raise
    return load_entry(entry, benchmark, progress)


def _check_model(profile: Profile, download: bool, progress: Progress) -> tuple[list[str], list[str]]:
    """(notes, problems)"""
    progress("Checking the model", 0, 0)
    # These import torch, so the table is shown first.
    from picca_engine.methods.registry import check_method
    from picca_engine.models.factory import check_model

    notes, problems = [], []
    try:
        notes.append(f"model {check_model(profile.model, download, progress)}")
    except InputError as error:
        problems += error.problems
    try:
        check_method(profile)
    except InputError as error:
        problems += error.problems
    return notes, problems


def _table(tasks: list[Task], benchmark: BenchmarkSettings, *, wide: bool) -> Table:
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
            "held out" if task.name in held_out else f"{len(task.train):,}",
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
    if task.classes and are_numbers(task.classes):
        yield f"{task.name}: its class names are numbers, which mean little in a prompt; set class_names"
    trained = set(task.train.labels)
    unseen = [name for label, name in enumerate(task.classes) if label not in trained]
    if task.train and unseen:
        yield f"{task.name}: {len(unseen):,} of its classes, such as {unseen[0]!r}, have no training image"
    seen = {image.identity for image in task.train.images}
    if leaked := [image.name for image in task.test.images if image.identity in seen]:
        yield f"{task.name}: {len(leaked):,} of its scored images, such as {leaked[0]}, are trained on too"


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)
