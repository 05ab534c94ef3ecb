"""A run's stored settings as dotted keys, and the keys on which runs differ."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli

from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_engine.settings.loading import flatten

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
