"""Judges a run's requirements, for the engine that ends the run and for a command that checks it again."""

from collections.abc import Sequence

from picca_engine.contract.class_gates import CHANGE, Gates, is_gate
from picca_engine.contract.requirements import (
    ESTIMATED_FORGETTING,
    SCORED,
    Requirement,
    Verdict,
    judge_summary,
)
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import summarise

SERVED, MERGED = "the served model", "the merged model"


def judge(run: RunFolder, state: RunState, requirements: Sequence[Requirement]) -> list[Verdict]:
    """Returns a verdict for each requirement. `state` holds the run's last scores."""
    gates = Gates(run, state)
    served = summarise(state, run.path)
    without_head = state.without_head()
    merged = summarise(without_head, run.path) if without_head else None
    verdicts = []
    for requirement in requirements:
        verdict = gates.judge(requirement) if is_gate(requirement.key) else judge_summary(requirement, served)
        if merged and verdict.value is not None and _bounds_a_loss(requirement.key, state):
            verdict = _for_both(requirement, verdict, judge_summary(requirement, merged))
        verdicts.append(verdict)
    return verdicts


def _bounds_a_loss(key: str, state: RunState) -> bool:
    """Whether a key bounds a loss, which both models of an export must meet. A gain may be the head's."""
    sets = [f"holdout.{name}" for name in state.holdout]
    sets += [f"task.{name}" for name in state.tasks[: state.inherited]]
    return key.removeprefix(SCORED) in (
        "forgetting",
        ESTIMATED_FORGETTING,
        "holdout_change",
        *(name + CHANGE for name in sets),
    )


def _for_both(requirement: Requirement, served: Verdict, merged: Verdict) -> Verdict:
    """Joins two models' verdicts. The value is the served model's, unless only the merged one misses."""
    verdicts = {SERVED: served, MERGED: merged}
    missing = " and by ".join(model for model, verdict in verdicts.items() if not verdict.holds)
    outcome = f"is missed by {missing}" if missing else "holds"
    with_head, without = (
        "null" if entry.value is None else f"{entry.value:.6g}" for entry in (served, merged)
    )
    message = (
        f"{requirement} {outcome}: {requirement.key} is {with_head} with the head and {without} without it"
    )
    return (merged if served.holds and not merged.holds else served).model_copy(update={"message": message})
