"""Task after task: when to score, save, pause and stop. A step itself is in `step.py`."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import safetensors.torch
from torch import Tensor

from picca_engine.batches.feed import Feed
from picca_engine.contract import events
from picca_engine.contract.checkpoints import Checkpoints, Position, task_folder, write_task_files
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.task_records import read_task_records
from picca_engine.data.tasks import Task
from picca_engine.errors import PiccaError
from picca_engine.evaluation.served import ServedModel
from picca_engine.methods.base import RemembersAdapters, prefixed, under
from picca_engine.stored import verify_task_file
from picca_engine.training import migration
from picca_engine.training.controls import PAUSE_POLL_SECONDS, Controls, Due, Stopped
from picca_engine.training.dropping import drop_classes
from picca_engine.training.evaluations import Evaluations
from picca_engine.training.learner import Learner, dump
from picca_engine.training.preparation import Prepared
from picca_engine.training.recounting import Recount
from picca_engine.training.step import TaskTraining, learning_rate
from picca_engine.training.step_log import StepLog

PARENT_FOLDER = "parent"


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
        self.reader, self.profile = learner.method.context.reader, learner.method.context.profile
        self.placement, self.tasks = learner.model.placement, prepared.stream.tasks
        self.log = StepLog(self.journal, self.placement)
        self._task = prepared.position.task
        self._training: TaskTraining | None = None
        self._saved_at = time.monotonic()
        self._steps_before = sum(entry.steps for entry in prepared.task_records[: self._task])

    @property
    def position(self) -> Position:
        return Position(self._task, self._training.steps_done if self._training else 0)

    @property
    def step(self) -> int:
        """Steps taken in the whole run."""
        return self._steps_before + self.position.task_step

    def run(self) -> None:
        prepared = self.prepared
        within_task = self._restore()
        if prepared.parent and prepared.class_edits:
            self._edit_classes(prepared.parent)
        count = sum(record.inherited for record in prepared.task_records[: len(self.tasks)])
        if inherited := self.tasks[:count]:
            self.evaluations.reference = (
                self.learner.served(inherited)
                if prepared.parent
                else self._stored(self.checkpoints.folder / PARENT_FOLDER, inherited)
            )
        # The leader's first checkpoint must not replace one that a follower has yet to read.
        self.placement.world.meet()
        self.evaluations.prepare(resumes=prepared.resumes)
        if not prepared.resumes:
            self.evaluations.before_training(prepared.parent)
        if prepared.parent and prepared.class_edits:
            self._keep_edited(prepared.parent)
        elif prepared.parent:
            self._inherit()
        steps_done = prepared.position.task_step
        while self._task < len(self.tasks):
            self._learn_task(self._task, steps_done, within_task)
            steps_done, within_task = 0, {}

    def _restore(self) -> dict[str, Tensor]:
        """Returns the part of the checkpoint that belongs to an unfinished task's `TaskTraining`."""
        if (checkpoint := self.prepared.checkpoint) is None:
            return {}
        saved = safetensors.torch.load_file(checkpoint.carried_file) | safetensors.torch.load_file(
            checkpoint.state_file
        )
        if self.prepared.parent:
            # A tower that the parent never trained begins with fresh adapters.
            fresh = self.learner.model.adapters.snapshot()
            remembers = isinstance(self.learner.method, RemembersAdapters)
            saved = (
                prefixed("adapter.", fresh) | prefixed("method.previous.", fresh if remembers else {}) | saved
            )
        self.learner.restore(saved)
        return {
            name: tensor.clone() for name, tensor in saved.items() if name.startswith(("optimiser.", "own."))
        }

    def _inherit(self) -> None:
        """Copies the parent's model, so that a resumed run can be compared with it whatever became of it."""
        if not self.learner.obeys_rule:
            migration.thin_sums(self.learner, self.tasks, self.journal.notice)
        self._write_model(self.checkpoints.folder / PARENT_FOLDER, {})

    def _edit_classes(self, parent: RunFolder) -> None:
        """Takes dropped classes out of the parent's state. A new name changes nothing there."""
        names = [task.name for task in self.tasks]
        recount = Recount(
            self.prepared.class_edits, read_task_records(parent.path), names, self.learner.stand_ins
        )
        drop_classes(self.learner, [recount.is_kept[name] for name in names], self.tasks)
        self.evaluations.recount = recount

    def _keep_edited(self, parent: RunFolder) -> None:
        """Stores the edited model as that of the last task, with the parent's certificate."""
        files = {}
        if (file := task_folder(parent.checkpoints, self._task) / "certificate.safetensors").exists():
            verify_task_file(file)
            files[file.name] = file.read_bytes()
        self._write_model(task_folder(self.checkpoints.folder, self._task), files)
        self._save()

    def _write_model(self, folder: Path, files: dict[str, bytes]) -> None:
        if self.placement.world.leads:
            write_task_files(folder, files | self.learner.model_files())

    def _before(self, index: int) -> ServedModel | None:
        """Returns the model that a task began with, where estimates of earlier tasks need it."""
        if not self.learner.stand_ins or self.learner.model.adapts_last_stage_only:
            return None
        if not self.prepared.resumes or index > self.prepared.position.task:
            return self.learner.served(self.tasks[:index])
        is_inherited = self.prepared.task_records[index - 1].inherited
        folder = self.checkpoints.folder
        return self._stored(
            folder / PARENT_FOLDER if is_inherited else task_folder(folder, index), self.tasks[:index]
        )

    def _stored(self, folder: Path, tasks: list[Task]) -> ServedModel | None:
        """Reads the model that learned these tasks from one of the run's folders, if the run has that."""
        if not folder.is_dir():
            return None
        live = self.learner.served(tasks)
        head = live.head and replace(
            live.head, tensors=under("head.", self._read(folder / "head.safetensors"))
        )
        adapter = live.adapter and self._read(folder / "adapter.safetensors")
        return replace(live, adapter=adapter, head=head)

    def _read(self, file: Path) -> dict[str, Tensor]:
        verify_task_file(file)
        # Copied, as a product's last bits can depend on its input's alignment.
        stored = safetensors.torch.load_file(file)
        return {name: tensor.to(self.placement.device, copy=True) for name, tensor in stored.items()}

    def _learn_task(self, index: int, steps_done: int, saved: dict[str, Tensor]) -> None:
        steps = self.prepared.task_records[index].steps
        feed = Feed(self.tasks[index], index, steps, self.tasks[:index], self.reader, self.profile)
        if index == 0 and self.prepared.checkpoint is None:
            self.learner.start(feed)
        self.evaluations.estimator.begin_task(self._before(index))
        self.learner.begin_task(feed)
        peak = (
            self.profile.benchmark.entry_of(feed.task.name).learning_rate or self.profile.train.learning_rate
        )
        rate = partial(learning_rate, self.profile.train, peak, steps=steps)
        self._training = training = TaskTraining(self.learner.method, rate, steps_done)
        if saved:
            # A checkpoint after the last step holds no optimiser.
            training.restore(training.state() | saved if steps_done == steps else saved)
        self._save()
        try:
            self._take_steps(training, feed)
        except (Exception, Stopped) as error:
            # After a broken collective, the device may hang, or hold what only some ranks have sent.
            sound = self.placement.world.size == 1 or isinstance(error, Stopped | PiccaError)
            # The fault is what gets reported, also where it keeps this from working.
            with suppress(OSError, MemoryError, RuntimeError):
                if sound and training.is_between_steps:
                    self._save()
            raise
        # What follows is done again from here if it is cut short.
        self._save()
        self.learner.end_task(feed)
        self.evaluations.after_task(self.step, feed)
        feed.release()
        if self.placement.world.leads:
            write_task_files(task_folder(self.checkpoints.folder, index + 1), self.learner.task_files())
        self._steps_before = self.step
        self._task = index + 1
        self._training = None
        self._save()

    def _take_steps(self, training: TaskTraining, feed: Feed) -> None:
        if training.steps_done == feed.steps:
            return
        batches = self.log.timed(feed.batches(training.steps_done), feed.index, self._steps_before)
        for _ in training.steps(batches, self.log.record):
            self._between_steps(feed.steps - training.steps_done)

    def _between_steps(self, steps_left: int) -> None:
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
            due = Due(world.agree(self._due(steps_left) if world.leads else 0))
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

    def _due(self, steps_left: int) -> Due:
        due = self.controls.due()
        if self.log.skipped_in_a_row >= self.profile.train.max_skipped_steps:
            due |= Due.GIVE_UP
        if time.monotonic() - self._saved_at >= self.profile.checkpoint.every_seconds:
            due |= Due.SAVE
        caught_up = self.step >= self.journal.state.step
        if (
            steps_left
            and not due & (Due.PAUSE | Due.STOP)
            and caught_up
            and self.evaluations.estimate_is_due(self.step, steps_left)
        ):
            due |= Due.ESTIMATE
        return due

    def _state(self) -> dict[str, Tensor]:
        if self._training is None:
            return self.learner.state()
        if self._training.steps_done < self.prepared.task_records[self._task].steps:
            return self.learner.state() | self._training.state()
        # This checkpoint outlives its task, and moments and averages tell of the last few batches.
        self.learner.method.end_steps()
        return self.learner.state() | prefixed("own.", self.learner.method.parameters())

    def _save(self) -> None:
        self.log.flush()
        latest = self.checkpoints.latest
        if self.placement.world.leads and (latest is None or latest.position != self.position):
            # The events reach at least as far as any checkpoint, so a resumed run's history has no gap.
            self.journal.sync()
            self.checkpoints.write(self.position, dump(self._state()), lambda: dump(self.learner.carried()))
            self.journal.write(events.Saved(step=self.step, carried_bytes=self.learner.carried_bytes()))
        self._saved_at = time.monotonic()
