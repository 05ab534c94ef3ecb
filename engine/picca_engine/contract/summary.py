"""summary.json: a run's results. It holds no times, so equal runs have equal summaries."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from picca_engine import migration
from picca_engine.contract import events, metrics
from picca_engine.contract.class_edits import before_edits, without_emptied
from picca_engine.contract.metrics import Score
from picca_engine.contract.state import WITHOUT_HEAD, RunState
from picca_engine.protocols import PROTOCOLS
from picca_engine.stored import FORMAT

Summary = dict[str, Any]
PER_CLASS = "per_class"


def further_matrices(protocol: str, has_head: bool) -> tuple[str, ...]:
    rules = PROTOCOLS.get(protocol)
    names = (*rules.further_matrices, *[PER_CLASS] * (rules.kind == "classes")) if rules else ()
    return (*names, *[WITHOUT_HEAD] * has_head)


def summarise(state: RunState, run_dir: Path) -> Summary:
    start = state.start or events.Start(protocol="", method="", model="", seed=0, tasks=[])
    plan = state.plan or events.Plan(steps=[], metric="", device="")
    before, after = start.inherited - 1, len(start.tasks) - 1
    holdout = _holdout_scores(state, before, after)
    merged = state.without_head()
    caveats = [
        *plan.caveats,
        *(f"{name} is not scored" for name in plan.unscored if name not in plan.no_accuracy),
    ]
    further = further_matrices(start.protocol, plan.head is not None)
    if -1 in state.evaluations:
        further = migration.further_matrices(further, state.evaluations[-1].further)
    return {
        "format": FORMAT,
        "status": state.status,
        "run_dir": str(run_dir),
        "protocol": start.protocol,
        "method": start.method,
        "seed": start.seed,
        "model": start.model,
        "head": plan.head,
        "metric": " / ".join(task_metrics(state)) or plan.metric,
        "metric_of": metric_names(state),
        "split": plan.split,
        "gallery": plan.gallery,
        "tasks": start.tasks,
        "zero_shot": state.row(-1),
        "before": before_edits(state).row(before),
        "matrix": state.matrix(),
        "further": {
            name: {"zero_shot": state.row(-1, name), "matrix": state.matrix(name)} for name in further
        },
        "metrics": _metrics(state, start.protocol, further, holdout),
        "scored": metrics.scored_metrics(without_emptied(state, state.matrix()))
        | holdout_metrics(holdout, plan.no_accuracy, metrics.mean_of_known),
        "estimated": _estimated(state),
        "estimated_without_head": _estimated(merged) if merged else None,
        "serving": state.serving(after).model_dump(),
        "holdout": holdout,
        "holdout_without_head": _holdout_scores(merged, before, after) if merged else None,
        "drift": drift_figures(state.drifts[-1]) if state.drifts and after in state.evaluations else None,
        "parent": start.parent,
        "unscored": plan.unscored,
        "no_accuracy": plan.no_accuracy,
        "comparable": state.plan is not None and not caveats,
        "caveats": caveats,
        "notes": plan.notes,
        "skipped_images": plan.skipped_images,
        "skipped_steps": state.skipped_steps,
        "message": state.end.message if state.end else "",
    }


def _estimated(state: RunState) -> dict[str, Any]:
    """Returns what was estimated with no old image: each cell with its interval, and the mean forgetting."""
    rows = map(state.estimated_row, range(len(state.tasks)))
    matrix = [[cell and cell.model_dump(exclude={"within"}) for cell in row] for row in rows]
    return {
        "matrix": matrix,
        "forgetting": metrics.forgetting(without_emptied(state, state.estimated_matrix())),
    }


def metric_names(state: RunState) -> dict[str, str]:
    """Returns the metric of each set. A task that has none of its own has the run's."""
    return dict.fromkeys(state.tasks, state.plan.metric) | state.plan.metrics if state.plan else {}


def task_metrics(state: RunState) -> list[str]:
    """Returns the tasks' distinct metrics: several where tasks of labels and of captions share a run."""
    names = metric_names(state)
    return list(dict.fromkeys(names[task] for task in state.tasks if names.get(task)))


def only_scored(summary: Summary) -> dict[str, Score]:
    """Returns the figures over what was scored, where the metric of that name is null."""
    return {key: score for key, score in summary["scored"].items() if score != summary["metrics"][key]}


def serving_figures(summary: Summary) -> dict[str, Score]:
    """Returns the serving figures that say something, by keys of `--require`. Only one head can refuse."""
    serving, can_refuse = summary["serving"], summary["head"] == "gaussian"
    figures = {key: serving[key] for key in ("calibration_error", *["refused"] * can_refuse)}
    for name in summary["holdout"] if can_refuse else summary["no_accuracy"]:
        figures[f"holdout.{name}.refused"] = serving["refused_of"].get(name)
    return {key: figure for key, figure in figures.items() if figure is not None}


def drift_figures(drift: events.Movement) -> dict[str, Score]:
    """Returns each tower's mean principal angle in degrees, and the distance between the spectra."""
    changes = [
        metrics.difference(now, then) for now, then in zip(drift.spectrum, drift.start_spectrum, strict=False)
    ]
    return {
        "image_angle": metrics.mean_of_known(drift.image_angles),
        "text_angle": metrics.mean_of_known(drift.text_angles),
        "spectral": math.hypot(*(change for change in changes if change is not None)),
    }


def holdout_score(state: RunState, row: int, name: str) -> Score:
    return state.evaluations[row].holdout.get(name) if row in state.evaluations else None


def _holdout_scores(state: RunState, before: int, after: int) -> dict[str, dict[str, Score]]:
    return {
        name: {
            "before": holdout_score(before_edits(state), before, name),
            "after": holdout_score(state, after, name),
        }
        for name in state.holdout
    }


def holdout_metrics(
    holdout: dict[str, dict[str, Score]],
    no_accuracy: list[str],
    mean: Callable[[Iterable[Score]], Score] = metrics.mean_of_all,
) -> dict[str, Score]:
    sets = [scores for name, scores in holdout.items() if name not in no_accuracy]
    return {
        "holdout": mean(scores["after"] for scores in sets),
        "holdout_change": mean(metrics.difference(scores["after"], scores["before"]) for scores in sets),
    }


def _metrics(
    state: RunState, protocol: str, further: Iterable[str], holdout: dict[str, dict[str, Score]]
) -> dict[str, Score]:
    figures = metrics.matrix_metrics(without_emptied(state, state.matrix())) | holdout_metrics(
        holdout, state.no_accuracy
    )
    if protocol in PROTOCOLS and PROTOCOLS[protocol].stepwise_forgetting:
        figures["stepwise_forgetting"] = metrics.stepwise_forgetting(state.matrix())
    for name in further:
        figures |= {
            f"{key}_{name}": value
            for key, value in metrics.matrix_metrics(without_emptied(state, state.matrix(name))).items()
        }
    return figures
