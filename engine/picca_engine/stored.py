"""How every stored file is written, and checked when it is read.

Text is sealed: it begins with a CRC-32 of its run's id and the rest of itself, so one check finds both
damage and another run's file. Files of tensors are vouched for by their SHA-256 in a sealed record. The text
of a run that has no id needs no seal.
"""

import hashlib
import json
import os
import shlex
import zlib
from pathlib import Path
from typing import Any, Self

from picca_engine.errors import InputError

FORMAT = 1
RECORD_FILE = "run.json"
TASKS_FILE = "tasks.json"
TASK_RECORD = "sha256.json"
RESTORE = "restore it from a copy of the run"
SEAL_KEY = "crc32"
_SEAL = b'{"crc32":"%08x",'
_SEAL_LENGTH = len(_SEAL % 0)


class NewerFormatError(InputError):
    """The file is whole, but written by a later release."""


class DamageError(InputError):
    """The file is not as it was written."""

    @classmethod
    def of(cls, path: Path, finding: str) -> Self:
        return cls(f"{path}: {finding}; {RESTORE}")


def check_format(number: object, source: object) -> None:
    if type(number) is not int or number < 1:
        raise InputError(f"{source}: format is {number!r}; this picca-tui reads format {FORMAT}")
    if number > FORMAT:
        raise NewerFormatError(
            f"{source}: format {number} is newer than format {FORMAT}, which this picca-tui reads; "
            "upgrade picca-tui"
        )


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, *, durable: bool = True, private: bool = False) -> None:
    """Writes a file so that readers see the old content or the new. Only its owner can read a private one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if private else 0o666)
        partial.write_bytes(content)
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def checksum(content: bytes, run_id: str | None) -> int:
    return zlib.crc32(content, zlib.crc32((run_id or "").encode()))


def seal(text: bytes, run_id: str | None) -> bytes:
    """Returns a JSON object, which must not be empty, with its checksum as a first key."""
    return _SEAL % checksum(text[1:], run_id) + text[1:]


def is_sound(text: bytes, run_id: str | None) -> bool:
    if text[:_SEAL_LENGTH] == _SEAL % checksum(text[_SEAL_LENGTH:], run_id):
        return True
    return run_id is None and SEAL_KEY.encode() not in text[:_SEAL_LENGTH]


def unsound(path: Path) -> DamageError:
    in_a_run = path.name != RECORD_FILE and any(os.path.lexists(up / RECORD_FILE) for up in path.parents[:3])
    other = f", or it and {RECORD_FILE} are of different runs" if in_a_run else ""
    return DamageError.of(path, f"it is damaged or edited{other} (its checksum is wrong)")


def write_json(
    path: Path,
    content: dict[str, Any],
    *,
    run_id: str | None = None,
    durable: bool = True,
    private: bool = False,
) -> None:
    text = f"{json.dumps({'format': FORMAT, **content}, indent=1, allow_nan=False)}\n".encode()
    write_atomically(path, seal(text, run_id), durable=durable, private=private)


def read_json(path: Path, *, run_id: str | None = None) -> dict[str, Any]:
    """Reads a sealed JSON file. With a `run_id`, it must have been written with the same one."""
    try:
        text = path.read_bytes()
        content = json.loads(text)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error
    check_format(content.get("format") if isinstance(content, dict) else None, path)
    if not is_sound(text, run_id):
        raise unsound(path)
    content.pop(SEAL_KEY, None)
    return dict(content)


def run_id_of(run_dir: Path) -> str | None:
    record = run_dir / RECORD_FILE
    return read_json(record).get("id") if os.path.lexists(record) else None


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def verify_file(path: Path, recorded_sha256: str | None) -> None:
    try:
        actual = file_sha256(path)
    except OSError as error:
        raise unreadable(path, error) from error
    if actual != recorded_sha256:
        raise DamageError.of(
            path, "it is damaged, or is not this run's (its SHA-256 is not the recorded one)"
        )


def verify_task_file(path: Path) -> bool:
    """Checks a file of `checkpoints/after-task-NNN` against the record beside it. False without one."""
    record = path.with_name(TASK_RECORD)
    run_dir = path.absolute().parent.parent.parent
    run_id = run_id_of(run_dir)
    if run_id is None and not (os.path.lexists(record) and os.path.lexists(run_dir / RECORD_FILE)):
        return False
    content = read_json(record, run_id=run_id)
    if content.get("folder") != record.absolute().parent.name:
        raise DamageError.of(record, "it is that of another task")
    verify_file(path, content["sha256"].get(path.name))
    return True


def unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, PermissionError):
        shared = next((folder for folder in (path, *path.parents[:2]) if folder.name == "checkpoints"), None)
        reason = "checkpoints hold sums over the data, so they are private, and " if shared else ""
        return InputError(
            f"{path}: {reason}you may not read it; ask its owner to share it with "
            f"`chmod -R g+rX {shlex.quote(str(shared or path))}`"
        )
    if isinstance(error, FileNotFoundError):
        return DamageError.of(path, "it is missing")
    return DamageError.of(path, f"cannot be read ({getattr(error, 'strerror', None) or error})")
