"""From a profile's `[benchmark]` table to tasks that are ready to train on."""

import gc
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import get_args

from picca_engine.data.caveats import caveats
from picca_engine.data.classes import class_parts, prompt_names, tidied
from picca_engine.data.dataset import Dataset, Example, ReadOptions
from picca_engine.data.judging import judge
from picca_engine.data.locate import read_entry, read_location
from picca_engine.data.prompts import DEFAULT_TEMPLATES, benchmark_prompts, completed, label_space, spoken
from picca_engine.data.selection import Reading, Selection, refuse_unreadable, select, skipped_lines
from picca_engine.data.splits import take_sample
from picca_engine.data.task_pixels import keep_pixels, settle_pixels
from picca_engine.data.task_records import TaskRecord
from picca_engine.data.tasks import Split, Stream, Task
from picca_engine.data.verify import find_unreadable
from picca_engine.errors import InputError, Progress, collecting, ignore_progress
from picca_engine.limits import text_fault
from picca_engine.protocols import PROTOCOLS, Kind, protocols_for
from picca_engine.settings.benchmark import BenchmarkSettings, Layout, TaskSettings
from picca_engine.settings.catalogue import CATALOGUE

Records = Mapping[str, TaskRecord]
"""What a run knows of its sets, by name. A set that it knows is read as it was then, and not judged anew."""

CONTENTS = {"classes": "class labels", "captions": "captions", "concepts": "true and false captions"}


def load_stream(
    benchmark: BenchmarkSettings, progress: Progress = ignore_progress, *, trained: Collection[str] = ()
) -> Stream:
    """Loads a benchmark's sets, or raises with every set's problems. `trained` tasks get no training
    split.
    """
    tasks: list[Task] = []
    problems: list[str] = []
    for entry in benchmark.entries:
        with collecting(problems):
            tasks += load_entry(entry, benchmark, progress, trained)
    if problems:
        raise InputError(*problems)
    count = len(benchmark.task_names())
    return Stream(tasks[:count], tasks[count:], rivals(benchmark))


def rivals(benchmark: BenchmarkSettings) -> list[Task]:
    """Returns the skipped tasks whose class names still compete under `xtail`, without images."""
    if not benchmark.rules.joint_labels or benchmark.rules.grows:
        return []
    tasks = []
    for entry in benchmark.left_out.tasks:
        listed = entry.class_names if isinstance(entry.class_names, list) else None
        if not (classes := entry.classes or listed or label_space(entry.name)):
            continue
        dataset = Dataset("", "", "classes", {}, classes)
        names, templates = benchmark_prompts(entry, dataset, benchmark)
        with _named_after(entry):
            names = [name for part in class_parts(entry, dataset, names) for name in part.values()]
        templates = tuple(entry.templates or templates)
        tasks.append(Task(entry.name, "classes", Split(), Split(), names, templates))
    return tasks


def load_scored(
    entry: TaskSettings,
    benchmark: BenchmarkSettings,
    progress: Progress = ignore_progress,
    records: Records | None = None,
) -> list[Task]:
    """Returns an entry's parts without their training images, which need not exist any more."""
    return load_entry(entry, benchmark, progress, entry.part_names(), records=records)


def scored_readings(
    entry: TaskSettings, benchmark: BenchmarkSettings, records: Records, progress: Progress = ignore_progress
) -> Iterator[tuple[str | None, list[Task] | InputError]]:
    """Yields (root, its parts or why not) for each way of finding a run's set, the likeliest first."""
    record = records[entry.part_names()[0]]
    roots = [benchmark.root, *[record.root] * record.inherited]
    # Under "skip" a set's classes are made complete, and the parent may have chosen otherwise.
    ways = [benchmark.missing, *["skip", "refuse"] * record.inherited]
    for root, missing in dict.fromkeys(product(roots, ways)):
        settings = benchmark.model_copy(update={"root": root, "missing": missing})
        try:
            yield root, load_scored(entry, settings, progress, records)
        except InputError as error:
            yield root, error


def load_pairs(
    path: str,
    root: str | None,
    progress: Progress = ignore_progress,
    limit: int | None = None,
    *,
    need_text: bool = True,
) -> Task:
    """Loads all of a dataset's images, or a seeded sample, as `Task.test`.

    Without `need_text`, bare images will do; they come as kind "captions" with none.
    """
    request = ReadOptions(
        Path(root) if root else None, progress=progress, accounts=False, needs_labels=need_text
    )
    dataset = read_location(path, request)
    _refuse_long_texts(dataset)
    if need_text and dataset.kind is None:
        raise InputError(_no_text(dataset))
    kind = dataset.kind or "captions"
    examples = [example for split in sorted(dataset.splits) for example in dataset.splits[split]]
    examples = examples if limit is None else take_sample(examples, limit)
    if not examples:
        raise InputError(f"{dataset.location}: it lists no images")
    name = Path(path).name or path
    unreadable = find_unreadable([example.image for example in examples], f"Checking {name}", progress)
    refuse_unreadable(name, examples, unreadable)
    classes = dict(enumerate(map(spoken, dataset.classes))) if kind == "classes" else {}
    task = Task(
        name,
        kind,
        Split(),
        _as_split(examples, kind, classes, unreadable),
        classes=list(classes.values()),
        templates=DEFAULT_TEMPLATES if classes else (),
        location=str(dataset.location),
        layout=dataset.layout,
        skipped=skipped_lines(unreadable),
    )
    settle_pixels([task])
    return task


