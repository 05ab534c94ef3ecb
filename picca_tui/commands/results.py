"""The commands that show results: `compare`, `diff` and `report`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from picca_engine.contract.diff import Diff
from picca_engine.contract.launching import Job
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.commands.options import option, run_argument
from picca_tui.output import has_terminal, never_fail_to_spell, open_console, print_json, say
from picca_tui.reports.compare import as_csv, as_document, as_json
from picca_tui.reports.comparison import Comparison, Member, find_runs
from picca_tui.reports.diff import diff_as_json, print_diff
from picca_tui.reports.document import as_markdown, print_document
from picca_tui.view_options import AsciiOption, RefreshOption, Theme, ThemeOption, ViewOptions


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"
    JSON = "json"


def compare(
    runs: Annotated[
        list[str] | None,
        run_argument("[RUN]...", "Run folders, their names, or folders of runs. Default: every run."),
    ] = None,
    logs: options.Logs = options.DEFAULT_LOGS,
    format: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.TABLE,
    json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    each: Annotated[bool, typer.Option("--each", help="A row for each run: do not group seeds.")] = False,
    curves: Annotated[bool, typer.Option("--curves", help="Overlay the curves on a full screen.")] = False,
    ascii: AsciiOption = False,
    theme: ThemeOption = Theme.DARK,
    refresh: RefreshOption = 1.0,
) -> None:
    """Set runs side by side: their results, with seeds as mean and spread, and the settings that differ."""
    folders = find_runs(runs or [], logs)
    if curves:
        if not has_terminal():
            raise InputError("--curves needs a terminal (with ssh, add -t); leave it out to print the tables")
        from picca_tui.dashboard.app import watch_compared

        view = ViewOptions(ascii, theme, refresh)
        raise typer.Exit(watch_compared(folders, logs=logs, view=view, group_seeds=not each))
    comparison = _comparison(folders, each)
    if json or format is Format.JSON:
        return print_json(as_json(comparison))
    if format is Format.CSV:
        return print(as_csv(comparison), end="")
    if ascii:
        never_fail_to_spell("ascii")
    if format is Format.MARKDOWN:
        return print(as_markdown(as_document(comparison)), end="")
    return print_document(open_console(sys.stdout), as_document(comparison))


def _comparison(runs: list[RunFolder], each: bool) -> Comparison:
    return Comparison([Member.of(run) for run in runs], group_seeds=not each)


Stored = Annotated[
    bool, typer.Option("--stored", help="Use the stored figures alone: at once, and with no single image.")
]


def diff(
    run: options.RunName,
    other: Annotated[
        str | None,
        run_argument("[OTHER]", "The run to compare it with. Default: its parent, or else the base model."),
    ] = None,
    since: Annotated[
        str | None, option("--since", "TASK", "Against its own model, or OTHER's, after this task.")
    ] = None,
    after: options.After = None,
    top: Annotated[int, option("--top", "N", "Rows shown of each list.", min=1)] = 15,
    stored: Stored = False,
    overrides: Annotated[
        list[str] | None, option("--set", "KEY=VALUE", "Where data lies now, as in benchmark.root=DIR.")
    ] = None,
    device: options.Device = "auto",
    json: options.Json = False,
    logs: options.Logs = options.DEFAULT_LOGS,
) -> None:
    """Show what a run changed: for each task, class and image, and for a vector index of the old model.

    Both models label RUN's test images again. Where those are gone, the stored figures are shown.
    """
    models = {"other": None if other is None else find_run(other, logs).path, "since": since, "after": after}
    changes = _diff_of(find_run(run, logs), **models, stored=stored, overrides=overrides or [], device=device)
    if json:
        print_json(diff_as_json(changes))
    else:
        print_diff(open_console(sys.stdout), changes, top)


def _diff_of(run: RunFolder, **arguments: Any) -> Diff:
    with Job("diff", {"run": run.path, **arguments}) as job:
        if code := job.wait():
            raise typer.Exit(code)
        return Diff.model_validate(job.result())


def report(
    runs: Annotated[
        list[str],
        run_argument(
            "RUN...", "Run folders, their names or folders of runs; or one study, by its folder or name."
        ),
    ],
    to: Annotated[Path, option("--to", "DIR", "The folder to write.", callback=options.expand_home)],
    title: Annotated[str | None, option("--title", "TEXT", "The page's title.")] = None,
    each: Annotated[bool, typer.Option("--each", help="Show each run alone: do not group seeds.")] = False,
    since: Annotated[
        str | None, option("--since", "TASK", "For a single run: its changes since this task ended.")
    ] = None,
    stored: Stored = False,
    thumbnails: Annotated[
        bool,
        typer.Option("--thumbnails", help="For a single run: embed test images that it broke and fixed."),
    ] = False,
    device: options.Device = "auto",
    logs: options.Logs = options.DEFAULT_LOGS,
) -> None:
    """Write a self-contained HTML page, figures as PDF and PNG, and tables as Markdown, LaTeX and CSV."""
    from picca_tui.reports.folder import check_room, write_report
    from picca_tui.reports.of_runs import runs_document
    from picca_tui.studies.running import study_document
    from picca_tui.studies.study import find_study

    studies = [study for name in runs if (study := find_study(name, logs))]
    if studies and (len(runs) > 1 or each):
        raise InputError(f"{studies[0].folder} is a study, which has a report of its own; name it alone")
    groups = studies[0].groups if studies else _comparison(find_runs(runs, logs), each).groups
    if not any(group.finished for group in groups):
        raise InputError(
            f"{', '.join(runs)}: no run has finished yet; `picca-tui runs` shows each one's status"
        )
    check_room(to)
    finished = [member.run for group in groups for member in group.finished]
    if (since is not None or thumbnails) and (studies or len(finished) != 1):
        flag = "--thumbnails" if thumbnails else f"--since {since}"
        raise InputError(f"{flag}: it takes a single finished run; name one, or leave it out")
    if thumbnails and stored:
        raise InputError("--thumbnails: it needs the images, which --stored does not read; leave one out")
    if studies:
        document = study_document(studies[0], in_full=True)
    elif len(finished) == 1:
        changes = _diff_of(finished[0], since=since, stored=stored, device=device, thumbnails=thumbnails)
        document = runs_document(groups, changes)
    else:
        document = runs_document(groups)
    page = write_report(replace(document, title=title or document.title), to)
    say(open_console(sys.stdout), str(page))
