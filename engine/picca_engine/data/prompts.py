"""Class names and templates: plain ones, or each benchmark's own."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tomli

from picca_engine.contract.benchmark_settings import BenchmarkSettings, TaskSettings
from picca_engine.data.dataset import Dataset

PLAIN = ("a photo of a {}.",)


@cache
def official() -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_name("official_prompts.toml").read_text(encoding="utf-8"))


def spoken(name: str) -> str:
    return name.replace("_", " ")


def benchmark_prompts(
    entry: TaskSettings, dataset: Dataset, benchmark: BenchmarkSettings
) -> tuple[list[str], Sequence[str]]:
    """(a name for each of the dataset's classes, templates), before the entry's own overrides."""
    if benchmark.prompts == "plain":
        return [spoken(name) for name in dataset.classes], PLAIN
    own = official().get(entry.name, {})
    if benchmark.protocol == "xtail":
        renamed = own.get("coop_names", {})
        names = [renamed.get(name, spoken(name)) for name in dataset.classes]
        return [own.get("xtail_name", "{}").replace("{}", name) for name in names], PLAIN
    # On CoOp's splits, MTIL takes its names from the split files.
    renamed = {} if dataset.source == "coop" else own.get("zscl_names") or own.get("coop_names", {})
    names = [renamed.get(name, spoken(name)) for name in dataset.classes]
    return names, own.get("templates") or dataset.templates or PLAIN
