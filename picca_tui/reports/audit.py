"""What the engine's audit found, on a terminal and as a report."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from picca_engine.contract.requirements import Verdict
from picca_tui.output import open_console, print_json, say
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
from picca_tui.reports.tables import Cell, Column, Table, word_columns

Audit = dict[str, Any]
MOST_DRAWN = 8
LIBRARIES = ("picca-tui", "torch", "open_clip_torch", "transformers")
GEOMETRY = (
    Column("image_angle", "Image angle (°)", 1),
    Column("text_angle", "Text angle (°)", 1),
    Column("spectral", "Spectral drift", 3),
    Column("image_cka", "Image CKA", 3),
    Column("text_cka", "Text CKA", 3),
)
ACCURACY = (
    Column("base_accuracy", "Base", 1),
    Column("accuracy", "Tuned", 1),
    Column("accuracy_change", "Change", 1, signed=True),
)


def show_audit(audit: Audit, verdicts: Sequence[Verdict], *, json: bool, to: Path | None) -> None:
    errors = open_console(sys.stderr)
    print_document(errors if json else open_console(sys.stdout), audit_document(audit, in_full=False))
    if json:
        print_json(audit)
    for verdict in verdicts:
        say(errors, verdict.message, "green" if verdict.holds else "bold red")
    if to is not None:
        say(errors, str(write_report(audit_document(audit, in_full=True), to)))


def audit_document(audit: Audit, *, in_full: bool) -> Document:
    sets = audit["sets"]

    def rows(first: Sequence[Sequence[Cell]], columns: Sequence[Column]) -> list[list[Cell]]:
        own = [
            [one["name"], *start, *(one["figures"][c.key] for c in columns)]
            for one, start in zip(sets, first, strict=True)
        ]
        mean = ["(mean)", *[""] * len(first[0]), *(audit["figures"][column.key] for column in columns)]
        return own + [mean] * (len(sets) > 1)

    accuracy = Table(
        "accuracy",
        "Score in percent",
        [Column("set", "Set"), Column("metric", "Metric"), Column("pairs", "Images", 0), *ACCURACY],
        rows([[one["metric"], one["pairs"]] for one in sets], ACCURACY),
    )
    geometry = Table(
        "geometry",
        "Drift from the base",
        [Column("set", "Set"), Column("directions", "k", 0), *GEOMETRY],
        rows([[len(one["spectrum"])] for one in sets], GEOMETRY),
        "Angles are the mean principal angle between the two models' top k canonical subspaces, and spectral "
        "drift the distance between their canonical correlations. "
        "A CKA of 1 is no change beyond rotation and scale.",
    )
    sections = [Section("Results", [accuracy, geometry])]
    if in_full:
        sections += [_spectra(sets), _checks(audit), _versions(audit)]
    notes = [NOT_CLIP] * (audit["model"] == "bridge")
    notes += [
        f"{name}: {count:,} unreadable images are left out."
        for name, count in audit["skipped_images"].items()
    ]
    return Document(
        "Audit", f"{audit['tuned']} against {audit['base']}", [one for one in sections if one.items], notes
    )


def _spectra(sets: Sequence[dict[str, Any]]) -> Section:
    def traces(one: dict[str, Any], labels: dict[str, str]) -> list[Trace]:
        return [
            Trace(label, ranked(one[key]), markers=True, reference=label == "base")
            for key, label in labels.items()
        ]

    spectra = {"base_spectrum": "base", "spectrum": "tuned"}
    angles = {"image_angles": "image tower", "text_angles": "text tower"}
    plots = [
        Plot(f"{one['name']}: {title}", "Direction", y, traces(one, labels), floor=0, whole_x=True)
        for one in sets[:MOST_DRAWN]
        for title, y, labels in (
            ("canonical spectra", "Correlation ρ", spectra),
            ("principal angles", "Degrees", angles),
        )
    ]
    titles = ("Base ρ", "Tuned ρ", "Image angle (°)", "Text angle (°)")
    columns = [Column("set", "Set"), Column("direction", "Direction", 0)]
    columns += map(Column, spectra | angles, titles, (3, 3, 1, 1))
    rows = [
        [one["name"], place, *values]
        for one in sets
        for place, values in enumerate(zip(*map(one.get, spectra | angles), strict=True), 1)
    ]
    caption = "Correlations descend and angles ascend, so the two panels number their directions apart."
    cut = [f"Only the first {MOST_DRAWN} sets are drawn."] * (len(sets) > MOST_DRAWN)
    table = Table("spectra", "Spectra and angles", columns, rows, folded=True)
    return Section("Spectra and angles", [Figure("spectra", caption, plots), table], cut)


def _checks(audit: Audit) -> Section:
    columns = [*word_columns("Requirement", "Verdict"), Column("value", "Value", 3)]
    rows = [
        [one["requirement"], "holds" if one["holds"] else "missed", one["value"]]
        for one in audit["requirements"]
    ]
    return Section(
        "Requirements", [Table("requirements", "Conditions of --require", columns, rows)] if rows else []
    )


def _versions(audit: Audit) -> Section:
    rows = [["device", audit["device"]], *([name, version(name)] for name in LIBRARIES)]
    return Section("Versions", [Table("versions", "Measured with", word_columns("Name", "Version"), rows)])
