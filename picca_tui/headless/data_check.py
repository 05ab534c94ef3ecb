"""Checks the data of every profile of a batch before the first is trained."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from picca_engine.contract.benchmark_settings import BenchmarkSettings
from picca_engine.contract.errors import InputError
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.run_folder import RunFolder
from picca_tui.headless.entry import Entry, by_experiment
from picca_tui.headless.interrupts import Interrupts
from picca_tui.headless.progress import Reporter
from picca_tui.launch import job_command


def check_data_first(waiting: Sequence[Entry], reporter: Reporter, interrupts: Interrupts) -> None:
    """Raises one InputError with every profile's problems. A lone profile is left to its engine."""
    experiments = by_experiment(waiting)
    if len(experiments) < 2:
        return
    fresh = [entry.plan for group in experiments for entry in group if entry.run is None or entry.start_over]
    problems = []
    for benchmark, plan in {_needed(plan).model_dump_json(): plan for plan in fresh}.items():
        if not interrupts.received:
            reporter.say(f"Checking the data of {plan.source}")
            problems += [f"{plan.source}: {problem}" for problem in _problems(benchmark, interrupts)]
    if problems and not interrupts.received:
        raise InputError(*problems)


def _needed(plan: PlannedRun) -> BenchmarkSettings:
    """What a parent run knew may be gone; it is then left unscored."""
    benchmark = plan.profile.benchmark
    if plan.parent is None:
        return benchmark
    earlier = RunFolder(plan.parent).profile().benchmark
    known = {entry.name for entry in earlier.holdout}
    holdout = [entry for entry in benchmark.holdout if entry.name not in known]
    return benchmark.model_copy(update={"tasks": benchmark.tasks[len(earlier.tasks) :], "holdout": holdout})


def _problems(benchmark: str, interrupts: Interrupts) -> list[str]:
    """A check that itself breaks finds nothing; the engine will meet the same fault and log it."""
    with tempfile.TemporaryDirectory() as folder:
        asked, found = Path(folder, "benchmark.json"), Path(folder, "problems.json")
        asked.write_bytes(benchmark.encode())
        command = job_command("check_benchmark", benchmark_file=asked, problems_file=found)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.__stderr__) as job:
            while job.poll() is None and not interrupts.received:
                time.sleep(0.05)
            job.kill()
        return list(json.loads(found.read_bytes())) if found.exists() and not interrupts.received else []
