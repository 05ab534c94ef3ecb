"""`picca-tui init`: writes a commented profile for a folder of tasks, or adds them to one that exists."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

import tomli_w
import tomlkit
from tomlkit.items import Array

from picca_engine import limits
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.classes import tidied
from picca_engine.data.dataset import UNSPLIT, Dataset
from picca_engine.data.layouts import LAYOUTS
from picca_engine.data.stream import load_entry
from picca_engine.data.survey import survey
from picca_engine.data.task_pixels import fit_line
from picca_engine.errors import ExitCode, InputError, Progress, collecting, printable
from picca_engine.host.text import read_text
from picca_engine.jobs.progress import showing_progress
from picca_engine.protocols import PROTOCOLS, protocols_for
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.loading import load_profile
from picca_engine.stored import write_atomically

FILE_NAME = "picca.toml"
OTHER_FILE = "choose another file with --to"
HEAD = """\
# Paths start at this file's folder. `picca-tui check` on this file shows what would be trained.

[model]
name = "ViT-B-16-quickgelu"  # OpenAI's CLIP. "bridge" is a small stand-in, which is quicker on a CPU.
{fit}
[method]
name = "picca"  # "lora" is ordinary fine-tuning, to compare with.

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
    location = Path(os.path.abspath(os.path.expanduser(folder)))  # noqa: PTH100, PTH111 (never raise)
    if not location.is_dir():
        raise InputError(f"{folder}: not a folder; give the one that holds your tasks")
    target = _target(location, to)
    # This is read first, as decoding the images may take minutes.
    existing = _benchmark_in(target) if os.path.lexists(target) else None
    known = existing.skipping(()).entries if existing else []
    datasets, problems = survey(location, [Path(entry.path) for entry in known if entry.path])
    if len(datasets) + len(known) > limits.TASKS:
        raise InputError(f"{folder}: it has {len(datasets):,} datasets; the limit is {limits.TASKS:,} tasks")
    names = _names(list(datasets), {entry.name for entry in known})
    notes = {}
    with showing_progress() as progress:
        for path in names:
            with collecting(problems):
                datasets[path], notes[path] = _as_checked(names[path], datasets.pop(path), existing, progress)
    if not datasets:
        if existing is None or problems:
            raise InputError(*problems or [f"{folder}: no tasks found in it. The layouts are: {LAYOUTS}"])
        raise InputError(f"{folder}: no task found in it that {target} does not have already")
    home = target.absolute().parent
    if existing is None:
        _write(target, _profile_text(datasets, names, home))
    else:
        _write(target, _with_tasks(read_text(target), datasets, names, home), replacing=True)
    for problem in problems:
        print(printable(f"left out: {problem}"), file=sys.stderr)
    for path, dataset in datasets.items():
        for line in (_description(dataset), *notes[path]):
            print(printable(f"{names[path]}: {line}"))
    done, more = ("Added to", " --from LAST_RUN") if existing else ("Wrote", "")
    print(printable(f"{done} {target}"))
    print(printable(f"Next: picca-tui check {shlex.quote(str(target))}{more}"))
    return ExitCode.DONE


def _benchmark_in(profile: Path) -> BenchmarkSettings:
    run = RunFolder(profile.resolve().parent)
    if run.is_run() and profile.resolve() == run.profile_file:
        raise InputError(f"{profile}: it belongs to a run, and must stay as it is; {OTHER_FILE}")
    try:
        return load_profile(profile).benchmark
    except InputError as error:
        way_out = f"{profile}: it exists already, and tasks are added only to a valid profile; {OTHER_FILE}"
        raise InputError(*error.problems, way_out) from None


