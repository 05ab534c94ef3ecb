"""Writes the merged model, the adapter, the certificate, the head and the card."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from picca_engine.api.milestone import Milestone, find_milestone
from picca_engine.api.runs import PathName, read_run
from picca_engine.contract.errors import InputError
from picca_engine.contract.profile import to_table
from picca_engine.contract.stored import write_json
from picca_engine.exporting.card import model_card
from picca_engine.exporting.destination import staged
from picca_engine.exporting.results import measured_results

CERTIFICATE_FILE = "certificate.safetensors"
SETTINGS = ("lora", "method", "head", "train")


def export(run: PathName, to: PathName, *, after: int | str | None = None) -> dict[str, Any]:
    """Write a run's model to a new or empty folder. Returns what its export.json holds."""
    milestone = find_milestone(read_run(run).folder, after)
    if not milestone.tasks:
        raise InputError(
            f"after is {after!r}, which is the base model; name a task that the run has finished"
        )
    with staged(Path(to).expanduser()) as folder:
        # Only now, so that a wrong run or folder is refused without the wait for torch.
        from picca_engine.exporting.weights import write_weights

        record = _describe(milestone) | write_weights(folder, milestone)
        if record["certificate"]:
            shutil.copyfile(milestone.folder / CERTIFICATE_FILE, folder / CERTIFICATE_FILE)
        (folder / "README.md").write_text(model_card(record), encoding="utf-8")
        write_json(folder / "export.json", record)
    return record


def _describe(milestone: Milestone) -> dict[str, Any]:
    profile = milestone.run.profile()
    return {
        "version": version("picca-tui"),
        "run": milestone.run.name,
        "method": profile.method.name.rpartition(":")[2],
        "tasks": milestone.tasks,
        "certificate": (milestone.folder / CERTIFICATE_FILE).is_file(),
        "results": measured_results(milestone),
        "settings": {name: table for name, table in to_table(profile).items() if name in SETTINGS},
    }
