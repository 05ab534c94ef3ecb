"""Two models on one run's sets: what changed for each set and each class. Gates and viewers all read this."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from picca_engine.contract.breakdown import MOST_MISTAKES, Breakdown, ClassFigures, SetFigures, read_breakdown
from picca_engine.contract.class_edits import before_edits, only_edits
from picca_engine.contract.events import IndexRecall
from picca_engine.contract.metrics import Score, difference, mean_of_known
from picca_engine.contract.paired import Change
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import holdout_score, metric_names
from picca_engine.host.text import class_key
from picca_engine.protocols import METRICS
from picca_engine.stored import TASKS_FILE

LEAST_HIDDEN_LOSS = 1.0


class Flip(BaseModel, defer_build=True):
    """An image that one model has right and the other wrong. No run folder holds any."""

    path: str
    label: str
    before: str
    after: str
    broke: bool
    thumbnail: str | None = None
    """The image as a JPEG in base64."""


class ClassChange(NamedTuple):
    name: str
    sets: list[str]
    images: int
    before: Score
    after: float
    change: Change | None
    """The paired counts. None unless the two models' answers were paired image by image."""
    mistakes: list[tuple[str, str, int]]
    """The wrong answers as (task, class, images), most often first. An estimate counts no images."""
    bounds: tuple[float, float] | None = None
    """The interval of `after`, which only a class that is estimated and not measured has."""

    @property
    def points(self) -> Score:
        return difference(self.after, self.before)


class EstimatedChange(BaseModel, defer_build=True):
    """A task's change as estimated with none of its images. `low` and `high` bound `after`."""

    before: Score
    after: float
    low: float
    high: float
    before_within: Score
    after_within: Score

    @property
    def points(self) -> Score:
        return difference(self.after, self.before)

    @property
    def points_within(self) -> Score:
        return difference(self.after_within, self.before_within)

    @property
    def points_taken(self) -> Score:
        return difference(self.points, self.points_within)


class SetChange(BaseModel, defer_build=True):
    name: str
    held_out: bool = False
    inherited: bool = False
    metric: str | None = None
    before: Score = None
    after: Score = None
    was: SetFigures | None = None
    now: SetFigures | None = None
    unscored_classes: list[str] = []
    """A task's classes whose test images are gone."""
    index: IndexRecall | None = None
    has_accuracy: bool = True
    flips: list[Flip] | None = None
    """The images whose answers changed. None unless both models have just labelled the set."""
    estimated: EstimatedChange | None = None
    """None unless `after` is. No estimate enters another field."""
    estimated_classes: list[ClassChange] = []

    @property
    def points(self) -> Score:
        return difference(self.after, self.before)

    @property
    def points_within(self) -> Score:
        """The part of `points` that would remain if only the set's own classes competed."""
        return difference(score_within(self.now), score_within(self.was))

    @property
    def points_taken(self) -> Score:
        """The rest of `points`: negative where other tasks' classes take more images than they did."""
        return difference(self.points, self.points_within)

    @property
    def change(self) -> Change | None:
        return _paired(self.now.classes) if self.now else None


def score_within(figures: SetFigures | None) -> Score:
    return 100 * figures.hits_within / figures.images if figures else None


def class_changes(sets: Sequence[SetChange]) -> list[ClassChange]:
    """Returns each class's change, the largest fall first. Equal names in several sets are one class."""
    gathered: dict[str, list[tuple[str, ClassFigures, int | None]]] = {}
    for entry in sets:
        earlier = {(old.name, old.images): old.hits for old in entry.was.classes} if entry.was else {}
        for now in entry.now.classes if entry.now else ():
            hits = earlier.get((now.name, now.images)) if now.hits_before is None else now.hits_before
            gathered.setdefault(class_key(now.name), []).append((entry.name, now, hits))
    return sorted((_pooled(*zip(*parts, strict=True)) for parts in gathered.values()), key=by_fall)


def class_changes_by_set(sets: Sequence[SetChange]) -> list[ClassChange]:
    """Returns each class's change on each set apart, so that a gain in one set hides no loss in another."""
    return sorted((change for entry in sets for change in class_changes([entry])), key=by_fall)


