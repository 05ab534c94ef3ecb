"""From a profile's `[benchmark]` table to tasks that are ready to train on."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from picca_engine.data.caveats import caveats, unreadable_caveats
from picca_engine.data.classes import class_parts
from picca_engine.data.dataset import Dataset, Example, ReadOptions
from picca_engine.data.images import TOO_NARROW
from picca_engine.data.locate import read_entry, read_place
from picca_engine.data.prompts import PLAIN, benchmark_prompts, completed, label_space, spoken
from picca_engine.data.splits import take_sample, take_shots, train_and_scored
from picca_engine.data.tasks import Split, Stream, Task
from picca_engine.data.verify import find_unreadable
from picca_engine.errors import InputError, Progress, ignore_progress
from picca_engine.limits import text_fault
from picca_engine.protocols import PROTOCOLS, Kind, protocols_for
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings

UNREADABLE_SHARE = 0.05
MOST_LISTED = 20
CONTENTS = {"classes": "class labels", "captions": "captions", "concepts": "true and false captions"}


def load_stream(
    benchmark: BenchmarkSettings, progress: Progress = ignore_progress, *, trained: Collection[str] = ()
) -> Stream:
    """Raises one InputError with every task's problems. Tasks named in `trained` get no training split."""
    tasks: list[Task] = []
    problems: list[str] = []
    for entry in (*benchmark.tasks, *benchmark.holdout):
        try:
            tasks += load_entry(entry, benchmark, progress, trained)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    count = len(benchmark.task_names())
    return Stream(tasks[:count], tasks[count:], rivals(benchmark))


def rivals(benchmark: BenchmarkSettings) -> list[Task]:
    """Under `xtail`, the skipped tasks whose class names are known, without images."""
    found = []
    for entry in benchmark.left_out.tasks if benchmark.rules.joint_labels else ():
        listed = entry.class_names if isinstance(entry.class_names, list) else None
        if not (classes := entry.classes or listed or label_space(entry.name)):
            continue
        names, templates = benchmark_prompts(entry, Dataset("", "", "classes", {}, classes), benchmark)
        with _named_after(entry):
            parts = class_parts(entry, classes, names)
        names = [name for part in parts for name in part.values()]
        found.append(
            Task(entry.name, "classes", Split(), Split(), names, tuple(entry.templates or templates))
        )
    return found


def load_scored(
    entry: TaskSettings, benchmark: BenchmarkSettings, progress: Progress = ignore_progress
) -> list[Task]:
    """An entry's parts without their training images, which need not exist any more."""
    return load_entry(entry, benchmark, progress, entry.part_names())


def load_pairs(
    path: str,
    root: str | None,
    progress: Progress = ignore_progress,
    limit: int | None = None,
    *,
    need_text: bool = True,
) -> Task:
    """All of a dataset's images, or a seeded sample, as `Task.test`.

    Without `need_text`, bare images will do; they come as kind "captions" with none.
    """
    dataset = read_place(path, ReadOptions(Path(root) if root else None, progress=progress))
    _refuse_long_texts(dataset)
    if need_text and dataset.kind is None:
        raise InputError(_no_text(dataset))
    kind = dataset.kind or "captions"
    examples = [example for split in sorted(dataset.splits) for example in dataset.splits[split]]
    examples = examples if limit is None else take_sample(examples, limit)
    if not examples:
        raise InputError(f"{dataset.location}: it lists no images")
    name = Path(path).name or path
    unreadable = _unreadable(name, examples, progress)
    classes = dict(enumerate(map(spoken, dataset.classes))) if kind == "classes" else {}
    return Task(
        name,
        kind,
        Split(),
        _as_split(examples, kind, classes, unreadable),
        classes=list(classes.values()),
        templates=PLAIN if classes else (),
        location=str(dataset.location),
        layout=dataset.layout,
        skipped=_skipped(unreadable),
    )


def list_entry(entry: TaskSettings, benchmark: BenchmarkSettings, progress: Progress) -> Dataset:
    """Reads an entry's listings, and decodes no image."""
    with _named_after(entry):
        progress(f"Reading {entry.name}", 0, 1)
        dataset = read_entry(entry, benchmark, progress)
        _refuse_long_texts(dataset)
    return dataset


