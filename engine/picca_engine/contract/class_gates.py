"""`--require` on classes and on the index, which are judged from a run's stored breakdown."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from picca_engine.contract.breakdown import SetFigures, read_breakdown
from picca_engine.contract.diff import (
    ClassChange,
    Diff,
    SetChange,
    class_changes,
    class_changes_by_set,
    earlier_among,
    final_side,
    stored_diff,
)
from picca_engine.contract.metrics import difference
from picca_engine.contract.paired import Change
from picca_engine.contract.requirements import (
    ANY_CLASS,
    CLASS,
    ESTIMATED,
    SCORED,
    Requirement,
    Verdict,
    naming_estimate,
    not_estimated,
    not_scored,
)
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import RunState
from picca_engine.errors import InputError, counted, suggest
from picca_engine.host.text import class_key
from picca_engine.settings.profile import Profile

CHANGE = ".change"
WORST_CHANGE, WORST_FORGETTING = "worst_class_change", "worst_class_forgetting"
ESTIMATED_WORST = ESTIMATED + WORST_FORGETTING
WORST_KEYS = (
    WORST_CHANGE,
    WORST_FORGETTING,
    SCORED + WORST_CHANGE,
    SCORED + WORST_FORGETTING,
    ESTIMATED_WORST,
)
INDEX_KEYS = ("index", f"index{CHANGE}")
NOT_STORED = "the run did not store it"
QUOTES = ('""', "''", "“”", "‘’")


def gate_names(profile: Profile) -> list[str]:
    kind = profile.benchmark.rules.kind
    by_class = [ANY_CLASS, ANY_CLASS + CHANGE, *WORST_KEYS]
    return [*by_class * (kind == "classes"), *INDEX_KEYS * (kind != "concepts")]


def is_gate(key: str) -> bool:
    return key.startswith(CLASS) or key in (*WORST_KEYS, *INDEX_KEYS)


def class_meant(key: str, names: Iterable[str]) -> tuple[str, bool]:
    """Returns the class that a typed key names, and whether the key asks for its change."""
    known = {class_key(name): name for name in names}
    typed = key.removeprefix(CLASS)
    readings = [(typed, False), *[(typed[: -len(CHANGE)], True)] * typed.lower().endswith(CHANGE)]
    unquoted = [(name[1:-1], change) for name, change in readings if name[:1] + name[-1:] in QUOTES]
    for tried in (readings, unquoted):
        matches = [(known[class_key(name)], change) for name, change in tried if class_key(name) in known]
        if len(matches) > 1:
            raise InputError(
                f"{key} names both a class and another's change; for the class write "
                f'{CLASS}"{matches[0][0]}", and for the change {CLASS}"{matches[1][0]}"{CHANGE}'
            )
        if matches:
            return matches[0]
    name = readings[-1][0]
    way_out = suggest(name, known.values()) if known else "its tasks have no classes"
    raise InputError(f"the run has no class named {name}; {way_out}")


class Loss(NamedTuple):
    """One class's loss on one task's images: its score at the end against its best."""

    now: ClassChange
    best_after: str
    change: Change


class Gates:
    """Judges class and index requirements. The figure alone decides, and an interval is only shown."""

    def __init__(self, run: RunFolder, state: RunState | None = None) -> None:
        self.end = final_side(run, state)

    @cached_property
    def diff(self) -> Diff:
        return stored_diff(self.end)

    def sets_behind(self, key: str) -> list[str]:
        if key == ESTIMATED_WORST:
            return []
        sets = self.diff.indexed if key in INDEX_KEYS else self._tasks_behind(key)
        return [entry.name for entry in sets if entry.after is not None]

    def judge(self, requirement: Requirement) -> Verdict:
        if requirement.key in INDEX_KEYS:
            return self._index(requirement)
        if requirement.key.startswith(CLASS):
            return self._class(requirement)
        if not (tasks := self._tasks_behind(requirement.key)):
            return requirement.judge({}, "no earlier task has classes")
        if requirement.key == ESTIMATED_WORST:
            return self._estimated_forgetting(requirement, tasks)
        is_change = requirement.key.endswith(WORST_CHANGE)
        return self._worst_change(requirement, tasks) if is_change else self._forgetting(requirement, tasks)

    def _tasks_behind(self, key: str) -> list[SetChange]:
        tasks = self.diff.labelled
        if key.startswith(CLASS):
            name, of_change = self._meant(key) or ("", False)
            tasks = [task for task in tasks if class_key(name) in map(class_key, _class_names(task))]
            return earlier_among(tasks) if of_change else tasks
        if key.endswith(WORST_CHANGE):
            return earlier_among(tasks)
        return [task for task in tasks if task.name != self.end.tasks[-1]]

    @cached_property
    def _names(self) -> dict[str, str]:
        """Each class's name as the latest task spells it."""
        return {class_key(name): name for task in self.diff.labelled for name in _class_names(task)}

    def _meant(self, key: str) -> tuple[str, bool] | None:
        """Returns `class_meant` of a key, or None for a class that has never had scored images."""
        names = self._names.values()
        with suppress(InputError):
            return class_meant(key, names)
        return None

    def _index(self, requirement: Requirement) -> Verdict:
        index = self.diff.index
        values = index["new_on_old"], difference(index["new_on_old"], index["old_on_old"])
        why = "no set from before this run was scored with both models"
        verdict = requirement.judge(dict(zip(INDEX_KEYS, values, strict=True)), why)
        if verdict.value is not None:
            verdict.message += (
                f" (old on old {index['old_on_old']:.1f}, new on new {index['new_on_new']:.1f})"
            )
        return verdict

    def _class(self, requirement: Requirement) -> Verdict:
        if (meant := self._meant(requirement.key)) is None:
            return requirement.judge({}, "none of its images were scored" if self._names else NOT_STORED)
        name, of_change = meant
        tasks = self._tasks_behind(requirement.key)
        # A figure has one key however it was typed, or a miss would outlast a later check of it.
        is_shadowed = of_change and class_key(name + CHANGE) in self._names
        spelt = f'"{name}"' if name.lower().endswith(CHANGE) or is_shadowed else name
        requirement = replace(requirement, key=CLASS + spelt + CHANGE * of_change)
        gaps = [task.name for task in tasks if class_key(name) in map(class_key, task.unscored_classes)]
        if gaps:
            return requirement.judge({}, not_scored([f"{name} in {task}" for task in gaps]))
        changes = [
            change for change in class_changes_by_set(tasks) if class_key(change.name) == class_key(name)
        ]
        if of_change:
            return _on_largest_fall(requirement, changes)
        lowest = min(changes, key=lambda change: change.after)
        verdict = requirement.judge({requirement.key: lowest.after})
        verdict.message += f" (on {counted(lowest.images, 'image')} of {lowest.sets[0]})"
        return verdict

    def _worst_change(self, requirement: Requirement, tasks: Sequence[SetChange]) -> Verdict:
        changes = class_changes_by_set(tasks)
        gaps = [gap for task in tasks for gap in _gaps_at_the_end(task)]
        return _null_for(requirement, gaps, has_part=bool(changes)) or _on_largest_fall(requirement, changes)

    def _forgetting(self, requirement: Requirement, tasks: Sequence[SetChange]) -> Verdict:
        names = self.end.tasks
        gaps, losses = [], list[Loss]()
        rows = {row: self.end._replace(row=row).figures() for row in range(self.end.row)}
        for task in tasks:
            since = range(names.index(task.name), self.end.row)
            earlier = {row: rows[row][task.name] for row in since if _has_the_images(rows[row], task)}
            gaps += [f"{task.name} after {names[row]}" for row in since if row not in earlier]
            gaps += [f"{gap} at the end" for gap in _gaps_at_the_end(task)]
            losses += self._losses(task, earlier)
        if null := _null_for(requirement, gaps, has_part=bool(losses)):
            estimate = self._estimated_forgetting(replace(requirement, key=ESTIMATED_WORST), tasks)
            null.message += naming_estimate(requirement.key, {estimate.key: estimate.value})
            return null
        now, best_after, change = min(losses, key=lambda loss: (loss.change.points, loss.now.after))
        verdict = requirement.judge({requirement.key: 0 - change.points})
        low, high = verdict.interval = [-points for points in reversed(change.interval())]
        verdict.message += (
            f" ({now.name} in {now.sets[0]}: {now.after - change.points:.1f} after {best_after} and "
            f"{now.after:.1f} now, on {counted(now.images, 'image')}; 95% interval {low:+.1f} to {high:+.1f})"
        )
        return verdict

    def _estimated_forgetting(self, requirement: Requirement, tasks: Sequence[SetChange]) -> Verdict:
        stored = (read_breakdown(self.end.run, row) for row in range(self.end.row + 1))
        *earlier, last = (breakdown.estimated if breakdown else {} for breakdown in stored)
        best: dict[tuple[str, str], float] = {}
        for task, classes in (item for row in earlier for item in row.items()):
            for then in classes:
                key = task, class_key(then.name)
                best[key] = max(best.get(key, 0.0), then.score or 0.0)
        gaps = [task.name for task in tasks if task.name not in last]
        losses = []
        for task, now in ((each.name, now) for each in tasks for now in last.get(each.name, ())):
            if now.score is None or (peak := best.get((task, class_key(now.name)))) is None:
                gaps.append(f"{now.name} in {task}")
            else:
                losses.append((peak - now.score, peak, task, now))
        if gaps:
            return requirement.judge({}, not_estimated(gaps))
        lost, peak, task, now = max(losses, key=lambda loss: loss[0])
        verdict = requirement.judge({requirement.key: lost})
        low, high = verdict.interval = [peak - now.high, peak - now.low]
        verdict.message += (
            f" ({now.name} in {task}: {peak:.1f} at its best and an estimated {now.score:.1f} now; "
            f"90% interval {low:+.1f} to {high:+.1f})"
        )
        return verdict

    def _losses(self, task: SetChange, earlier: dict[int, SetFigures]) -> Iterator[Loss]:
        best: dict[tuple[str, int], tuple[float, int]] = {}
        for row, figures in earlier.items():
            for then in class_changes([SetChange(name=task.name, now=figures)]):
                key = class_key(then.name), then.images
                best[key] = max(best.get(key, (0.0, row)), (then.after, row))
        for now in class_changes([task]):
            if peak := best.get((class_key(now.name), now.images)):
                score, row = peak
                hits = (round(percent * now.images / 100) for percent in (score, now.after))
                # Answers are paired only with those of the model that the run began with.
                paired = now.change if row == self.end.start.row else None
                yield Loss(now, self.end.tasks[row], paired or Change.unpaired(now.images, *hits))


