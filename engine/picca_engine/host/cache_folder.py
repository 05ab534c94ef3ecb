"""The disk cache that all of a user's runs share. Its entries are private, checked, and name their origins.

An entry is a `_LEAD`, a JSON header and a payload, each with a checksum, so pruning reads no payload.
"""

import fcntl
import hashlib
import json
import mmap
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import platformdirs
import xxhash

from picca_engine.errors import InputError

SUFFIX = ".picca-cache"
COPIES, PARTIAL = ".files", ".partial"
# The magic, the header's length and checksum, and the payload's checksum.
_LEAD = struct.Struct("<8sQQQ")
_MAGIC = b"picca-c2"
ALIGNMENT = 64
ABANDONED_SECONDS = 600
# A command opens the cache once for each task, and a sweep of many origins takes a while.
MANY_ORIGINS, SWEEP_EVERY_SECONDS = 5_000, 600
_next_sweep: dict[Path, float] = {}

Key = Sequence[str]
Bytes = bytes | memoryview


class CacheEntry(NamedTuple):
    about: Any
    payload: memoryview


class Dropped(NamedTuple):
    sizes: list[int]
    problems: list[str]


def cache_folder() -> Path:
    return Path(os.environ.get("PICCA_CACHE") or platformdirs.user_cache_dir("picca-tui")).expanduser()


def entries() -> list[Path]:
    """Returns the cache's own files, half-written ones included. PICCA_CACHE may hold others too."""
    return sorted(cache_folder().glob(f"*{SUFFIX}*"))


def file_version(path: str) -> str:
    """Returns a text that names a file and changes when it is edited. An entry's origins are these."""
    status = os.stat(path)  # noqa: PTH116 (called for each of a million images)
    whole = path if path.startswith("/") else Path(path).absolute()
    return f"{whole}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def entry_path(key: Key) -> Path:
    # Users who share a folder cannot read each other's entries, so they must not share names.
    text = _MAGIC + json.dumps([os.getuid(), *key]).encode()
    return cache_folder() / f"{hashlib.sha256(text).hexdigest()[:32]}{SUFFIX}"


def write_entry(path: Path, origins: Iterable[str], payload: Sequence[Bytes], about: Any = None) -> int:
    """Writes an entry that lasts as long as every one of `origins` does, and returns its size."""
    header = json.dumps({"name": path.name, "origins": list(dict.fromkeys(origins)), "about": about}).encode()
    header += b" " * (-(_LEAD.size + len(header)) % ALIGNMENT)
    lead = _LEAD.pack(_MAGIC, len(header), _checksum([header]), _checksum(payload))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Only its owner can read what mkstemp makes, whatever the folder and the umask allow.
    descriptor, partial = tempfile.mkstemp(PARTIAL, f".{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            size = sum(file.write(part) for part in (lead, header, *payload))
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    return size


def read_entry(path: Path) -> CacheEntry | None:
    """Returns an entry if it is what was written under that name. Its payload is mapped, to spare a copy."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.getuid() and status.st_mode & 0o077:
            return None  # Someone else has put it there.
        header, checksum = _read_header(file)
        payload = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[file.tell() :]
        if header["name"] == path.name and _checksum([payload]) == checksum:
            with suppress(OSError):
                os.utime(path)
            return CacheEntry(header["about"], payload)
    return None


@contextmanager
def folder_for_copies(origins: Sequence[str]) -> Iterator[Path]:
    """Gives a folder for a library's own copy of users' files. It is empty unless that copy is sound."""
    record = entry_path(["copies", *origins])
    folder = record.with_name(record.name + COPIES)
    open_cache()
    try:
        if not record.exists():
            write_entry(record, origins, [])
        folder.mkdir(mode=0o700, exist_ok=True)
        lock = (folder / "picca.lock").open("w")
    except OSError as error:
        raise InputError(
            f"{cache_folder()}: cannot be written ({error.strerror}); set PICCA_CACHE to a folder that can"
        ) from None
    with lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        entry = read_entry(record)
        copy = folder / "copy"
        sound = entry is not None and entry.about == _checksums_in(copy)
        if not sound:
            shutil.rmtree(copy, ignore_errors=True)
        yield copy
        if not sound:
            with suppress(OSError):
                write_entry(record, origins, [], _checksums_in(copy))


def open_cache() -> None:
    """Prunes the cache if a sweep is due. Whatever uses the cache calls this first."""
    if time.monotonic() >= _next_sweep.get(cache_folder(), 0):
        with suppress(OSError):
            prune()


def prune() -> Dropped:
    """Drops the entries whose origins are gone or changed, and those that do not name theirs."""
    is_current = cache(_is_current)
    dropped = drop([path for path in entries() if _is_stale(path, is_current)])
    if is_current.cache_info().currsize >= MANY_ORIGINS:
        _next_sweep[cache_folder()] = time.monotonic() + SWEEP_EVERY_SECONDS
    return dropped


def drop(paths: Iterable[Path]) -> Dropped:
    dropped = Dropped([], [])
    for path in paths:
        try:
            size = size_of(path)
            (shutil.rmtree if _is_folder(path) else Path.unlink)(path)
        except FileNotFoundError:
            pass  # Another command has just dropped it.
        except OSError as error:
            dropped.problems.append(
                f"{path}: cannot be deleted: {error.strerror}; ask its owner to delete it"
            )
        else:
            dropped.sizes.append(size)
    return dropped


def size_of(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path.rglob("*") if _is_folder(path) else [path]))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_stale(path: Path, is_current: Callable[[str], bool]) -> bool:
    described = path.with_suffix("") if path.suffix == COPIES else path
    try:
        with described.open("rb") as file:
            header, _ = _read_header(file)
    except PermissionError:
        return False  # It is another user's, whose commands look after it.
    except (OSError, ValueError):
        return not _is_being_written(path)
    misplaced = header["name"] not in described.name
    abandoned = path.suffix == PARTIAL and not _is_being_written(path)
    return misplaced or abandoned or not all(map(is_current, header["origins"]))


def _is_being_written(path: Path) -> bool:
    with suppress(OSError):
        return path.suffix == PARTIAL and time.time() - path.lstat().st_mtime < ABANDONED_SECONDS
    return False


def _is_current(origin: str) -> bool:
    with suppress(OSError):
        return file_version(origin.rsplit(":", 3)[0]) == origin
    return False


def _read_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """Returns an entry's header and its payload's checksum. Raises ValueError if the header is damaged."""
    magic, length, checksum, of_payload = _LEAD.unpack(file.read(_LEAD.size).ljust(_LEAD.size))
    if magic != _MAGIC or length > os.fstat(file.fileno()).st_size:
        raise ValueError("not an entry")
    if _checksum([header := file.read(length)]) != checksum:
        raise ValueError("a damaged header")
    return json.loads(header), of_payload


def _checksum(parts: Iterable[Bytes]) -> int:
    # SHA-256 would be slower than a GPU scores images.
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    return checksum.intdigest()


def _checksums_in(folder: Path) -> dict[str, int]:
    checksums = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".lock":
            with path.open("rb") as file:
                checksums[str(path.relative_to(folder))] = _checksum(iter(lambda: file.read(2**20), b""))
    return checksums
