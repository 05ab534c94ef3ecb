"""`--require`: conditions on named figures, such as "forgetting<=5", and the verdicts that a run keeps.

Verdicts lie in run.json, so that none is lost on its own. So do the requirements that still await theirs.
"""

import fcntl
import math
import operator
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from picca_engine.contract import events
from picca_engine.contract.metrics import Score, cells_of, difference
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import WITHOUT_HEAD, Summary, holdout_metrics, summarise
from picca_engine.errors import InputError, some_of, suggest
from picca_engine.host.text import class_key
from picca_engine.settings.profile import Profile


class Verdict(BaseModel):
    key: str
    requirement: str
    value: Score
    holds: bool
    message: str
    interval: list[float] | None = None
    """The 95% confidence interval of a class's change or forgetting."""
    time: float = 0.0


def read_verdicts(run: RunFolder) -> list[Verdict]:
    """Returns the verdicts of each key's latest check."""
    try:
        return [Verdict.model_validate(stored) for stored in run.record().get("verdicts", [])]
    except (TypeError, ValidationError):
        raise InputError(
            f"{run.record_file}: its verdicts are damaged; restore it from a copy of the run"
        ) from None


def store_verdicts(run: RunFolder, verdicts: Sequence[Verdict], *, settles: bool = False) -> None:
    """Stores verdicts in place of the earlier ones of their keys. Raises OSError in a read-only folder.

    With `settles`, they answer all that was unjudged.
    """
    with _locked(run):
        keys = {verdict.key for verdict in verdicts}
        kept = [verdict.model_dump() for verdict in read_verdicts(run) if verdict.key not in keys]
        timed = [verdict.model_dump() | {"time": time.time()} for verdict in verdicts]
        run.update_record(verdicts=kept + timed, **({"unjudged": []} if settles else {}))


def unjudged(run: RunFolder, given: Sequence["Requirement"] = ()) -> list["Requirement"]:
    """Returns the requirements that await a run's end. Those `given` now replace any on their keys."""

    def as_matched(key: str) -> str:
        return class_key(key) if key.startswith(CLASS) else key

    keys = {as_matched(requirement.key) for requirement in given}
    stored = map(_read, run.record().get("unjudged", []))
    return [*(requirement for requirement in stored if as_matched(requirement.key) not in keys), *given]


def store_requirements(run: RunFolder, requirements: Sequence["Requirement"]) -> None:
    """Stores requirements for a run that is yet to finish. Raises OSError in a read-only folder."""
    with _locked(run):
        run.update_record(unjudged=list(map(str, unjudged(run, requirements))))