def estimated_class_changes(task: str, was: Breakdown | None, now: Breakdown | None) -> list[ClassChange]:
    """Returns the estimated change of each of a task's classes that `now` could not measure."""
    if now is None:
        return []
    before: dict[str, Score] = {}
    if was and task in was.estimated:
        before = {estimate.name: estimate.score for estimate in was.estimated[task]}
    elif was and task in was.sets:
        before = {counts.name: 100 * counts.hits / counts.images for counts in was.sets[task].classes}
    measured = {class_key(counts.name) for counts in now.sets[task].classes} if task in now.sets else set()
    changes = []
    for name, images, score, low, high, mistaken_for in now.estimated.get(task, ()):
        if score is not None and class_key(name) not in measured:
            mistakes = [(*answer, 0) for answer in mistaken_for]
            changes.append(
                ClassChange(name, [task], images, before.get(name), score, None, mistakes, (low, high))
            )
    return sorted(changes, key=by_fall)


def by_fall(change: ClassChange) -> tuple[float, float, int]:
    return round(change.points or 0, 9), change.after, -change.images


def earlier_among(tasks: Sequence[SetChange]) -> list[SetChange]:
    """Returns the tasks that a change is judged on: those that the earlier model had learned, or all."""
    return [task for task in tasks if task.inherited] or list(tasks)


def _pooled(sets: Sequence[str], parts: Sequence[ClassFigures], before: Sequence[int | None]) -> ClassChange:
    images = sum(part.images for part in parts)
    counts: Counter[str] = Counter()
    named: dict[str, tuple[str, str]] = {}
    for task, name, count in (mistake for part in parts for mistake in part.mistakes):
        counts[class_key(name)] += count
        named[class_key(name)] = task, name
    return ClassChange(
        parts[-1].name,
        list(dict.fromkeys(sets)),
        images,
        None if None in before else 100 * sum(filter(None, before)) / images,
        100 * sum(part.hits for part in parts) / images,
        _paired(parts),
        [(*named[key], count) for key, count in counts.most_common(MOST_MISTAKES)],
    )


def _paired(parts: Sequence[ClassFigures]) -> Change | None:
    if not parts or any(part.hits_before is None for part in parts):
        return None
    counts = [(part.images, part.broken or 0, part.fixed or 0) for part in parts]
    return Change(*map(sum, zip(*counts, strict=True)))


class Diff(BaseModel, defer_build=True):
    model: str
    before: str
    after: str
    sets: list[SetChange]
    notes: list[str] = []
    """What cannot be shown, and why."""

    @property
    def tasks(self) -> list[SetChange]:
        return [entry for entry in self.sets if not entry.held_out]

    @property
    def labelled(self) -> list[SetChange]:
        return [
            task for task in self.tasks if task.has_accuracy and task.metric in (None, METRICS["classes"])
        ]

    @property
    def worst_class_change(self) -> Score:
        tasks = earlier_among(self.labelled)
        changes = [change.points for change in class_changes_by_set(tasks)]
        if None in changes or any(task.now is None or task.unscored_classes for task in tasks):
            return None
        return min((points for points in changes if points is not None), default=None)

    @property
    def indexed(self) -> list[SetChange]:
        """The sets that `index` is a mean over. A gain on new tasks would hide a loss on the earlier ones."""
        continues = any(entry.inherited for entry in self.sets)
        return [
            entry
            for entry in self.sets
            if entry.index and (entry.inherited or entry.held_out or not continues)
        ]

    @property
    def index(self) -> dict[str, Score]:
        return {
            key: mean_of_known(getattr(entry.index, key) for entry in self.indexed)
            for key in IndexRecall.model_fields
        }


class Side(NamedTuple):
    """A run's model after its task `row`; -1 is the base model."""

    run: RunFolder
    state: RunState
    row: int
    is_unedited: bool = False
    """Whether it is the parent of a run that only changed classes, which has the same row."""

    @property
    def tasks(self) -> list[str]:
        return self.state.tasks[: self.row + 1]

    @property
    def is_start(self) -> bool:
        """Whether it is the model that its run began with, against which the run pairs its answers."""
        return self.row == self.state.inherited - 1 and self.is_unedited == only_edits(self.state)

    @property
    def start(self) -> "Side":
        return Side(self.run, before_edits(self.state), self.state.inherited - 1, only_edits(self.state))

    @property
    def label(self) -> str:
        if self.row < 0:
            return "the base model"
        if self.is_start and self.state.start and self.state.start.parent:
            return Path(self.state.start.parent).name
        return self.run.name + f" after {self.tasks[-1]}" * (self.tasks != self.state.tasks)

    def score(self, name: str) -> Score:
        if name in self.state.tasks:
            return self.state.row(self.row)[self.state.tasks.index(name)]
        return holdout_score(self.state, self.row, name)

    def breakdown(self) -> Breakdown:
        stored = read_breakdown(self.run, self.row) or Breakdown(step=0, row=self.row, sets={})
        return stored.before if self.is_unedited and stored.before else stored

    def figures(self) -> dict[str, SetFigures]:
        return self.breakdown().sets

    def scored_on(self, name: str) -> str | None:
        return self.state.plan.scored_sha256.get(name) if self.state.plan else None