def _class_names(task: SetChange) -> list[str]:
    return [*task.unscored_classes, *(counts.name for counts in (task.now.classes if task.now else ()))]


def _has_the_images(row: dict[str, SetFigures], task: SetChange) -> bool:
    """Whether a row scored the task on as many images as the end did. Images can change during a stop."""
    return task.name in row and (task.now is None or row[task.name].images == task.now.images)


def _gaps_at_the_end(task: SetChange) -> list[str]:
    return [task.name] if task.now is None else [f"{name} in {task.name}" for name in task.unscored_classes]


def _null_for(requirement: Requirement, gaps: Sequence[str], *, has_part: bool) -> Verdict | None:
    """Returns a null verdict if evidence is missing. For a `scored.` key, any part of it is enough."""
    if has_part and (not gaps or requirement.key.startswith(SCORED)):
        return None
    why = not_scored(gaps, requirement.key if has_part else None, how=" by class")
    return requirement.judge({}, why if gaps else "no class was scored twice on the same images")


def _on_largest_fall(requirement: Requirement, changes: Sequence[ClassChange]) -> Verdict:
    """Judges a requirement on the largest fall, which `changes` begin with."""
    if not all(entry.change for entry in changes) or (change := changes[0].change) is None:
        return requirement.judge({}, NOT_STORED)
    verdict = requirement.judge({requirement.key: change.points})
    low, high = verdict.interval = list(change.interval())
    verdict.message += (
        f" ({changes[0].name} in {changes[0].sets[0]}: {change.broken:,} of "
        f"{counted(change.images, 'image')} broke and {change.fixed:,} got fixed; "
        f"95% interval {low:+.1f} to {high:+.1f})"
    )
    return verdict
