"""Scores the model, in full or on the live samples, and writes the events."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from picca_engine.contract import events
from picca_engine.contract.breakdown import Breakdown, SetFigures, read_breakdown, write_breakdown
from picca_engine.contract.metrics import Score
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import WITHOUT_HEAD, RunState
from picca_engine.contract.zero_shot import zero_shot_notices
from picca_engine.data.task_records import TaskRecord
from picca_engine.errors import InputError
from picca_engine.evaluation.live import LiveSamples
from picca_engine.evaluation.reference import Hits, Reference
from picca_engine.evaluation.scorer import Row, Scorer, require_finite
from picca_engine.evaluation.scores import EmbeddedSet
from picca_engine.geometry.drift import Movement
from picca_engine.methods.base import Method
from picca_engine.training.journal import Journal


def is_paced(affordable: float, earned_per_step: float, steps_since: int, steps_left: int) -> bool:
    """Whether to take an estimate now, if all that the budget allows are spread over the rest of a task.

    Reading a task's images saves up many, which would otherwise all go on its first steps.
    """
    return affordable >= 1 and steps_since * (affordable + earned_per_step * steps_left) >= steps_left


class Evaluations:
    def __init__(
        self, scorer: Scorer, journal: Journal, task_records: Sequence[TaskRecord], method: Method
    ) -> None:
        self.scorer, self.journal, self._method = scorer, journal, method
        self.trains = method.changes_model
        self.settings = scorer.profile.monitor
        self.watch = LiveSamples(scorer)
        self._cost = self._spent = 0.0
        self._task_records, self._faults = task_records, set[str]()
        scorer.keeps_untouched |= not self.trains
        inherited = sum(entry.inherited for entry in task_records[: scorer.tasks])
        self.reference = Reference(self.watch, inherited - 1, trains=self.trains)

    def prepare(self, *, resumes: bool) -> None:
        self._began, self._first_step = time.monotonic(), self.journal.state.step
        self._last = self._first_step, self._began
        if resumes:
            self.reference.recall(self.journal.run.checkpoints)
        with self._surviving(together=True):
            untouched = self.watch.embed_untouched()
            with self._surviving():
                self.watch.prepare(untouched)
        if self.settings.enabled and self.trains:
            # Or the first estimate would seem to cost many times what the others do.
            with self._surviving(together=True):
                self.watch.fill_caches()
                if resumes:
                    self.reference.sampled_hits()
        self._setup = time.monotonic() - self._began

    def before_training(self, parent: RunFolder | None) -> None:
        """The untouched model's row; and for a continued run, its parent's rows and where it starts."""
        wanted = self.scorer.wanted(-1)
        embedded = self.scorer.embed(wanted, untouched=True)
        untouched = self.scorer.score(embedded, wanted, -1)
        if parent is None:
            self.reference.keep(embedded, untouched)
            self._write_row(0, -1, untouched, _figures(untouched, self.reference.hits()))
            images = {found.task.name: len(found.split) for found in self.scorer.sets}
            for message, warning in zero_shot_notices(self.scorer.profile, self.journal.state, images):
                if warning:
                    # A banner, as a notice shows only on the log page. It stops no run.
                    self.journal.write(events.Alert(step=0, kind="zero_shot", message=message))
                else:
                    self.journal.notice(message, warning=False)
            self._write_live(0, -1, embedded)
            return
        state, last = parent.reader().catch_up(), self.reference.row
        inherit = partial(self._write_inherited, parent, state)
        inherit(-1, untouched)
        for row in range(last):
            if row in state.evaluations:
                inherit(row, None)
        embedded = self.scorer.embed(wanted, untouched=not self.trains)
        start = self.scorer.score(embedded, wanted, last)
        self.reference.keep(embedded, start)
        inherit(last, start)
        self._write_live(0, last, embedded)

    def after_task(self, step: int, task: int) -> None:
        if wanted := self.scorer.wanted(task):
            before = self.reference.hits()
            embedded = self.scorer.embed(wanted, untouched=not self.trains)
            self._write_live(step, task, embedded)
            found = self.scorer.score(embedded, wanted, task)
            index = self.reference.index(embedded) if task == self.scorer.tasks - 1 else {}
            self._write_row(step, task, found, _figures(found, before), index)
            return
        require_finite(self.watch.glance())
        if self.settings.enabled:
            self.estimate(step, task)

    def estimate_is_due(self, step: int, steps_left: int) -> bool:
        """By the step if the profile says so, else within the budget. `steps_left` are the task's."""
        if not self.settings.enabled:
            return False
        if self.settings.every is not None:
            return step % self.settings.every == 0
        # The first is always taken, as it shows what one costs.
        if not self._cost:
            return True
        # Setting up is paid off over the whole run, or the first minutes would have no estimates.
        done = (step - self._first_step) / max(self.journal.state.total_steps - self._first_step, 1)
        now, budget, (last_step, last_time) = time.monotonic(), self.settings.budget, self._last
        saved = budget * (now - self._began) - self._setup * done - self._spent
        steps_since = max(step - last_step, 1)
        per_step = budget * (now - last_time) / steps_since
        return is_paced(saved / self._cost, per_step / self._cost, steps_since, steps_left)

    def estimate(self, step: int, task: int) -> None:
        began = time.monotonic()
        self._write_live(step, task, None)
        self._cost = time.monotonic() - began

    def _write_live(self, step: int, task: int, whole: Sequence[EmbeddedSet] | None) -> None:
        """From `whole` test sets, where they have just been embedded."""
        # Work that is still queued on a GPU belongs to the evaluation.
        self.scorer.model.placement.wait()
        began = time.monotonic()
        samples, before = None, {}
        with self._surviving(together=True):
            before = self.reference.sampled_hits()
            samples = self.watch.embed() if whole is None else self.watch.within(whole)
        # The end of the task will tell whether the model has diverged for good.
        if samples is not None and all(found.is_finite for found in samples):
            for event in (partial(self._estimate, before), self._drift):
                found = None
                with self._surviving():
                    found = event(step, task, samples)
                if found is not None:
                    self.journal.write(found)
        self._spent += time.monotonic() - began
        self._last = step, time.monotonic()

    def _estimate(
        self, before: Hits, step: int, task: int, samples: Sequence[EmbeddedSet]
    ) -> events.Event | None:
        row = self.watch.estimate(samples, task)
        self._write_breakdown(Breakdown(step=step, row=task, sets=_figures(row, before)), live=True)
        return events.Estimate(
            step=step,
            task=task,
            scores=row.scores,
            holdout=row.holdout,
            within=row.within,
            without_head=row.further.get(WITHOUT_HEAD, []),
            holdout_without_head=row.holdout_without_head,
        )

    def _drift(self, step: int, task: int, samples: Sequence[EmbeddedSet]) -> events.Event | None:
        if (drift := self.watch.drift(samples)) is None:
            return None
        certified = self._method.certificate_drift()
        certificate = None if certified is None else _as_event(certified)
        return events.Drift(step=step, task=task, certificate=certificate, **dict(_as_event(drift)))

    @contextmanager
    def _surviving(self, *, together: bool = False) -> Iterator[None]:
        """Monitoring never ends a run. `together` is work in which ranks wait for each other."""
        try:
            yield
        except Exception as error:
            # A rank that left a collective would be out of step with the others for good.
            if together and self.scorer.model.placement.world.size > 1:
                raise
            if (kind := type(error).__name__) not in self._faults:
                self._faults.add(kind)
                self.journal.notice(f"a live estimate or the drift is left out: {kind}: {str(error)[:300]}")

    def _write_row(
        self,
        step: int,
        row: int,
        found: Row,
        figures: dict[str, SetFigures],
        index: dict[str, events.IndexRecall] | None = None,
    ) -> None:
        # First, so that whoever sees the event finds it.
        self._write_breakdown(Breakdown(step=step, row=row, sets=figures))
        scores = {name: value for name, value in found._asdict().items() if name != "answers"}
        self.journal.write(events.Evaluation(step=step, row=row, index=index or {}, **scores))
        self.journal.write_summary()

    def _write_breakdown(self, breakdown: Breakdown, *, live: bool = False) -> None:
        if breakdown.sets and self.scorer.model.placement.world.leads:
            write_breakdown(self.journal.run, breakdown, live=live)

    def _write_inherited(self, parent: RunFolder, state: RunState, row: int, measured: Row | None) -> None:
        """The parent's scores, wherever this run has none of its own, and would have measured the same."""
        blank: list[Score] = [None] * self.scorer.tasks
        void = self._void(state)

        def joined(ours: list[Score], theirs: list[Score]) -> list[Score]:
            kept = [None if name in void else old for name, old in zip(state.tasks, theirs, strict=False)]
            return [old if new is None else new for new, old in zip(ours, [*kept, *blank], strict=False)]

        def joined_by_name(ours: dict[str, Score], theirs: dict[str, Score]) -> dict[str, Score]:
            kept = {name: score for name, score in theirs.items() if name not in void}
            return kept | {name: score for name, score in ours.items() if score is not None}

        known = state.evaluations[row]
        ours = measured or Row(
            blank, dict.fromkeys(known.further, blank), {}, {}, blank * bool(known.within), {}
        )
        found = Row(
            joined(ours.scores, known.scores),
            {name: joined(scores, known.further.get(name, [])) for name, scores in ours.further.items()},
            joined_by_name(ours.holdout, known.holdout),
            joined_by_name(ours.holdout_without_head, known.holdout_without_head),
            joined(ours.within, known.within),
            {},
        )
        try:
            stored = read_breakdown(parent, row)
        except InputError as error:
            stored = None
            self.journal.notice(f"its figures by class are left out: {error}")
        kept = {
            name: own.unpaired() for name, own in (stored.sets if stored else {}).items() if name not in void
        }
        before = self.reference.hits() if row == self.reference.row else {}
        self._write_row(0, row, found, kept | _figures(ours, before))

    def _void(self, parent: RunState) -> set[str]:
        """The sets that the parent scored on other images, or under another protocol."""
        then = {entry.name: entry.test_sha256 for entry in self._task_records}
        then |= parent.plan.scored_sha256 if parent.plan else {}
        now = self.journal.state.plan.scored_sha256 if self.journal.state.plan else {}
        void = {name for name, digest in now.items() if then.get(name) != digest}
        if parent.start and parent.start.protocol != self.scorer.profile.benchmark.protocol:
            void |= set(parent.tasks)
        return void


def _figures(found: Row, before: Hits) -> dict[str, SetFigures]:
    return {name: answers.figures(before.get(name)) for name, answers in found.answers.items()}


def _as_event(movement: Movement) -> events.Movement:
    return events.Movement(
        spectrum=_rounded(movement.correlations, 5),
        start_spectrum=_rounded(movement.start_correlations, 5),
        image_angles=_rounded(movement.image_angles, 2),
        text_angles=_rounded(movement.text_angles, 2),
    )


def _rounded(values: Tensor, digits: int) -> list[Score]:
    return [round(value, digits) for value in values.tolist()]