def _names(paths: Sequence[Path], taken: set[str]) -> dict[Path, str]:
    """Names each dataset's task. A second "jan" is named after its folder too, as in "2027-jan"."""
    stems = Counter(map(_stem, paths))
    names = {}
    for path in paths:
        stem = (_stem(path) if stems[_stem(path)] == 1 else path.name) or "data"
        choices = chain([stem, f"{path.parent.name}-{stem}"], (f"{number}-{stem}" for number in count(2)))
        names[path] = next(
            name for choice in choices if (name := printable(choice)[: limits.NAME_LENGTH]) not in taken
        )
        taken.add(names[path])
    return names


def _as_checked(
    name: str, dataset: Dataset, existing: BenchmarkSettings | None, progress: Progress
) -> tuple[Dataset, Sequence[str]]:
    """Returns the dataset and the notes that `check` would give, or raises what it would."""
    entry = TaskSettings(name=name)
    if existing is None:
        protocol = protocols_for(dataset.kind or "classes")[0]
        benchmark = BenchmarkSettings.model_validate({"protocol": protocol, "tasks": [entry]})
    else:
        benchmark = existing.model_copy(update={"tasks": [*existing.tasks, entry]})
    dataset = tidied(dataset, entry)
    return dataset, load_entry(entry, benchmark, progress, listed=dataset)[0].notes


def _target(folder: Path, to: str | None) -> Path:
    if to is None:
        return folder / FILE_NAME if os.access(folder, os.W_OK) else Path(FILE_NAME)
    given = Path(os.path.expanduser(to))  # noqa: PTH111
    return given / FILE_NAME if given.is_dir() else given


def _write(target: Path, text: str, *, replacing: bool = False) -> None:
    try:
        content = text.encode()
        if replacing:
            # A rename would replace a read-only file too, and a link instead of what it points to.
            target.open("ab").close()
            mode = target.stat().st_mode
            write_atomically(target.resolve(), content, private=True)
            target.chmod(mode)
        else:
            with target.open("xb") as file:
                file.write(content)
    except UnicodeEncodeError:
        raise InputError(f"{target}: a task's path is not UTF-8, which TOML needs; rename it") from None
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error.strerror}; {OTHER_FILE}") from None


def _profile_text(datasets: dict[Path, Dataset], names: dict[Path, str], home: Path) -> str:
    suited = {path: protocols_for(dataset.kind or "classes")[0] for path, dataset in datasets.items()}
    protocol = Counter(suited.values()).most_common(1)[0][0]
    text = HEAD.format(
        fit=fit_line(datasets.values()),
        protocol=protocol,
        meaning=PROTOCOLS[protocol].meaning,
        shots=SHOTS if any(dataset.classes for dataset in datasets.values()) else "",
    )
    for path in sorted(datasets, key=lambda path: suited[path] != protocol):
        table = (
            "tasks]]"
            if suited[path] == protocol
            else f"holdout]]  # Scored only: {protocol} cannot train on it."
        )
        text += _table(table, _entry(names[path], path, home), datasets[path])
    return text


def _with_tasks(text: str, datasets: dict[Path, Dataset], names: dict[Path, str], home: Path) -> str:
    """Adds tasks to a profile's text, and keeps all that the user wrote."""
    entries = {path: _entry(names[path], path, home) for path in datasets}
    document = tomlkit.parse(text)
    listed = document.get("benchmark", {}).get("tasks")
    if not isinstance(listed, Array):
        added = (_table("tasks]]", entry, datasets[path]) for path, entry in entries.items())
        return text.rstrip("\n") + "\n" + "".join(added)
    # TOML lets no table follow a list that is written as `tasks = [...]`.
    for entry in entries.values():
        row = tomlkit.inline_table()
        row.update(entry)
        listed.append(row)
    return tomlkit.dumps(document)


def _entry(name: str, path: Path, home: Path) -> dict[str, str]:
    return {"name": name, "path": str(path.relative_to(home) if path.is_relative_to(home) else path)}


def _table(header: str, entry: dict[str, str], dataset: Dataset) -> str:
    text = f"\n[[benchmark.{header}\n# {_description(dataset)}\n{tomli_w.dumps(entry)}"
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
