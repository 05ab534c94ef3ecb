"""The runs of a batch, and what becomes of folders that exist already: refuse, skip, resume or start over."""

import os
import reprlib
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from picca_engine.contract.liveness import HEARTBEAT_SECONDS, SILENCE_SECONDS
from picca_engine.contract.method_code import MethodCode, admit_code, method_file
from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.run_folder import RunFolder, slug
from picca_engine.contract.summary import Summary
from picca_engine.errors import ExitCode, InputError
from picca_engine.settings.changes import Change, adjusted, asked_changes, changes
from picca_engine.settings.loading import MOST_PROBLEMS, dump_profile, load_profile
from picca_tui.output import tell


@dataclass(eq=False)
class QueuedRun:
    plan: PlannedRun
    run: RunFolder | None = None
    """The folder, which is None until the run's turn, so that one that never starts leaves no folder."""
    start_over: bool = False
    adjusted: bool = False
    """Whether the plan's settings are to replace the stored ones."""
    summary: Summary | None = None
    exit_code: ExitCode | None = None
    """The engine's exit code; None if it was never started."""

    @property
    def status(self) -> str:
        return str(self.summary["status"]) if self.summary else "not started"

    @property
    def experiment(self) -> str:
        """A key that is the same for runs that differ in their seed alone."""
        return f"{self.plan.source}\n{self.plan.parent}\n{dump_profile(self.plan.with_seed(0).profile)}"


def by_experiment(entries: Iterable[QueuedRun]) -> list[list[QueuedRun]]:
    groups: dict[str, list[QueuedRun]] = {}
    for entry in entries:
        groups.setdefault(entry.experiment, []).append(entry)
    return list(groups.values())


@dataclass(frozen=True)
class Outcome:
    entries: list[QueuedRun]
    """The runs, in the order of their plans."""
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


def plan_batch(
    profiles: Sequence[str],
    overrides: Sequence[str],
    seeds: Sequence[int] | None,
    logs: Path,
    name: str | None,
    **about_parent: Any,
) -> list[PlannedRun]:
    """Plans a run for each profile and seed, or raises the problems of all profiles together."""
    plans = []
    problems = []
    for profile in profiles:
        run_name = f"{name}-{slug(Path(profile).stem)}" if name and len(profiles) > 1 else name
        try:
            plans.append(plan_run(profile, overrides, logs, name=run_name, **about_parent))
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*dict.fromkeys(problems))
    if seeds is None:
        return plans
    return [
        replace(plan.with_seed(seed), name=plan.name and f"{plan.name}-seed{seed}")
        for plan in plans
        for seed in seeds
    ]


def line_up(
    plans: Sequence[PlannedRun], logs: Path, *, resume: bool, trust_code: bool = False
) -> list[QueuedRun]:
    """Decides about every run, and raises all objections, before anything is written."""
    names = Counter(plan.name for plan in plans if plan.name)
    problems = [
        f"{logs / name}: {count} runs would share this folder; give their profiles different file names"
        for name, count in names.items()
        if count > 1
    ]
    entries = []
    for plan in plans:
        try:
            entries.append(entry := _entry(plan, logs, resume))
            if entry.run and entry.exit_code is None and not entry.start_over:
                admit_code(entry.run, trust=trust_code)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    return entries


def existing_entry(run: RunFolder) -> QueuedRun:
    """Queues a run that goes on with its stored settings, or is done already."""
    _await_silence(run)
    record = run.record()
    summary = run.summary()
    parent = Path(record["parent"]) if record.get("parent") else None
    entry = QueuedRun(PlannedRun(run.profile(), record.get("source") or run.name, run.name, parent), run)
    if summary["status"] == "finished":
        run.mend_summary(summary)
        entry.summary = summary
        entry.exit_code = ExitCode.DONE
    return entry


def adjust(entry: QueuedRun, folder: RunFolder, overrides: list[str]) -> None:
    """Applies the --set of `resume`, or raises if that would change the experiment."""
    stored = folder.profile()
    requested = list(changes(load_profile(folder.profile_file, overrides), stored))
    for change in requested:
        if not change.keeps_the_experiment:
            raise InputError(
                f"--set {change.key}: that would change the experiment halfway; start a new run. "
                "A resumed run takes paths, devices, memory settings, [checkpoint], [cache], [alerts] "
                "and [logging]"
            )
    profile = adjusted(stored, requested)
    is_named = any(override.partition("=")[0].strip() == "method.name" for override in overrides)
    code = MethodCode.read(method_file(profile)) if is_named else entry.plan.code
    entry.plan = replace(entry.plan, profile=profile, code=code)
    entry.adjusted = True


def ready_folder(entry: QueuedRun, logs: Path) -> RunFolder:
    """Prepares and returns the folder that the entry's engine is to take."""
    if entry.run is None:
        return entry.plan.create(logs)
    if entry.start_over:
        with entry.run.liveness.held():
            # A twin of this batch may have trained here while the entry was waiting.
            if not entry.run.has_progress():
                entry.run.clear()
                entry.plan.initialise(entry.run)
    elif entry.adjusted:
        with entry.run.liveness.held():
            entry.run.write_profile(entry.plan.profile)
            if entry.plan.code is not None:
                entry.plan.code.keep_in(entry.run, named=True)
    return entry.run


def _entry(plan: PlannedRun, logs: Path, resume: bool) -> QueuedRun:
    if plan.name is None or not os.path.lexists(logs / plan.name):
        return QueuedRun(plan)
    run = RunFolder(logs / plan.name)
    if not run.is_run() and not run.is_half_made():
        raise InputError(f"{run.path} exists and is not a run; choose another --name")
    if not resume:
        raise InputError(f"{run.path} exists; add --resume, or choose another --name")
    if run.is_run():
        run.record()  # Refuses a newer format.
    _await_silence(run)
    if not run.has_progress():
        return QueuedRun(plan, run, start_over=True)
    entry = existing_entry(run)
    stored = entry.plan
    # Parents are compared by name, since a folder of runs may have been moved as a whole.
    parents = [planned.parent.name if planned.parent else "no run" for planned in (stored, plan)]
    requested = asked_changes(plan.profile, plan.stated, stored.profile)
    if parents[0] != parents[1]:
        conflicts = [f"it continues {parents[0]}, but --from now gives {parents[1]}"]
    else:
        conflicts = [_conflict(change) for change in requested if not change.keeps_the_experiment]
    if conflicts:
        way_out = "choose another --name, or repeat the first command"
        raise InputError(*(f"{run.path}: {conflict}; {way_out}" for conflict in conflicts[:MOST_PROBLEMS]))
    entry.plan = PlannedRun(adjusted(stored.profile, requested), plan.source, plan.name, plan.parent)
    entry.adjusted = bool(requested)
    return entry


def _conflict(change: Change) -> str:
    key, now, before = change
    return f"it was started with {key} = {_shown(before)}, but the command now gives {_shown(now)}"


def _await_silence(run: RunFolder) -> None:
    """Waits out a fading heartbeat, so that a job that is requeued at once is not refused for its own."""
    if run.liveness.is_fading():
        waiting = f"{run.name}: its engine on another host is silent; waiting to see if it is gone"
        tell(f"{waiting} (up to {SILENCE_SECONDS:.0f} s)")
    while run.liveness.is_fading():
        time.sleep(HEARTBEAT_SECONDS)
    run.liveness.refuse_if_alive()


def _shown(value: object) -> str:
    return "nothing" if value is None else repr(value) if isinstance(value, str) else reprlib.repr(value)
