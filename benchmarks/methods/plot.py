"""The README's plot: accuracy over all sets as they are learned, and on those that are still to come."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from benchmarks.tables import Runs

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = {"zero-shot": "#777777", "lora": "#d55e00", "rail": "#e69f00", "lada": "#009e73"}
COLOURS |= {"keeplora": "#cc79a7", "picca": "#0072b2"}


def draw(runs: Mapping[str, Runs], file: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    every, ahead = figure.subplots(1, 2)
    tasks = runs["picca"][0]["tasks"]
    base = np.array(runs["zero-shot"][0]["matrix"][0])
    for method, seeds in runs.items():
        matrix = np.mean([run["matrix"] for run in seeds], axis=0)
        name, is_variant, _ = method.partition(",")
        style = {"color": COLOURS[name], "linestyle": "--" if is_variant else "-", "marker": "."}
        every.plot(tasks, matrix.mean(axis=1), label=method, **style)
        changes = [(matrix[row] - base)[row + 1 :].mean() for row in range(len(tasks) - 1)]
        ahead.plot(tasks[:-1], changes, **style)
    every.set(title="All sets", ylabel="Mean accuracy, %")
    ahead.set(title="Sets that are still to come", ylabel="Points against zero-shot")
    for axes in (every, ahead):
        axes.set_xlabel("After learning")
        axes.tick_params("x", labelrotation=45)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False)
    with mpl.rc_context({"svg.hashsalt": "results", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})
