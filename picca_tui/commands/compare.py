"""`picca-tui compare`"""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.comparing.formats import as_csv, as_json, as_results
from picca_tui.comparing.groups import Comparison, Member, find_runs
from picca_tui.comparing.settings import stored_settings
from picca_tui.headless.results import as_markdown, print_results
from picca_tui.output import has_terminal, open_console, print_json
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
        from picca_tui.app import watch_compared

        view = ViewOptions(ascii, theme, refresh)
        raise typer.Exit(watch_compared(folders, logs=logs, view=view, group_seeds=not each))
    members = [Member(run, stored_settings(run), run.state()) for run in folders]
    comparison = Comparison(members, group_seeds=not each)
    results = as_results(comparison, "+-" if ascii or "utf" not in sys.stdout.encoding.lower() else "±")
    if json or format is Format.JSON:
        print_json(as_json(comparison))
    elif format is Format.TABLE:
        print_results(open_console(sys.stdout), results)
    else:
        print(as_csv(comparison) if format is Format.CSV else as_markdown(results), end="")
