"""The commands that show results: `compare` and `report`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.headless.results import as_markdown, print_results
from picca_tui.output import has_terminal, open_console, print_json, say
from picca_tui.reports.compare import as_csv, as_json, as_results
from picca_tui.reports.comparison import Comparison, Group, Member, differing_keys, find_runs, stored_settings
from picca_tui.reports.document import Document, counted
from picca_tui.reports.folder import write_report
from picca_tui.reports.of_runs import describe, run_notes, run_sections
from picca_tui.studies.running import study_document
from picca_tui.studies.study import find_study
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
    members = [Member(run, stored_settings(run), run.state()) for run in folders]
    comparison = Comparison(members, group_seeds=not each)
    results = as_results(comparison, "+-" if ascii or "utf" not in sys.stdout.encoding.lower() else "±")
    if json or format is Format.JSON:
        print_json(as_json(comparison))
    elif format is Format.TABLE:
        print_results(open_console(sys.stdout), results)
    else:
        print(as_csv(comparison) if format is Format.CSV else as_markdown(results), end="")


SCORING = ("benchmark.protocol", "benchmark.split", "benchmark.tasks", "evaluation.gallery")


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
    studies = [study for name in runs if (study := find_study(name, logs))]
    if studies and (len(runs) > 1 or each):
        raise InputError(f"{studies[0].folder} is a study, which has a report of its own; name it alone")
    if studies:
        groups = studies[0].groups
    else:
        members = [Member(run, stored_settings(run), run.state()) for run in find_runs(runs, logs)]
        groups = _with_distinct_labels(Comparison(members, group_seeds=not each).groups)
    if not any(group.finished for group in groups):
        raise InputError(
            f"{', '.join(runs)}: no run has finished yet; `picca-tui runs` shows each one's status"
        )
    document = study_document(studies[0], in_full=True) if studies else _of_runs(groups)
    page = write_report(replace(document, title=title or document.title), to)
    say(open_console(sys.stdout), str(page))


def _with_distinct_labels(groups: list[Group]) -> list[Group]:
    if len({group.label for group in groups}) == len(groups):
        return groups
    return [Group(group.letter, f"{group.letter}: {group.label}", group.members) for group in groups]


def _of_runs(groups: list[Group]) -> Document:
    labels = [group.label for group in groups]
    title = ", ".join(labels) if len(labels) <= 3 else counted(len(labels), "experiment")
    subtitle = f"{describe(groups)}; {counted(sum(len(group.members) for group in groups), 'run')}"
    return Document(title, subtitle, run_sections(groups), [*run_notes(groups), *_doubts(groups)])


def _doubts(groups: list[Group]) -> Iterator[str]:
    """What a study rules out by its design."""
    differing = differing_keys([member.settings for group in groups for member in group.finished])
    if unlike := [key for key in SCORING if key in differing]:
        yield f"The runs differ in {' and '.join(unlike)}, so their scores measure different things."
    for group in groups:
        if len({member.seed for member in group.finished}) < len(group.finished):
            yield f"{group.label} holds a seed more than once, so its spread is too small."
