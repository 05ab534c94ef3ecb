"""Trains what a study lacks, and gives its results so far, as a document and as JSON."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from picca_engine.errors import ExitCode, InputError, counted
from picca_engine.stored import FORMAT
from picca_tui.headless.lineup import Outcome, QueuedRun, line_up
from picca_tui.headless.scheduler import run_entries
from picca_tui.output import open_console, print_json, tell
from picca_tui.reports.comparison import Member
from picca_tui.reports.document import Document, Section, print_document
from picca_tui.reports.experiments import results_table
from picca_tui.reports.of_runs import describe, run_notes, run_sections
from picca_tui.reports.tables import Column, Table, print_table, to_records
from picca_tui.studies.kinds import KINDS
from picca_tui.studies.planning import Arm
from picca_tui.studies.study import Study


def run_study(
    planned: Study, arms: Sequence[Arm], logs: Path, gpus: list[int], jobs: int, *, json: bool
) -> int:
    """Trains and prints a study, and returns the command's exit code."""
    entries = _lined_up(arms, logs)
    planned.write()
    batch = _train(entries, len(arms), logs, gpus, jobs)
    code: int = batch.exit_code
    if (measure := KINDS[planned.record.kind].measure) and not batch.interrupted:
        measured = measure(planned, gpus[0] if gpus else None)
        code = code or (measured if measured in (ExitCode.DONE, ExitCode.INTERRUPTED) else ExitCode.FAILED)
    document = study_document(planned, in_full=False)
    if batch.finished:
        print_document(open_console(sys.stderr if json else sys.stdout), document)
    if json:
        print_json(study_json(planned, document))
    if code:
        tell("\nThe study is not complete. The same command goes on with it.", "yellow")
    if batch.finished:
        tell(f"\nFor its figures: picca-tui report {shlex.quote(str(planned.folder))} --to DIR")
    return code


def list_planned(arms: Sequence[Arm], logs: Path, *, json: bool) -> None:
    labels = {plan.label: arm.variant.label for arm in arms for plan in arm.plans}
    rows = [
        {
            "variant": labels[entry.plan.label],
            "seed": entry.plan.profile.train.seed,
            "plan": "done" if entry.summary else "resume" if entry.run and not entry.start_over else "start",
            "run": entry.plan.label,
        }
        for entry in _lined_up(arms, logs)
    ]
    if json:
        for row in rows:
            print_json(row)
        return
    cells = [list(map(str, row.values())) for row in rows]
    print_table(open_console(sys.stdout), Table("", [Column(key.title()) for key in rows[0]], cells))


def _lined_up(arms: Sequence[Arm], logs: Path) -> list[QueuedRun]:
    """Queues the runs seed by seed, so that a study that is cut short has every variant."""
    plans = [plan for seed in zip(*(arm.plans for arm in arms), strict=True) for plan in seed]
    return line_up(plans, logs, resume=True)


def _train(entries: list[QueuedRun], variants: int, logs: Path, gpus: list[int], jobs: int) -> Outcome:
    waiting = [entry for entry in entries if entry.exit_code is None]
    done = len(entries) - len(waiting)
    tell(f"{counted(len(entries), 'run')} of {counted(variants, 'variant')}; {done} done already", "bold")

    def count(ended: QueuedRun) -> None:
        # A terminal has a bar for this.
        if ended in waiting and not sys.stderr.isatty():
            tell(f"{sum(entry.exit_code is not None for entry in entries)}/{len(entries)} runs ended")

    if not waiting:
        return Outcome(entries)
    return run_entries(entries, logs, devices=gpus, jobs=jobs, on_end=count)


def study_document(study: Study, *, in_full: bool) -> Document:
    """Returns a study's analysis and results, and `in_full` all else that a report on runs has."""
    record = study.record
    groups = study.groups
    if record.kind not in KINDS:
        raise InputError(f"{study.folder}: its kind is {record.kind!r}, which is unknown; upgrade picca-tui")
    kind = KINDS[record.kind]
    general = run_sections(groups) if in_full else [Section("Results", [results_table(groups)])]
    notes = [*record.left_out, *run_notes(groups, in_full=in_full)]
    if missing := len(groups) * len(record.seeds) - sum(len(group.members) for group in groups):
        notes.append(f"{counted(missing, 'run')} not started, or gone. Repeat the study's command to go on.")
    size = f"{counted(len(groups), 'variant')}, {counted(len(record.seeds), 'seed')}"
    sections = [general[0], kind.analyse(study)] if not in_full else [kind.analyse(study), *general]
    return Document(kind.title, f"{record.profile} ({describe(groups)}; {size})", sections, notes)


def study_json(study: Study, document: Document) -> dict[str, Any]:
    def describe_run(run: Member) -> dict[str, Any]:
        return {
            "run_dir": str(run.run.path),
            "seed": run.seed,
            "status": run.state.status,
            "scores": run.scores,
        }

    variants = [
        {
            "label": variant.label,
            "overrides": variant.overrides,
            "runs": list(map(describe_run, group.members)),
        }
        for variant, group in zip(study.record.variants, study.groups, strict=True)
    ]
    return {
        "format": FORMAT,
        "study_dir": str(study.folder.resolve()),
        **study.record.model_dump(include={"kind", "profile", "seeds", "metric"}),
        "variants": variants,
        "tables": {table.name: to_records(table) for table in document.tables},
        "notes": document.notes,
    }
