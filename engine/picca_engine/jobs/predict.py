"""`picca-tui predict`: the likeliest labels of some images, under the base model and the served one."""

import json
import os
import sys
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from picca_engine.api.labels import class_names, resolve_labels
from picca_engine.api.task_ends import find_task_end
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.files import walk_images
from picca_engine.data.images import FileImage
from picca_engine.errors import ExitCode, InputError, printable
from picca_engine.stored import FORMAT

LOG_WIDTH = 1_000
Ranked = list[dict[str, Any]]


def main(
    run: str,
    images: list[str],
    labels: list[str] | None,
    template: str | None,
    top: int,
    after: str | None,
    device: str,
    as_json: bool,
) -> int:
    task_end = find_task_end(RunFolder(Path(run)), after)
    tasks = task_end.entries()
    if labels is None and not (labels := class_names(tasks)):
        raise InputError(f"{run}: it has learned no classes; give the labels, as in --labels cat,dog")
    resolve_labels(labels, template, tasks)
    files, problems = _readable(images)
    if files:
        from picca_engine.api.model import model_at, named
        from picca_engine.api.restore import in_full_precision

        model = model_at(task_end, in_full_precision(device))
        rows: list[dict[str, Any]] = []
        for base, served in model.predict_beside_base(files, labels, template):
            for answer, *scores in zip(
                named(served, labels), base.scores.tolist(), served.scores.tolist(), strict=True
            ):
                before, now = (_ranked(each, labels, top) for each in scores)
                rows.append({"image": files[len(rows)], **answer._asdict(), "before": before, "after": now})
        if as_json:
            print(*(json.dumps({"format": FORMAT, **row}) for row in rows), sep="\n")
        else:
            _print_table(rows, task_end.tasks[-1] if task_end.tasks else "no task")
        if task_end.run.profile().model.name == "bridge":
            print("The model is bridge, a small stand-in. It is not CLIP.", file=sys.stderr)
    if problems:
        raise InputError(*problems)
    return ExitCode.DONE


def _readable(paths: list[str]) -> tuple[list[str], list[str]]:
    """Returns (files, problems), so that one bad image costs none of the others their answer."""
    files, problems = [], []
    for path in paths:
        try:
            images = list(walk_images(path)) if os.path.isdir(path) else [path]  # noqa: PTH112 (never raises)
        except OSError as error:
            problems.append(f"{error.filename}: {error.strerror}")
            continue
        if not images:
            problems.append(f"{path}: it holds no images; name image files, or a folder of them")
        for file in images:
            try:
                FileImage(file).verify()
                files.append(file)
            except OSError as error:
                problems.append(f"{file}: {error.strerror or error}")
    return files, problems


def _ranked(scores: list[float], labels: list[str], top: int) -> Ranked:
    best = sorted(zip(labels, scores, strict=True), key=lambda pair: -pair[1])[:top]
    return [{"label": label, "score": round(100 * score, 4)} for label, score in best]


def _print_table(rows: list[dict[str, Any]], task: str) -> None:
    titles = ("image", "base model", "%", f"after {task}", "%")
    columns = [
        Column(Text(printable(title)), justify="right" if title == "%" else "left", overflow="fold")
        for title in titles
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        file = row["image"]
        before, after = (
            [(guess["label"], f"{guess['score']:z.1f}") for guess in row[key]] for key in ("before", "after")
        )
        if row["label"] is None:
            # Scores among labels that are all wrong would only mislead.
            after = [("(none of these)", "")]
        for rank, guesses in enumerate(zip_longest(before, after, fillvalue=("", ""))):
            cells = [cell for guess in guesses for cell in guess]
            texts = (Text(printable(cell)) for cell in ("" if rank else file, *cells))
            table.add_row(*texts, style="dim" if rank else "")
    Console(width=None if sys.stdout.isatty() else LOG_WIDTH).print(table)
