"""Checks the data of every profile of a batch before the first is trained."""

import subprocess
import sys
import time
from collections.abc import Sequence

from picca_engine.contract.launching import Job
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_engine.settings.benchmark import BenchmarkSettings
from picca_engine.settings.changes import added_sets
from picca_engine.settings.presence import as_typed, is_missing
from picca_tui.headless.entry import Entry, by_experiment
from picca_tui.headless.interrupts import Interrupts
from picca_tui.headless.progress import Reporter


def check_data_first(waiting: Sequence[Entry], reporter: Reporter, interrupts: Interrupts) -> None:
    """Raises one InputError with every profile's problems. A lone profile's images are left to its engine."""
    experiments = by_experiment(waiting)
    fresh = [entry.plan for group in experiments for entry in group if entry.run is None or entry.start_over]
    _refuse_missing_data(fresh)
    if len(experiments) < 2:
        return
    problems = []
    for benchmark, plan in {_needed(plan).model_dump_json(): plan for plan in fresh}.items():
        if not interrupts.received:
            reporter.say(f"Checking the data of {plan.source}")
            found = _problems(benchmark, interrupts)
            problems += [f"{plan.source}: {as_typed(problem, plan.check_command)}" for problem in found]
    if problems and not interrupts.received:
        raise InputError(*problems)


def _refuse_missing_data(plans: Sequence[PlannedRun]) -> None:
    """Profiles that lack the same sets, as those of a study do, share the first one's table."""
    tables: dict[tuple[str | None, ...], str] = {}
    for plan in plans:
        try:
            plan.refuse_missing_data()
        except InputError as error:
            needed = _needed(plan)
            gone = [entry for entry in (*needed.tasks, *needed.holdout) if is_missing(entry, needed)]
            key = (needed.root, *sorted(entry.path or entry.name for entry in gone))
            tables.setdefault(key, f"{plan.source}: {error}")
    if tables:
        raise InputError(*tables.values())


def _needed(plan: PlannedRun) -> BenchmarkSettings:
    benchmark = plan.profile.benchmark
    return added_sets(benchmark, RunFolder(plan.parent).profile().benchmark) if plan.parent else benchmark


def _problems(benchmark: str, interrupts: Interrupts) -> list[str]:
    """A check that itself breaks finds nothing; the engine will meet the same fault and log it."""
    with Job(
        "check_benchmark", {"benchmark": benchmark}, stdin=subprocess.DEVNULL, stdout=sys.__stderr__
    ) as job:
        while job.process.poll() is None and not interrupts.received:
            time.sleep(0.05)
        return [] if interrupts.received else list(job.result().get("problems", []))
