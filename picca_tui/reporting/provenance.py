"""The sections of a report that say how its runs were made."""

from collections.abc import Iterator, Sequence

from picca_tui.comparing.groups import Group
from picca_tui.comparing.settings import differing_keys, spelt
from picca_tui.reporting.document import Cell, Column, Section, Table


def provenance(groups: Sequence[Group]) -> list[Section]:
    groups = [group for group in groups if group.members]
    if not groups:
        return []
    return [
        Section("Settings", list(_settings(groups))),
        Section("Runs and versions", list(_records(groups))),
    ]


def _settings(groups: Sequence[Group]) -> Iterator[Table]:
    everyone = [member.settings for group in groups for member in group.members]
    differing = [key for key in differing_keys(everyone) if key != "train.seed"]
    if differing:
        columns = [Column("experiment", "Experiment"), *map(Column, differing, differing)]
        rows: list[list[Cell]] = [[group.label, *map(group.setting, differing)] for group in groups]
        yield Table("differences", "Settings that differ", columns, rows)
    shared = {key: value for settings in everyone for key, value in settings.items()}
    rows = [[key, spelt(value)] for key, value in shared.items() if key not in (*differing, "train.seed")]
    columns = [Column("key", "Key"), Column("value", "Value")]
    note = "A method's own keys apply to the runs of that method."
    yield Table("settings", "All other settings" if differing else "All settings", columns, rows, note, True)


def _records(groups: Sequence[Group]) -> Iterator[Table]:
    runs: list[list[Cell]] = []
    versions: dict[str, dict[str, None]] = {}
    for group in groups:
        for member in group.members:
            record, state = member.run.record(), member.state
            device = state.plan.device if state.plan else None
            runs.append([group.label, member.run.name, state.status, device, str(member.seed), state.seconds])
            known = {"engine code": record.get("code"), "base weights, SHA-256": record.get("weights_sha256")}
            for name, version in (record.get("versions", {}) | known).items():
                versions.setdefault(name, {}).update({version: None} if version else {})
    columns = [Column(title.lower(), title) for title in ("Experiment", "Run", "Status", "Device", "Seed")]
    yield Table("runs", "Runs", [*columns, Column("seconds", "Seconds", 0)], runs, folded=len(runs) > 12)
    rows = [[name, ", ".join(found)] for name, found in versions.items() if found]
    yield Table("versions", "Versions", [Column("name", "Name"), Column("version", "Version")], rows)
