"""The parent's stored results under edited classes, so that forgetting goes on counting from them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeVar

import numpy as np

from picca_engine.contract.breakdown import (
    MOST_MISTAKES,
    Breakdown,
    ClassFigures,
    EstimatedClass,
    Mistake,
    SetFigures,
)
from picca_engine.contract.class_edits import ClassEdits, new_name, new_names
from picca_engine.contract.events import Evaluation
from picca_engine.contract.summary import PER_CLASS, WITHOUT_HEAD
from picca_engine.data.task_records import TaskRecord
from picca_engine.evaluation.answers import MAIN
from picca_engine.evaluation.estimates import TaskStandIn
from picca_engine.evaluation.sets import TestSets
from picca_engine.host.text import class_key

WITHIN = "within"
Row = tuple[Evaluation, Breakdown]
Named = TypeVar("Named", ClassFigures, EstimatedClass)


class Recount:
    def __init__(
        self,
        edits: ClassEdits,
        records: Mapping[str, TaskRecord],
        tasks: Sequence[str],
        stand_ins: Mapping[int, TaskStandIn],
    ) -> None:
        """Takes the parent's `records` and `stand_ins`, with all their classes."""
        self.edits, self.tasks = edits, tasks
        self.is_kept = {
            name: [bool(new_name(edits, each)) for each in record.classes] for name, record in records.items()
        }
        self.shrunk = {name for name, flags in self.is_kept.items() if not all(flags)}
        """The sets that lose a class."""
        names = [name for task in tasks for name in records[task].classes]
        self.only_renames = len(new_names(edits, names)) == len(new_names({}, names))
        """Whether every answer stays as it was."""
        self._shifts: dict[str, list[float]] = {}
        """What the dropped classes cost each of a task's three estimates when the task ended."""
        for index, stand_in in stand_ins.items():
            scores, images = stand_in.scores.cpu().numpy(), stand_in.images.cpu().numpy()
            if (kept := images * self.is_kept[tasks[index]]).any():
                self._shifts[tasks[index]] = (
                    100 * scores @ (kept / kept.sum() - images / images.sum())
                ).tolist()

    def row(self, stored: Evaluation, breakdown: Breakdown | None) -> Row:
        """Returns a row of the parent with the new names, and without the dropped classes' images."""
        row, edited = stored.model_copy(deep=True), Breakdown(step=0, row=stored.row, sets={})
        if breakdown is not None:
            sets = {name: self._figures(name, figures) for name, figures in breakdown.sets.items()}
            edited.sets = {name: figures for name, figures in sets.items() if figures.images}
            edited.estimated = {
                name: [
                    self._estimated(new, [classes[index] for index in group])
                    for new, group in self._groups(classes)
                ]
                for name, classes in breakdown.estimated.items()
            }
        for name in self.shrunk:
            scores = _scores(edited.sets[name]) if name in edited.sets else {}
            for kind, by_name in {MAIN: row.holdout, WITHOUT_HEAD: row.holdout_without_head}.items():
                by_name |= {name: scores.get(kind)} if name in by_name else {}
            for kind, by_task in {MAIN: row.scores, WITHIN: row.within, **row.further}.items():
                if name in self.tasks[: len(by_task)]:
                    by_task[self.tasks.index(name)] = scores.get(kind)
            self._shift_estimates(row, name)
        return row, edited

    def void(self, altered: set[str], recounted: Breakdown, sets: TestSets, is_final: bool) -> set[str]:
        """Returns the sets whose scores in a recounted row do not hold, given those with other images now."""
        images = {test_set.name: len(test_set.split) for test_set in sets.all}
        if is_final and not self.only_renames:
            return set(images)
        return altered - {
            name for name in self.shrunk & {*recounted.sets} if recounted.sets[name].images == images[name]
        }

    def _shift_estimates(self, row: Evaluation, task: str) -> None:
        served, within, merged = self._shifts.get(task, (0, 0, 0))
        for estimates, shift in ((row.estimated, served), (row.estimated_without_head, merged)):
            if (estimate := estimates.pop(task, None)) and task in self._shifts:
                shifts = {"score": shift, "low": shift, "high": shift, WITHIN: within}
                for key, score in estimate.model_dump(exclude_none=True).items():
                    setattr(estimate, key, round(min(max(score + shifts[key], 0), 100), 2))
                estimates[task] = estimate

    def _groups(self, classes: Sequence[Named]) -> list[tuple[str, list[int]]]:
        """Returns each remaining class's name, and the indices of the classes that make it up."""
        targets = {class_key(name) for name in self.edits.values() if name}
        groups: dict[object, tuple[str, list[int]]] = {}
        for index, each in enumerate(classes):
            if name := new_name(self.edits, each.name):
                key = class_key(name) if class_key(name) in targets else index
                groups.setdefault(key, (name, []))[1].append(index)
        return list(groups.values())

    def _wrong_answer(self, answer: str, truth: str) -> str | None:
        name = new_name(self.edits, answer)
        return name if name and class_key(name) != class_key(truth) else None

    def _figures(self, task: str, figures: SetFigures) -> SetFigures:
        groups, classes = self._groups(figures.classes), []
        answered_by: Counter[str] = Counter()
        for name, group in groups:
            parts = [figures.classes[index] for index in group]
            counts: Counter[tuple[str, str]] = Counter()
            for other, answer, images in (mistake for part in parts for mistake in part.mistakes):
                if wrong := self._wrong_answer(answer, name):
                    counts[other, wrong] += images
                    answered_by[other] += images * (other != task)
            mistakes = [Mistake(*answer, images) for answer, images in counts.most_common(MOST_MISTAKES)]
            classes.append(
                ClassFigures(
                    name, sum(part.images for part in parts), sum(part.hits for part in parts), mistakes
                )
            )
        within, merged = (
            [sum(hits[index] for index in group) for _, group in groups if hits]
            for hits in (figures.within_by_class, figures.merged_by_class)
        )
        images, hits = sum(each.images for each in classes), sum(each.hits for each in classes)
        return SetFigures(
            images=images,
            hits=hits,
            hits_within=sum(within) if within else min(hits + figures.taken, images),
            answered_by=dict((+answered_by).most_common()) if task in self.shrunk else figures.answered_by,
            classes=classes,
            within_by_class=within,
            merged_by_class=merged,
        )

    def _estimated(self, name: str, parts: list[EstimatedClass]) -> EstimatedClass:
        images = [part.images for part in parts]
        figures = np.array([(part.score, part.low, part.high) for part in parts], dtype=float)
        score, low, high = np.average(figures, axis=0, weights=images).round(2).tolist()
        answers = [
            (task, self._wrong_answer(answer, name)) for part in parts for task, answer in part.mistaken_for
        ]
        mistaken_for = list(dict.fromkeys((task, answer) for task, answer in answers if answer))
        return EstimatedClass(name, sum(images), None if np.isnan(score) else score, low, high, mistaken_for)


def _scores(figures: SetFigures) -> dict[str, float]:
    hits = {MAIN: figures.hits, WITHIN: figures.hits_within}
    hits |= {WITHOUT_HEAD: sum(figures.merged_by_class)} if figures.merged_by_class else {}
    per_class = 100 * fmean(each.hits / each.images for each in figures.classes)
    return {kind: 100 * count / figures.images for kind, count in hits.items()} | {PER_CLASS: per_class}


def paired(before: Row, after: Row) -> Row:
    """Returns the edited model's row with the parent's inside it.

    An edit moves all of a class's answers one way, so the change in its hits is what broke or got fixed.
    """
    row, breakdown = after
    row.before, breakdown.before = before
    for name, figures in breakdown.sets.items():
        earlier = defaultdict(list)
        for then in before[1].sets[name].classes if name in before[1].sets else ():
            earlier[class_key(then.name), then.images].append(then.hits)
        for index, now in enumerate(figures.classes):
            broken = fixed = None
            if hits := earlier[class_key(now.name), now.images]:
                gain = now.hits - hits.pop(0)
                broken, fixed = max(-gain, 0), max(gain, 0)
            figures.classes[index] = now._replace(broken=broken, fixed=fixed)
    return row, breakdown
