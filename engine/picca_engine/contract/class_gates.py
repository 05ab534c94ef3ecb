"""`--require` on classes and on the index, which are judged from a run's stored breakdown."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from picca_engine.contract.diff import ClassChange, Diff, class_changes, final_side, stored_diff
from picca_engine.contract.metrics import difference
from picca_engine.contract.paired import Change, contenders
from picca_engine.contract.requirements import ANY_CLASS, CLASS, SCORED, Requirement, Verdict
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError, counted, suggest
from picca_engine.host.text import class_key
from picca_engine.protocols import METRICS
from picca_engine.settings.profile import Profile

CHANGE = ".change"
WORST = "worst_class_change"
INDEX_KEYS = ("index", f"index{CHANGE}")
NOT_STORED = "the release that began this run did not store it"
QUOTES = ('""', "''", "“”", "‘’")


def gate_names(profile: Profile) -> list[str]:
    kind = profile.benchmark.rules.kind
    by_class = [ANY_CLASS, ANY_CLASS + CHANGE, WORST, SCORED + WORST]
    return [*by_class * (kind == "classes"), *INDEX_KEYS * (kind != "concepts")]


def is_gate(key: str) -> bool:
    return key.startswith(CLASS) or key in (WORST, SCORED + WORST, *INDEX_KEYS)


def class_meant(key: str, names: Iterable[str]) -> tuple[str, bool]:
    """The class that a key names as users type it, and whether the key asks for its change."""
    known, typed = {class_key(name): name for name in names}, key.removeprefix(CLASS)
    readings = [(typed, False), *[(typed[: -len(CHANGE)], True)] * typed.lower().endswith(CHANGE)]
    unquoted = [(name[1:-1], change) for name, change in readings if name[:1] + name[-1:] in QUOTES]
    for tried in (readings, unquoted):
        found = [(known[class_key(name)], change) for name, change in tried if class_key(name) in known]
        if len(found) > 1:
            raise InputError(
                f"{key} names both a class and another's change; for the class write "
                f'{CLASS}"{found[0][0]}", and for the change {CLASS}"{found[1][0]}"{CHANGE}'
            )
        if found:
            return found[0]
    name = readings[-1][0]
    way_out = suggest(name, known.values()) if known else "its tasks have no classes"
    raise InputError(f"the run has no class named {name}; {way_out}")


class Suspect(NamedTuple):
    """A class, or a whole task, whose change may decide a verdict."""

    name: str
    change: Change
    among: int = 1

    def __str__(self) -> str:
        (images, broken, fixed), (low, high) = self.change, self.change.interval(self.among)
        widened = f", widened for the worst of {self.among:,}" * (self.among > 1)
        return (
            f"{self.name}: {broken:,} of {counted(images, 'image')} broke and {fixed:,} got fixed; "
            f"95% interval {low:+.1f} to {high:+.1f}{widened}"
        )


class Gates:
    def __init__(self, run: RunFolder) -> None:
        self.run = run

    @cached_property
    def diff(self) -> Diff:
        return stored_diff(final_side(self.run))

    @cached_property
    def classes(self) -> dict[str, ClassChange]:
        return {one.name: one for one in class_changes(self.diff.tasks)}

    def sets_behind(self, key: str) -> list[str]:
        if key in INDEX_KEYS:
            return [one.name for one in self.diff.indexed]
        if key.startswith(CLASS):
            meant = self._meant(key)
            return self.classes[meant[0]].sets if meant else []
        return [one.name for one in self.diff.tasks if one.now]

    def judge(self, requirement: Requirement) -> Verdict:
        if requirement.key in INDEX_KEYS:
            return self._index(requirement)
        return self._class(requirement) if requirement.key.startswith(CLASS) else self._worst(requirement)

    def _meant(self, key: str) -> tuple[str, bool] | None:
        """None for a class that has no scored images."""
        names = list(self.classes)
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
            return requirement.judge({}, "none of its images were scored" if self.classes else NOT_STORED)
        name, of_change = meant
        # One key however it was typed, or a miss would outlast a later check of the same figure.
        has_two_meanings = name.lower().endswith(CHANGE) or (of_change and name + CHANGE in self.classes)
        spelt = f'"{name}"' if has_two_meanings else name
        requirement = replace(requirement, key=CLASS + spelt + CHANGE * of_change)
        found = self.classes[name]
        if not of_change:
            verdict = requirement.judge({requirement.key: found.after})
            verdict.message += f" (on {counted(found.images, 'image')})"
            return verdict
        if found.change is None:
            return requirement.judge({}, NOT_STORED)
        return _weighed(requirement, [Suspect(name, found.change)], found.change.can_tell)

    def _worst(self, requirement: Requirement) -> Verdict:
        tasks = [one for one in self.diff.tasks if one.metric in (None, METRICS["classes"])]
        unscored = [one.name for one in tasks if one.after is None]
        if unscored and requirement.key == WORST:
            why = f"these were not scored: {', '.join(unscored)} ({SCORED}{WORST} leaves them out)"
            return requirement.judge({}, why)
        changes = [(one.name, one.change) for one in self.classes.values() if one.change]
        if not changes or len(changes) < len(self.classes):
            return requirement.judge({}, NOT_STORED if tasks else "the run's tasks have no classes")
        # Where classes are small, a collapse shows only in their task as a whole.
        changes += [(f"task {one.name}", one.change) for one in tasks if one.change]
        among = contenders([change for _, change in changes])
        can_tell = any(change.can_tell for _, change in changes)
        return _weighed(requirement, [Suspect(*one, among) for one in changes], can_tell)


def _weighed(requirement: Requirement, suspects: Sequence[Suspect], can_tell: bool) -> Verdict:
    """The figure is the first suspect's. A change past its bound is a miss unless chance explains it.

    Chance excuses nothing where a gain is demanded, nor where images are so few that it would excuse all.
    """

    def meets(points: float) -> bool:
        return requirement.holds({requirement.key: points})

    first = shown = suspects[0]
    verdict, ending = requirement.judge({requirement.key: first.change.points}), ""
    if not verdict.holds and meets(0.0) and can_tell:
        past = (one for one in suspects if not meets(one.change.points))
        culprit = next((one for one in past if one.change.is_beyond_chance(one.among)), None)
        shown, verdict.holds = culprit or first, culprit is None
        ending = ", which is within chance" * verdict.holds
    verdict.interval = list(first.change.interval(first.among))
    verdict.message = (
        f"{requirement} {'holds' if verdict.holds else 'is missed'}: "
        f"{requirement.key} is {first.change.points:.6g}{ending} ({shown})"
    )
    return verdict
