"""Gathers runs into experiments by their stored settings, each with the mean and the spread of its seeds."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any, Self

import tomli

from picca_engine.contract.metrics import Score
from picca_engine.contract.requirements import (
    ESTIMATED,
    ESTIMATED_FORGETTING,
    SCORED,
    only_estimated,
    single_scores,
)
from picca_engine.contract.run_folder import RunFolder, find_run, list_runs
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import Summary, only_scored, serving_figures, summarise
from picca_engine.errors import InputError
from picca_engine.settings.loading import flatten, method_defaults
from picca_engine.settings.methods import BUILT_IN_METHODS, kept_features, method_label, switches
from picca_tui.reports.tables import Column, Estimated, Spread, spread_of

Settings = dict[str, Any]
SETS = ("benchmark.tasks", "benchmark.holdout")
SKIPPED = ("benchmark.skipped.tasks", "benchmark.skipped.holdout")
# Seeds of one experiment may run on different cards, or be watched differently.
NO_PART_OF_THE_EXPERIMENT = re.compile(
    r"train\.(seed|devices?|workers|compile|cuda_graphs|micro_batch|gradient_checkpointing)"
    r"|evaluation\.batch_size|(monitor|checkpoint|cache|alerts|logging)\..*"
)


def stored_settings(run: RunFolder) -> Settings:
    """Returns a run's settings as written, so that today's defaults are never taken for what it used."""
    try:
        table = tomli.loads(run.profile_text())
        settings = dict(flatten(json.loads(json.dumps(table, default=str), parse_constant=str)))
        # The lists of skipped sets say all that this key does.
        settings.pop("benchmark.missing", None)
        for key in SKIPPED:
            if skipped := settings.pop(key, None):
                settings[key] = [entry["name"] for entry in skipped]
        for key in SETS:
            entries = settings.get(key, [])
            settings[key] = [entry["name"] for entry in entries]
            for entry in entries:
                # Sets go by name, or another order of tasks would make all their keys differ.
                settings |= flatten(entry, f"{key}[{entry.pop('name')}].")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{run.profile_file}: cannot be read ({error}); restore it from a copy of the run"
        ) from None
    if parent := run.record().get("parent"):
        settings["parent"] = Path(str(parent)).name
    return settings


def experiment_of(settings: Settings) -> Settings:
    """Returns the settings that define an experiment, which its seeds share."""
    return {key: value for key, value in settings.items() if not NO_PART_OF_THE_EXPERIMENT.fullmatch(key)}


def differing_keys(runs: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in runs for key in settings)
    return [key for key in keys if len(distinct_values(_concerned(key, runs), key)) > 1]


def unshared_parts(runs: Sequence[Settings]) -> list[str]:
    """Returns the keys of the parts, such as the guard, that are on in some runs and unknown to others."""
    keys = [
        f"method.{key}"
        for settings in runs
        if (method := BUILT_IN_METHODS.get(settings.get("method.name", "")))
        for part, part_keys in switches(method.settings).items()
        for key in part_keys
        if settings.get(f"method.{key}", part.off) != part.off
    ]
    return [key for key in dict.fromkeys(keys) if not all(key in settings for settings in runs)]


def _concerned(key: str, runs: Sequence[Settings]) -> Sequence[Settings]:
    """Returns the runs that could have a key: that LoRA lacks PI-CCA's keys is no difference to list."""
    if key.startswith("method."):
        methods = [settings.get("method.name") for settings in runs if key in settings]
        return [settings for settings in runs if settings.get("method.name") in methods]
    sets, bracket, rest = key.partition("[")
    if bracket and sets in SETS:
        return [settings for settings in runs if any(rest.startswith(f"{name}].") for name in settings[sets])]
    return runs


def distinct_values(runs: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    """Returns the values that the runs give a key, with None for a run that leaves it unset."""
    return list({json.dumps(settings.get(key)): settings.get(key) for settings in runs}.values())


def spelt(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(spelt, value)) or "none"
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)


METRIC_TITLES = {
    "transfer": "Transfer",
    "average": "Average",
    "last": "Last",
    "forgetting": "Forgetting",
    ESTIMATED_FORGETTING: "Forgetting, estimated",
    "scored.last": "Last, of scored",
    "scored.forgetting": "Forgetting, of scored",
    "stepwise_forgetting": "Stepwise",
    "holdout": "Held out",
    "holdout_change": "Change",
    "last_without_head": "Last, merged",
    "last_t2i_r1": "Last, t2i",
    "calibration_error": "Calibration error",
    "refused": "Refused",
}
LONGEST_LABEL = 40
# This goes in the label and not in a footnote, so that it stays with a row that is pasted elsewhere.
KEEPS = " (keeps image features)"


@dataclass(frozen=True)
class Member:
    run: RunFolder
    settings: Settings
    state: RunState

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        return cls(run, stored_settings(run), run.state())

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.state, self.run.path)

    @property
    def seed(self) -> int | None:
        return self.settings.get("train.seed")

    @property
    def kept_features(self) -> str | None:
        return kept_features(str(self.settings.get("method.name")))

    @cached_property
    def scores(self) -> dict[str, Score]:
        """A finished run's scores by the keys of `--require`. Those of others would look like results."""
        if self.state.status != "finished":
            return {}
        sets = {f"{kind}.{name}": after for kind, name, _, after in single_scores(self.summary)}
        partial = {f"{SCORED}{key}": score for key, score in only_scored(self.summary).items()}
        return (
            self.summary["metrics"]
            | only_estimated(self.summary)
            | partial
            | sets
            | serving_figures(self.summary)
        )