@contextmanager
def _uncollected() -> Iterator[None]:
    """Pauses garbage collection, which takes a third of the time though rows make no cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_uncollected()
def list_entry(
    entry: TaskSettings,
    benchmark: BenchmarkSettings,
    progress: Progress,
    record: TaskRecord | None = None,
    layout: Layout | None = None,
) -> Dataset:
    """Reads an entry's listings, and decodes no image."""
    with _named_after(entry):
        progress(f"Reading {entry.name}", 0, 1)
        dataset = read_entry(entry, benchmark, progress, record, layout or entry.layout)
        _refuse_long_texts(dataset)
    if dataset.kind is None and entry in benchmark.holdout and benchmark.rules.kind == "classes":
        # Foreign images need no labels to be refused.
        dataset = replace(dataset, kind="classes", classes=["none of these"])
    # A user's data may well be called "pets".
    if entry.name in CATALOGUE and (entry.path is None or not caveats(entry, dataset, benchmark)):
        dataset = replace(dataset, published=True)
    return tidied(dataset, entry)


def load_entry(
    entry: TaskSettings,
    benchmark: BenchmarkSettings,
    progress: Progress,
    trained: Collection[str] = (),
    listed: Dataset | None = None,
    records: Records | None = None,
) -> list[Task]:
    """Returns the tasks that one entry of `benchmark.tasks` or `benchmark.holdout` makes."""
    if records and entry.part_names()[0] in records:
        return _load_known(entry, benchmark, progress, trained, records)
    return _tasks_of(
        listed or list_entry(entry, benchmark, progress), entry, benchmark, progress, trained, {}
    )


def _load_known(
    entry: TaskSettings,
    benchmark: BenchmarkSettings,
    progress: Progress,
    trained: Collection[str],
    records: Records,
) -> list[Task]:
    """Loads a set that a run knows. Where its folder fits several layouts, the run's record decides.

    So a file of labels that the run did not read, such as one added since, changes nothing for that run.
    """
    record = records[entry.part_names()[0]]
    benchmark = benchmark.model_copy(update={"protocol": record.protocol or benchmark.protocol})

    def is_as_recorded(tasks: list[Task]) -> bool:
        return not any(records[task.name].changes(TaskRecord.of(task)) for task in tasks)

    def in_another_layout(dataset: Dataset | None) -> list[Task] | None:
        if entry.layout or (dataset and not dataset.tables):
            return None
        for layout in get_args(Layout):
            with suppress(InputError):
                dataset = list_entry(entry, benchmark, progress, record, layout)
                if is_as_recorded(tasks := _tasks_of(dataset, entry, benchmark, progress, trained, records)):
                    return tasks
        return None

    dataset = None
    try:
        dataset = list_entry(entry, benchmark, progress, record)
        tasks = _tasks_of(dataset, entry, benchmark, progress, trained, records)
    except InputError:
        if as_recorded := in_another_layout(dataset):
            return as_recorded
        raise
    return tasks if is_as_recorded(tasks) else in_another_layout(dataset) or tasks


