"""A comparison as tables for people, and as CSV or JSON for programs."""

import csv
import io
from typing import Any

from picca_engine.errors import printable
from picca_engine.stored import FORMAT
from picca_tui.headless.results import Block, Results
from picca_tui.output import figure
from picca_tui.reports.comparison import Comparison, Group, distinct_values, spelt

MOST_GROUPS_ACROSS = 4
FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def mean_and_spread(group: Group, key: str, sign: str = "±") -> str:
    spread = group.spread(key)
    mean = figure(spread and spread.mean, signed=key == "holdout_change")
    return mean if spread is None or spread.sd is None else f"{mean}{sign}{figure(spread.sd)}"


def as_results(comparison: Comparison, sign: str = "±") -> Results:
    groups, metrics = comparison.groups, comparison.headline_metrics
    scores = [
        [f"{group.letter} {group.label}", str(len(group.finished))]
        + [mean_and_spread(group, key, sign) for key in metrics]
        for group in groups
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
    blocks = [
        Block(title, ["", "n", *metrics.values()], scores, words=1),
        *([_by_group("Final score of each set", finals, comparison, figures=True)] if finals else []),
        *([_by_group("Settings that differ", settings, comparison, figures=False)] if settings else []),
        Block("Runs", ["", "Name", "Status", "Seed"], runs, words=3),
    ]
    count = len(comparison.members)
    return Results(f"{count} run{'s' * (count > 1)} compared", blocks, comparison.notes())


def _by_group(title: str, cells: dict[str, list[str]], comparison: Comparison, *, figures: bool) -> Block:
    """Groups go across, unless that would make the table wider than it is long."""
    letters = [group.letter for group in comparison.groups]
    grid = [["", *letters], *([key, *values] for key, values in cells.items())]
    if len(letters) > max(MOST_GROUPS_ACROSS, len(cells)):
        grid = [list(row) for row in zip(*grid, strict=True)]
    return Block(title, grid[0], grid[1:], words=1 if figures else len(grid[0]))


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
            "n": len(group.finished),
            "scores": {key: spread and spread._asdict() for key, spread in spreads.items()},
            "runs": runs,
        }

    return {
        "format": FORMAT,
        "settings": comparison.settings,
        "groups": [describe(group) for group in comparison.groups],
        "notes": comparison.notes(),
    }


def as_csv(comparison: Comparison) -> str:
    """One row for each group, with figures at full precision."""
    keys = [*comparison.metrics, *comparison.sets]
    settings = list(dict.fromkeys(["model.name", *comparison.settings]))
    rows: list[list[Any]] = [
        [
            "group",
            "label",
            "runs",
            "seeds",
            "n",
            *(f"{key}{end}" for key in keys for end in ("", ".sd")),
            *settings,
        ]
    ]
    for group in comparison.groups:
        rows.append(
            [
                group.letter,
                group.label,
                " ".join(member.run.name for member in group.members),
                " ".join(spelt(member.seed) for member in group.members),
                len(group.finished),
                *(part for key in keys for part in group.spread(key) or (None, None)),
                *(_setting_cell(group, key) for key in settings),
            ]
        )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def _setting_cell(group: Group, key: str) -> Any:
    first, *others = distinct_values([member.settings for member in group.members], key)
    return first if not others and (first is None or type(first) in (int, float)) else group.setting(key)


def inert(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