def final_side(run: RunFolder, state: RunState | None = None) -> Side:
    state = state or run.state()
    return Side(run, state, len(state.tasks) - 1)


def stored_diff(after: Side, before: Side | None = None) -> Diff:
    """Compares two models from stored results alone. `before` defaults to the parent or the base model."""
    before = before or after.start
    state = after.state
    one_run = before.run.path == after.run.path
    paired = one_run and before.is_start
    earlier, later = before.breakdown(), after.breakdown()
    was, now = earlier.sets, later.sets
    metrics = metric_names(state)
    evaluation = state.evaluations.get(after.row)
    unscored = _unscored_classes(after, now)
    estimated = _estimated_changes(before if one_run else None, after, was)
    sets = []
    for name in (*state.tasks, *state.holdout):
        same_images = one_run or (after.scored_on(name) or "") == before.scored_on(name)
        score = before.score(name) if same_images else None
        sets.append(
            SetChange(
                name=name,
                held_out=name not in state.tasks,
                has_accuracy=name not in state.no_accuracy,
                inherited=name in before.tasks,
                metric=metrics.get(name),
                before=score,
                after=after.score(name),
                was=None if score is None else was.get(name),
                now=now[name].unpaired() if name in now and not paired else now.get(name),
                unscored_classes=unscored.get(name, []),
                index=evaluation.index.get(name) if evaluation and paired else None,
                estimated=estimated.get(name),
                estimated_classes=estimated_class_changes(name, earlier if one_run else None, later),
            )
        )
    model = state.start.model if state.start else ""
    notes = _loss_in_between(before, after) if one_run else []
    return Diff(model=model, before=before.label, after=after.label, sets=sets, notes=notes)


def _estimated_changes(
    before: Side | None, after: Side, was: dict[str, SetFigures]
) -> dict[str, EstimatedChange]:
    """Returns each unmeasured task's change since its earlier estimate, or else its measured score."""
    changes = {}
    for index, now in after.state.unmeasured(after.state.evaluations.get(after.row)).items():
        name = after.state.tasks[index]
        score = within = None
        if before and (then := before.state.estimated_row(before.row)[index]):
            score, within = then.score, then.within
        elif before:
            score, within = before.score(name), score_within(was.get(name))
        changes[name] = EstimatedChange(
            before=score,
            after=now.score,
            low=now.low,
            high=now.high,
            before_within=within,
            after_within=now.within,
        )
    return changes


def _unscored_classes(side: Side, figures: dict[str, SetFigures]) -> dict[str, list[str]]:
    """Returns the classes left without images, for each task that has lost some of its test set."""
    file = side.run.path / TASKS_FILE
    unscored = {}
    for record in side.run.read_json(file)["tasks"] if file.exists() else ():
        name = record["name"]
        if side.score(name) is None:
            unscored[name] = record["classes"]
        elif name in figures and side.scored_on(name) not in (None, record["test_sha256"]):
            scored = {class_key(counts.name) for counts in figures[name].classes}
            unscored[name] = [label for label in record["classes"] if class_key(label) not in scored]
    return {
        name: list(dict.fromkeys(classes)) for name, classes in unscored.items() if name in side.state.tasks
    }


def _loss_in_between(before: Side, after: Side) -> list[str]:
    """Returns a note on a task that was learned and forgotten between two models, as it may show a gain."""
    losses = []
    for row in range(max(before.row, after.start.row) + 1, after.row):
        for task, score in zip(after.tasks[: row + 1], after.state.row(row), strict=False):
            lost, shown = (difference(earlier, after.score(task)) for earlier in (score, before.score(task)))
            if lost is not None and lost >= max(shown or 0, 0) + LEAST_HIDDEN_LOSS:
                losses.append((lost, task, after.tasks[row]))
    if not losses:
        return []
    lost, task, since = max(losses)
    command = shlex.join(["picca-tui", "diff", after.run.name, "--since", since])
    return [f"{task} has lost {lost:.1f} points since the end of {since}; `{command}` shows why."]
