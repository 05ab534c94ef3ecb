"""Scores the model, in full or on the live samples, and writes the events."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from picca_engine.batches.feed import Feed
from picca_engine.contract import events
from picca_engine.contract.breakdown import Breakdown, SetFigures, read_breakdown, write_breakdown
from picca_engine.contract.metrics import Score
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import WITHOUT_HEAD, RunState
from picca_engine.contract.summary import further_matrices
from picca_engine.contract.zero_shot import zero_shot_notices
from picca_engine.data.task_records import TaskRecord
from picca_engine.errors import InputError
from picca_engine.evaluation.estimates import Estimator, TaskEstimate
from picca_engine.evaluation.evaluate import Evaluation, FeatureCache, compare, evaluate
from picca_engine.evaluation.live import LiveSamples
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.sets import TestSets
from picca_engine.geometry.drift import Movement
from picca_engine.training.journal import Journal
from picca_engine.training.learner import Learner
from picca_engine.training.recounting import Recount, Row, paired


def is_paced(affordable: float, earned_per_step: float, steps_since: int, steps_left: int) -> bool:
    """Decides whether to estimate now, if all that the budget allows are spread over the rest of a task.

    Reading a task's images saves up many, which would otherwise all go on its first steps.
    """
    return affordable >= 1 and steps_since * (affordable + earned_per_step * steps_left) >= steps_left


class Evaluations:
    """Every rank must call its methods alike, as they embed."""

    def __init__(
        self, sets: TestSets, learner: Learner, journal: Journal, task_records: Sequence[TaskRecord]
    ) -> None:
        self.sets, self.learner, self.journal = sets, learner, journal
        self.settings, self.placement = sets.profile.monitor, learner.model.placement
        self.base = ServedModel(learner.model)
        self.reference: ServedModel | None = self.base
        """The model that answers are paired with: the parent's last, if it is known, or else the base."""
        hidden_states = learner.head is not None and learner.head.kind.reads_hidden_states
        self.cache = FeatureCache(learner.method.context.reader, hidden_states=hidden_states)
        self.samples = LiveSamples(sets, self.cache)
        self.estimator = Estimator(learner.stand_ins, self.cache)
        self.recount: Recount | None = None
        """For a run that only changes its parent's classes."""
        self._task_records = task_records
        self._faults: set[str] = set()
        self._cost = self._spent = 0.0

    def prepare(self, *, resumes: bool) -> None:
        self._began, self._first_step = time.monotonic(), self.journal.state.step
        self._last = self._first_step, self._began
        with self._surviving(together=True):
            probed = self.samples.evaluate(self.base, self.samples.probed)
            with self._surviving():
                self.samples.set_probe(probed)
        if self.settings.enabled and self.learner.method.changes_model:
            # Filled now, or the first estimate would seem to cost many times what the others do.
            with self._surviving(together=True):
                self.samples.fill_caches(self.base, has_head=self.learner.head is not None)
                if resumes:
                    _ = self._reference_samples
        self._setup = time.monotonic() - self._began

    def before_training(self, parent: RunFolder | None) -> None:
        """Writes the base model's row; and for a continued run, its parent's rows and where it starts."""
        start = self._reference_whole
        assert start is not None
        last = len(start.model.tasks) - 1
        if parent is None:
            self._write_row(_as_row(start, 0, -1), Breakdown(step=0, row=-1, sets=_figures(start, start)))
            images = {test_set.name: len(test_set.split) for test_set in self.sets.all}
            for message, warning in zero_shot_notices(self.sets.profile, self.journal.state, images):
                if warning:
                    # A banner, as a notice shows only on the log page. It stops no run.
                    self.journal.write(events.Alert(step=0, kind="zero_shot", message=message))
                else:
                    self.journal.notice(message, warning=False)
        else:
            state = parent.reader().catch_up()
            inherit = partial(self._inherited_row, parent, state)
            self._write_row(*inherit(-1, evaluate(self.base, self.sets, self.cache).require_finite()))
            for row in range(last):
                if row in state.evaluations:
                    self._write_row(*inherit(row, None))
            with self._surviving(together=True):
                for index in sorted({*range(last + 1)} - self.learner.stand_ins.keys()):
                    self.estimator.add(start, index)
            final = inherit(last, start)
            if self.recount:
                final[0].index = _index_recalls(start, start)
            self._write_row(*(paired(inherit(last, None), final) if self.recount else final))
        self._write_live(0, last, start, has_ended=True)

    def after_task(self, step: int, feed: Feed) -> None:
        task, name = feed.index, feed.task.name
        model, names = self._live_model(task), self.sets.due_after(task)
        before = self._reference_whole if names else None
        if names or self.sets.rules.kind == "classes":
            # Later estimates start from the task's own score, also in a row that is not written.
            after = evaluate(model, self.sets, self.cache, names or {name}).require_finite()
            with self._surviving(together=True):
                self.estimator.end_task(after, self.samples.sets.tasks[task], task, feed)
        else:
            # One sample is enough to see that a model has diverged.
            after = self.samples.evaluate(model, [name]).require_finite()
        if names or self.settings.enabled:
            self._write_live(step, task, after, has_ended=True)
        if not names:
            return
        row = _as_row(after, step, task)
        row.serving = after.serving
        breakdown = Breakdown(step=step, row=task, sets=_figures(before, after))
        if task == len(self.sets.tasks) - 1:
            row.index = _index_recalls(before, after)
        with self._surviving():
            self._add_estimates(row, breakdown, self.estimator.estimate(after))
        self._write_row(row, breakdown)

    def _add_estimates(
        self,
        event: events.Evaluation | events.Estimate,
        breakdown: Breakdown,
        estimates: dict[str, TaskEstimate],
    ) -> None:
        for name, estimate in estimates.items():
            event.estimated[name], breakdown.estimated[name] = estimate.served, estimate.classes
            if self.learner.head is not None:
                event.estimated_without_head[name] = estimate.merged

    def _live_model(self, task: int) -> ServedModel:
        return self.learner.served([test_set.task for test_set in self.sets.tasks[: task + 1]])

    @cached_property
    def _reference_whole(self) -> Evaluation | None:
        """The reference's answers for single images stay in memory, so a resumed run works them out again."""
        return evaluate(self.reference, self.sets, self.cache).require_finite() if self.reference else None

    @cached_property
    def _reference_samples(self) -> Evaluation | None:
        # A resumed run's estimates need not wait for the whole sets.
        if whole := vars(self).get("_reference_whole"):
            return self.samples.within(whole)
        return self.samples.evaluate(self.reference) if self.reference else None

    def estimate_is_due(self, step: int, steps_left: int) -> bool:
        """Goes by the step if the profile says so, else by the budget. `steps_left` are the task's."""
        if not self.settings.enabled:
            return False
        if self.settings.every is not None:
            return step % self.settings.every == 0
        # The first is always taken, as it shows what one costs.
        if not self._cost:
            return True
        # Setting up is paid off over the whole run, or the first minutes would have no estimates.
        done = (step - self._first_step) / max(self.journal.state.total_steps - self._first_step, 1)
        now, budget = time.monotonic(), self.settings.budget
        last_step, last_time = self._last
        saved = budget * (now - self._began) - self._setup * done - self._spent
        steps_since = max(step - last_step, 1)
        per_step = budget * (now - last_time) / steps_since
        return is_paced(saved / self._cost, per_step / self._cost, steps_since, steps_left)

    def estimate(self, step: int, task: int) -> None:
        began = time.monotonic()
        self._write_live(step, task, None)
        self._cost = time.monotonic() - began

    def _write_live(self, step: int, task: int, whole: Evaluation | None, *, has_ended: bool = False) -> None:
        """Writes an estimate and the drift. They come from `whole`, if that has just been embedded."""
        # Work that is still queued on a GPU belongs to the evaluation.
        self.placement.wait()
        began = time.monotonic()
        before = samples = None
        with self._surviving(together=True):
            before = self._reference_samples
            samples = self.samples.within(whole) if whole else self.samples.evaluate(self._live_model(task))
        # The end of the task will tell whether the model has diverged for good.
        if samples is not None and samples.is_finite:
            estimates: dict[str, TaskEstimate] = {}
            with self._surviving(together=True):
                estimates = self.estimator.estimate_live(samples, task, has_ended=has_ended)
            for measure in (partial(self._estimate, before, estimates), self._drift):
                event = None
                with self._surviving():
                    event = measure(step, task, samples)
                if event is not None:
                    self.journal.write(event)
        self._spent += time.monotonic() - began
        self._last = step, time.monotonic()

    def _estimate(
        self,
        before: Evaluation | None,
        estimates: dict[str, TaskEstimate],
        step: int,
        task: int,
        samples: Evaluation,
    ) -> events.Event | None:
        row = _as_row(samples, step, task)
        shared = row.model_dump(include={"step", "scores", "holdout", "within", "holdout_without_head"})
        event = events.Estimate(task=task, without_head=row.further.get(WITHOUT_HEAD, []), **shared)
        breakdown = Breakdown(step=step, row=task, sets=_figures(before, samples))
        self._add_estimates(event, breakdown, estimates)
        self._write_breakdown(breakdown, live=True)
        return event

    def _drift(self, step: int, task: int, samples: Evaluation) -> events.Event | None:
        if (drift := self.samples.drift(samples)) is None:
            return None
        certified = self.learner.method.certificate_drift()
        certificate = None if certified is None else _as_event(certified)
        return events.Drift(step=step, task=task, certificate=certificate, **dict(_as_event(drift)))

    @contextmanager
    def _surviving(self, *, together: bool = False) -> Iterator[None]:
        """Keeps a fault of monitoring from ending the run. In work done `together`, ranks meet."""
        try:
            yield
        except Exception as error:
            # A rank that left a collective would be out of step with the others for good.
            if together and self.placement.world.size > 1:
                raise
            if (kind := type(error).__name__) not in self._faults:
                self._faults.add(kind)
                self.journal.notice(f"a live estimate or the drift is left out: {kind}: {str(error)[:300]}")

    def _write_row(self, row: events.Evaluation, breakdown: Breakdown) -> None:
        # The breakdown comes first, so that whoever sees the event finds it.
        self._write_breakdown(breakdown)
        self.journal.write(row.model_copy(update={"time": time.time()}))
        self.journal.write_summary()

    def _write_breakdown(self, breakdown: Breakdown, *, live: bool = False) -> None:
        if (breakdown.sets or breakdown.estimated or breakdown.before) and self.placement.world.leads:
            write_breakdown(self.journal.run, breakdown, live=live)

    def _inherited_row(
        self, parent: RunFolder, state: RunState, row: int, measured: Evaluation | None
    ) -> Row:
        """Returns a row with the parent's scores wherever this run has none, and would measure the same."""
        blank: list[Score] = [None] * len(self.sets.tasks)
        void = self._void(state)

        def joined(scores: list[Score], stored: list[Score]) -> list[Score]:
            kept = [None if name in void else old for name, old in zip(state.tasks, stored, strict=False)]
            return [old if new is None else new for new, old in zip(scores, [*kept, *blank], strict=False)]

        def without_void(stored: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in stored.items() if name not in void}

        def joined_by_name(scores: dict[str, Score], stored: dict[str, Score]) -> dict[str, Score]:
            return without_void(stored) | {name: score for name, score in scores.items() if score is not None}

        stored = state.evaluations[row]
        try:
            breakdown = read_breakdown(parent, row)
        except InputError as error:
            breakdown = None
            self.journal.notice(f"its figures by class are left out: {error}")
        if self.recount:
            stored, breakdown = self.recount.row(stored, breakdown)
            void = self.recount.void(
                void, breakdown, self.sets, measured is not None and measured.model is self.reference
            )
        event = events.Evaluation(
            step=0,
            row=row,
            scores=blank,
            further=dict.fromkeys(stored.further, blank),
            within=blank * bool(stored.within),
        )
        if measured is not None:
            event = _as_row(measured, 0, row)
            event.serving = measured.serving
        event.scores = joined(event.scores, stored.scores)
        event.within = joined(event.within, stored.within)
        event.further = {
            name: joined(each, stored.further.get(name, [])) for name, each in event.further.items()
        }
        event.holdout = joined_by_name(event.holdout, stored.holdout)
        event.holdout_without_head = joined_by_name(event.holdout_without_head, stored.holdout_without_head)
        figures = {
            name: each.unpaired() for name, each in without_void(breakdown.sets if breakdown else {}).items()
        }
        if measured is not None:
            figures |= _figures(measured if measured.model is self.reference else None, measured)
        inherited = Breakdown(step=0, row=row, sets=figures)
        if state.start and state.start.protocol == self.sets.profile.benchmark.protocol:
            event.estimated, event.estimated_without_head = (
                dict(stored.estimated),
                dict(stored.estimated_without_head),
            )
            inherited.estimated = breakdown.estimated if breakdown else {}
        if measured is not None and measured.model is self.reference:
            with self._surviving():
                self._add_estimates(event, inherited, self.estimator.estimate(measured))
        return event, inherited

    def _void(self, parent: RunState) -> set[str]:
        """Returns the sets that the parent scored on other images, or under another protocol."""
        then = {entry.name: entry.test_sha256 for entry in self._task_records}
        then |= parent.plan.scored_sha256 if parent.plan else {}
        now = self.journal.state.plan.scored_sha256 if self.journal.state.plan else {}
        void = {name for name, digest in now.items() if then.get(name) != digest}
        if parent.start and parent.start.protocol != self.sets.profile.benchmark.protocol:
            void |= set(parent.tasks)
        return void


