"""Gathers runs into experiments by their stored settings, each with the mean and the spread of its seeds."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Self

import tomli

from picca_engine.contract.metrics import Score
from picca_engine.contract.requirements import SCORED, single_scores
from picca_engine.contract.run_folder import RunFolder, find_run, list_runs
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import Summary, only_scored, summarise
from picca_engine.errors import InputError
from picca_engine.settings.loading import flatten
from picca_engine.settings.methods import BUILT_IN_METHODS, kept_features, method_label, recipe_of, switches
from picca_engine.settings.profile import Profile
from picca_tui.reports.document import NOT_CLIP
from picca_tui.reports.tables import Column, Spread, spread_of

Settings = dict[str, Any]
SETS = ("benchmark.tasks", "benchmark.holdout")
SKIPPED = ("benchmark.skipped.tasks", "benchmark.skipped.holdout")
# Seeds of one experiment may run on different cards, or be watched differently.
NO_PART_OF_THE_EXPERIMENT = re.compile(
    r"train\.(seed|devices?|workers|compile|cuda_graphs|micro_batch|gradient_checkpointing)"
    r"|evaluation\.batch_size|(monitor|checkpoint|cache|alerts|logging)\..*"
)


def stored_settings(run: RunFolder) -> Settings:
    """As written, so that today's defaults are never taken for what an old run used."""
    try:
        table = tomli.loads(run.profile_text())
        settings = dict(flatten(json.loads(json.dumps(table, default=str), parse_constant=str)))
        # What was skipped says it all.
        settings.pop("benchmark.missing", None)
        for key in SKIPPED:
            if skipped := settings.pop(key, None):
                settings[key] = [entry["name"] for entry in skipped]
        for key in SETS:
            entries = settings.get(key, [])
            settings[key] = [entry["name"] for entry in entries]
            for entry in entries:
                # By name, or another order of tasks would make every key of theirs differ.
                settings |= flatten(entry, f"{key}[{entry.pop('name')}].")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{run.profile_file}: cannot be read ({error}); restore it from a copy of the run"
        ) from None
    if parent := run.record().get("parent"):
        settings["parent"] = Path(str(parent)).name
    return settings


def defines_experiment(key: str) -> bool:
    return not NO_PART_OF_THE_EXPERIMENT.fullmatch(key)


def experiment_of(settings: Settings) -> str:
    """The same for runs that differ in their seed alone."""
    return json.dumps({key: settings[key] for key in sorted(settings) if defines_experiment(key)})


def differing_keys(runs: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in runs for key in settings)
    return [key for key in keys if len(distinct_values(_concerned(key, runs), key)) > 1]


def unshared_parts(runs: Sequence[Settings]) -> list[str]:
    """The weights of a method's parts, such as the guard, that are on in some runs and unknown to others."""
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
    """That LoRA has none of PI-CCA's keys says no more than their `method.name` does."""
    if key.startswith("method."):
        methods = [settings.get("method.name") for settings in runs if key in settings]
        return [settings for settings in runs if settings.get("method.name") in methods]
    sets, bracket, rest = key.partition("[")
    if bracket and sets in SETS:
        return [settings for settings in runs if any(rest.startswith(f"{one}].") for one in settings[sets])]
    return runs


def distinct_values(runs: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    """None stands for an unset key."""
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
    "scored.last": "Last, of scored",
    "scored.forgetting": "Forgetting, of scored",
    "stepwise_forgetting": "Stepwise",
    "holdout": "Held out",
    "holdout_change": "Change",
    "last_without_head": "Last, no head",
    "last_t2i_r1": "Last, t2i",
}
LONGEST_LABEL = 40
# In the label and not in a footnote, so that it stays with a row that is pasted elsewhere.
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
        """Under the keys of `--require`. A mean over an unfinished matrix would look like a result."""
        if self.state.status != "finished":
            return {}
        sets = {f"{kind}.{name}": after for kind, name, _, after in single_scores(self.summary)}
        partial = {f"{SCORED}{key}": score for key, score in only_scored(self.summary).items()}
        return self.summary["metrics"] | partial | sets


