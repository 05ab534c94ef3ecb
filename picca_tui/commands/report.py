"""`picca-tui report`"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.comparing.groups import Comparison, Group, Member, find_runs
from picca_tui.comparing.settings import differing_keys, stored_settings
from picca_tui.output import open_console, say
from picca_tui.reporting.document import Document, counted
from picca_tui.reporting.folder import write_report
from picca_tui.reporting.of_runs import describe, run_notes, run_sections
from picca_tui.studies.outcome import study_document
from picca_tui.studies.stored import find_study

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