def _tasks_of(
    dataset: Dataset,
    entry: TaskSettings,
    benchmark: BenchmarkSettings,
    progress: Progress,
    trained: Collection[str],
    records: Records,
) -> list[Task]:
    held_out = entry in benchmark.holdout
    known = {name: records[name] for name in entry.part_names() if name in records}
    to_train = {name for name in entry.part_names() if not held_out and name not in trained}
    with _named_after(entry):
        kind = _kind(dataset, benchmark.protocol, held_out=held_out)
        whole = completed(entry, dataset) if benchmark.missing == "skip" else dataset
        names, templates = benchmark_prompts(entry, whole, benchmark)
        names = prompt_names(
            whole, names, {name for record in known.values() for name in record.label_of or record.classes}
        )
        parts = dict(zip(entry.part_names(), class_parts(entry, whole, names), strict=True))
        learned = {label for name in to_train for label in parts[name] or [-1]}
        kept = {label for part in parts.values() for label in part or [-1]}
        reading = next(map(Reading.of, known.values()), None)
        chosen = select(entry, dataset, benchmark, kept, learned, reading, progress)
    blank = Task(
        entry.name,
        kind,
        Split(),
        Split(),
        templates=tuple(entry.templates or templates) if kind == "classes" else (),
        location=str(dataset.location),
        layout=dataset.layout,
        caveats=caveats(entry, dataset, benchmark),
        published=dataset.published,
    )
    rules = benchmark.rules
    order = benchmark.task_names()
    tasks: list[Task] = []
    problems: list[str] = []
    for name, classes in parts.items():
        alone = not rules.joint_labels or (order[:1] if rules.grows else order) == [name]
        with collecting(problems):
            task = _fill_task(replace(blank, name=name), classes, chosen, trains=name in to_train)
            if entry.name in CATALOGUE and task.skipped:
                task = replace(
                    task, caveats=[*task.caveats, f"{len(task.skipped):,} of its images cannot be read"]
                )
            notes = [] if known else judge(task, meant=written_names(entry, task), alone=alone)
            tasks.append(replace(task, notes=notes))
    if problems:
        raise InputError(*problems)
    settle_pixels(tasks)
    for index, task in enumerate(tasks):
        if record := known.get(task.name):
            keep_pixels(task, record.pixel_rule)
            tasks[index] = record.copies.left_out_of(record.applied_to(task))
    # What holds for the whole dataset goes with its first part.
    notes = [*dataset.notes, *chosen.notes, *tasks[0].notes]
    return [replace(tasks[0], notes=notes, reading=asdict(chosen.reading)), *tasks[1:]]


@contextmanager
def _named_after(entry: TaskSettings) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(*(f"{entry.name}: {problem}" for problem in error.problems)) from None


def _refuse_long_texts(dataset: Dataset) -> None:
    """Raises for a text past a limit. Readers of rows have named the row already."""
    for what, texts in (("a class name", dataset.classes), ("a template", dataset.templates)):
        if fault := next(filter(None, map(text_fault, texts)), ""):
            raise InputError(f"{dataset.location}: {what} {fault}")
    for example in dataset.examples():
        for caption in example.captions:
            if fault := text_fault(caption):
                raise InputError(f"{dataset.location}: a caption of {example.key} {fault}")


def _kind(dataset: Dataset, protocol: str, *, held_out: bool) -> Kind:
    if dataset.kind is None:
        raise InputError(_no_text(dataset))
    if held_out or dataset.kind in PROTOCOLS[protocol].kinds:
        return dataset.kind
    suited = " or ".join(f'"{name}"' for name in protocols_for(dataset.kind))
    trained_on = " or ".join(CONTENTS[kind] for kind in PROTOCOLS[protocol].kinds)
    raise InputError(
        f"{dataset.location} has {CONTENTS[dataset.kind]}, but protocol {protocol!r} trains on "
        f"{trained_on}; set benchmark.protocol = {suited}, or make it a held-out set"
    )


def _no_text(dataset: Dataset) -> str:
    folders = dict.fromkeys(e.key.split("/")[1] + "/" for e in dataset.examples() if e.key.count("/") > 1)
    where = f" in {' and '.join(list(folders)[:3])}" if folders else ""
    return (
        f"{dataset.location}: its images{where} have no classes or captions; "
        "sort them into a folder for each class, or list them in a manifest"
    )


def written_names(entry: TaskSettings, task: Task) -> set[str]:
    """Returns the class names that the profile has spelt out."""
    if entry.classes or isinstance(entry.class_names, list):
        return set(task.classes)
    return set((entry.class_names or {}).values())


def _fill_task(task: Task, classes: dict[int, str], chosen: Selection, *, trains: bool) -> Task:
    def of_part(examples: list[Example]) -> list[Example]:
        return [example for example in examples if not classes or example.label in classes]

    scored, train = of_part(chosen.scored), of_part(chosen.train) if trains else []
    names = (example.image.name for example in (*scored, *train) if chosen.unreadable)
    unreadable = {name: chosen.unreadable[name] for name in names if name in chosen.unreadable}
    refuse_unreadable(task.name, [*scored, *train], unreadable)
    task = replace(
        task,
        train=_as_split(train, task.kind, classes, unreadable) if trains else Split(),
        test=_as_split(scored, task.kind, classes, unreadable),
        classes=list(classes.values()) if task.kind == "classes" else (),
        skipped=skipped_lines(unreadable),
    )
    if not task.test or (trains and not task.train):
        what = "training images" if task.test else "images to score"
        raise InputError(f"{task.name}: {task.location} has no {what}; add some, or remove the task")
    return task


def _as_split(
    examples: list[Example], kind: Kind, classes: dict[int, str], unreadable: Collection[str]
) -> Split:
    kept = [example for example in examples if example.image.name not in unreadable]
    images = [example.image for example in kept]
    if kind == "classes":
        labels = {label: index for index, label in enumerate(classes)}
        return Split(images, labels=[labels[example.label] for example in kept])
    return Split(images, captions=[example.captions for example in kept if example.captions])
