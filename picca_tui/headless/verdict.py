"""What `batch` and `resume --headless` make of their runs: JSON, tables, requirements and an exit code."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from picca_engine.contract.errors import ExitCode, InputError, PiccaError
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.requirements import Requirement, figure_names, figures_of, parse_requirements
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


@dataclass(frozen=True)
class Verdict:
    requirements: Sequence[Requirement] = ()
    json: bool = False
    markdown_file: Path | None = None

    def __post_init__(self) -> None:
        # Found out now, and not after hours of training.
        try:
            self._append_markdown("")
        except PiccaError as error:
            raise InputError(*error.problems) from None

    def on_end(self, entry: Entry) -> None:
        if self.json and entry.summary:
            print_json(entry.summary)

    def conclude(self, batch: Batch) -> ExitCode:
        console = open_console(sys.stderr if self.json else sys.stdout)
        results = [results_of(group) for group in by_experiment(batch.entries)]
        for result in results if batch.finished or len(batch.entries) > 1 else ():
            print_results(console, result)
        checks = list(self._checks(batch))
        errors = open_console(sys.stderr)
        for holds, line in [(True, "")] * bool(checks) + checks:
            say(errors, line, "green" if holds else "bold red")
        pages = [as_markdown(result) for result in results]
        for title, lines in (("Requirements", [line for _, line in checks]), ("Events", _events(batch))):
            pages += [f"#### {title}\n\n{as_bullets(lines)}\n"] if lines else []
        self._append_markdown("\n" + "\n".join(pages))
        met = all(holds for holds, _ in checks)
        return batch.exit_code or (ExitCode.DONE if met else ExitCode.REQUIREMENT_MISSED)

    def _checks(self, batch: Batch) -> Iterator[tuple[bool, str]]:
        for entry in batch.entries:
            if entry.summary and entry.status == "finished":
                figures = figures_of(entry.summary)
                for requirement in self.requirements:
                    yield requirement.holds(figures), f"{entry.plan.label}: {requirement.describe(figures)}"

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
