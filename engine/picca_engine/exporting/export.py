"""Writes the merged model, the adapter, the certificate, the head and the card."""

import re
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from picca_engine.api.milestone import Milestone, find_milestone
from picca_engine.api.runs import PathName, read_run
from picca_engine.contract.errors import InputError
from picca_engine.contract.export_record import CARD_FILE, CERTIFICATE_FILE, RECORD_FILE, hash_files
from picca_engine.contract.profile import to_table
from picca_engine.contract.stored import write_json
from picca_engine.contract.verdicts import read_verdicts, refuse_if_missed
from picca_engine.exporting.card import model_card
from picca_engine.exporting.destination import staged
from picca_engine.exporting.results import measured_results
from picca_engine.training.ledger import read_ledger

SETTINGS = ("lora", "method", "head", "train")
# From the first slash of an absolute path to its last.
_FOLDERS = re.compile(r"(?<![^\s:])/(?!/).*/")


def export(
    run: PathName, to: PathName, *, after: int | str | None = None, force: bool = False
) -> dict[str, Any]:
    """Write a run's model to a new or empty folder. Returns what its export.json holds.

    `force` takes a run that has missed a requirement.
    """
    asked = read_run(run).folder
    milestone = find_milestone(asked, after)
    if not milestone.tasks:
        raise InputError(
            f"after is {after!r}, which is the base model; name a task that the run has finished"
        )
    # An inherited task's model is the parent's.
    judged = list({one.path: one for one in (asked, milestone.run)}.values())
    for one in () if force else judged:
        refuse_if_missed(one)
    with staged(Path(to).expanduser()) as folder:
        # Only now, so that a wrong run or folder is refused without the wait for torch.
        from picca_engine.exporting.weights import write_weights

        verdicts = [verdict.model_dump(exclude={"time"}) for one in judged for verdict in read_verdicts(one)]
        record = _describe(milestone) | write_weights(folder, milestone)
        record["verdicts"] = verdicts
        for key in ("base", "settings", "verdicts"):
            record[key] = _without_folders(record[key])
        record["results"]["caveats"] = _without_folders(record["results"]["caveats"])
        if certificate := milestone.file(CERTIFICATE_FILE):
            shutil.copyfile(certificate, folder / CERTIFICATE_FILE)
        record |= {"certificate": certificate is not None, "sha256": hash_files(folder)}
        (folder / CARD_FILE).write_text(model_card(record), encoding="utf-8")
        write_json(folder / RECORD_FILE, record)
    return record


def _describe(milestone: Milestone) -> dict[str, Any]:
    profile = milestone.run.profile()
    return {
        "version": version("picca-tui"),
        "run": milestone.run.name,
        "method": profile.method.name.rpartition(":")[2],
        "tasks": milestone.tasks,
        "sets": [
            {key: getattr(entry, key) for key in ("name", "kind", "classes", "templates")}
            for entry in read_ledger(milestone.run.path).values()
        ],
        "results": measured_results(milestone),
        "settings": {name: table for name, table in to_table(profile).items() if name in SETTINGS},
    }


def _without_folders(value: Any) -> Any:
    """An export is made to be published, so of a local path it keeps the last name."""
    if isinstance(value, dict):
        return {key: _without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_folders(inner) for inner in value]
    return _FOLDERS.sub("", value.rstrip("/")) if isinstance(value, str) else value
