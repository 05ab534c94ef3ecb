"""`picca-tui init`: writes a commented profile for a folder of tasks."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from picca_engine import limits
from picca_engine.data.classes import tidied
from picca_engine.data.dataset import UNSPLIT, Dataset
from picca_engine.data.layouts import LAYOUTS
from picca_engine.data.stream import load_entry
from picca_engine.data.survey import survey
from picca_engine.data.task_pixels import fit_line
from picca_engine.errors import ExitCode, InputError, Progress, printable
from picca_engine.jobs.progress import showing_progress
from picca_engine.protocols import PROTOCOLS, protocols_for
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings

FILE_NAME = "picca.toml"
EXISTS = "it exists already; delete it, or choose another file with --to"
HEAD = """\
# Paths start at this file's folder. `picca-tui check` on this file shows what would be trained.

[model]
name = "ViT-B-16-quickgelu"  # OpenAI's CLIP, for a GPU. "bridge" is a small stand-in that trains on a CPU.
{fit}
[method]
name = "picca"  # "lora" is plain fine-tuning, to compare with.

[train]
# steps = 500  # For each task; or epochs = 10. The defaults suit the model.
# batch_size = 64

[benchmark]
protocol = "{protocol}"  # {meaning}
# split = "val"  # Score validation images while you tune, and keep the test images for the end.
{shots}
# Tasks are trained in this order. To score one without training on it, call it [[benchmark.holdout]].
"""
SHOTS = "# shots = 16  # Training images for each class; the default is all.\n"


def main(folder: str, to: str | None = None) -> int:
    place = Path(os.path.abspath(os.path.expanduser(folder)))  # noqa: PTH100, PTH111 (never raise)
    if not place.is_dir():
        raise InputError(f"{folder}: not a folder; give the one that holds your tasks")
    target = _target(place, to)
    # Before the images are decoded, which may take minutes.
    if os.path.lexists(target):
        raise InputError(f"{target}: {EXISTS}")
    found, problems = survey(place)
    if len(found) > limits.TASKS:
        raise InputError(f"{folder}: it has {len(found):,} datasets; the limit is {limits.TASKS:,} tasks")
    notes = {}
    with showing_progress() as progress:
        for path in list(found):
            try:
                found[path], notes[path] = _as_checked(path, found[path], progress)
            except InputError as error:
                problems += error.problems
                del found[path]
    if not found:
        raise InputError(*problems or [f"{folder}: no tasks found in it. The layouts are: {LAYOUTS}"])
    _write(target, _profile_text(found, target.absolute().parent))
    for problem in problems:
        print(printable(f"left out: {problem}"), file=sys.stderr)
    for path, dataset in found.items():
        print(printable(f"{path.name}: {_description(dataset)}"))
        for note in notes[path]:
            print(printable(f"{path.name}: {note}"))
    print(printable(f"Wrote {target}\nNext: picca-tui check {shlex.quote(str(target))}", keep_lines=True))
    return ExitCode.DONE


def _as_checked(path: Path, dataset: Dataset, progress: Progress) -> tuple[Dataset, Sequence[str]]:
    """The dataset and the notes that `check` would give, or the InputError that it would."""
    entry = TaskSettings(name=printable(_stem(path))[: limits.NAME_LENGTH] or "data")
    protocol = protocols_for(dataset.kind or "classes")[0]
    benchmark = BenchmarkSettings.model_validate({"protocol": protocol, "tasks": [entry]})
    dataset = tidied(dataset, entry)
    return dataset, load_entry(entry, benchmark, progress, listed=dataset)[0].notes


def _target(place: Path, to: str | None) -> Path:
    if to is None:
        return place / FILE_NAME if os.access(place, os.W_OK) else Path(FILE_NAME)
    given = Path(os.path.expanduser(to))  # noqa: PTH111
    return given / FILE_NAME if given.is_dir() else given


def _write(target: Path, text: str) -> None:
    try:
        content = text.encode()
        with target.open("xb") as file:
            file.write(content)
    except UnicodeEncodeError:
        raise InputError(f"{target}: a task's path is not UTF-8, which TOML needs; rename it") from None
    except FileExistsError:
        raise InputError(f"{target}: {EXISTS}") from None
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error.strerror}; choose a file with --to") from None


def _profile_text(found: dict[Path, Dataset], home: Path) -> str:
    kind = Counter(dataset.kind for dataset in found.values()).most_common(1)[0][0]
    protocol = protocols_for(kind or "classes")[0]
    text = HEAD.format(
        fit=fit_line(found.values()),
        protocol=protocol,
        meaning=PROTOCOLS[protocol].meaning,
        shots=SHOTS if kind == "classes" else "",
    )
    stems = Counter(_stem(path) for path in found)
    for path, dataset in sorted(found.items(), key=lambda item: item[1].kind != kind):
        name = _stem(path) if stems[_stem(path)] == 1 else path.name
        where = path.relative_to(home) if path.is_relative_to(home) else path
        table = (
            "tasks]]" if dataset.kind == kind else f"holdout]]  # Scored only: {protocol} cannot train on it."
        )
        text += f"\n[[benchmark.{table}\n# {_description(dataset)}\n"
        text += tomli_w.dumps({"name": name[: limits.NAME_LENGTH], "path": str(where)})
        if dataset.kind == "classes":
            example = tomli_w.dumps({printable(dataset.classes[0]): "better words"}).strip()
            text += f'# class_names = {{ {example} }}\n# templates = ["a photo of a {{}}."]\n'
    return text


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def _description(dataset: Dataset) -> str:
    counts = [f"{len(dataset.classes):,} classes"] if dataset.classes else []
    for split, examples in dataset.splits.items():
        what = "pairs" if dataset.kind == "concepts" else "images"
        counts.append(f"{len(examples):,} {f'{what}, to be split by seed' if split == UNSPLIT else split}")
    return f"{dataset.layout}; {', '.join(counts)}"
