"""Finds unreadable images before training does."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from picca_engine.data.images import EncodedImage
from picca_engine.data.tasks import ImageSource
from picca_engine.errors import Progress, ignore_progress
from picca_engine.host.cache_folder import entry_path, open_cache, read_entry, write_entry

CHUNK = 64
# There are more threads than cores, as a network file system keeps them waiting.
THREADS = min(2 * (os.cpu_count() or 1), 16)
# Smaller sets are decoded in a moment. Larger ones are not decoded again until one of their files changes.
REMEMBERED_FROM = 2_000
T = TypeVar("T")
Source = TypeVar("Source", bound=ImageSource)


def find_unreadable(images: Sequence[ImageSource], what: str, progress: Progress) -> dict[str, str]:
    """Returns the reason for each image, by name, that cannot be decoded."""
    open_cache()
    encoded = list(dict.fromkeys(image for image in images if isinstance(image, EncodedImage)))
    record = _record_of(encoded, what, progress) if len(encoded) >= REMEMBERED_FROM else None
    doubtful = _not_in(record, encoded) if record else encoded
    outcomes = zip(doubtful, _in_threads(_fault, doubtful, what, progress), strict=True)
    faults = {image.name: fault for image, fault in outcomes if fault}
    if record and len(faults) < len(doubtful):
        findings = [None if image.name in faults else image.findings for image in encoded]
        sound = [image for image in encoded if image.name not in faults]
        with suppress(OSError):
            origins = chain.from_iterable(_in_threads(attrgetter("origins"), sound, what, ignore_progress))
            write_entry(record, origins, [json.dumps(findings).encode()])
    if len(encoded) < len(images):
        # Several rows may name one image, each with an object of its own.
        verified = {image.name: image for image in encoded if image.name not in faults}
        for image in images:
            if isinstance(image, EncodedImage) and image.name in verified:
                image.findings = verified[image.name].findings
    return faults


def find_identities(images: Sequence[ImageSource], what: str, progress: Progress) -> dict[str, str]:
    """Returns the identity of each readable image, by name, and decodes none."""
    identities = zip(images, _in_threads(_identity, images, what, progress), strict=True)
    return {image.name: identity for image, identity in identities if identity}


def _record_of(images: list[EncodedImage], what: str, progress: Progress) -> Path:
    versions = hashlib.sha256()
    for version in _in_threads(_version, images, what, progress):
        versions.update(version.encode(errors="surrogatepass") + b"\0")
    return entry_path(["image findings", versions.hexdigest()])


def _not_in(record: Path, images: list[EncodedImage]) -> list[EncodedImage]:
    """Returns the images that a record does not vouch for, and gives the others its findings."""
    if (entry := read_entry(record)) is None:
        return images
    recorded = list(zip(images, json.loads(bytes(entry.payload)), strict=True))
    for image, findings in recorded:
        image.findings = findings or ""
    return [image for image, findings in recorded if not findings]


def _in_threads(
    work: Callable[[Source], T], images: Sequence[Source], what: str, progress: Progress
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


def _identity(image: ImageSource) -> str:
    try:
        return image.identity
    except OSError:
        return ""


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
