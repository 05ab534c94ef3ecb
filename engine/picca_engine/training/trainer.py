"""The loop: task after task, step after step."""

import time
from contextlib import suppress

from picca_engine.batches.feed import Feed
from picca_engine.contract import events
from picca_engine.contract.checkpoints import Checkpoints, Position, task_folder
from picca_engine.errors import PiccaError
from picca_engine.training.controls import PAUSE_POLL_SECONDS, Controls, Due, Stopped
from picca_engine.training.evaluations import Evaluations
from picca_engine.training.learner import Learner, dump
from picca_engine.training.preparation import Prepared
from picca_engine.training.step import learning_rate
from picca_engine.training.step_log import StepLog, Stopwatch


class Trainer:
    def __init__(
        self,
        prepared: Prepared,
        learner: Learner,
        evaluations: Evaluations,
        checkpoints: Checkpoints,
        controls: Controls,
    ) -> None:
        self.prepared, self.learner, self.evaluations = prepared, learner, evaluations
        self.checkpoints, self.controls, self.journal = checkpoints, controls, controls.journal
        self.profile, self.placement, self.tasks = (
            learner.profile,
            learner.model.placement,
            prepared.stream.tasks,
        )
        self.position = prepared.position
        learner.model.warn = self.journal.notice
        self.log = StepLog(self.journal, self.placement)
        self._saved_at = time.monotonic()
        self._steps_before = sum(entry.steps for entry in prepared.task_records[: self.position.task])

    @property
    def step(self) -> int:
        """Steps taken in the whole run."""
        return self._steps_before + self.position.task_step

    def run(self) -> None:
        prepared = self.prepared
        if prepared.checkpoint is not None:
            self.learner.restore(prepared.checkpoint)
        # The leader's first checkpoint must not replace one that a follower has yet to read.
        self.placement.world.meet()
        self.evaluations.prepare()
        if not prepared.resumes:
            self.evaluations.before_training(prepared.parent.reader().catch_up() if prepared.parent else None)
        while self.position.task < len(self.tasks):
            self._learn_task(self.position.task)

    def _learn_task(self, index: int) -> None:
        steps, reader = self.prepared.task_records[index].steps, self.evaluations.scorer.reader
        feed = Feed(self.tasks[index], index, steps, self.tasks[:index], reader, self.profile)
        if index == 0 and self.prepared.checkpoint is None:
            self.learner.start(feed)
        self.learner.begin_task(feed)
        self._save()
        try:
            self._take_steps(feed)
        except (Exception, Stopped) as error:
            # After a broken collective, the device may hang, or hold what only some ranks have sent.
            sound = self.placement.world.size == 1 or isinstance(error, Stopped | PiccaError)
            # The fault is what gets reported, also where it keeps this from working.
            with suppress(OSError, MemoryError, RuntimeError):
                if sound and self.learner.settled:
                    self._save()
            raise
        # What follows is done again from here if it is cut short.
        self._save()
        self.learner.end_task(feed)
        self.evaluations.after_task(self.step, index)
        if self.placement.world.leads:
            self.learner.write_results(task_folder(self.checkpoints.folder, index + 1))
        self._steps_before, self.position = self.step, Position(index + 1, 0)
        self._save()

    def _take_steps(self, feed: Feed) -> None:
        if self.position.task_step == feed.steps:
            return
        entry = next(entry for entry in self.profile.benchmark.tasks if feed.task.name in entry.part_names())
        peak = entry.learning_rate or self.profile.train.learning_rate
        batches = feed.batches(self.position.task_step)
        if self.profile.train.compile and not self.log.has_steps:
            self.controls.progress("compiling the model", 0, 0)
        for task_step in range(self.position.task_step, feed.steps):
            asked = time.perf_counter()
            batch = next(batches)
            waited = time.perf_counter() - asked
            stopwatch = Stopwatch(self.placement)
            rate = learning_rate(self.profile.train, peak, task_step, feed.steps)
            losses, finite = self.learner.step(batch, rate)
            self.position, self.learner.settled = Position(feed.index, task_step + 1), True
            event = events.Step(
                step=self.step,
                task=feed.index,
                task_step=task_step + 1,
                losses={},
                data_ms=round(1000 * waited, 3),
                images=len(batch),
                learning_rate=rate,
            )
            self.log.add(event, losses, finite, stopwatch)
            self._between_steps(last=task_step + 1 == feed.steps)

    def _between_steps(self, *, last: bool) -> None:
        if self.step < self.journal.state.step:
            self.journal.write(
                events.Phase(
                    name="repeating the steps since the checkpoint",
                    done=self.step,
                    total=self.journal.state.step,
                )
            )
        world = self.placement.world
        while True:
            due = Due(world.agree(self._due(last=last) if world.leads else 0))
            if due:
                self.log.flush()
            if Due.GIVE_UP in due:
                raise PiccaError(
                    f"{self.log.skipped_in_a_row} steps in a row were skipped, up to step {self.step}: "
                    f"{self.log.culprit} is not finite. The weights are those of the last good step. "
                    "Correct the term and resume, or start again with a lower train.learning_rate or "
                    "train.precision=fp32"
                )
            if Due.ESTIMATE in due:
                self.evaluations.estimate(self.step, self.position.task)
            if due & (Due.SAVE | Due.STOP):
                self._save()
            if Due.STOP in due:
                raise Stopped(self.controls.stop.reason)
            if Due.PAUSE not in due:
                return
            time.sleep(PAUSE_POLL_SECONDS)

    def _due(self, *, last: bool) -> Due:
        due = self.controls.due()
        if self.log.skipped_in_a_row >= self.profile.train.max_skipped_steps:
            due |= Due.GIVE_UP
        if time.monotonic() - self._saved_at >= self.profile.checkpoint.every_seconds:
            due |= Due.SAVE
        caught_up = self.step >= self.journal.state.step
        if (
            not (last or due & (Due.PAUSE | Due.STOP))
            and caught_up
            and self.evaluations.estimate_is_due(self.step)
        ):
            due |= Due.ESTIMATE
        return due

    def _save(self) -> None:
        self.log.flush()
        latest = self.checkpoints.latest
        if self.placement.world.leads and (latest is None or latest.position != self.position):
            # The events reach at least as far as any checkpoint, so a resumed run's history has no gap.
            self.journal.sync()
            self.checkpoints.write(
                self.position, dump(self.learner.state()), lambda: dump(self.learner.carried())
            )
            self.journal.write(events.Saved(step=self.step, carried_bytes=self.learner.carried_bytes()))
        self._saved_at = time.monotonic()