@contextmanager
def _locked(run: RunFolder) -> Iterator[None]:
    with (run.path / "verdicts.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def misses(verdicts: Sequence[Verdict]) -> list[Verdict]:
    return [verdict for verdict in verdicts if not verdict.holds]


def standing_verdicts(run: RunFolder) -> list[Verdict]:
    """Returns the stored verdicts, and a miss for each requirement that is unjudged."""
    waiting = [
        Verdict(key=rule.key, requirement=str(rule), value=None, holds=False, message=f"{rule} is unjudged")
        for rule in unjudged(run)
    ]
    return read_verdicts(run) + waiting


def refuse_if_missed(run: RunFolder) -> None:
    """Raises if a run has a missed or an unjudged requirement."""
    reasons = [
        f"{verdict.message}. The miss stands until --require checks {verdict.key} again and it holds"
        for verdict in misses(read_verdicts(run))
    ]
    reasons += [f"{rule} is unjudged. `{run.resume_command()}` judges it" for rule in unjudged(run)]
    if reasons:
        way_out = "to go ahead with this run anyway, add --force (in Python, force=True)"
        raise InputError(*(f"{run.path}: {reason}; {way_out}" for reason in reasons))


SCORED, CLASS, ESTIMATED = "scored.", "class.", "estimated."
ESTIMATED_FORGETTING = f"{ESTIMATED}forgetting"
SERVING_KEYS, REFUSED = ("calibration_error", "refused"), ".refused"
ANY_CLASS = f"{CLASS}NAME"
"""The key that stands for all classes, whose names are known only once the data has been read."""
MOST_NAMED_CELLS = 12
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
# A key may hold any character, so the last comparison in the text is the one that counts.
_CONDITION = re.compile(
    r"(.+?)\s*(<=|>=|==|<|>|≤|≥)\s*([-+−]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+−]?[0-9]+)?)\s*%?"
)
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
        # It is rounded, so that 70.1 - 65.1 is 5 and not 4.999999999999993.
        return value is not None and COMPARISONS[self.comparison](round(value, 9), self.bound)

    def judge(self, figures: Mapping[str, Score], why_null: str = "it was not measured") -> Verdict:
        value = figures.get(self.key)
        holds = self.holds(figures)
        finding = f"null, as {why_null}" if value is None else f"{value:.6g}"
        message = f"{self} {'holds' if holds else 'is missed'}: {self.key} is {finding}"
        return Verdict(key=self.key, requirement=str(self), value=value, holds=holds, message=message)


class Cell(NamedTuple):
    """One score that a figure rests on."""

    name: str
    when: str
    score: Score


def parse_requirements(texts: Iterable[str], keys: Collection[str]) -> list[Requirement]:
    """Parses conditions on `keys`, the figures to come. Any other key is refused before the work is done."""
    return [_parse(text, keys) for text in texts]


def judge_summary(requirement: Requirement, summary: Summary) -> Verdict:
    """Judges a requirement on a summary's figures. A null figure meets none."""
    return requirement.judge(figures_of(summary), _why_null(summary, requirement.key))


def figure_names(profile: Profile) -> list[str]:
    """Returns the keys that `figures_of` will give for a run of this profile."""
    benchmark = profile.benchmark
    start = events.Start(
        protocol=benchmark.protocol,
        method="",
        model="",
        seed=0,
        tasks=benchmark.task_names(),
        holdout=benchmark.holdout_names(),
    )
    plan = events.Plan(steps=[], metric="", device="", head=profile.head_name)
    return [key for key, _ in _figures(summarise(RunState(start=start, plan=plan), Path()))]


def figures_of(summary: Summary) -> dict[str, Score]:
    """Returns the metrics, and each task's and held-out set's final score and its change over the run."""
    return dict(_figures(summary))


def _figures(summary: Summary) -> Iterator[tuple[str, Score]]:
    yield from summary["metrics"].items()
    if (merged := summary["holdout_without_head"]) is not None:
        means = holdout_metrics(merged, summary["no_accuracy"])
        yield from ((f"{key}_{WITHOUT_HEAD}", value) for key, value in means.items())
    yield from ((f"{SCORED}{key}", value) for key, value in summary["scored"].items())
    yield ESTIMATED_FORGETTING, summary["estimated"]["forgetting"]
    yield from ((key, summary["serving"][key]) for key in SERVING_KEYS)
    for name in summary["holdout"]:
        yield f"holdout.{name}{REFUSED}", summary["serving"]["refused_of"].get(name)
    for kind, name, before, after in single_scores(summary):
        yield from zip(_keys_of(kind, name), (after, difference(after, before)), strict=True)


def cells_behind(summary: Summary, key: str) -> list[Cell]:
    """Returns the scores that a figure is defined over, measured or not."""
    if key in SERVING_KEYS or key.endswith(REFUSED):
        measured = summary["serving"]["calibration_error_of" if key in SERVING_KEYS else "refused_of"].items()
        behind = (pair for pair in measured if key in (*SERVING_KEYS, f"holdout.{pair[0]}{REFUSED}"))
        return [Cell(name, "at the end", figure) for name, figure in behind]
    metric = key.removeprefix(SCORED)
    cells = []
    further = next((name for name in summary["further"] if metric.endswith(f"_{name}")), None)
    for kind, name, before, after in single_scores(summary):
        keys = _keys_of(kind, name)
        of_all = kind == "holdout" and metric.startswith("holdout") and "." not in metric
        of_all &= name not in summary["no_accuracy"]
        if key == keys[1] or (of_all and "_change" in metric):
            cells.append(Cell(name, "before the run", before))
        if key in keys or of_all:
            cells.append(Cell(name, "at the end", after))
    if "." in metric or metric.startswith("holdout"):
        return cells
    tasks = summary["tasks"]
    matrix = (summary["further"][further] if further else summary)["matrix"]
    return [
        Cell(tasks[task], f"after {tasks[row]}", matrix[row][task])
        for row, task in cells_of(metric.removesuffix(f"_{further}"), len(tasks))
    ]


def _why_null(summary: Summary, key: str) -> str:
    if key in SERVING_KEYS or key.endswith(REFUSED):
        return "it takes learned classes, and images without captions"
    if key.startswith(ESTIMATED) and summary["tasks"][1:]:
        last = zip(summary["tasks"][:-1], summary["estimated"]["matrix"][-1], strict=False)
        return not_estimated([task for task, cell in last if cell is None])
    gaps = [f"{cell.name} {cell.when}" for cell in cells_behind(summary, key) if cell.score is None]
    if not gaps:
        return "the run has too few tasks or held-out sets for it"
    why = not_scored(gaps, key if summary["scored"].get(key) is not None else None)
    return why + naming_estimate(key, only_estimated(summary))


def only_estimated(summary: Summary) -> dict[str, Score]:
    """Returns the estimated forgetting under its key, if it is known and the measured one is null."""
    estimate = summary["estimated"]["forgetting"]
    is_needed = estimate is not None and summary["metrics"]["forgetting"] is None
    return {ESTIMATED_FORGETTING: estimate} if is_needed else {}


def naming_estimate(key: str, figures: Mapping[str, Score]) -> str:
    """Returns the words that point from a null figure to its estimated form, if `figures` have that."""
    key = ESTIMATED + key.removeprefix(SCORED)
    return "" if figures.get(key) is None else f"; {key} needs no old image, and is {figures[key]:.6g}"


def not_scored(gaps: Sequence[str], key: str | None = None, how: str = "") -> str:
    """Returns why a figure is null. Give `key` if its `scored.` form has a value."""
    more = f" and {len(gaps) - MOST_NAMED_CELLS:,} more" if gaps[MOST_NAMED_CELLS:] else ""
    instead = f" ({SCORED}{key} leaves them out)" if key else ""
    return f"these were not scored{how}: {', '.join(gaps[:MOST_NAMED_CELLS])}{more}{instead}"


def not_estimated(gaps: Sequence[str]) -> str:
    if not gaps:
        return "some rows were not scored"
    return (
        f"these have no estimate: {some_of(gaps, MOST_NAMED_CELLS)}. One needs class labels, five "
        "images of a class, and a run that could still read them at the task's end or later"
    )


def single_scores(summary: Summary) -> Iterator[tuple[str, str, Score, Score]]:
    """Yields ("task" or "holdout", name, score before the run, score after it) for each set."""
    final = summary["matrix"][-1] if summary["matrix"] else []
    for name, before, after in zip(summary["tasks"], summary["before"], final, strict=True):
        yield "task", name, before, after
    for name, scores in summary["holdout"].items():
        yield "holdout", name, scores["before"], scores["after"]


def _keys_of(kind: str, name: str) -> tuple[str, str]:
    return f"{kind}.{name}", f"{kind}.{name}.change"


def _read(text: str) -> Requirement:
    match = _CONDITION.fullmatch(text.strip())
    if not match or not math.isfinite(bound := float(match[3].translate(_AS_TYPESET))):
        raise InputError(
            f"--require {text}: write a key, one of {' '.join(COMPARISONS)} and a number, "
            'in quotes so that the shell leaves it alone, as in --require "forgetting<=5.5"'
        )
    return Requirement(match[1], match[2].translate(_AS_TYPESET), bound)


def _parse(text: str, keys: Collection[str]) -> Requirement:
    requirement = _read(text)
    key = requirement.key
    if key not in keys and not (key.startswith(CLASS) and ANY_CLASS in keys):
        raise InputError(f"--require {text}: there is no figure named {key}; {_way_out(key, keys)}")
    if list(keys).count(key) > 1:
        raise InputError(f"--require {text}: {key} names both a score and a change; rename one of the sets")
    return requirement


def _way_out(key: str, keys: Collection[str]) -> str:
    if ANY_CLASS in keys and key.lower().startswith("class"):
        return f"for a class, write {ANY_CLASS} or {ANY_CLASS}.change"
    return suggest(key, [valid for valid in keys if valid.partition(".")[2] == key] or keys)
