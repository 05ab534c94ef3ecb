"""`--require`: conditions on named figures, such as "forgetting<=5"."""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from picca_engine.contract.errors import InputError, suggest
from picca_engine.contract.metrics import Score, difference
from picca_engine.contract.settings import Profile
from picca_engine.contract.summary import Summary, metric_names

COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
# A key may hold any character, so the last comparison in the text is the one that counts.
_CONDITION = re.compile(r"(.+?)\s*(<=|>=|==|<|>)\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)%?")
_AS_TYPESET = str.maketrans({"≤": "<=", "≥": ">=", "−": "-"})


@dataclass(frozen=True)
class Requirement:
    key: str
    comparison: str
    bound: float

    def __str__(self) -> str:
        return f"{self.key}{self.comparison}{self.bound:.12g}"

    def holds(self, figures: Mapping[str, Score]) -> bool:
        value = figures.get(self.key)
        # Rounded, so that 70.1 - 65.1 is 5 and not 4.999999999999993.
        return value is not None and COMPARISONS[self.comparison](round(value, 9), self.bound)

    def describe(self, figures: Mapping[str, Score]) -> str:
        value = figures.get(self.key)
        found = "null (not scored, or without meaning here)" if value is None else f"{value:.6g}"
        return f"{self} {'holds' if self.holds(figures) else 'is missed'}: {self.key} is {found}"


def parse_requirements(texts: Iterable[str], keys: Collection[str]) -> list[Requirement]:
    """`keys` are those that the figures will have; any other is refused now, before the work is done."""
    return [_parse(text, keys) for text in texts]


def missed(requirements: Iterable[Requirement], figures: Mapping[str, Score]) -> list[str]:
    """A message for each requirement that does not hold. A null figure meets none."""
    return [requirement.describe(figures) for requirement in requirements if not requirement.holds(figures)]


def figure_names(profile: Profile) -> list[str]:
    """The keys that `figures_of` will give for a run of this profile."""
    sets = {"task": profile.benchmark.task_names(), "holdout": profile.benchmark.holdout_names()}
    singles = [key for kind, names in sets.items() for name in names for key in _keys_of(kind, name)]
    return [*metric_names(profile), *singles]


def figures_of(summary: Summary) -> dict[str, Score]:
    """The metrics, and each task's and held-out set's final score and its change over the run."""
    figures: dict[str, Score] = dict(summary["metrics"])
    for kind, name, before, after in single_scores(summary):
        figures |= zip(_keys_of(kind, name), (after, difference(after, before)), strict=True)
    return figures


def single_scores(summary: Summary) -> Iterator[tuple[str, str, Score, Score]]:
    """("task" or "holdout", name, score before the run, score after it)"""
    final = summary["matrix"][-1] if summary["matrix"] else []
    for name, before, after in zip(summary["tasks"], summary["before"], final, strict=True):
        yield "task", name, before, after
    for name, scores in summary["holdout"].items():
        yield "holdout", name, scores["before"], scores["after"]


def _keys_of(kind: str, name: str) -> tuple[str, str]:
    return f"{kind}.{name}", f"{kind}.{name}.change"


def _parse(text: str, keys: Collection[str]) -> Requirement:
    found = _CONDITION.fullmatch(text.strip()) or _CONDITION.fullmatch(text.strip().translate(_AS_TYPESET))
    if not found or not math.isfinite(float(found[3])):
        raise InputError(
            f"--require {text}: write a key, one of {' '.join(COMPARISONS)} and a number, "
            'in quotes so that the shell leaves it alone, as in --require "forgetting<=5.5"'
        )
    key = found[1]
    if key not in keys:
        raise InputError(f"--require {text}: there is no figure named {key}; {_way_out(key, keys)}")
    if list(keys).count(key) > 1:
        raise InputError(f"--require {text}: {key} names both a score and a change; rename one of the sets")
    return Requirement(key, found[2], float(found[3]))


def _way_out(key: str, keys: Collection[str]) -> str:
    return suggest(key, [valid for valid in keys if valid.partition(".")[2] == key] or keys)
