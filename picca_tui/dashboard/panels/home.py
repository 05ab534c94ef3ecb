"""The home screen's lists of runs and of profiles."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from picca_tui.dashboard.listings import OfferedProfile, RunRow
from picca_tui.dashboard.panels.status import HEADLINE, badge
from picca_tui.dashboard.panels.texts import filter_figures
from picca_tui.drawing.lines import Drawing, Line, Room, apart, join, key_hint, shorten, text_of, waiting
from picca_tui.drawing.numbers import duration, score
from picca_tui.drawing.table import Column, table

METRIC_RANKS = {"last": 0, "forgetting": 1, "average": 2, "holdout": 4, "transfer": 5}


def home_title(logs: Path, rows: Sequence[RunRow], room: Room, readonly: bool) -> Line:
    counts = Counter(row.status for row in rows)
    tally = join(
        [(f"{count} ", "bold"), (status, badge(status)[0][1])] for status, count in counts.most_common(3)
    )
    right = [(" read-only  " if readonly else " ", "muted"), *tally, (" ", "")]
    return apart([(" picca-tui", "key"), (" · ", "faint"), (str(logs), "muted")], right, room.width)


def run_table(
    rows: Sequence[RunRow], room: Room, marked: Collection[Path], wanted: str, count: int
) -> Drawing:
    if not rows:
        empty = "No runs here yet. Choose a profile below and press enter; demo needs no data."
        return waiting("Runs", f"No run holds {wanted}." if count else empty, room)

    def words(title: str, cells: Sequence[str], rank: int, ink: str = "", align: str = "<") -> Column:
        return Column(title, [[(shorten(cell, 24), ink)] for cell in cells], align, rank)

    names = [[("* " if row.run.path in marked else "  ", "warn bold"), (row.run.name, "")] for row in rows]
    columns = [
        Column("", names),
        Column("Status", [[*badge(row.status), (" !" * bool(row.alerts), "bad bold")] for row in rows], "<"),
        Column("Gates", [[(row.gates, "good" if row.gates == "held" else "bad bold")] for row in rows], "<"),
        words("Method", [row.method + "†" * (row.model == "bridge") for row in rows], 0),
        words("Model", [row.model for row in rows], 6, "muted"),
        words("Protocol", [row.protocol for row in rows], 8, "muted"),
        words("Seed", [row.seed for row in rows], 7, "muted", ">"),
        words("Done", [f"{int(100 * row.done)}%" if row.method else "" for row in rows], 0, "", ">"),
        words("ETA", [duration(row.seconds_left) if row.seconds_left else "" for row in rows], 3, "", ">"),
        *(
            Column(title, [_metric(row, key) for row in rows], rank=METRIC_RANKS[key])
            for key, title in HEADLINE.items()
        ),
        words("Started", [_date(row.created) for row in rows], 9, "muted"),
    ]
    filled = [column for column in columns if any(map(text_of, column.cells))]
    head, *lines = table(filled, room.width, least=24)
    notes = {
        "† on bridge, not CLIP": any(row.model == "bridge" for row in rows),
        "( ) so far": any(row.status != "finished" and any(row.metrics.values()) for row in rows),
        "! alerts": any(row.alerts for row in rows),
    }
    figures = filter_figures(wanted, len(rows), count)
    figures.append([(f"{len(marked)} marked", "warn")] if marked else [])
    shown = [[(note, "muted")] for note, needed in notes.items() if needed]
    return Drawing("Runs", lines, figures=figures, notes=shown, head=[head], selectable=True)


def _metric(row: RunRow, key: str) -> Line:
    if (value := row.metrics.get(key)) is None:
        return []
    return [(score(value), "bold")] if row.status == "finished" else [(f"({score(value)})", "muted")]


def _date(created: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(created)) if created else ""


def profile_table(profiles: Sequence[OfferedProfile], room: Room, readonly: bool) -> Drawing:
    lines = [[(shorten(profile.name, room.width), "" if profile.shipped else "bold")] for profile in profiles]
    return Drawing(
        "Profiles", lines, notes=[] if readonly else [key_hint("enter", "launch")], selectable=True
    )
