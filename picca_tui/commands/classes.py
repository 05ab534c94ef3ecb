"""The command that lists a run's classes, or makes a run in which some are dropped, renamed or merged."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from picca_engine.contract.class_edits import describe_edits
from picca_engine.contract.diff import ClassChange, class_changes, final_side, stored_diff
from picca_engine.contract.new_run import finished_run, learned_classes, plan_edits
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError, counted
from picca_engine.host.text import class_key
from picca_engine.stored import FORMAT
from picca_tui.commands import options
from picca_tui.commands.options import option
from picca_tui.output import open_console, print_json, tell
from picca_tui.reports.document import NOT_CLIP, Document, Section, print_document
from picca_tui.reports.tables import ESTIMATE_NOTE, Cell, Column, Estimated, Table

COLUMNS = [Column("Class"), Column("Tasks"), Column("Test images", 0), Column("Score", 1)]


def classes(
    run: options.RunName,
    drop: Annotated[list[str] | None, option("--drop", "NAME", "Remove this class. Repeatable.")] = None,
    rename: Annotated[
        list[str] | None, option("--rename", "OLD=NEW", "Rename a class, or merge it into NEW. Repeatable.")
    ] = None,
    name: options.Name = None,
    require: options.Require = None,
    overrides: Annotated[
        list[str] | None, option("--set", "KEY=VALUE", "Change where it runs, as in train.device=cpu.")
    ] = None,
    force: options.Force = False,
    trust_code: options.TrustCode = False,
    json: options.Json = False,
    summary: options.SummaryFile = None,
    logs: options.Logs = options.DEFAULT_LOGS,
) -> None:
    """List a finished run's classes. --drop and --rename make a new run of it, with no training and no data.

    Exit codes: 0 done, 1 the run failed, 2 bad input, 3 a --require was missed, 130 interrupted.
    """
    folder = finished_run(run, logs, "classes")
    if not (drop or rename):
        if name or require or overrides or summary:
            raise InputError(
                "--name, --require, --set and --summary are for a new run; add --drop or --rename"
            )
        return _print_classes(folder, json=json)
    from picca_tui.headless.lineup import QueuedRun, adjust
    from picca_tui.headless.results import Judge, requirements_for
    from picca_tui.headless.scheduler import run_entries

    entry = QueuedRun(
        plan_edits(folder, drop or [], rename or [], logs, name, force=force, trust_code=trust_code)
    )
    if overrides:
        adjust(entry, folder, overrides)
    judge = Judge(requirements_for([entry.plan], require or []), json, summary)
    judge.begin([entry])
    names = [each for of_task in learned_classes(folder).values() for each in of_task]
    tell("\n".join(describe_edits(entry.plan.class_edits, names)))
    raise typer.Exit(judge.conclude(run_entries([entry], logs, on_end=judge.on_end)))


def _print_classes(run: RunFolder, *, json: bool) -> None:
    names: dict[str, str] = {}
    tasks: dict[str, dict[str, None]] = {}
    for task, of_task in learned_classes(run).items():
        for name in of_task:
            names[class_key(name)] = name
            tasks.setdefault(class_key(name), {})[task] = None
    diff = stored_diff(final_side(run))
    parts: dict[str, list[ClassChange]] = {key: [] for key in names}
    for change in (
        *class_changes(diff.tasks),
        *(each for task in diff.tasks for each in task.estimated_classes),
    ):
        parts[class_key(change.name)].append(change)
    rows: list[list[Cell]] = []
    for key, name in names.items():
        images = sum(part.images for part in parts[key])
        score = _pooled(parts[key]) if images else None
        rows.append([name, ", ".join(tasks[key]), images or None, score])
        if json:
            measured, estimate = (None, score) if isinstance(score, Estimated) else (score, None)
            estimated = estimate and dict(zip(("score", "low", "high"), estimate, strict=True))
            about = {"format": FORMAT, "class": name, "tasks": list(tasks[key]), "images": images}
            print_json(about | {"score": measured, "estimated": estimated})
    notes = [
        ESTIMATE_NOTE * any(isinstance(row[-1], Estimated) for row in rows),
        "A class without a score has no test images and no estimate." * any(row[-1] is None for row in rows),
        NOT_CLIP * (diff.model == "bridge"),
    ]
    table = Table("The served model's accuracy on each class, in percent", COLUMNS, rows)
    subtitle = counted(len(rows), "label")
    if not json:
        print_document(
            open_console(sys.stdout),
            Document(run.name, subtitle, [Section("", [table])], list(filter(None, notes))),
        )


def _pooled(parts: Sequence[ClassChange]) -> float | Estimated:
    """Returns a class's score over all its tasks' images, which is an estimate if any part of it is."""
    images = sum(part.images for part in parts)
    weighted = [
        [part.images / images * score for score in (part.after, *(part.bounds or [part.after] * 2))]
        for part in parts
    ]
    estimate = Estimated(*(round(sum(column), 4) for column in zip(*weighted, strict=True)))
    return estimate if any(part.bounds for part in parts) else estimate.value
