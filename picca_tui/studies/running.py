"""What a study has found so far, as a document and as JSON."""

from typing import Any

from picca_engine.errors import InputError
from picca_engine.stored import FORMAT
from picca_tui.reports.document import Document, Section, counted
from picca_tui.reports.of_runs import describe, results_table, run_notes, run_sections
from picca_tui.reports.tables import to_records
from picca_tui.studies.kinds import KINDS
from picca_tui.studies.study import Study


def study_document(study: Study, *, in_full: bool) -> Document:
    """Its own analysis and the variants' results; `in_full`, all else that a report on runs has."""
    record, groups = study.record, study.groups
    if record.kind not in KINDS:
        raise InputError(f"{study.folder}: its kind is {record.kind!r}, which is unknown; upgrade picca-tui")
    kind = KINDS[record.kind]
    general = run_sections(groups) if in_full else [Section("Results", [results_table(groups)])]
    notes = run_notes(groups)
    if missing := len(groups) * len(record.seeds) - sum(len(group.members) for group in groups):
        notes.append(f"{counted(missing, 'run')} not started, or gone. Repeat the study's command to go on.")
    size = f"{counted(len(groups), 'variant')}, {counted(len(record.seeds), 'seed')}"
    sections = [general[0], kind.analyse(study)] if not in_full else [kind.analyse(study), *general]
    return Document(kind.title, f"{record.profile} ({describe(groups)}; {size})", sections, notes)


def study_json(study: Study, document: Document) -> dict[str, Any]:
    variants = [
        {
            "label": variant.label,
            "overrides": variant.overrides,
            "runs": [
                {
                    "run_dir": str(one.run.path),
                    "seed": one.seed,
                    "status": one.state.status,
                    "scores": one.scores,
                }
                for one in group.members
            ],
        }
        for variant, group in zip(study.record.variants, study.groups, strict=True)
    ]
    return {
        "format": FORMAT,
        "study_dir": str(study.folder.resolve()),
        **study.record.model_dump(include={"kind", "profile", "seeds", "metric"}),
        "variants": variants,
        "tables": {table.name: to_records(table) for table in document.tables},
        "notes": document.notes,
    }
