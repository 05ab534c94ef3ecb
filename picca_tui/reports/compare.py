"""What `compare` and `runs` print: tables for people, and CSV or JSON for programs."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from picca_engine.contract.requirements import read_verdicts
from picca_engine.contract.run_folder import RunFolder, list_runs
from picca_engine.contract.summary import summarise
from picca_engine.errors import InputError, counted
from picca_engine.settings.methods import method_label
from picca_engine.stored import FORMAT
from picca_tui.output import open_console, print_json, say, tell, warn
from picca_tui.reports import experiments
from picca_tui.reports.comparison import Comparison, Group, distinct_values, metric_column, score_keys, spelt
from picca_tui.reports.document import Document, Section
from picca_tui.reports.tables import Cell, Column, Table, csv_text, print_table, to_records

FROM_SUMMARY = ("status", "protocol", "method", "model", "seed", "head", "parent", "metrics", "message")


def as_document(comparison: Comparison) -> Document:
    groups = [group.with_letter() for group in comparison.groups]
    tables = [
        experiments.results_table(groups),
        *experiments.by_dataset(groups),
        *experiments.matrix_differences(groups),
        *experiments.sets_table(groups),
        *experiments.settings_table(groups, comparison.settings),
        experiments.runs_table(groups),
    ]
    notes = [*experiments.notes_on(groups), *experiments.doubts_about(groups)]
    return Document(f"{counted(len(comparison.members), 'run')} compared", "", [Section("", tables)], notes)


def as_json(comparison: Comparison) -> dict[str, Any]:
    groups = [group.with_letter() for group in comparison.groups]
    metrics, sets = score_keys(groups)

    def describe(group: Group) -> dict[str, Any]:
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
            "scores": {key: (spread := group.spread(key)) and spread._asdict() for key in metrics + sets},
            "runs": runs,
        }

    def listed(tables: Iterable[Table]) -> list[dict[str, Any]]:
        return [{"title": table.title, "rows": to_records(table)} for table in tables]

    return {
        "format": FORMAT,
        "settings": comparison.settings,
        "groups": [describe(group) for group in comparison.groups],
        "by_dataset": listed(experiments.by_dataset(groups)),
        "matrix_differences": listed(experiments.matrix_differences(groups)),
        "notes": [*experiments.notes_on(groups, in_full=True), *experiments.doubts_about(groups)],
    }


def as_csv(comparison: Comparison) -> str:
    """Returns a row for each group, with figures at full precision."""
    metrics, sets = score_keys(comparison.groups)
    settings = list(dict.fromkeys(["model.name", *comparison.settings]))
    figures = [f"{key}{end}" for key in metrics + sets for end in ("", ".sd")]
    rows = [
        [
            group.letter,
            group.label,
            " ".join(member.run.name for member in group.members),
            " ".join(spelt(member.seed) for member in group.members),
            len(group.finished),
            *(part for key in metrics + sets for part in group.spread(key) or (None, None)),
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
        tell(f"{logs} holds no runs; use --logs DIR, or start one with `picca-tui run demo`")
    elif json:
        for line in lines:
            print_json(line)
    else:
        _print_listed(lines)
    for line in lines:
        if line["status"] == "unreadable":
            warn(line["message"])


def _describe(run: RunFolder) -> dict[str, Any]:
    """Returns a run's line of JSON, also for a damaged run, which must not hide the others."""
    line = {"format": FORMAT, "name": run.name, "run_dir": str(run.path)}
    try:
        created = run.record().get("created")
        state = run.state()
        verdicts = [verdict.model_dump() for verdict in read_verdicts(run)]
    except (InputError, OSError) as error:
        return line | {"status": "unreadable", "message": str(error)}
    summary = summarise(state, run.path)
    progress = {"created": created, "step": state.step, "total_steps": state.total_steps}
    return line | {key: summary[key] for key in FROM_SUMMARY} | progress | {"verdicts": verdicts}


def _print_listed(lines: list[dict[str, Any]]) -> None:
    console = open_console(sys.stdout)
    gates = ["Gates"] * any(line.get("verdicts") for line in lines)
    columns = [*map(Column, ("Run", "Status", *gates, "Method")), Column("Done", 0)]
    columns += map(metric_column, ("last", "forgetting"))
    rows = [[row.get(column.key, "") for column in columns] for row in map(_row, lines)]
    print_table(console, Table("", columns, rows))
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
    finished = line["status"] == "finished"
    held = [verdict["holds"] for verdict in line["verdicts"]]
    return row | {
        "gates": "" if not held else "held" if all(held) else "MISSED",
        "method": method_label(line["method"], line["head"]) + "*" * (line["model"] == "bridge"),
        "done": f"{100 if finished else 100 * line['step'] // max(line['total_steps'], 1)}%",
        **{key: line["metrics"].get(key) if finished else None for key in ("last", "forgetting")},
    }
