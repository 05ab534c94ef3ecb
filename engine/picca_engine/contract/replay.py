"""A run's state as it was at an earlier evaluation, without folding its events again."""

from typing import NamedTuple

from picca_engine.contract import events
from picca_engine.contract.event_reader import EventReader
from picca_engine.contract.state import RECENT_STEPS, RunState

# Room for RECENT_STEPS steps and whatever was written between them.
LOOK_BACK_BYTES = 1024 * 1024


class Moment(NamedTuple):
    """The task tells apart evaluations with no step between them, as in a zero-shot run."""

    step: int
    task: int


def moments(state: RunState) -> list[Moment]:
    """Every estimate and evaluation, in order."""
    found = {Moment(estimate.step, estimate.task) for estimate in state.estimates}
    return sorted(found | {Moment(evaluation.step, row) for row, evaluation in state.evaluations.items()})


def task_ends(state: RunState) -> list[Moment]:
    """The last moment of each task, after that of the untrained model."""
    return sorted({moment.task: moment for moment in moments(state)}.values())


def as_of(reader: EventReader, moment: Moment) -> RunState:
    now = reader.state
    then = RunState(start=now.start, plan=now.plan)
    scored: list[events.Estimate | events.Drift | events.Evaluation] = [
        *(frame for frame in now.estimates if (frame.step, frame.task) <= moment),
        *(frame for frame in now.drifts if (frame.step, frame.task) <= moment),
        *(frame for row, frame in now.evaluations.items() if (frame.step, row) <= moment),
    ]
    for frame in scored:
        then.apply(frame)
    then.last_time = max((frame.time for frame in scored), default=0.0)
    then.seconds = 0.0
    then.losses = {name: series.until(moment.step) for name, series in now.losses.items()}
    then.step_ms, then.data_ms = now.step_ms.until(moment.step), now.data_ms.until(moment.step)
    then.skips = now.skips.until(moment.step)
    then.skipped_steps = sum(bucket.count for bucket in then.skips.buckets)
    then.systems = [system for system in now.systems if system.step <= moment.step]
    then.alerts = [alert for alert in now.alerts if alert.step <= moment.step]
    then.notices = [notice for notice in now.notices if notice.time <= then.last_time]
    steps: dict[int, events.Step] = {}
    for event in reader.events_before(then.last_time, LOOK_BACK_BYTES):
        if isinstance(event, events.Step) and event.step <= moment.step:
            steps.setdefault(event.step, event)
        elif isinstance(event, events.Saved):
            then.saved = event
    then.recent_steps = [steps[step] for step in sorted(steps)[-RECENT_STEPS:]]
    return then
