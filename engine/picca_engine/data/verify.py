"""Finds unreadable images before training does."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from picca_engine.contract.errors import Progress
from picca_engine.data.images import EncodedImage
from picca_engine.data.tasks import ImageSource

CHUNK = 32
# More threads than cores, as most of the wait on a network file system is for the disk.
THREADS = min(2 * (os.cpu_count() or 1), 16)


def find_unreadable(images: Sequence[ImageSource], what: str, progress: Progress) -> dict[str, str]:
    """The reason for each image, by name, that cannot be decoded."""
    encoded = list(dict.fromkeys(image for image in images if isinstance(image, EncodedImage)))
    chunks = [encoded[start : start + CHUNK] for start in range(0, len(encoded), CHUNK)]
    found = []
    progress(what, 0, len(encoded))
    pool = ThreadPoolExecutor(THREADS)
    try:
        for number, faults in enumerate(pool.map(_faults, chunks), 1):
            found.append(faults)
            progress(what, min(number * CHUNK, len(encoded)), len(encoded))
    finally:
        pool.shutdown(cancel_futures=True)
    return dict(chain.from_iterable(found))


def _faults(images: list[EncodedImage]) -> list[tuple[str, str]]:
    faults = []
    for image in images:
        try:
            image.verify()
        except OSError as error:
            faults.append((image.name, error.strerror or str(error)))
    return faults
