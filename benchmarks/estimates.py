"""Sets the scores that runs estimate with no old image against those that they measure.

    python -m benchmarks.estimates XTAIL_ROOT SPECIALIST_ROOT

The estimator was designed on dtd, eurosat, pets and mnist with seed 0, so these streams have none of them.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tables import markdown, publish
from benchmarks.trials import Figures, Stored, sharing_frozen_work, trial
from picca_engine.contract.run_folder import RunFolder
from picca_engine.settings.loading import find_profile

STORED = Stored(Path(__file__).with_suffix(".jsonl"))
EVERY_RUN = (
    "benchmark.protocol=incremental",
    "benchmark.shots=0",
    "monitor.enabled=false",
    "train.precision=bf16",
)
# So many classes, at this stride. The specialist sets are whole.
CLASSES = {"flowers": (20, 5), "food": (16, 6), "caltech101": (16, 6), "cars": (12, 16)}
STREAMS = {
    "first": (3, ("plantvillage", "flowers", "steel", "food")),
    "second": (4, ("caltech101", "steel", "cars", "plantvillage")),
}
UNHELD = tuple(
    f"method.{key}=0" for key in ("lambda1", "lambda2", "lambda3", "score_image", "score_text", "tether_text")
)
METHODS = {
    "`lora`": ("method.name=lora",),
    "`lwf-anchors`": ("method.name=lwf-anchors",),
    "`picca-paper`": ("method.name=picca-paper",),
    "`picca`": (),
    "`picca`, held by the guard alone": UNHELD,
    "`picca`, with no guard": ("method.guard=0", "method.boundary=0", "method.aim=false"),
}
ALARM, UNNOTICED = 10, 3


def class_names(name: str, root: Path) -> list[str]:
    count, stride = CLASSES.get(name, (None, 1))
    return sorted(path.name for path in (root / name / "train").iterdir())[::stride][:count]


def set_list(key: str, entries: list[dict[str, Any]]) -> str:
    """Writes the override of `benchmark.tasks` or `benchmark.holdout`."""
    tables = (
        ", ".join(f"{name}={json.dumps(value, default=str)}" for name, value in each.items())
        for each in entries
    )
    return f"benchmark.{key}=[{', '.join('{' + table + '}' for table in tables)}]"


def task_list(names: tuple[str, ...], xtail: Path, specialist: Path) -> str:
    roots = {name: xtail if name in CLASSES else specialist for name in names}
    entries = [
        {"name": name, "path": root / name, "classes": class_names(name, root)}
        for name, root in roots.items()
    ]
    return set_list("tasks", entries)


def estimates_of(run: RunFolder) -> Figures:
    summary = run.summary()
    return {key: summary[key] and summary[key]["matrix"] for key in ("estimated", "estimated_without_head")}


def cells(figures: Figures) -> Iterator[tuple[float, float, bool]]:
    """Yields (measured loss, estimated loss, whether its interval holds) by model, task and later row."""
    for matrix, estimated in (("matrix", "estimated"), ("without_head", "estimated_without_head")):
        for row, scores in enumerate(figures[matrix] or ()):
            for task in range(row):
                start, cell = figures[matrix][task][task], figures[estimated][row][task]
                yield (
                    start - scores[task],
                    start - cell["score"],
                    cell["low"] <= round(scores[task], 2) <= cell["high"],
                )


def table_row(label: str, runs: list[Figures]) -> list[str]:
    measured, estimated, holds = np.array([cell for run in runs for cell in cells(run)]).T
    # A correlation says nothing where nothing is lost.
    correlation = f"{np.corrcoef(measured, estimated)[0, 1]:.2f}" if measured.std() > UNNOTICED else "-"
    errors = np.abs(measured - estimated)
    missed = ((measured > ALARM) & (estimated < UNNOTICED)).sum()
    false_alarms = ((measured < UNNOTICED) & (estimated > ALARM)).sum()
    figures = (
        f"{measured.mean():z.1f}",
        f"{errors.mean():.1f}",
        f"{errors.max():.1f}",
        correlation,
        f"{holds.mean():.0%}",
    )
    return [label, str(len(measured)), *figures, str(missed), str(false_alarms)]


def table() -> str:
    def stored(stream: str, seed: int, overrides: tuple[str, ...]) -> Figures:
        figures = STORED.get(stream, seed, (*EVERY_RUN, *overrides))
        assert figures is not None, f"{stream} {overrides} has not been run"
        return figures

    runs = {
        label: [stored(name, seed, own) for name, (seed, _) in STREAMS.items()]
        for label, own in METHODS.items()
    }
    runs["All of these"] = [run for group in runs.values() for run in group]
    header = [
        "Method",
        "Cells",
        "Mean loss",
        "Mean error",
        "Largest",
        "Correlation",
        "In interval",
        "Missed",
        "False alarms",
    ]
    return markdown(header, [table_row(label, group) for label, group in runs.items()])


def run(stream: str, seed: int, overrides: tuple[str, ...], tasks: str) -> None:
    trial(
        STORED,
        find_profile("xtail"),
        (*EVERY_RUN, *overrides),
        seed,
        tasks,
        name=stream,
        measure=estimates_of,
    )


def main(xtail: Path, specialist: Path) -> None:
    with sharing_frozen_work():
        for name, (seed, tasks) in STREAMS.items():
            for overrides in METHODS.values():
                run(name, seed, overrides, task_list(tasks, xtail, specialist))
    print(table())
    publish({"estimates": table()})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
