"""The results of the engine's audit, on a terminal and as a report."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any

from picca_engine.contract.requirements import Verdict
from picca_tui.output import open_console, print_json, tell
from picca_tui.reports.document import (
    NOT_CLIP,
    Document,
    Figure,
    Plot,
    Section,
    Trace,
    print_document,
    ranked,
)
from picca_tui.reports.folder import write_report
from picca_tui.reports.of_runs import DRIFT_COLUMNS
from picca_tui.reports.tables import Cell, Column, Table

Facts = Sequence[tuple[Column, Callable[[dict[str, Any]], Cell]]]
"""Columns that describe a set, each with what reads its cell."""
Audit = dict[str, Any]
MOST_DRAWN = 8
LIBRARIES = ("picca-tui", "torch", "open_clip_torch", "transformers")
GEOMETRY = (*DRIFT_COLUMNS, Column("Image CKA", 3, key="image_cka"), Column("Text CKA", 3, key="text_cka"))
ACCURACY = (
    Column("Base", 1, key="base_accuracy"),
    Column("Tuned", 1, key="accuracy"),
    Column("Change", 1, signed=True, key="accuracy_change"),
)
PANELS = (
    ("canonical spectra", "Correlation ρ", {"base_spectrum": "base model", "spectrum": "tuned model"}),
    ("principal angles", "Degrees", {"image_angles": "image tower", "text_angles": "text tower"}),
)
DRIFT_NOTE = (
    "Angles are the mean principal angle between the two models' top k canonical subspaces, and spectral "
    "drift the distance between their canonical correlations. "
    "A CKA of 1 is no change beyond rotation and scale."
)


def show_audit(audit: Audit, verdicts: Sequence[Verdict], *, json: bool, to: Path | None) -> None:
    notes = [NOT_CLIP] * (audit["model"] == "bridge")
    notes += [f"{name}: {n:,} unreadable images are left out." for name, n in audit["skipped_images"].items()]
    document = Document("Audit", f"{audit['tuned']} against {audit['base']}", [_results(audit)], notes)
    print_document(open_console(sys.stderr if json else sys.stdout), document)
    if json:
        print_json(audit)
    for verdict in verdicts:
        tell(verdict.message, "green" if verdict.holds else "bold red")
    if to is not None:
        sections = [*document.sections, _spectra(audit["sets"]), _record(audit, verdicts)]
        tell(str(write_report(replace(document, sections=sections), to)))


def _results(audit: Audit) -> Section:
    def table(name: str, title: str, facts: Facts, columns: Sequence[Column], note: str = "") -> Table:
        sets = [
            (entry["name"], [fact(entry) for _, fact in facts], entry["figures"]) for entry in audit["sets"]
        ]
        sets += [("(mean)", [""] * len(facts), audit["figures"])] * (len(sets) > 1)
        rows = [
            [label, *cells, *(figures[column.key] for column in columns)] for label, cells, figures in sets
        ]
        heading = [Column("Set"), *(column for column, _ in facts), *columns]
        return Table(title, heading, rows, note, name, experiment=audit["tuned"])

    sizes = [
        (Column("Metric"), itemgetter("metric")),
        (Column("Images", 0, key="pairs"), itemgetter("pairs")),
    ]
    rank = [(Column("k", 0, key="directions"), lambda entry: len(entry["spectrum"]))]
    accuracy = table("accuracy", "Score in percent", sizes, ACCURACY)
    return Section(
        "Results", [accuracy, table("geometry", "Drift from the base model", rank, GEOMETRY, DRIFT_NOTE)]
    )


def _spectra(sets: Sequence[dict[str, Any]]) -> Section:
    plots = []
    for entry in sets[:MOST_DRAWN]:
        for title, y, labels in PANELS:
            traces = [
                Trace(label, ranked(entry[key]), markers=True, reference=key == "base_spectrum")
                for key, label in labels.items()
            ]
            plots.append(Plot(f"{entry['name']}: {title}", "Direction", y, traces, floor=0, whole_x=True))
    caption = "Correlations descend and angles ascend, so the two panels number their directions apart."
    cut = [f"Only the first {MOST_DRAWN} sets are drawn; --json has them all."] * (len(sets) > MOST_DRAWN)
    return Section("Spectra and angles", [Figure("spectra", caption, plots)], cut)


def _record(audit: Audit, verdicts: Sequence[Verdict]) -> Section:
    rows = [["device", audit["device"]], *([name, version(name)] for name in LIBRARIES)]
    versions = Table("Measured with", [Column("Name"), Column("Version")], rows)
    return Section("Requirements and versions", [versions], [verdict.message for verdict in verdicts])
