"""What `compare` and `runs` print: tables for people, and CSV or JSON for programs."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from picca_engine.contract.requirements import read_verdicts
from picca_engine.contract.run_folder import RunFolder, list_runs
from picca_engine.contract.summary import summarise
from picca_engine.errors import InputError
from picca_engine.settings.methods import method_label
from picca_engine.stored import FORMAT
from picca_tui.drawing.numbers import counted
from picca_tui.output import open_console, print_json, say, warn
from picca_tui.reports.comparison import Comparison, Group, distinct_values, metric_column, spelt
from picca_tui.reports.document import Document, Section
from picca_tui.reports.matrices import by_dataset, matrix_differences
from picca_tui.reports.tables import (
    Cell,
    Column,
    Table,
    csv_text,
    print_table,
    shown,
    to_records,
    word_columns,
)

FROM_SUMMARY = ("status", "protocol", "method", "model", "seed", "head", "parent", "metrics", "message")
MOST_GROUPS_ACROSS = 4


def mean_and_spread(group: Group, key: str, sign: str = "±") -> str:
    """Without spaces, so that seven metrics fit 80 columns."""
    return shown(group.spread(key), Column(key, "", 1, signed=key == "holdout_change")).replace(" ± ", sign)


def as_document(comparison: Comparison, sign: str = "±") -> Document:
    groups, metrics = comparison.groups, comparison.headline_metrics
    scores: list[list[Cell]] = [
        [
            f"{one.letter} {one.label}",
            len(one.finished),
            *(mean_and_spread(one, key, sign) for key in metrics),
        ]
        for one in groups
    ]
    several = any(len(group.finished) > 1 for group in groups)
    title = "Percent" + f", as mean {sign} sample standard deviation over n seeds" * several
    finals = {key: [mean_and_spread(group, key, sign) for group in groups] for key in comparison.sets}
    settings = {key: [group.setting(key) for group in groups] for key in comparison.settings}
    runs = [
        [group.letter, member.run.name, member.state.status, spelt(member.seed)]
        for group in groups
        for member in group.members
    ]
    tables = [
        Table(
            "results", title, [*word_columns(""), Column("n", "n", 0), *map(metric_column, metrics)], scores
        ),
        *by_dataset(_lettered(comparison)),
        *matrix_differences(_lettered(comparison)),
        *([_by_group("sets", "Final score of each set", finals, groups, digits=1)] if finals else []),
        *([_by_group("differences", "Settings that differ", settings, groups)] if settings else []),
        Table("runs", "Runs", [*word_columns("", "Name", "Status"), Column("seed", "Seed", 0)], runs),
    ]
    heading = f"{counted(len(comparison.members), 'run')} compared"
    return Document(heading, "", [Section("Results", tables)], comparison.notes())


def _lettered(comparison: Comparison) -> list[Group]:
    return [replace(group, label=f"{group.letter} {group.label}") for group in comparison.groups]


def _by_group(
    name: str, title: str, cells: dict[str, list[str]], groups: Sequence[Group], digits: int | None = None
) -> Table:
    """Groups go across, unless that would make the table wider than it is long."""
    grid = [["", *(group.letter for group in groups)], *([key, *values] for key, values in cells.items())]
    if len(groups) > max(MOST_GROUPS_ACROSS, len(cells)):
        grid = [list(row) for row in zip(*grid, strict=True)]
    return Table(
        name, title, [*word_columns(""), *(Column(key, key, digits) for key in grid[0][1:])], grid[1:]
    )


def as_json(comparison: Comparison) -> dict[str, Any]:
    def describe(group: Group) -> dict[str, Any]:
        spreads = {key: group.spread(key) for key in (*comparison.metrics, *comparison.sets)}
        runs = [
            {
                "name": member.run.name,
                "run_dir": str(member.run.path),
                "status": member.state.status,
                "seed": member.seed,
                "settings": {key: member.settings.get(key) for key in comparison.settings},
                "scores": member.scores,
            }
            for member in group.members
        ]
        return {
            "group": group.letter,
            "label": group.label,
            "kept_features": group.members[0].kept_features,
            "n": len(group.finished),
            "scores": {key: spread and spread._asdict() for key, spread in spreads.items()},
            "runs": runs,
        }

    def listed(tables: Iterable[Table]) -> list[dict[str, Any]]:
        return [{"title": table.title, "rows": to_records(table)} for table in tables]

    return {
        "format": FORMAT,
        "settings": comparison.settings,
        "groups": [describe(group) for group in comparison.groups],
        "by_dataset": listed(by_dataset(_lettered(comparison))),
        "matrix_differences": listed(matrix_differences(_lettered(comparison))),
        "notes": comparison.notes(),
    }


def as_csv(comparison: Comparison) -> str:
    """One row for each group, with figures at full precision."""
    keys = [*comparison.metrics, *comparison.sets]
    settings = list(dict.fromkeys(["model.name", *comparison.settings]))
    figures = [f"{key}{end}" for key in keys for end in ("", ".sd")]
    rows = [
        [
            group.letter,
            group.label,
            " ".join(member.run.name for member in group.members),
            " ".join(spelt(member.seed) for member in group.members),
            len(group.finished),
            *(part for key in keys for part in group.spread(key) or (None, None)),
            *(_setting_cell(group, key) for key in settings),
        ]
        for group in comparison.groups
    ]
    return csv_text([["group", "label", "runs", "seeds", "n", *figures, *settings], *rows])


def _setting_cell(group: Group, key: str) -> Any:
    first, *others = distinct_values([member.settings for member in group.members], key)
    return first if not others and (first is None or type(first) in (int, float)) else group.setting(key)


def print_runs(logs: Path, *, json: bool) -> None:
    lines = [_describe(run) for run in list_runs(logs)]
    if not lines:
        told = f"{logs} holds no runs; use --logs DIR, or start one with `picca-tui run demo`"
        say(open_console(sys.stderr), told)
    elif json:
        for line in lines:
            print_json(line)
    else:
        _print_listed(lines)
    for line in lines:
        if line["status"] == "unreadable":
            warn(line["message"])


def _describe(run: RunFolder) -> dict[str, Any]:
    """One damaged run must not hide the others."""
    line = {"format": FORMAT, "name": run.name, "run_dir": str(run.path)}
    try:
        created, state = run.record().get("created"), run.state()
        verdicts = [verdict.model_dump() for verdict in read_verdicts(run)]
    except (InputError, OSError) as error:
        return line | {"status": "unreadable", "message": str(error)}
    summary = summarise(state, run.path)
    progress = {"created": created, "step": state.step, "total_steps": state.total_steps}
    return line | {key: summary[key] for key in FROM_SUMMARY} | progress | {"verdicts": verdicts}


def _print_listed(lines: list[dict[str, Any]]) -> None:
    console = open_console(sys.stdout)
    gates = ["Gates"] * any(line.get("verdicts") for line in lines)
    columns = [*word_columns("Run", "Status", *gates, "Method"), Column("done", "Done", 0)]
    columns += map(metric_column, ("last", "forgetting"))
    rows = [[row.get(column.key, "") for column in columns] for row in map(_row, lines)]
    print_table(console, Table("runs", "", columns, rows))
    for line in lines:
        for verdict in line.get("verdicts", ()):
            if not verdict["holds"]:
                say(console, f"{line['name']}: {verdict['message']}", "red")
    if any(line.get("model") == "bridge" for line in lines):
        say(console, "* on `bridge`, a small stand-in that is not CLIP")


def _row(line: dict[str, Any]) -> dict[str, Cell]:
    row = {"run": line["name"], "status": line["status"]}
    if line["status"] == "unreadable":
        return row
    finished, held = line["status"] == "finished", [verdict["holds"] for verdict in line["verdicts"]]
    return row | {
        "gates": "" if not held else "held" if all(held) else "MISSED",
        "method": method_label(line["method"], line["head"]) + "*" * (line["model"] == "bridge"),
        "done": f"{100 if finished else 100 * line['step'] // max(line['total_steps'], 1)}%",
        **{key: line["metrics"].get(key) if finished else None for key in ("last", "forgetting")},
    }