@dataclass(frozen=True)
class Group:
    letter: str
    label: str
    members: Sequence[Member]

    @property
    def finished(self) -> list[Member]:
        return [member for member in self.members if member.state.status == "finished"]

    def spread(self, key: str) -> Spread | None:
        """Returns a figure's mean and spread, or None unless every finished run has it."""
        scores = [member.scores.get(key) for member in self.finished]
        return None if None in scores else spread_of(scores)

    def estimates(self, row: int) -> dict[str, Estimated]:
        """Returns the estimates of the tasks that were not measured after `row`, by keys of `--require`."""
        cells = estimated_cells([member.state for member in self.finished], row)
        return {f"task.{task}": cell for task, cell in cells.items()}

    def with_letter(self) -> "Group":
        return Group(self.letter, f"{self.letter} {self.label}", self.members)

    def setting(self, key: str) -> str:
        return " / ".join(map(spelt, distinct_values([member.settings for member in self.members], key)))


class Comparison:
    def __init__(self, members: Sequence[Member], *, group_seeds: bool = True) -> None:
        self.members = members
        stored = [member.settings for member in members]
        self._varied = [key for key in differing_keys(stored) if key != "train.seed" or not group_seeds]
        self.settings = list(dict.fromkeys([*self._varied, *unshared_parts(stored)]))
        gathered: dict[object, list[Member]] = {}
        for member in members:
            experiment = json.dumps(experiment_of(member.settings), sort_keys=True)
            gathered.setdefault(experiment if group_seeds else member.run.path, []).append(member)
        self.groups = []
        for index, runs in enumerate(gathered.values()):
            name = self._experiment_name(runs[0].settings) if group_seeds else runs[0].run.name
            self.groups.append(Group(_letter(index), name + KEEPS * bool(runs[0].kept_features), runs))

    def _experiment_name(self, settings: Settings) -> str:
        """Returns the method, with the settings that tell the experiment apart if they are few."""
        method = method_label(str(settings.get("method.name", "")), None)
        apart = [
            f"{key.rpartition('.')[2]}={spelt(settings[key])}"
            for key in self._varied
            if key in experiment_of(settings)
            and key != "method.name"
            and not self._from_recipe(key, settings)
        ]
        label = " ".join([method, *apart])
        return label if len(label) <= LONGEST_LABEL else method

    def _from_recipe(self, key: str, settings: Settings) -> bool:
        """Returns whether a key differs only because each method brings its recipe."""
        runs = [(str(member.settings.get("method.name")), member.settings) for member in self.members]
        name = str(settings.get("method.name"))
        defaults = method_defaults(name, [method for method, _ in runs], settings)
        values = [run.get(key) for method, run in runs if method == name]
        return key in defaults and all(value == defaults[key] for value in values)


def estimated_cells(states: Sequence[RunState], row: int) -> dict[str, Estimated]:
    """Returns the seeds' mean estimate of each task not measured after `row`. One seed keeps its interval."""
    seeds = [state.unmeasured(state.evaluations.get(row)) for state in states]
    return {
        states[0].tasks[task]: Estimated(fmean(seed[task].score for seed in seeds))
        if seeds[1:]
        else Estimated(first.score, first.low, first.high)
        for task, first in (seeds[0].items() if seeds else ())
        if all(task in seed for seed in seeds)
    }


def members_of(groups: Sequence[Group]) -> list[Member]:
    return [member for group in groups for member in group.members]


def score_keys(groups: Sequence[Group]) -> tuple[list[str], list[str]]:
    """Returns the keys of the metrics, and those of the single sets, that some run has a score for."""
    scores = (item for member in members_of(groups) for item in member.scores.items())
    keys = dict.fromkeys(key for key, score in scores if score is not None)
    metrics = [key for key in keys if "." not in key.removeprefix(SCORED).removeprefix(ESTIMATED)]
    return metrics, [key for key in keys if key not in metrics]


def headline_metrics(groups: Sequence[Group]) -> list[str]:
    return [key for key in METRIC_TITLES if any(group.spread(key) for group in groups)]


def metric_column(key: str) -> Column:
    return Column(METRIC_TITLES.get(key, key), 1, signed=key.endswith("change"), key=key)


def _letter(index: int) -> str:
    """Returns A to Z, then AA, as for a spreadsheet's columns."""
    before, last = divmod(index, len(ascii_uppercase))
    return (_letter(before - 1) if before else "") + ascii_uppercase[last]


def find_runs(names: Sequence[str], logs: Path) -> list[RunFolder]:
    """Returns the named runs and those in the named folders, each once; with no names, every run."""
    runs = [] if names else list_runs(logs) or [find_run(None, logs)]
    for name in names:
        is_run = RunFolder(Path(name)).is_run() or RunFolder(logs / name).is_run()
        inside = [] if is_run else list_runs(Path(name)) or list_runs(logs / name)
        runs += inside or [find_run(name, logs)]
    return list({run.path: run for run in runs}.values())
