"""What a batch makes of its runs: its output, the verdicts of --require and an exit code."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import typer

from picca_engine.contract import requirements as required
from picca_engine.contract.class_gates import Gates, gate_names, is_gate
from picca_engine.contract.judging import judge
from picca_engine.contract.launching import run_job
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.requirements import Requirement, Verdict, read_verdicts, unjudged
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import ExitCode, InputError, PiccaError
from picca_tui.headless.lineup import Outcome, QueuedRun
from picca_tui.headless.scores import batch_document
from picca_tui.output import open_console, print_json, tell, warn
from picca_tui.reports.document import as_markdown, print_document
from picca_tui.reports.tables import markdown_page


def requirements_for(plans: Sequence[PlannedRun], texts: Sequence[str]) -> list[Requirement]:
    """Parses --require. Each must hold in every run, so its key must exist in every profile."""
    requirements: list[Requirement] = []
    for plan in {plan.source: plan for plan in plans}.values():
        keys = [*required.figure_names(plan.profile), *gate_names(plan.profile)]
        try:
            requirements = required.parse_requirements(texts, keys)
        except InputError as error:
            raise InputError(*(f"{plan.source}: {problem}" for problem in error.problems)) from None
    return requirements


def keep_verdicts(
    run: RunFolder, verdicts: Sequence[Verdict], scope: str = "", *, settles: bool = False
) -> None:
    """Stores verdicts, with `scope` after each key and message. A read-only run only gets a warning."""
    scoped = [
        verdict.model_copy(update={"key": verdict.key + scope, "message": verdict.message + scope})
        for verdict in verdicts
    ]
    try:
        if verdicts:
            required.store_verdicts(run, scoped, settles=settles)
    except OSError as error:
        warn(f"{run.path}: the verdicts cannot be stored with the run: {error.strerror}")


@dataclass(frozen=True)
class Judge:
    requirements: Sequence[Requirement] = ()
    json: bool = False
    markdown_file: Path | None = None
    _verdicts: dict[QueuedRun, list[Verdict]] = field(default_factory=dict, init=False)
    _unfinished: set[QueuedRun] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        # A file that cannot be written is refused now, and not after hours of training.
        try:
            self._append_markdown("")
        except PiccaError as error:
            raise InputError(*error.problems) from None

    def begin(self, entries: Sequence[QueuedRun]) -> None:
        """Stores the requirements with each unfinished run, so that whatever finishes it judges them."""
        self.check_evidence(entries)
        self._unfinished.update(entry for entry in entries if entry.status != "finished")
        for entry in self._unfinished if self.requirements else ():
            entry.plan = replace(entry.plan, requirements=tuple(map(str, self.requirements)))
            if entry.run and entry.run.is_run():
                try:
                    required.store_requirements(entry.run, self.requirements)
                except OSError as error:
                    raise InputError(
                        f"{entry.run.path}: cannot be written: {error.strerror}; resume a copy of it"
                    ) from None

    def check_evidence(self, entries: Sequence[QueuedRun]) -> None:
        """Exits if the stored scores that will be judged were measured on other data than today's.

        A misspelt class is found out here too, and not after hours of training.
        """
        runs = [
            {"run": str(entry.run.path), "benchmark": entry.plan.profile.benchmark.model_dump(), "sets": sets}
            for entry in entries
            if entry.run and (sets := self._sets_behind(entry))
        ]
        keys = [gate.key for gate in self.requirements if gate.key.startswith(required.CLASS)]
        plans = [
            {
                "source": entry.plan.source,
                "benchmark": entry.plan.profile.benchmark.model_dump_json(),
                "run": entry.run.path if entry.run and entry.run.has_progress() else entry.plan.parent,
                "edits": entry.plan.class_edits,
            }
            for entry in (entries if keys else ())
        ]
        if (runs or plans) and (code := run_job("evidence", runs=runs, plans=plans, class_keys=keys)):
            raise typer.Exit(code)

    def _sets_behind(self, entry: QueuedRun) -> list[str]:
        if (summary := entry.summary) is None or entry.run is None:
            return []
        gates = Gates(entry.run)
        names: set[str] = set()
        for key in (requirement.key for requirement in unjudged(entry.run, self.requirements)):
            if is_gate(key):
                names.update(gates.sets_behind(key))
            else:
                cells = required.cells_behind(summary, key)
                names.update(cell.name for cell in cells if cell.score is not None)
        return sorted(names - set(summary["unscored"]))

    def on_end(self, entry: QueuedRun) -> None:
        # A run is judged at once, as the batch may be killed long before its last run ends.
        if entry.run and entry.status == "finished":
            self._verdicts[entry] = self._judged(entry.run, all_stored=entry in self._unfinished)
        if self.json and entry.summary:
            print_json(entry.summary)

    def conclude(self, batch: Outcome) -> ExitCode:
        document = batch_document(batch.entries)
        if batch.finished or len(batch.entries) > 1:
            print_document(open_console(sys.stderr if self.json else sys.stdout), document)
        checks = [
            (verdict.holds, f"{entry.plan.label}: {verdict.message}")
            for entry in batch.entries
            for verdict in self._verdicts.get(entry, ())
        ]
        for holds, line in [(True, "")] * bool(checks) + checks:
            tell(line, "green" if holds else "bold red")
        pages = [as_markdown(document)]
        for title, lines in (("Requirements", [line for _, line in checks]), ("Events", _events(batch))):
            pages += [markdown_page(title, [], lines, level=4)] if lines else []
        self._append_markdown("\n" + "\n".join(pages))
        met = all(holds for holds, _ in checks)
        return batch.exit_code or (ExitCode.DONE if met else ExitCode.REQUIREMENT_MISSED)

    def _judged(self, run: RunFolder, *, all_stored: bool) -> list[Verdict]:
        """Judges a run. Its stored verdicts count too, except in a new check of a run that had finished."""
        # The engine that finished the run has judged what `begin` stored.
        verdicts = judge(run, run.state(), unjudged(run, () if all_stored else self.requirements))
        keys = {verdict.key for verdict in verdicts}
        stored = read_verdicts(run) if all_stored or not self.requirements else []
        keep_verdicts(run, verdicts, settles=True)
        return [*(verdict for verdict in stored if verdict.key not in keys), *verdicts]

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


def _events(batch: Outcome) -> list[str]:
    """Lists alerts and the reasons for early ends, which a CI page would otherwise leave to the log."""
    lines = []
    for entry in batch.entries:
        if entry.run and entry.summary:
            lines += [f"{entry.plan.label}: alert: {alert.message}" for alert in entry.run.state().alerts]
            if entry.status != "finished":
                reason = "; ".join(entry.summary["message"].splitlines())
                lines.append(f"{entry.plan.label}: {entry.status}{f': {reason}' if reason else ''}")
    return lines
