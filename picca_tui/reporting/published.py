"""Published figures, beside the runs whose model and protocol are theirs."""

from collections.abc import Sequence
from pathlib import Path

import tomli

from picca_engine.contract.benchmark_settings import BenchmarkSettings
from picca_engine.contract.profile import load_profile, shipped_profiles
from picca_tui.comparing.groups import METRIC_TITLES, Group, Member
from picca_tui.reporting.document import Cell, Column, Table, counted

METRICS = ("transfer", "average", "last")
# A tag of `openai` brings QuickGELU under either name.
MODELS = ("ViT-B-16-quickgelu", "ViT-B-16", "ViT-B/16")
PROTOCOL_KEYS = ("protocol", "shots", "split", "prompts")
OWN_CLASSES = ("classes", "class_names", "templates")


def published_tables(groups: Sequence[Group]) -> list[Table]:
    published = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    columns = [
        Column("method", "Method"),
        Column("origin", "Origin"),
        *(Column(key, METRIC_TITLES[key], 1) for key in METRICS),
        Column("source", "Source"),
    ]
    tables = []
    for benchmark in published["benchmarks"]:
        official = load_profile(shipped_profiles()[benchmark["profile"]]).benchmark
        ours: list[list[Cell]] = [
            [group.label, "measured", *map(group.spread, METRICS), counted(len(group.finished), "run")]
            for group in groups
            if group.finished and all(_follows(member, official) for member in group.finished)
        ]
        quoted: list[list[Cell]] = [
            [method, "quoted", *scores, published["sources"][source]]
            for method, *scores, source in benchmark["rows"]
        ]
        if ours:
            title = f"Beside published figures: {benchmark['title']}, OpenAI's CLIP ViT-B/16"
            note = "Quoted rows were not measured here, and their training recipes differ."
            tables.append(Table(f"published-{benchmark['profile']}", title, columns, ours + quoted, note))
    return tables


def _follows(member: Member, official: BenchmarkSettings) -> bool:
    settings, summary = member.settings, member.summary
    # Under xtail, `auto` insists on CoOp's splits; under mtil it takes either.
    sources = ("auto", "coop") if official.protocol == "xtail" else (official.split_source,)
    return (
        settings.get("model.name") in MODELS
        and settings.get("model.pretrained") == "openai"
        and all(settings.get(f"benchmark.{key}") == getattr(official, key) for key in PROTOCOL_KEYS)
        and settings.get("benchmark.split_source") in sources
        and summary["tasks"] == official.task_names()
        and not any(
            key.startswith(f"benchmark.tasks[{task}].{own}")
            for key in settings
            for task in summary["tasks"]
            for own in OWN_CLASSES
        )
        and summary["comparable"]
        and not summary["parent"]
    )
