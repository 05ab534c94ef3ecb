"""Which of a benchmark's sets are on disk. It lists a few folders and reads no file, so it is quick."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from picca_engine.contract.benchmark_settings import BenchmarkSettings, TaskSettings
from picca_engine.contract.cache_folder import cache_folder
from picca_engine.contract.catalogue import CATALOGUE, Known

COOP_SPLIT_PREFIX = "split_zhou_"


def is_remote(path: str) -> bool:
    return path.startswith("hf:") or "://" in path


def download_places(path: str, root: Path | None) -> list[Path]:
    """Where the copy of a remote path may lie, the preferred place first."""
    hashed = hashlib.sha256(path.encode(errors="replace")).hexdigest()[:8]
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', path)[-60:]}-{hashed}"
    return [start / "downloads" / name for start in (root, cache_folder()) if start]


def fetched_copy(path: str, root: Path | None) -> Path | None:
    return next((place for place in download_places(path, root) if os.path.isdir(place)), None)  # noqa: PTH112 (never raises)


def places_under(root: Path, known: Known) -> list[Path]:
    """A catalogue set's folders and files that exist. Raises OSError if the root cannot be listed."""
    names = sorted(path.name for path in root.iterdir()) if root.is_dir() else []
    wanted = [place.partition("/") for place in known.places]
    found = [root / name / inner for top, _, inner in wanted for name in names if name.lower() == top.lower()]
    return [place for place in found if place.exists()]


def is_missing(entry: TaskSettings, benchmark: BenchmarkSettings) -> bool:
    """Only what is plainly not there. Data that is there but unusable is for the readers to explain."""
    if entry.path is not None and (is_remote(entry.path) or "{" in Path(entry.path).name):
        return False
    if entry.path is None and entry.name not in CATALOGUE:
        return False
    with suppress(OSError, ValueError):
        return found_at(entry, benchmark) is None
    return False


def found_at(entry: TaskSettings, benchmark: BenchmarkSettings) -> Path | None:
    root = Path(benchmark.root) if benchmark.root else None
    if entry.path is not None:
        return Path(entry.path) if Path(entry.path).exists() else None
    known = CATALOGUE[entry.name]
    places = places_under(root, known) if root else []
    filled = (place for place in places if entry.images or not place.is_dir() or any(_data_in(place)))
    return next(filled, None) or (fetched_copy(f"hf:{known.hub}", root) if known.hub else None)


def _data_in(folder: Path) -> Iterator[str]:
    """CoOp's split file is fetched apart from the images, and is no dataset without them."""
    with os.scandir(folder) as found:
        names = (entry.name for entry in found if not entry.name.startswith((".", COOP_SPLIT_PREFIX)))
        yield from islice(names, 1)


def without_missing(benchmark: BenchmarkSettings) -> BenchmarkSettings:
    """Decides what `missing = "skip"` skips. A run stores the outcome, and keeps to it."""
    if benchmark.missing != "skip" or benchmark.skipped is not None:
        return benchmark
    gone = {entry.name for entry in (*benchmark.tasks, *benchmark.holdout) if is_missing(entry, benchmark)}
    # With no task left there is nothing to run, and the sets are refused as missing.
    return benchmark if gone >= {entry.name for entry in benchmark.tasks} else benchmark.skipping(gone)
