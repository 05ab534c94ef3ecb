"""An export ships the served model and the merged one, so a bound on a loss holds for both."""

import pytest

from picca_engine.contract import events
from picca_engine.contract.requirements import read_verdicts
from picca_tui.headless.results import Judge
from tests.support.recorded import append_events, record_run, write_profile

KEPT = ([30.0, 20.0], [80.0, 20.0], [78.0, 70.0])
LOST = ([30.0, 20.0], [80.0, 20.0], [40.0, 25.0])


@pytest.fixture
def check(tmp_path, monkeypatch, picca):
    """Task b continues a. The held-out set c moves as a does."""
    # These runs have chosen scores and no data.
    monkeypatch.setattr(Judge, "check_evidence", lambda *_: None)

    def checked(text, served, merged):
        run = record_run(
            write_profile(tmp_path), tmp_path, ["head.name=ridge"], rows=served, without_head=merged
        )
        state = run.state()
        rows = [
            scored.model_copy(
                update={
                    "holdout": {"c": served[row + 1][0]},
                    "holdout_without_head": {"c": merged[row + 1][0]},
                }
            )
            for row, scored in state.evaluations.items()
        ]
        start = state.start.model_copy(update={"inherited": 1})
        append_events(run, start, *rows, events.End(status="finished", exit_code=0))
        return picca("resume", run.path, "--require", text).code, *read_verdicts(run)

    return checked


@pytest.mark.parametrize(
    "text",
    [
        "forgetting<=5",
        "scored.forgetting<=5",
        "holdout_change>=-5",
        "scored.holdout_change>=-5",
        "holdout.c.change>=-5",
        "task.a.change>=-5",
    ],
)
def test_a_bound_on_a_loss_is_missed_by_either_model_and_the_verdict_names_it(text, check):
    for served, merged, named in [
        (KEPT, LOST, "the merged model:"),
        (LOST, KEPT, "the served model:"),
        (LOST, LOST, "the served model and by the merged model:"),
    ]:
        code, verdict = check(text, served, merged)
        assert (code, abs(verdict.value)) == (3, 40)
        assert f"{text} is missed by {named}" in verdict.message
    code, verdict = check(text, KEPT, KEPT)
    assert (code, abs(verdict.value)) == (0, 2)


@pytest.mark.parametrize("text", ["last>=70", "task.b.change>=50", "holdout>=70"])
def test_what_was_learned_may_be_the_head_s_alone(text, check):
    assert check(text, KEPT, LOST)[0] == 0
