"""Published figures, beside the runs whose model and protocol are theirs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import tomli

from picca_engine.contract.zero_shot import MODELS, ROUNDING, SOURCES, STANDARD_ERRORS, Beside, zero_shot_of
from picca_engine.settings.benchmark import BenchmarkSettings
from picca_engine.settings.loading import load_profile, shipped_profiles
from picca_tui.drawing.numbers import counted
from picca_tui.reports.comparison import METRIC_TITLES, Group, Member
from picca_tui.reports.tables import Cell, Column, Table

METRICS = ("transfer", "average", "last")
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
    return [*tables, *_zero_shot_tables(groups)]


def _zero_shot_tables(groups: Sequence[Group]) -> Iterator[Table]:
    """Runs with one model and the same data share their zero-shot row, and so their table."""
    shown: dict[tuple[str, tuple[Beside, ...]], list[str]] = {}
    for group in groups:
        for member in group.finished[:1]:
            if rows := zero_shot_of(member.run, member.state):
                shown.setdefault((member.summary["protocol"], tuple(rows)), []).append(group.label)
    titles = {"measured": "Measured", "published": "Published", "gap": "Gap", "noise": "Noise"}
    columns = [
        Column("task", "Task"),
        Column("images", "Images", 0),
        *(Column(key, title, 1, signed=key == "gap") for key, title in titles.items()),
        Column("verdict", "Verdict"),
    ]
    for number, ((protocol, beside), labels) in enumerate(shown.items(), 1):
        cells: list[list[Cell]] = [
            [row.task, row.images, row.score, row.published, row.gap, row.noise, _verdict(row)]
            for row in beside
        ]
        title = "Zero-shot beside the published row" + f": {', '.join(labels)}" * (len(shown) > 1)
        note = (
            f"The published row is quoted from {SOURCES[protocol]}. Noise is {STANDARD_ERRORS} standard "
            f"errors at that many images, plus {ROUNDING:g} point for libraries' rounding. A wider gap "
            "points to other data or weights."
        )
        yield Table(f"zero-shot-{number}", title, columns, cells, note)


def _verdict(row: Beside) -> str:
    return "" if row.noise is None else "beyond noise" if row.is_off else "within noise"


def _follows(member: Member, official: BenchmarkSettings) -> bool:
    settings, summary = member.settings, member.summary
    # Under xtail, `auto` insists on CoOp's splits; under mtil it takes either.
    sources = (official.split_source, official.wanted_source)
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
