"""Which of a benchmark's sets are on disk. It lists a few folders and reads no file, so it is quick."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from picca_engine.errors import InputError
from picca_engine.host.cache_folder import cache_folder
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.catalogue import CATALOGUE, SOURCES, Known

COOP_SPLIT_PREFIX = "split_zhou_"
MOST_ROWS = 12


def is_remote(path: str) -> bool:
    return path.startswith("hf:") or "://" in path


def download_folders(path: str, root: Path | None) -> list[Path]:
    """Returns where the copy of a remote path may lie, the preferred folder first."""
    hashed = hashlib.sha256(path.encode(errors="replace")).hexdigest()[:8]
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', path)[-60:]}-{hashed}"
    return [start / "downloads" / name for start in (root, cache_folder()) if start]


def fetched_copy(path: str, root: Path | None) -> Path | None:
    return next((copy for copy in download_folders(path, root) if os.path.isdir(copy)), None)  # noqa: PTH112 (never raises)


def paths_under(root: Path, known: Known) -> list[Path]:
    """Returns a catalogue set's folders and files that exist. Raises OSError for an unlistable root."""
    names = sorted(path.name for path in root.iterdir()) if root.is_dir() else []
    wanted = [location.partition("/") for location in known.locations]
    paths = [root / name / inner for top, _, inner in wanted for name in names if name.lower() == top.lower()]
    return [path for path in paths if path.exists()]


def is_missing(entry: TaskSettings, benchmark: BenchmarkSettings) -> bool:
    """Tells whether a set is plainly not there. Data that is there but unusable is for readers to explain."""
    return _location(entry, benchmark) is None


def _location(entry: TaskSettings, benchmark: BenchmarkSettings) -> Path | str | None:
    if entry.path is None and entry.name not in CATALOGUE:
        return ""
    if entry.path is not None and (is_remote(entry.path) or "{" in Path(entry.path).name):
        return entry.path
    with suppress(OSError, ValueError):
        return _found_at(entry, benchmark)
    return ""


def _found_at(entry: TaskSettings, benchmark: BenchmarkSettings) -> Path | None:
    root = benchmark.root_folder
    if entry.path is not None:
        return Path(entry.path) if Path(entry.path).exists() else None
    known = CATALOGUE[entry.name]
    paths = paths_under(root, known) if root else []
    filled = (path for path in paths if entry.images or not path.is_dir() or any(_data_in(path)))
    return next(filled, None) or (fetched_copy(f"hf:{known.hub}", root) if known.hub else None)


def _data_in(folder: Path) -> Iterator[str]:
    """Yields a folder's first file of data. CoOp's split file is no dataset without its images."""
    with os.scandir(folder) as listing:
        names = (entry.name for entry in listing if not entry.name.startswith((".", COOP_SPLIT_PREFIX)))
        yield from islice(names, 1)


def without_missing(benchmark: BenchmarkSettings) -> BenchmarkSettings:
    """Decides what `missing = "skip"` skips. A run stores the outcome, and keeps to it."""
    if benchmark.missing != "skip" or benchmark.skipped is not None:
        return benchmark
    gone = {entry.name for entry in benchmark.entries if is_missing(entry, benchmark)}
    # With no task left there is nothing to run, and the sets are refused as missing.
    return benchmark if gone >= {entry.name for entry in benchmark.tasks} else benchmark.skipping(gone)


def check_command(profile: str, overrides: Sequence[str] = (), parent: Path | None = None) -> str:
    words = [word for override in overrides for word in ("--set", override)]
    return shlex.join(["picca-tui", "check", profile, *words, *(["--from", str(parent)] if parent else [])])


def as_typed(message: str, command: str) -> str:
    """Puts the user's `check_command` into the hints of code that knows no profile."""
    return message.replace("picca-tui check PROFILE", command)


def refuse_missing(benchmark: BenchmarkSettings, check: str) -> None:
    """Raises with one table of all sets if any is missing. `check` is their profile's `check_command`."""
    locations = {entry.name: _location(entry, benchmark) for entry in benchmark.entries}
    missing = [entry for entry in benchmark.entries if locations[entry.name] is None]
    if not missing:
        return
    known = {entry.name: CATALOGUE[entry.name] for entry in missing if entry.path is None}
    headline = f"{len(missing):,} of {len(locations):,} sets {'is' if len(missing) == 1 else 'are'} missing"
    if len(locations) == 1:
        headline = "the data is missing"
    if known and benchmark.root:
        absent = "" if os.path.isdir(benchmark.root) else ", which is not a folder"  # noqa: PTH112
        headline += f" from {benchmark.root}{absent}"
    lines = [headline, *_table(benchmark, locations), *_ways_out(benchmark, missing, known, check)]
    raise InputError("\n".join(lines))


def _table(benchmark: BenchmarkSettings, locations: dict[str, Path | str | None]) -> Iterator[str]:
    rows = []
    for entry in benchmark.entries:
        location = locations[entry.name]
        if location is None:
            rows.append((entry.name, "missing", entry.path or CATALOGUE[entry.name].origin))
        elif isinstance(location, Path):
            inside = benchmark.root and location.is_relative_to(benchmark.root)
            rows.append(
                (entry.name, "found", str(location.relative_to(benchmark.root or "") if inside else location))
            )
        else:
            rows.append((entry.name, "-", location))
    if len(rows) > MOST_ROWS:
        rows.sort(key=lambda row: row[1] != "missing")
    shown = [("Set", "State", "Where from"), *rows[:MOST_ROWS]]
    width = max(len(name) for name, _, _ in shown)
    yield from (f"  {name:{width}}  {state:7}  {where}".rstrip() for name, state, where in shown)
    if rows[MOST_ROWS:]:
        yield f"  and {len(rows) - MOST_ROWS:,} more"


def _ways_out(
    benchmark: BenchmarkSettings, missing: list[TaskSettings], known: dict[str, Known], check: str
) -> Iterator[str]:
    if len(known) < len(missing):
        yield "A path starts at the profile's folder, or else at benchmark.root."
    if known and not benchmark.root:
        yield "Name the datasets' folder with $PICCA_DATA or --set benchmark.root=FOLDER."
        check += " --set benchmark.root=~/data"
    if fetched := [name for name, source in known.items() if name in SOURCES or source.hub]:
        by_hand = [name for name in known if name not in fetched]
        short = by_hand and len(by_hand) < len(fetched)
        yield f"To download {'all but ' + ', '.join(by_hand) if short else ', '.join(fetched)}:"
        yield f"  {check} --download"
    if len(known) > len(fetched):
        yield "docs/benchmarks.md names the folder that each set goes in."
    wanted = benchmark.wanted_source == "coop"
    needs = (
        source.also for source in known.values() if source.also and (wanted or "coop" not in source.sizes)
    )
    yield from (f"{also}." for also in dict.fromkeys(needs))
    if benchmark.missing != "skip" and any(entry not in missing for entry in benchmark.tasks):
        yield "To run without the missing sets, add: --set benchmark.missing=skip"
