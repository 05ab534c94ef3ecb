"""What a batch does with folders that exist already: refuse, skip, resume or start over."""

import os
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from picca_engine.contract.errors import ExitCode, InputError
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.profile import differences
from picca_engine.contract.run_folder import RunFolder
from picca_tui.headless.entry import Entry


def line_up(plans: Sequence[PlannedRun], logs: Path, *, resume: bool) -> list[Entry]:
    """Decide about every run, and raise all objections, before anything is written."""
    names = Counter(plan.name for plan in plans if plan.name)
    problems = [
        f"{logs / name}: {count} runs would share this folder; give their profiles different file names"
        for name, count in names.items()
        if count > 1
    ]
    entries = []
    for plan in plans:
        try:
            entries.append(_entry(plan, logs, resume))
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    return entries


def existing_entry(run: RunFolder) -> Entry:
    """A run that goes on with its stored settings, or is done already."""
    run.liveness.refuse_if_alive()
    record, summary = run.record(), run.summary()
    parent = Path(record["parent"]) if record.get("parent") else None
    entry = Entry(PlannedRun(run.profile(), record.get("source") or run.name, run.name, parent), run)
    if summary["status"] == "finished":
        entry.summary, entry.exit_code = summary, ExitCode.DONE
    return entry


def ready_folder(entry: Entry, logs: Path) -> RunFolder:
    """The folder that the entry's engine is to take."""
    if entry.run is None:
        return entry.plan.create(logs)
    if entry.start_over:
        with entry.run.liveness.held():
            # A twin of this batch may have trained here while the entry was waiting.
            if not entry.run.has_progress():
                entry.run.clear()
                entry.plan.initialise(entry.run)
    return entry.run


def _entry(plan: PlannedRun, logs: Path, resume: bool) -> Entry:
    if plan.name is None or not os.path.lexists(logs / plan.name):
        return Entry(plan)
    run = RunFolder(logs / plan.name)
    if not run.is_run() and not run.is_half_made():
        raise InputError(f"{run.path} exists and is not a run; choose another --name")
    if not resume:
        raise InputError(f"{run.path} exists; add --resume, or choose another --name")
    if run.is_run():
        run.record()  # Refuses a newer format.
    run.liveness.refuse_if_alive()
    if not run.has_progress():
        return Entry(plan, run, start_over=True)
    entry = existing_entry(run)
    conflicts = list(_conflicts(plan, entry.plan))
    if conflicts:
        way_out = "choose another --name, or repeat the first command"
        raise InputError(*(f"{run.path}: {conflict}; {way_out}" for conflict in conflicts))
    entry.plan = PlannedRun(entry.plan.profile, plan.source, plan.name, plan.parent)
    return entry


def _conflicts(asked: PlannedRun, stored: PlannedRun) -> Iterator[str]:
    """Only what is asked for explicitly can conflict: a default that has changed gives way."""
    # By name, since a folder of runs may have been moved as a whole.
    parents = [plan.parent.name if plan.parent else "no run" for plan in (stored, asked)]
    if parents[0] != parents[1]:
        yield f"it continues {parents[0]}, but --from now gives {parents[1]}"
        return
    for key, now, before in differences(asked.profile, stored.profile):
        if key in asked.stated:
            key, now, before = _first_difference(key, now, before)
            yield f"it was started with {key} = {_shown(before)}, but the command now gives {_shown(now)}"


def _first_difference(key: str, now: object, before: object) -> tuple[str, object, object]:
    """Narrow a difference between two lists of tasks down to one key of one task."""
    if isinstance(now, list) and isinstance(before, list):
        now, before = dict(enumerate(now)), dict(enumerate(before))
    if not isinstance(now, dict) or not isinstance(before, dict):
        return key, now, before
    part = next(part for part in now | before if now.get(part) != before.get(part))
    return _first_difference(f"{key}.{part}", now.get(part), before.get(part))


def _shown(value: object) -> str:
    return "nothing" if value is None else repr(value) if isinstance(value, str) else reprlib.repr(value)
