"""The one fold from events to the state of a run, shared by the engine and every viewer."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeVar, cast

from picca_engine.contract import events
from picca_engine.contract.events import Status
from picca_engine.contract.metrics import Score

MOST_BUCKETS = 1024
WITHOUT_HEAD = "without_head"


@dataclass(slots=True)
class Bucket:
    """Neighbouring points, of which `step` is the last. Extremes survive thinning."""

    step: int
    low: float
    high: float
    total: float
    count: int = 1

    @property
    def mean(self) -> float:
        return self.total / self.count

    def absorb(self, later: "Bucket") -> "Bucket":
        self.step = later.step
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.total += later.total
        self.count += later.count
        return self


@dataclass(slots=True)
class Series:
    buckets: list[Bucket] = field(default_factory=list)
    width: int = 1

    def add(self, step: int, value: float | None) -> None:
        if value is None:
            return
        point = Bucket(step, value, value, value)
        if self.buckets and self.buckets[-1].count < self.width:
            self.buckets[-1].absorb(point)
            return
        if len(self.buckets) == MOST_BUCKETS:
            self.buckets = [a.absorb(b) for a, b in zip(self.buckets[::2], self.buckets[1::2], strict=True)]
            self.width *= 2
        self.buckets.append(point)

    def until(self, step: int) -> "Series":
        return Series([bucket for bucket in self.buckets if bucket.step <= step], self.width)


RECENT_STEPS = 200
MOST_FRAMES = 600
MOST_NOTICES = 200
Frame = TypeVar("Frame", events.Estimate, events.Drift, events.System)
Scored = TypeVar("Scored", bound=events.Estimate | events.Evaluation)


@dataclass
class RunState:
    status: Status = "running"
    start: events.Start | None = None
    plan: events.Plan | None = None
    phase: events.Phase | None = None
    end: events.End | None = None
    saved: events.Saved | None = None
    paused: bool = False
    last_time: float = 0.0
    seconds: float = 0.0
    """Time at work: pauses, and the gaps between one engine and the next, do not count."""
    seconds_to_first_step: float = 0.0
    recent_steps: list[events.Step] = field(default_factory=list)
    skipped_steps: int = 0
    skips: Series = field(default_factory=Series)
    """The steps that were skipped."""
    losses: dict[str, Series] = field(default_factory=dict)
    figures: dict[str, Series] = field(default_factory=dict)
    step_ms: Series = field(default_factory=Series)
    data_ms: Series = field(default_factory=Series)
    evaluations: dict[int, events.Evaluation] = field(default_factory=dict)
    estimates: list[events.Estimate] = field(default_factory=list)
    best_estimates: dict[int, float] = field(default_factory=dict)
    """Each finished task's best estimate, from the end of its own training on."""
    best_estimates_without_head: dict[int, float] = field(default_factory=dict)
    drifts: list[events.Drift] = field(default_factory=list)
    systems: list[events.System] = field(default_factory=list)
    notices: list[events.Notice] = field(default_factory=list)
    alerts: list[events.Alert] = field(default_factory=list)

    @property
    def tasks(self) -> list[str]:
        return self.start.tasks if self.start else []

    @property
    def holdout(self) -> list[str]:
        return self.start.holdout if self.start else []

    @property
    def no_accuracy(self) -> list[str]:
        return self.plan.no_accuracy if self.plan else []

    @property
    def inherited(self) -> int:
        """How many of `tasks`, from the front, the parent run trained."""
        return self.start.inherited if self.start else 0

    @property
    def step(self) -> int:
        return self.recent_steps[-1].step if self.recent_steps else 0

    @property
    def total_steps(self) -> int:
        return sum(self.plan.steps) if self.plan else 0

    @property
    def seconds_left(self) -> float | None:
        """The time to the end at the pace so far, evaluations included. None until there is a pace."""
        if self.step < 2 or self.total_steps < self.step:
            return None
        return (self.seconds - self.seconds_to_first_step) / (self.step - 1) * (self.total_steps - self.step)

    def row(self, after: int, further: str | None = None) -> list[Score]:
        """Returns the scores after a task (-1: the base model's), of the main matrix or a further one."""
        evaluation = self.evaluations.get(after)
        scores = (evaluation.further.get(further, []) if further else evaluation.scores) if evaluation else []
        return [*scores, *[None] * len(self.tasks)][: len(self.tasks)]

    def matrix(self, further: str | None = None) -> list[list[Score]]:
        return [self.row(after, further) for after in range(len(self.tasks))]

    def serving(self, after: int) -> events.Serving:
        """Returns how the model would be served after a task. It is empty where that was not measured."""
        return (self.evaluations[after].serving if after in self.evaluations else None) or events.Serving()

    def estimated_row(self, after: int) -> list[events.EstimatedScore | None]:
        """Returns the scores after a task as they were estimated with no old image."""
        estimated = self.evaluations[after].estimated if after in self.evaluations else {}
        return [estimated.get(task) for task in self.tasks]

    def estimated_matrix(self) -> list[list[Score]]:
        """Returns the estimated scores. Until a task's first estimate, measured ones give its start."""
        matrix = []
        for row in range(len(self.tasks)):
            measured = self.row(row) if row < len(self.tasks) - 1 else [None] * len(self.tasks)
            pairs = zip(self.estimated_row(row), measured, strict=True)
            matrix.append([estimate.score if estimate else score for estimate, score in pairs])
        return matrix

    def unmeasured(
        self, frame: events.Estimate | events.Evaluation | None
    ) -> dict[int, events.EstimatedScore]:
        """Returns a frame's estimates of the tasks that it could not measure, by their index."""
        if frame is None or not frame.estimated:
            return {}
        return {
            index: frame.estimated[task]
            for index, (task, score) in enumerate(zip(self.tasks, frame.scores, strict=False))
            if score is None and task in frame.estimated
        }

    def estimated_losses(self, frame: events.Estimate | events.Evaluation | None) -> dict[int, float]:
        """Returns the points that each unmeasured task has lost since its best estimate, by its index."""
        if frame is None or not (unmeasured := self.unmeasured(frame)):
            return {}
        rows = self.estimated_matrix()[: frame.task if isinstance(frame, events.Estimate) else frame.row]
        return {
            index: max(earlier) - estimate.score
            for index, estimate in unmeasured.items()
            if (earlier := [score for row in rows[index:] if (score := row[index]) is not None])
        }

    @property
    def has_head(self) -> bool:
        return self.plan is not None and self.plan.head is not None

    def without_head(self) -> "RunState | None":
        """The run with the merged model's scores in place of the served model's. None if it has no head."""
        if self.plan is None or not self.has_head:
            return None
        return replace(
            self,
            plan=self.plan.model_copy(update={"head": None}),
            evaluations={row: merged_scores(frame) for row, frame in self.evaluations.items()},
            estimates=[merged_scores(frame) for frame in self.estimates if frame.without_head],
            best_estimates=self.best_estimates_without_head,
        )

    def by_model(self) -> dict[str, "RunState"]:
        """The served and the merged model's views of the run. Without a head there is one, with no name."""
        merged = self.without_head()
        return {"": self} if merged is None else {"served": self, "merged": merged}

    def apply(self, event: events.Event) -> None:
        if self.last_time and not self.paused and not isinstance(event, events.Start):
            self.seconds += max(event.time - self.last_time, 0.0)
        self.last_time = event.time
        match event:
            case events.Step():
                self._apply_step(event)
            case events.Start():
                self.start = event
                self.status = "running"
                self.end = None
                self.paused = False
            case events.Phase():
                self.phase = event
            case events.Plan():
                self.plan = event
            case events.Estimate():
                self._apply_estimate(event)
            case events.Evaluation():
                self.evaluations[event.row] = event
            case events.Drift():
                _add_frame(self.drifts, event)
            case events.System():
                _add_frame(self.systems, event)
            case events.Saved():
                self.saved = event
            case events.Notice():
                self.notices = [*self.notices, event][-MOST_NOTICES:]
            case events.Alert():
                self.alerts = [*self.alerts, event][-MOST_NOTICES:]
            case events.Pause():
                self.paused = event.paused
            case events.End():
                self.end = event
                self.status = event.status
                self.phase = None
                self.paused = False

    def _apply_step(self, event: events.Step) -> None:
        self.phase = None
        if event.step <= self.step:
            return
        if not self.recent_steps:
            self.seconds_to_first_step = self.seconds
        self.recent_steps.append(event)
        del self.recent_steps[:-RECENT_STEPS]
        if event.skipped:
            self.skipped_steps += 1
            self.skips.add(event.step, 1)
        for series, values in ((self.losses, event.losses), (self.figures, event.figures)):
            for name, value in values.items():
                if name not in series:
                    series[name] = Series()
                series[name].add(event.step, value)
        self.step_ms.add(event.step, event.ms)
        self.data_ms.add(event.step, event.data_ms)

    def _apply_estimate(self, event: events.Estimate) -> None:
        # The estimate before a task's first one was taken at the previous task's end.
        for estimate in (*self.estimates[-1:], event):
            _keep_best(self.best_estimates, estimate.scores[: max(event.task, 0)])
            _keep_best(self.best_estimates_without_head, estimate.without_head[: max(event.task, 0)])
        _add_frame(self.estimates, event)


