"""Before `--require` is judged: are a run's scored images still on disk, and do the named classes exist?"""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from picca_engine.contract.class_edits import ClassEdits, new_names
from picca_engine.contract.class_gates import class_meant
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.stream import load_scored, scored_readings
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.data.tasks import Task
from picca_engine.errors import ExitCode, InputError, Progress, ignore_progress
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings


def main(runs: list[dict[str, Any]], plans: list[dict[str, Any]], class_keys: list[str]) -> int:
    """Each finished run comes with its benchmark and the sets to look at. `plans` must know `class_keys`."""
    problems = [problem for plan in plans for problem in _unknown_classes(class_keys, **plan)]
    for request in runs:
        run, benchmark = (
            RunFolder(Path(request["run"])),
            BenchmarkSettings.model_validate(request["benchmark"]),
        )
        problems += [
            f"{run.path}: --require has no evidence, as {reason}. Put the data back as it was, say where "
            "it lies now with --set, or train again"
            for reason in sets_as_scored(run, benchmark, request["sets"])[1]
        ]
    if problems:
        raise InputError(*dict.fromkeys(problems))
    return ExitCode.DONE


def _unknown_classes(
    keys: list[str], source: str, benchmark: str, run: str | None, edits: ClassEdits
) -> Iterator[str]:
    """`run` has read some of the tasks already: it is the parent, or the run that goes on."""
    records = read_task_records(Path(run)) if run else {}
    names: list[str] = []
    for entry in BenchmarkSettings.model_validate_json(benchmark).tasks:
        if set(entry.part_names()) <= records.keys():
            names += [name for part in entry.part_names() for name in records[part].classes]
        elif (classes := _classes_of(entry.model_dump_json(), benchmark)) is None:
            # The run will refuse this data itself, and say more about it.
            return
        else:
            names += classes
    for key in keys:
        try:
            class_meant(key, new_names(edits, names))
        except InputError as error:
            yield f"{source}: --require {key}: {error}"


@cache
def _classes_of(entry: str, benchmark: str) -> list[str] | None:
    settings = TaskSettings.model_validate_json(entry), BenchmarkSettings.model_validate_json(benchmark)
    with suppress(InputError):
        return [name for task in load_scored(*settings) for name in task.classes]
    return None


def sets_as_scored(
    run: RunFolder, benchmark: BenchmarkSettings, names: Collection[str], progress: Progress = ignore_progress
) -> tuple[dict[str, Task], list[str]]:
    """Returns the named sets that are just as the run scored them, and why the others are not."""
    records, plan = read_task_records(run.path), run.state().plan
    scored_on = {name: entry.test_sha256 for name, entry in records.items()}
    scored_on |= plan.scored_sha256 if plan else {}
    sets: dict[str, Task] = {}
    reasons = []
    for entry in (*benchmark.tasks, *benchmark.holdout):
        if wanted := tuple((name, scored_on[name]) for name in entry.part_names() if name in names):
            stored = json.dumps([records[name].to_json() for name in entry.part_names()])
            read = _as_scored(entry.model_dump_json(), benchmark.model_dump_json(), stored, wanted, progress)
            if isinstance(read, str):
                reasons.append(read)
            else:
                sets |= read
    return sets, reasons


@cache
def _as_scored(
    entry_json: str,
    benchmark: str,
    stored: str,
    wanted: tuple[tuple[str, str | None], ...],
    progress: Progress,
) -> dict[str, Task] | str:
    """Reads sets as they were scored, or says why not. It is cached, as seeds share their data."""
    records = {entry["name"]: TaskRecord.from_json(entry) for entry in json.loads(stored)}
    entry, reasons = TaskSettings.model_validate_json(entry_json), []
    for _, read in scored_readings(
        entry, BenchmarkSettings.model_validate_json(benchmark), records, progress
    ):
        if isinstance(read, InputError):
            reasons.append(f"the scored images of {entry.name} cannot be read ({read.problems[0]})")
            continue
        tasks = {task.name: task for task in read}
        now = {name: TaskRecord.of(tasks[name]) for name, _ in wanted}
        if all(
            records[name].same_classes(now[name]) and now[name].test_sha256 == sha for name, sha in wanted
        ):
            return {name: tasks[name] for name in now}
        reasons.append(f"the scored images or labels of {entry.name} have changed since it was scored")
    return reasons[0]