def load_entry(
    entry: TaskSettings,
    benchmark: BenchmarkSettings,
    progress: Progress,
    trained: Collection[str] = (),
    listed: Dataset | None = None,
) -> list[Task]:
    """The tasks that one entry of `benchmark.tasks` or `benchmark.holdout` makes."""
    held_out, dataset = entry in benchmark.holdout, listed or list_entry(entry, benchmark, progress)
    with _named_after(entry):
        kind = _kind(dataset, benchmark.protocol, held_out=held_out)
        whole = completed(entry, dataset) if benchmark.missing == "skip" else dataset
        names, templates = benchmark_prompts(entry, whole, benchmark)
        parts = class_parts(entry, whole.classes, names)
        train, scored = train_and_scored(dataset, benchmark, held_out=held_out)
    if benchmark.shots and kind == "classes":
        train = take_shots(train, benchmark.shots, benchmark.seed)
    blank = Task(
        entry.name,
        kind,
        Split(),
        Split(),
        templates=tuple(entry.templates or templates) if kind == "classes" else (),
        location=str(dataset.location),
        layout=dataset.layout,
        caveats=caveats(entry, dataset, benchmark),
    )
    tasks, problems = [], []
    for name, classes in zip(entry.part_names(), parts, strict=True):
        wanted = None if held_out or name in trained else train
        try:
            task = _fill_task(replace(blank, name=name), classes, wanted, scored, progress)
        except InputError as error:
            problems += error.problems
        else:
            tasks.append(replace(task, caveats=[*task.caveats, *unreadable_caveats(entry, task)]))
    if problems:
        raise InputError(*problems)
    return tasks


@contextmanager
def _named_after(entry: TaskSettings) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(*(f"{entry.name}: {problem}" for problem in error.problems)) from None


def _refuse_long_texts(dataset: Dataset) -> None:
    """In any layout. Those with rows have named the row already."""
    for what, texts in (("a class name", dataset.classes), ("a template", dataset.templates)):
        if fault := next(filter(None, map(text_fault, texts)), ""):
            raise InputError(f"{dataset.location}: {what} {fault}")
    for example in chain.from_iterable(dataset.splits.values()):
        for caption in example.captions:
            if fault := text_fault(caption):
                raise InputError(f"{dataset.location}: a caption of {example.key} {fault}")


def _kind(dataset: Dataset, protocol: str, *, held_out: bool) -> Kind:
    if dataset.kind is None:
        raise InputError(_no_text(dataset))
    if held_out or dataset.kind == PROTOCOLS[protocol].kind:
        return dataset.kind
    suited = protocols_for(dataset.kind)[0]
    raise InputError(
        f"{dataset.location} has {CONTENTS[dataset.kind]}, but protocol {protocol!r} trains on "
        f'{CONTENTS[PROTOCOLS[protocol].kind]}; set benchmark.protocol = "{suited}", '
        "or make it a held-out set"
    )


def _no_text(dataset: Dataset) -> str:
    return (
        f"{dataset.location}: its images have no classes or captions; "
        "sort them into a folder for each class, or list them in a manifest"
    )


def _fill_task(
    task: Task,
    classes: dict[int, str],
    train: list[Example] | None,
    scored: list[Example],
    progress: Progress,
) -> Task:
    """`train` is None where the task will not be trained."""
    needed = {"images to score": scored} | ({} if train is None else {"training images": train})
    own = {
        what: [e for e in examples if not classes or e.label in classes] for what, examples in needed.items()
    }
    unreadable = _unreadable(task.name, [e for examples in own.values() for e in examples], progress)
    splits = {what: _as_split(examples, task.kind, classes, unreadable) for what, examples in own.items()}
    for what, split in splits.items():
        if not split:
            raise InputError(f"{task.name}: {task.location} has no {what}; add some, or remove the task")
    return replace(
        task,
        train=splits.get("training images", Split()),
        test=splits["images to score"],
        classes=list(classes.values()) if task.kind == "classes" else (),
        skipped=_skipped(unreadable),
    )


def _unreadable(name: str, examples: list[Example], progress: Progress) -> dict[str, str]:
    unreadable = find_unreadable([example.image for example in examples], f"Checking {name}", progress)
    if narrow := [line for line in _skipped(unreadable) if line.endswith(TOO_NARROW)]:
        raise InputError(f"{name}: {_first_of(narrow).lstrip()}")
    total = len({example.image.name for example in examples}) if unreadable else 0
    if len(unreadable) > UNREADABLE_SHARE * total:
        raise InputError(
            f"{name}: {len(unreadable):,} of its {total:,} images cannot be read, and at most "
            f"{UNREADABLE_SHARE:.0%} are skipped; repair or remove them:{_first_of(_skipped(unreadable))}"
        )
    return unreadable


def _first_of(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - MOST_LISTED:,} more"] if lines[MOST_LISTED:] else []
    return "".join(f"\n  {line}" for line in (*lines[:MOST_LISTED], *more))


def _skipped(unreadable: dict[str, str]) -> Sequence[str]:
    return [f"{name}: {reason}" for name, reason in unreadable.items()]


def _as_split(
    examples: list[Example], kind: Kind, classes: dict[int, str], unreadable: Collection[str]
) -> Split:
    kept = [example for example in examples if example.image.name not in unreadable]
    images = [example.image for example in kept]
    if kind == "classes":
        labels = {label: own for own, label in enumerate(classes)}
        return Split(images, labels=[labels[example.label] for example in kept])
    return Split(images, captions=[example.captions for example in kept if example.captions])
