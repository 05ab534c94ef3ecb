"""`picca-tui predict`: the likeliest labels of some images, under the base model and the served one."""

import json
import os
import sys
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
        from picca_engine.api.model import model_at
        from picca_engine.api.restore import in_full_precision

        model = model_at(task_end, in_full_precision(device))
        before: list[Ranked] = []
        now: list[Ranked] = []
        for base_scores, scores in model.classify_beside_base(files, labels, template):
            before += [_ranked(row, labels, top) for row in base_scores.tolist()]
            now += [_ranked(row, labels, top) for row in scores.tolist()]
        rows = list(zip(files, before, now, strict=True))
        if as_json:
            for file, was, is_now in rows:
                print(json.dumps({"format": FORMAT, "image": file, "before": was, "after": is_now}))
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


def _print_table(rows: list[tuple[str, Ranked, Ranked]], task: str) -> None:
    titles = ("image", "base model", "%", f"after {task}", "%")
    columns = [
        Column(Text(printable(title)), justify="right" if title == "%" else "left", overflow="fold")
        for title in titles
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for file, before, after in rows:
        for rank, guesses in enumerate(zip(before, after, strict=True)):
            cells = [cell for guess in guesses for cell in (guess["label"], f"{guess['score']:z.1f}")]
            texts = (Text(printable(cell)) for cell in ("" if rank else file, *cells))
            table.add_row(*texts, style="dim" if rank else "")
    Console(width=None if sys.stdout.isatty() else LOG_WIDTH).print(table)
