"""Published figures, beside the runs that have the same model and protocol."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import tomli

from picca_engine.contract.zero_shot import MODELS, ROUNDING, SOURCES, STANDARD_ERRORS, Beside, zero_shot_of
from picca_engine.errors import counted
from picca_engine.settings.benchmark import BenchmarkSettings
from picca_engine.settings.loading import load_profile, shipped_profiles
from picca_tui.reports.comparison import Group, Member, metric_column
from picca_tui.reports.tables import Cell, Column, Table

METRICS = ("transfer", "average", "last")
PROTOCOL_KEYS = ("protocol", "shots", "split", "prompts")
CLASS_KEYS = ("classes", "class_names", "templates")


def published_tables(groups: Sequence[Group]) -> list[Table]:
    published = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    columns = [Column("Method"), Column("Origin"), *map(metric_column, METRICS), Column("Source")]
    tables = []
    for benchmark in published["benchmarks"]:
        official = load_profile(shipped_profiles()[benchmark["profile"]]).benchmark
        measured: list[list[Cell]] = [
            [group.label, "measured", *map(group.spread, METRICS), counted(len(group.finished), "run")]
            for group in groups
            if group.finished and all(_follows(member, official) for member in group.finished)
        ]
        quoted: list[list[Cell]] = [
            [method, "quoted", *scores, published["sources"][source]]
            for method, *scores, source in benchmark["rows"]
        ]
        if measured:
            title = f"Beside published figures: {benchmark['title']}, OpenAI's CLIP ViT-B/16"
            note = "Quoted rows were not measured here, and their training recipes differ."
            tables.append(Table(title, columns, measured + quoted, note, f"published-{benchmark['profile']}"))
    return [*tables, *_zero_shot_tables(groups)]


def _zero_shot_tables(groups: Sequence[Group]) -> Iterator[Table]:
    """Yields a table for each zero-shot row, which runs with one model and the same data share."""
    labels_of: dict[tuple[str, tuple[Beside, ...]], list[str]] = {}
    for group in groups:
        for member in group.finished[:1]:
            if rows := zero_shot_of(member.run, member.state):
                labels_of.setdefault((member.summary["protocol"], tuple(rows)), []).append(group.label)
    columns = [Column("Task"), Column("Images", 0), Column("Measured", 1), Column("Published", 1)]
    columns += [Column("Gap", 1, signed=True), Column("Noise", 1), Column("Verdict")]
    for (protocol, beside), labels in labels_of.items():
        cells: list[list[Cell]] = [
            [row.task, row.images, row.score, row.published, row.gap, row.noise, _verdict(row)]
            for row in beside
        ]
        note = (
            f"The published row is quoted from {SOURCES[protocol]}. Noise is {STANDARD_ERRORS} standard "
            f"errors at that many images, plus {ROUNDING:g} point for libraries' rounding. A wider gap "
            "points to other data or weights."
        )
        yield Table(f"Zero-shot beside the published row: {', '.join(labels)}", columns, cells, note)


def _verdict(row: Beside) -> str:
    return "" if row.noise is None else "beyond noise" if row.is_off else "within noise"


def _follows(member: Member, official: BenchmarkSettings) -> bool:
    settings = member.settings
    summary = member.summary
    # Under xtail, `auto` insists on CoOp's splits; under mtil it takes either.
    sources = (official.split_source, official.wanted_source)
    return (
        settings.get("model.name") in MODELS
        and settings.get("model.pretrained") == "openai"
        and all(settings.get(f"benchmark.{key}") == getattr(official, key) for key in PROTOCOL_KEYS)
        and settings.get("benchmark.split_source") in sources
        and summary["tasks"] == official.task_names()
        and not any(
            key.startswith(f"benchmark.tasks[{task}].{class_key}")
            for key in settings
            for task in summary["tasks"]
            for class_key in CLASS_KEYS
        )
        and summary["comparable"]
        and not summary["parent"]
    )
