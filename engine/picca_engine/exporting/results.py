"""What a run had measured by a milestone. Needs no torch."""

from typing import Any

from picca_engine.api.milestone import Milestone
from picca_engine.contract.summary import WITHOUT_HEAD, holdout_score


def measured_results(milestone: Milestone) -> dict[str, Any]:
    """`after` is the score of the model alone, as it is exported; `with_head` that with the head."""
    state, summary, row = milestone.run.state(), milestone.run.summary(), len(milestone.tasks) - 1
    has_head = summary["head"] is not None
    alone, blended = state.row(row, WITHOUT_HEAD if has_head else None), state.row(row)
    scores = [
        {
            "name": name,
            "role": "trained" if place <= row else "not trained yet",
            "before": summary["zero_shot"][place],
            "after": alone[place],
            "with_head": blended[place] if has_head else None,
        }
        for place, name in enumerate(summary["tasks"])
    ]
    scores += [
        {
            "name": name,
            "role": "held out",
            "before": holdout_score(state, -1, name),
            "after": holdout_score(state, row, name, with_head=False),
            "with_head": holdout_score(state, row, name) if has_head else None,
        }
        for name in summary["holdout"]
    ]
    is_last = len(milestone.tasks) == len(summary["tasks"])
    return {
        **{key: summary[key] for key in ("protocol", "metric", "split", "gallery", "caveats")},
        "scores": scores,
        "metrics": summary["metrics"] if is_last else None,
    }