def _as_row(evaluation: Evaluation, step: int, row: int) -> events.Evaluation:
    sets, answers, scores = evaluation.sets, evaluation.answers, evaluation.scores
    tasks = [test_set.name for test_set in sets.tasks]
    holdout = [test_set.name for test_set in sets.holdout]
    further = further_matrices(sets.profile.benchmark.protocol, sets.profile.has_head)
    within = [answers[name].score_within if name in answers else None for name in tasks]
    return events.Evaluation(
        step=step,
        row=row,
        scores=[evaluation.score(name) for name in tasks],
        further={kind: [evaluation.score(name, kind) for name in tasks] for kind in further},
        holdout={name: evaluation.score(name) for name in holdout},
        holdout_without_head={
            name: scores[name][WITHOUT_HEAD] for name in holdout if WITHOUT_HEAD in scores.get(name, {})
        },
        within=within if sets.rules.joint_labels else [],
    )


def _figures(before: Evaluation | None, after: Evaluation) -> dict[str, SetFigures]:
    return {name: figures for name, pair in compare(before, after).items() if (figures := pair.figures())}


def _index_recalls(before: Evaluation | None, after: Evaluation) -> dict[str, events.IndexRecall]:
    return {name: recall for name, pair in compare(before, after).items() if (recall := pair.index_recall())}


def _as_event(movement: Movement) -> events.Movement:
    return events.Movement(
        spectrum=_rounded(movement.correlations, 5),
        start_spectrum=_rounded(movement.start_correlations, 5),
        image_angles=_rounded(movement.image_angles, 2),
        text_angles=_rounded(movement.text_angles, 2),
    )


def _rounded(values: Tensor, digits: int) -> list[Score]:
    return [round(value, digits) for value in values.tolist()]
