"""export.json's hashes of the files beside it, which are checked wherever an export is read."""

import os
from pathlib import Path
from typing import Any

from picca_engine import migration
from picca_engine.errors import InputError
from picca_engine.settings.profile import ModelSettings
from picca_engine.stored import file_sha256, read_json

RECORD_FILE, CARD_FILE = "export.json", "README.md"
HEAD_FILE, CERTIFICATE_FILE, ADAPTER_FOLDER = "head.safetensors", "certificate.safetensors", "adapter"
ONNX_FOLDER = "onnx"
WAY_OUT = "restore it from a copy, or export the run again"


def hash_files(folder: Path) -> dict[str, str]:
    """Returns the SHA-256 of each file but the card, which people edit before they publish it."""
    files = sorted(file for file in folder.rglob("*") if file.is_file() and file.name != CARD_FILE)
    return {file.relative_to(folder).as_posix(): file_sha256(file) for file in files}


def read_export(folder: Path) -> dict[str, Any] | None:
    """Returns a folder's export.json, or None if picca-tui did not export the folder."""
    file = folder / RECORD_FILE
    if not os.path.isfile(file):  # noqa: PTH113 (never raises)
        return None
    try:
        has_our_key = b'"reindex_images"' in file.read_bytes()
    except OSError:
        has_our_key = False
    # Other tools use that name too.
    return migration.export_record(read_json(file)) if has_our_key or _has_our_parts(folder) else None


def verify_export(path: Path) -> None:
    """Checks the hashes of an export's merged model, or of a path inside an export. Other paths pass."""
    for folder in (path, *path.parents[:2]):
        if (record := read_export(folder)) is None:
            continue
        for name, recorded in record["sha256"].items():
            # The model is often shipped without them.
            is_extra = Path(name).parts[0] in (HEAD_FILE, CERTIFICATE_FILE, ADAPTER_FOLDER, ONNX_FOLDER)
            if (folder / name).is_relative_to(path) and not (is_extra and path == folder):
                _verify(folder / name, recorded, folder / RECORD_FILE)
        return


def verify_named_export(model: ModelSettings) -> None:
    folder = model.name.partition(":")[2]
    for path in map(Path, (folder, model.pretrained)):
        if path.is_absolute():
            verify_export(path)


def _has_our_parts(folder: Path) -> bool:
    return any((folder / ADAPTER_FOLDER).rglob("adapter_model.safetensors")) or (folder / HEAD_FILE).exists()


def _verify(file: Path, recorded: str, record: Path) -> None:
    try:
        whole = file_sha256(file) == recorded
    except OSError as error:
        raise InputError(
            f"{file}: cannot be read ({error.strerror}), but {record} lists it; {WAY_OUT}"
        ) from None
    if not whole:
        raise InputError(
            f"{file}: it is damaged or from another export, as its SHA-256 is not the one in {record}; "
            f"{WAY_OUT}. If you changed it on purpose, delete {RECORD_FILE}"
        )