def _keep_best(best: dict[int, float], scores: list[Score]) -> None:
    for task, score in enumerate(scores):
        if score is not None:
            best[task] = max(score, best.get(task, score))


def merged_scores(frame: Scored) -> Scored:
    """The event of a run with a head, as it would be for the merged model."""
    scores = frame.without_head if isinstance(frame, events.Estimate) else frame.further.get(WITHOUT_HEAD, [])
    # A held-out set has a second score only where the head took part.
    holdout = frame.holdout | frame.holdout_without_head
    merged: dict[str, object] = {
        "scores": scores,
        "holdout": holdout,
        "within": [],
        "estimated": frame.estimated_without_head,
    }
    if isinstance(frame, events.Evaluation) and frame.before:
        merged["before"] = merged_scores(frame.before)
    return cast(Scored, frame.model_copy(update=merged))


def _add_frame(frames: list[Frame], frame: Frame) -> None:
    """Appends a frame in step order. Thinning a full list keeps its first frame and each task's last."""
    if frames and frame.step < frames[-1].step:
        return
    if frames and frame.step == frames[-1].step and _task_of(frame) == _task_of(frames[-1]):
        frames.pop()
    frames.append(frame)
    if len(frames) <= MOST_FRAMES + max(_task_of(frame), 0):
        return
    gap = 2 * (frame.step - frames[0].step) / MOST_FRAMES
    kept: list[Frame] = frames[:1]
    for candidate, following in pairwise(frames[1:]):
        if candidate.step - kept[-1].step >= gap or _task_of(candidate) != _task_of(following):
            kept.append(candidate)
    kept.append(frame)
    frames[:] = kept


def _task_of(frame: Frame) -> int:
    return 0 if isinstance(frame, events.System) else frame.task
