"""The commands that show results: `compare` and `report`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.output import has_terminal, open_console, print_json, say
from picca_tui.reports.compare import as_csv, as_document, as_json
from picca_tui.reports.comparison import Comparison, Member, find_runs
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
        typer.Argument(
            metavar="[RUN]...",
            help="Run folders, their names, or folders of runs. Default: every run.",
            autocompletion=options.complete_run,
        ),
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
    comparison = Comparison([Member.of(run) for run in folders], group_seeds=not each)
    document = as_document(comparison, "+-" if ascii else "±")
    if json or format is Format.JSON:
        print_json(as_json(comparison))
    elif format is Format.TABLE:
        print_document(open_console(sys.stdout), document)
    else:
        print(as_csv(comparison) if format is Format.CSV else as_markdown(document), end="")


def report(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="Run folders, their names or folders of runs; or one study, by its folder or name.",
            autocompletion=options.complete_run,
        ),
    ],
    to: Annotated[Path, typer.Option("--to", metavar="DIR", help="The folder to write.")],
    title: Annotated[str | None, typer.Option("--title", metavar="TEXT", help="The page's title.")] = None,
    each: Annotated[bool, typer.Option("--each", help="Show each run alone: do not group seeds.")] = False,
    logs: options.Logs = options.DEFAULT_LOGS,
) -> None:
    """Write a self-contained HTML page, figures as PDF and PNG, and tables as Markdown, LaTeX and CSV."""
    from picca_tui.reports.folder import write_report
    from picca_tui.reports.of_runs import runs_document
    from picca_tui.studies.running import study_document
    from picca_tui.studies.study import find_study

    studies = [study for name in runs if (study := find_study(name, logs))]
    if studies and (len(runs) > 1 or each):
        raise InputError(f"{studies[0].folder} is a study, which has a report of its own; name it alone")
    if studies:
        groups = studies[0].groups
    else:
        groups = Comparison([Member.of(run) for run in find_runs(runs, logs)], group_seeds=not each).groups
    if not any(group.finished for group in groups):
        raise InputError(
            f"{', '.join(runs)}: no run has finished yet; `picca-tui runs` shows each one's status"
        )
    document = study_document(studies[0], in_full=True) if studies else runs_document(groups)
    page = write_report(replace(document, title=title or document.title), to)
    say(open_console(sys.stdout), str(page))
