"""Scores the model, in full or on the live samples, and writes the events."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from picca_engine.contract import events
from picca_engine.contract.metrics import Score
from picca_engine.contract.state import RunState
from picca_engine.contract.zero_shot import zero_shot_notices
from picca_engine.data.task_records import TaskRecord
from picca_engine.evaluation.live import LiveSamples
from picca_engine.evaluation.scorer import Row, Scorer, require_finite
from picca_engine.evaluation.scores import EmbeddedSet
from picca_engine.training.journal import Journal


class Evaluations:
    def __init__(
        self, scorer: Scorer, journal: Journal, task_records: Sequence[TaskRecord], *, trains: bool
    ) -> None:
        self.scorer, self.journal, self.trains = scorer, journal, trains
        self.settings = scorer.profile.monitor
        self.watch = LiveSamples(scorer)
        self._cost = self._spent = 0.0
        self._task_records, self._faults = task_records, set[str]()
        scorer.keeps_untouched |= not trains

    def prepare(self) -> None:
        self._began, self._first_step = time.monotonic(), self.journal.state.step
        with self._surviving(together=True):
            untouched = self.watch.embed_untouched()
            with self._surviving():
                self.watch.prepare(untouched)
        if self.settings.enabled and self.trains:
            # Or the first estimate would seem to cost many times what the others do.
            with self._surviving(together=True):
                self.watch.fill_caches()
        self._setup = time.monotonic() - self._began

    def before_training(self, parent: RunState | None) -> None:
        """The untouched model's row; and for a continued run, its parent's rows and where it starts."""
        wanted = self.scorer.wanted(-1)
        embedded = self.scorer.embed(wanted, untouched=True)
        untouched = self.scorer.score(embedded, wanted, with_head=False)
        if parent is None:
            self._write_row(0, -1, untouched)
            images = {found.task.name: len(found.split) for found in self.scorer.sets}
            for message, warning in zero_shot_notices(self.scorer.profile, self.journal.state, images):
                if warning:
                    # A banner, as a notice shows only on the log page. It stops no run.
                    self.journal.write(events.Alert(step=0, kind="zero_shot", message=message))
                else:
                    self.journal.notice(message, warning=False)
            self._write_live(0, -1, embedded)
            return
        last = len(parent.tasks) - 1
        self._write_row(0, -1, self._inherit(parent, -1, untouched))
        for row in range(last):
            if row in parent.evaluations:
                self._write_row(0, row, self._inherit(parent, row, None))
        embedded = self.scorer.embed(wanted, untouched=not self.trains)
        self._write_row(0, last, self._inherit(parent, last, self.scorer.score(embedded, wanted)))
        self._write_live(0, last, embedded)

    def after_task(self, step: int, task: int) -> None:
        if wanted := self.scorer.wanted(task):
            embedded = self.scorer.embed(wanted, untouched=not self.trains)
            self._write_live(step, task, embedded)
            self._write_row(step, task, self.scorer.score(embedded, wanted))
            return
        require_finite(self.watch.glance())
        if self.settings.enabled:
            self.estimate(step, task)

    def estimate_is_due(self, step: int) -> bool:
        """By the step if the profile says so, else whenever one more stays within the budget."""
        if not self.settings.enabled:
            return False
        if self.settings.every is not None:
            return step % self.settings.every == 0
        # The first is always taken, as it shows what one costs.
        if not self._cost:
            return True
        # Setting up is paid off over the whole run, or the first minutes would have no estimates.
        done = (step - self._first_step) / max(self.journal.state.total_steps - self._first_step, 1)
        owed = self._setup * done + self._spent + self._cost
        return owed <= self.settings.budget * (time.monotonic() - self._began)

    def estimate(self, step: int, task: int) -> None:
        began = time.monotonic()
        self._write_live(step, task, None)
        self._cost = time.monotonic() - began

    def _write_live(self, step: int, task: int, whole: Sequence[EmbeddedSet] | None) -> None:
        """From `whole` test sets, where they have just been embedded."""
        # Work that is still queued on a GPU belongs to the evaluation.
        self.scorer.model.placement.wait()
        began = time.monotonic()
        samples = None
        with self._surviving(together=True):
            samples = self.watch.embed() if whole is None else self.watch.within(whole)
        # The end of the task will tell whether the model has diverged for good.
        if samples is not None and all(found.is_finite for found in samples):
            for event in (self._estimate, self._drift):
                found = None
                with self._surviving():
                    found = event(step, task, samples)
                if found is not None:
                    self.journal.write(found)
        self._spent += time.monotonic() - began

    def _estimate(self, step: int, task: int, samples: Sequence[EmbeddedSet]) -> events.Event | None:
        row = self.watch.estimate(samples)
        return events.Estimate(step=step, task=task, scores=row.scores, holdout=row.holdout)

    def _drift(self, step: int, task: int, samples: Sequence[EmbeddedSet]) -> events.Event | None:
        if (drift := self.watch.drift(samples)) is None:
            return None
        start, now = drift
        return events.Drift(
            step=step,
            task=task,
            spectrum=_rounded(now.correlations, 4),
            start_spectrum=_rounded(start, 4),
            image_angles=_rounded(now.image_angles, 2),
            text_angles=_rounded(now.text_angles, 2),
        )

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

    def _write_row(self, step: int, row: int, found: Row) -> None:
        self.journal.write(events.Evaluation(step=step, row=row, **found._asdict()))
        self.journal.write_summary()

    def _inherit(self, parent: RunState, row: int, measured: Row | None) -> Row:
        """The parent's scores, wherever this run has none of its own, and scores on the same images."""
        blank: list[Score] = [None] * self.scorer.tasks
        then = {entry.name: entry.test_sha256 for entry in self._task_records}
        then |= parent.plan.scored_sha256 if parent.plan else {}
        now = self.journal.state.plan.scored_sha256 if self.journal.state.plan else {}
        altered = {name for name, digest in now.items() if then.get(name) != digest}

        def joined(ours: list[Score], theirs: list[Score]) -> list[Score]:
            kept = [None if name in altered else old for name, old in zip(parent.tasks, theirs, strict=False)]
            return [old if new is None else new for new, old in zip(ours, [*kept, *blank], strict=False)]

        def joined_by_name(ours: dict[str, Score], theirs: dict[str, Score]) -> dict[str, Score]:
            kept = {name: score for name, score in theirs.items() if name not in altered}
            return kept | {name: score for name, score in ours.items() if score is not None}

        known = parent.evaluations[row]
        ours = measured or Row(blank, dict.fromkeys(known.further, blank), {}, {})
        return Row(
            joined(ours.scores, known.scores),
            {name: joined(scores, known.further.get(name, [])) for name, scores in ours.further.items()},
            joined_by_name(ours.holdout, known.holdout),
            joined_by_name(ours.holdout_without_head, known.holdout_without_head),
        )


def _rounded(values: Tensor, digits: int) -> list[Score]:
    return [round(value, digits) for value in values.tolist()]
