"""Rewrites what earlier releases stored in today's terms, so that no other code need know of them.

Each function takes stored content, and returns it with the old behaviour written down as ordinary settings.
The files themselves stay as they are. Stored tensors are migrated in `training/migration.py`.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from picca_engine.errors import InputError
from picca_engine.stored import RECORD_FILE, TASKS_FILE, read_json, run_id_of

Table = dict[str, Any]

# For each of `picca`'s keys that is gone, the value that this release trains as.
RETIRED = {"averaging": False}
# The first release scaled every deep image by its data type, and put every transparent one on white.
BY_TYPE = {"range": "type", "ground": 255}


def profile(stored: Table, file: Path) -> Table:
    """Migrates a run's own profile. A user's file has no format, or no run beside it, and stays as it is."""
    method, implied = _stored_picca(stored), Table()
    if retired_settings(stored):
        implied |= {"score_image": 0.0, "score_text": 0.0}
    # A run stores every key, while a user's file that states its format may not.
    if method.get("lambda3") and "transport_ridge" in method:
        implied["prompt_target"] = "certificate"
    if implied:
        stored = stored | {"method": implied | {key: method[key] for key in method if key not in RETIRED}}
    if "format" in stored and isinstance(train := stored.get("train"), dict):
        # It only chose how fast a step runs.
        stored = stored | {"train": {key: value for key, value in train.items() if key != "compile"}}
    has_run = file.name == "profile.toml" and os.path.isfile(file.with_name(RECORD_FILE))  # noqa: PTH113 (never raises)
    if "format" in stored and has_run and isinstance(model := stored.get("model"), dict):
        train = {"balance": False} | stored.get("train", {})
        stored = stored | {"model": _model(model, _sets_beside(file)), "train": train}
        if isinstance(stored.get("method"), dict) and stored["method"].get("name") == "lada":
            stored["method"] = {"adapter": "simple"} | stored["method"]
    return stored


def retired_settings(stored: Table) -> Table:
    """Returns a stored profile's keys that are gone, as a table to lay over today's settings."""
    retired = {key: value for key, value in _stored_picca(stored).items() if key in RETIRED}
    return {"method": retired} if retired else {}


def unsupported_settings(stored: Table) -> list[str]:
    """Returns a clause for each of a stored profile's settings that this release cannot train with."""
    return [
        f"method.{key} = {str(value).lower()}, which this release no longer has"
        for key, value in retired_settings(stored).get("method", {}).items()
        if value != RETIRED[key]
    ]


def refuse_resuming(run: Path, stored: Table) -> None:
    """Raises if a run was begun with a setting that this release cannot train with."""
    for setting in unsupported_settings(stored):
        raise InputError(
            f"{run}: it was begun with {setting}, so it cannot be resumed; finish it with the "
            "release that began it, or start a new run"
        )


def task_record(stored: Table) -> Table:
    """Migrates an entry of tasks.json, or of an export's sets."""
    return {"pixel_rule": BY_TYPE} | stored | {"reading": stored.get("reading") or {}}


def further_matrices(usual: tuple[str, ...], base_row: Table) -> tuple[str, ...]:
    """Returns the further matrices that a run has. The first release did not measure `per_class`."""
    return tuple(name for name in usual if name != "per_class" or name in base_row)


def misreading_hint(run: Path) -> str:
    """Returns a further cause for data that seems to have changed, if the first release read it."""
    if run_id_of(run) is not None:
        return ""
    return ". If it has not changed, the release that began the run misread it, and the run cannot be resumed"


def make_private(checkpoints: Path) -> None:
    """Closes a checkpoints folder that the first release left open to all."""
    if run_id_of(checkpoints.parent) is None and checkpoints.stat().st_uid == os.geteuid():
        checkpoints.chmod(0o700)


def export_record(stored: Table) -> Table:
    """Migrates export.json. The first release had one head, and listed only that head's classes."""
    head = stored["head"] and {"name": "ridge"} | stored["head"]
    classes: dict[str, list[str]] = {task: [] for task in stored["tasks"]}
    for task, name in head["classes"] if head else ():
        classes.setdefault(task, []).append(name)
    sets = stored.get("sets") or [
        {"name": task, "kind": "classes", "classes": names, "templates": ["a photo of a {}."]}
        for task, names in classes.items()
    ]
    return {"sha256": {}} | stored | {"head": head, "sets": sets, "base": _model(stored["base"], sets)}


def _model(stored: Table, sets: list[Table]) -> Table:
    """Migrates `[model]`. Adapters fit a model only as it was loaded and fed when their first run began."""
    began_in_first_release = any(task_record(entry)["pixel_rule"]["range"] == "type" for entry in sets)
    return {"strict": not began_in_first_release, "preprocess": "library"} | stored


def _sets_beside(file: Path) -> list[Table]:
    # Whatever needs a damaged tasks.json names it.
    with suppress(InputError, KeyError):
        return read_json(file.with_name(TASKS_FILE), run_id=run_id_of(file.parent))["tasks"]
    return []


def _stored_picca(stored: Table) -> Table:
    method = stored.get("method")
    return method if "format" in stored and isinstance(method, dict) and method.get("name") == "picca" else {}
