"""Before a finished run is judged again: are the images that it was scored on still those on disk?"""

import json
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.stream import load_scored
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.errors import ExitCode, InputError
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings


def main(runs: list[dict[str, Any]]) -> int:
    """Each run comes with its benchmark and the names of the sets to look at."""
    problems = []
    for asked in runs:
        run = RunFolder(Path(asked["run"]))
        problems += [
            f"{run.path}: --require has no evidence, as {problem}. Put the data back as it was, say where "
            "it lies now with --set, or train again"
            for problem in _problems(run, BenchmarkSettings.model_validate(asked["benchmark"]), asked["sets"])
        ]
    if problems:
        raise InputError(*problems)
    return ExitCode.DONE


def _problems(run: RunFolder, benchmark: BenchmarkSettings, names: list[str]) -> Iterator[str]:
    task_records, plan = read_task_records(run.path), run.state().plan
    scored_on = {name: entry.test_sha256 for name, entry in task_records.items()}
    scored_on |= plan.scored_sha256 if plan else {}
    for entry in (*benchmark.tasks, *benchmark.holdout):
        if not (parts := [task_records[name] for name in entry.part_names() if name in names]):
            continue
        # An inherited set was read as its own run had read it.
        roots = [benchmark.root, *[parts[0].root] * parts[0].inherited]
        ways = [benchmark.missing, *["skip", "refuse"] * parts[0].inherited]
        reasons, stored = [], json.dumps([task_records[name].to_json() for name in entry.part_names()])
        for root, missing in dict.fromkeys(product(roots, ways)):
            settings = benchmark.model_copy(update={"root": root, "missing": missing})
            try:
                now = _as_it_is(entry.model_dump_json(), settings.model_dump_json(), stored)
            except InputError as error:
                reasons.append(f"the scored images of {entry.name} cannot be read ({error.problems[0]})")
                continue
            if all(
                part.same_classes(now[part.name]) and now[part.name].test_sha256 == scored_on[part.name]
                for part in parts
            ):
                break
            reasons.append(f"the scored images or labels of {entry.name} have changed since it was scored")
        else:
            yield reasons[0]


@cache
def _as_it_is(entry: str, benchmark: str, record: str) -> dict[str, TaskRecord]:
    """The seeds of one experiment share their data."""
    records = {one["name"]: TaskRecord.from_json(one) for one in json.loads(record)}
    settings = TaskSettings.model_validate_json(entry), BenchmarkSettings.model_validate_json(benchmark)
    found = load_scored(*settings, records=records)
    return {task.name: TaskRecord.of(task) for task in found}