@dataclass(frozen=True)
class Group:
    letter: str
    label: str
    members: Sequence[Member]

    @property
    def finished(self) -> list[Member]:
        return [member for member in self.members if member.state.status == "finished"]

    def spread(self, key: str) -> Spread | None:
        """None unless every finished run has the figure."""
        scores = [member.scores.get(key) for member in self.finished]
        return None if None in scores else spread_of(scores)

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
            key = experiment_of(member.settings) if group_seeds else member.run.path
            gathered.setdefault(key, []).append(member)
        self.groups = [
            Group(_letter(number), self._label(runs, group_seeds), runs)
            for number, runs in enumerate(gathered.values())
        ]
        known = dict.fromkeys(
            key for one in members for key, score in one.scores.items() if score is not None
        )
        self.metrics = [key for key in known if "." not in key.removeprefix(SCORED)]
        self.sets = [key for key in known if key not in self.metrics]

    @property
    def headline_metrics(self) -> dict[str, str]:
        return {key: title for key, title in METRIC_TITLES.items() if key in self.metrics}

    def _label(self, runs: Sequence[Member], group_seeds: bool) -> str:
        name = self._experiment_name(runs) if group_seeds else runs[0].run.name
        return name + KEEPS * bool(runs[0].kept_features)

    def _experiment_name(self, runs: Sequence[Member]) -> str:
        """The method, and the settings that tell the experiment apart if they are few."""
        settings = runs[0].settings
        method = method_label(str(settings.get("method.name", "")), None)
        apart = [
            f"{key.rpartition('.')[2]}={spelt(settings[key])}"
            for key in self._varied
            if key in settings
            and key != "method.name"
            and defines_experiment(key)
            and not self._goes_with_method(key, settings)
        ]
        label = " ".join([method, *apart])
        return label if len(label) <= LONGEST_LABEL else method

    def _goes_with_method(self, key: str, settings: Settings) -> bool:
        """Whether it differs only because the methods bring recipes of their own."""
        names = {str(one.settings.get("method.name")) for one in self.members}
        recipes = {name: dict(flatten(recipe_of(name))) for name in names}
        if not any(key in recipe for recipe in recipes.values()):
            return False
        name, (section, field) = str(settings.get("method.name")), key.split(".")
        usual = recipes[name].get(
            key, getattr(Profile.model_fields[section].get_default(call_default_factory=True), field)
        )
        return all(
            one.settings.get(key) == usual for one in self.members if one.settings.get("method.name") == name
        )

    def notes(self) -> list[str]:
        return list(dict.fromkeys(self._notes()))

    def _notes(self) -> Iterator[str]:
        if any(member.settings.get("model.name") == "bridge" for member in self.members):
            yield NOT_CLIP
        yield from what_is_kept(self.members)
        yield from unlike_scoring(self.settings)
        for group in self.groups:
            for member in group.members:
                if member.state.status != "finished":
                    yield f"{member.run.name} has no results: its status is {member.state.status}."
            for seed, count in Counter(member.seed for member in group.finished).items():
                if count > 1:
                    yield f"{group.letter} holds seed {seed} {count} times, so its spread is too small."
        for member in self.members:
            for caveat in member.summary["caveats"]:
                yield f"Not comparable with published results: {caveat}"


def what_is_kept(members: Sequence[Member]) -> list[str]:
    return list(dict.fromkeys(f"{one.kept_features}." for one in members if one.kept_features))


def unlike_scoring(differing: Sequence[str]) -> Iterator[str]:
    scoring = ("benchmark.protocol", "benchmark.split", "benchmark.tasks", "evaluation.gallery")
    if unlike := [key for key in scoring if key in differing]:
        yield f"The runs differ in {' and '.join(unlike)}, so their scores measure different things."


def metric_column(key: str) -> Column:
    return Column(key, METRIC_TITLES.get(key, key), 1, signed=key.endswith("change"))


def _letter(number: int) -> str:
    """A to Z, then AA, as a spreadsheet's columns."""
    before, last = divmod(number, len(ascii_uppercase))
    return (_letter(before - 1) if before else "") + ascii_uppercase[last]


def find_runs(names: Sequence[str], logs: Path) -> list[RunFolder]:
    """A run that is named twice counts once."""
    found = [] if names else list_runs(logs) or [find_run(None, logs)]
    for name in names:
        places = [RunFolder(Path(name)), RunFolder(logs / name)]
        is_run = any(place.is_run() for place in places)
        inside = [] if is_run else list_runs(places[0].path) or list_runs(places[1].path)
        found += inside or [find_run(name, logs)]
    return list({run.path: run for run in found}.values())
