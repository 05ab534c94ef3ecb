"""What `batch` and `resume --headless` make of their runs: JSON, tables, requirements and an exit code."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import typer

from picca_engine.contract.launching import run_job
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.requirements import (
    Requirement,
    Verdict,
    cells_behind,
    figure_names,
    judge_run,
    parse_requirements,
    store_verdicts,
)
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import ExitCode, InputError, PiccaError
from picca_tui.headless.entry import Batch, Entry, by_experiment
from picca_tui.headless.results import as_bullets, as_markdown, print_results, results_of
from picca_tui.output import open_console, print_json, say


def requirements_for(plans: Sequence[PlannedRun], texts: Sequence[str]) -> list[Requirement]:
    """Each must hold in every run, so each key must exist in every profile."""
    requirements: list[Requirement] = []
    for plan in {plan.source: plan for plan in plans}.values():
        try:
            requirements = parse_requirements(texts, figure_names(plan.profile))
        except InputError as error:
            raise InputError(*(f"{plan.source}: {problem}" for problem in error.problems)) from None
    return requirements


def keep_verdicts(run: RunFolder, verdicts: Sequence[Verdict]) -> None:
    """A run that the user may only read can still be checked."""
    try:
        if verdicts:
            store_verdicts(run, verdicts)
    except OSError as error:
        told = f"warning: {run.path}: the verdicts cannot be stored with the run: {error.strerror}"
        say(open_console(sys.stderr), told, "yellow")


@dataclass(frozen=True)
class Judge:
    requirements: Sequence[Requirement] = ()
    json: bool = False
    markdown_file: Path | None = None

    def __post_init__(self) -> None:
        # Found out now, and not after hours of training.
        try:
            self._append_markdown("")
        except PiccaError as error:
            raise InputError(*error.problems) from None

    def check_evidence(self, entries: Sequence[Entry]) -> None:
        """Stored scores answer for the data of today only if that is the data that they were measured on."""
        asked = [
            {"run": str(entry.run.path), "benchmark": entry.plan.profile.benchmark.model_dump(), "sets": sets}
            for entry in entries
            if entry.run and (sets := self._sets_behind(entry))
        ]
        if asked and (code := run_job("evidence", runs=asked)):
            raise typer.Exit(code)

    def _sets_behind(self, entry: Entry) -> list[str]:
        if (summary := entry.summary) is None:
            return []
        cells = [cell for one in self.requirements for cell in cells_behind(summary, one.key)]
        return sorted({cell.name for cell in cells if cell.score is not None} - set(summary["unscored"]))

    def on_end(self, entry: Entry) -> None:
        # Now, as the batch may be killed long before its last run ends.
        if entry.run:
            keep_verdicts(entry.run, self._verdicts(entry))
        if self.json and entry.summary:
            print_json(entry.summary)

    def conclude(self, batch: Batch) -> ExitCode:
        console = open_console(sys.stderr if self.json else sys.stdout)
        results = [results_of(group) for group in by_experiment(batch.entries)]
        for result in results if batch.finished or len(batch.entries) > 1 else ():
            print_results(console, result)
        checks = [
            (verdict.holds, f"{entry.plan.label}: {verdict.message}")
            for entry in batch.entries
            for verdict in self._verdicts(entry)
        ]
        errors = open_console(sys.stderr)
        for holds, line in [(True, "")] * bool(checks) + checks:
            say(errors, line, "green" if holds else "bold red")
        pages = [as_markdown(result) for result in results]
        for title, lines in (("Requirements", [line for _, line in checks]), ("Events", _events(batch))):
            pages += [f"#### {title}\n\n{as_bullets(lines)}\n"] if lines else []
        self._append_markdown("\n" + "\n".join(pages))
        met = all(holds for holds, _ in checks)
        return batch.exit_code or (ExitCode.DONE if met else ExitCode.REQUIREMENT_MISSED)

    def _verdicts(self, entry: Entry) -> list[Verdict]:
        finished = entry.summary if entry.status == "finished" else None
        return judge_run(self.requirements, finished) if finished else []

    def _append_markdown(self, text: str) -> None:
        try:
            if self.markdown_file:
                with self.markdown_file.open("a", encoding="utf-8") as file:
                    file.write(text)
        except OSError as error:
            raise PiccaError(
                f"--summary {self.markdown_file}: cannot be written: {error.strerror}; "
                "name a file in a folder that exists"
            ) from None


def _events(batch: Batch) -> list[str]:
    """Alerts and the reasons for unhappy ends, which a CI page would otherwise leave to the log."""
    lines = []
    for entry in batch.entries:
        if entry.run and entry.summary:
            lines += [f"{entry.plan.label}: alert: {alert.message}" for alert in entry.run.state().alerts]
            if entry.status != "finished":
                reason = "; ".join(entry.summary["message"].splitlines())
                lines.append(f"{entry.plan.label}: {entry.status}{f': {reason}' if reason else ''}")
    return lines
