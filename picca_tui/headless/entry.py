"""One run's place in a batch, from planned to ended."""

from collections.abc import Iterable
from dataclasses import dataclass

from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import Summary
from picca_engine.errors import ExitCode
from picca_engine.settings.loading import dump_profile


@dataclass(eq=False)
class Entry:
    plan: PlannedRun
    run: RunFolder | None = None
    """None until its turn comes, so that a run that never starts leaves no folder."""
    start_over: bool = False
    adjusted: bool = False
    """The plan's settings are to replace the stored ones."""
    summary: Summary | None = None
    exit_code: ExitCode | None = None
    """None if it was never started."""

    @property
    def status(self) -> str:
        return str(self.summary["status"]) if self.summary else "not started"

    @property
    def experiment(self) -> str:
        """The same for runs that differ in their seed alone."""
        return f"{self.plan.source}\n{self.plan.parent}\n{dump_profile(self.plan.with_seed(0).profile)}"


def by_experiment(entries: Iterable[Entry]) -> list[list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.experiment, []).append(entry)
    return list(groups.values())


@dataclass(frozen=True)
class Batch:
    entries: list[Entry]
    """In the order of the plans."""
    interrupted: bool = False

    @property
    def finished(self) -> list[RunFolder]:
        return [entry.run for entry in self.entries if entry.run and entry.status == "finished"]

    @property
    def exit_code(self) -> ExitCode:
        codes = {entry.exit_code for entry in self.entries}
        if codes <= {ExitCode.DONE}:
            return ExitCode.DONE
        if self.interrupted:
            return ExitCode.INTERRUPTED
        # Exit code 2 promises that nothing was trained.
        if codes <= {ExitCode.BAD_INPUT, None}:
            return ExitCode.BAD_INPUT
        return ExitCode.FAILED if codes & {ExitCode.FAILED, ExitCode.BAD_INPUT} else ExitCode.INTERRUPTED
