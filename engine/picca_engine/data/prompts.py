"""Class names and templates: plain ones, or each benchmark's own."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import tomli

from picca_engine.data.dataset import Dataset
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings

DEFAULT_TEMPLATES = ("a photo of a {}.",)


@cache
def official() -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_name("official_prompts.toml").read_text(encoding="utf-8"))


def spoken(name: str) -> str:
    return name.replace("_", " ")


def label_space(name: str) -> list[str]:
    """Returns all classes of one of X-TAIL's sets, as CoOp names them, and none for any other set."""
    wording = official().get(name, {})
    return list(wording.get("classes") or wording.get("coop_names", {}).values())


def completed(entry: TaskSettings, dataset: Dataset) -> Dataset:
    """Gives a dataset the benchmark's spelling, and appends the benchmark's classes that it lacks.

    A copy with other names stays as it is, since there is no telling which classes it lacks.
    """
    if entry.classes or isinstance(entry.class_names, list) or entry.parts > 1:
        return dataset
    whole = {_folder_spelling(name): name for name in label_space(entry.name)}
    renamed = official().get(entry.name, {}).get("coop_names", {})
    on_disk = [_folder_spelling(renamed.get(name, name)) for name in dataset.classes]
    if not on_disk or not whole.keys() >= set(on_disk):
        return dataset
    names = [
        whole[key] if "/" in whole[key] else name for key, name in zip(on_disk, dataset.classes, strict=True)
    ]
    return replace(dataset, classes=[*names, *(name for key, name in whole.items() if key not in on_disk)])


def _folder_spelling(name: str) -> str:
    return re.sub("[/_]", " ", name).casefold()


def benchmark_prompts(
    entry: TaskSettings, dataset: Dataset, benchmark: BenchmarkSettings
) -> tuple[list[str], Sequence[str]]:
    """Returns (a name for each of the dataset's classes, templates), before the entry's overrides."""
    if benchmark.prompts == "plain":
        return [spoken(name) for name in dataset.classes], DEFAULT_TEMPLATES
    wording = official().get(entry.name, {})
    if benchmark.rules.one_template:
        renamed = wording.get("coop_names", {})
        names = [renamed.get(name, spoken(name)) for name in dataset.classes]
        return [wording.get("xtail_name", "{}").replace("{}", name) for name in names], DEFAULT_TEMPLATES
    # On CoOp's splits, MTIL takes its names from the split files.
    renamed = {} if dataset.source == "coop" else wording.get("zscl_names") or wording.get("coop_names", {})
    names = [renamed.get(name, spoken(name)) for name in dataset.classes]
    return names, wording.get("templates") or dataset.templates or DEFAULT_TEMPLATES
