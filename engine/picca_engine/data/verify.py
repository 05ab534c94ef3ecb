"""Finds unreadable images before training does."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from picca_engine.contract.cache_folder import SUFFIX, cache_folder
from picca_engine.contract.errors import InputError, Progress
from picca_engine.contract.stored import read_json, write_json
from picca_engine.data.images import EncodedImage
from picca_engine.data.tasks import ImageSource

CHUNK = 64
# More threads than cores, as most of the wait on a network file system is for the disk.
THREADS = min(2 * (os.cpu_count() or 1), 16)
# Smaller sets are decoded in a moment. Larger ones are not decoded again until one of their files changes.
REMEMBERED_FROM = 2_000
T = TypeVar("T")


def find_unreadable(images: Sequence[ImageSource], what: str, progress: Progress) -> dict[str, str]:
    """The reason for each image, by name, that cannot be decoded."""
    encoded = list(dict.fromkeys(image for image in images if isinstance(image, EncodedImage)))
    record = _record_of(encoded, what, progress) if len(encoded) >= REMEMBERED_FROM else None
    doubtful = _not_in(record, encoded) if record else encoded
    outcomes = zip(doubtful, _in_threads(_fault, doubtful, what, progress), strict=True)
    faults = {image.name: fault for image, fault in outcomes if fault}
    if record and len(faults) < len(doubtful):
        identities = [None if image.name in faults else image.identity for image in encoded]
        with suppress(OSError):
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_json(record, {"identities": identities}, durable=False)
    return faults


def _record_of(images: list[EncodedImage], what: str, progress: Progress) -> Path:
    versions = hashlib.sha256(b"readable images")
    for version in _in_threads(_version, images, what, progress):
        versions.update(version.encode(errors="surrogatepass") + b"\0")
    return cache_folder() / f"{versions.hexdigest()[:32]}{SUFFIX}"


def _not_in(record: Path, images: list[EncodedImage]) -> list[EncodedImage]:
    """Those that the record does not vouch for. The others learn their identity from it."""
    try:
        known = list(zip(images, read_json(record)["identities"], strict=True))
    except (InputError, KeyError, TypeError, ValueError):
        return images
    for image, identity in known:
        image.identity = identity or ""
    return [image for image, identity in known if not identity]


def _in_threads(
    work: Callable[[EncodedImage], T], images: list[EncodedImage], what: str, progress: Progress
) -> Iterator[T]:
    starts = range(0, len(images), CHUNK)
    progress(what, 0, len(images))
    pool = ThreadPoolExecutor(THREADS)
    try:
        chunks = pool.map(lambda start: [work(image) for image in images[start : start + CHUNK]], starts)
        for start, results in zip(starts, chunks, strict=True):
            progress(what, start + len(results), len(images))
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def _version(image: EncodedImage) -> str:
    try:
        return image.cache_key
    except (OSError, ValueError):
        return image.name


def _fault(image: EncodedImage) -> str:
    try:
        image.verify()
    except OSError as error:
        return error.strerror or str(error) or "it cannot be decoded"
    return ""
