"""The runs and the profiles that the home screen lists, kept fresh at little cost."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import tomli

from picca_engine import limits
from picca_engine.contract.metrics import Score
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import summarise
from picca_engine.errors import InputError
from picca_engine.host.text import read_text
from picca_engine.settings.loading import shipped_profiles
from picca_engine.settings.methods import method_label
from picca_tui.dashboard.watched_run import READING_SECONDS, WatchedRun
from picca_tui.standings import metrics_so_far


@dataclass(frozen=True)
class RunRow:
    run: RunFolder
    created: float
    status: str = "reading"
    source: str = ""
    method: str = ""
    model: str = ""
    protocol: str = ""
    seed: str = ""
    done: float = 0.0
    seconds_left: float | None = None
    metrics: Mapping[str, Score] = field(default_factory=dict, hash=False)
    """The run's metrics; until it has finished, those of the tasks trained so far."""
    alerts: int = 0
    gates: str = ""
    """The outcome of --require once it has been checked: held, or missed."""
    problem: str = ""

    @property
    def words(self) -> str:
        facts = [self.run.name, self.status, self.gates, self.method, self.model, self.protocol]
        return " ".join([*facts, f"seed{self.seed}"])


class RunList:
    """The runs of a folder. Only live ones stay in memory; others are read again when they change."""

    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.problem = ""
        self._rows: dict[str, RunRow] = {}
        self._followed: dict[str, WatchedRun] = {}
        self._read_at: dict[str, tuple[int, ...]] = {}

    @property
    def rows(self) -> list[RunRow]:
        """The runs, newest first."""
        return sorted(self._rows.values(), key=lambda row: (row.created, row.run.name), reverse=True)

    def poll(self) -> bool:
        """Reads for a slice of time, so that keys are still answered, and returns whether more is left."""
        self._find_runs()
        deadline = time.monotonic() + READING_SECONDS
        unread_first = sorted(
            self._rows.items(), key=lambda item: (item[1].status != "reading", -item[1].created)
        )
        for name, row in unread_first:
            if time.monotonic() < deadline:
                self._rows[name] = self._read(name, row)
        return any(row.status == "reading" for row in self._rows.values())

    def _find_runs(self) -> None:
        names: set[str] = set()
        self.problem = ""
        try:
            with suppress(FileNotFoundError):
                names = {path.name for path in self.logs.iterdir()}
        except OSError as error:
            self.problem = f"{self.logs}: cannot be read: {error.strerror}"
        for name in self._rows.keys() - names:
            for by_name in (self._rows, self._followed, self._read_at):
                by_name.pop(name, None)
        for name in names - self._rows.keys():
            if (run := RunFolder(self.logs / name)).is_run():
                self._rows[name] = _unread_row(run)

    def _read(self, name: str, row: RunRow) -> RunRow:
        if row.status == "unreadable" and (row := _unread_row(row.run)).status == "unreadable":
            return row
        stamp = _stamp(row.run)
        if watched := self._followed.pop(name, None):
            watched.poll()
        elif self._read_at.get(name) == stamp and row.status != "reading":
            return row
        else:
            watched = WatchedRun(row.run)
        self._read_at[name] = stamp
        if watched.status == "running":
            self._followed[name] = watched
        return _described(row, watched)


def _stamp(run: RunFolder) -> tuple[int, ...]:
    """Returns what changes with a run. An engine that takes it changes its folder, by its heartbeat."""
    with suppress(OSError):
        return run.path.stat().st_mtime_ns, run.events_file.stat().st_size
    return ()


def _unread_row(run: RunFolder) -> RunRow:
    try:
        record = run.record()
    except InputError as error:
        return RunRow(run, 0.0, "unreadable", problem=str(error))
    created = record.get("created")
    date = created if isinstance(created, int | float) and 0 <= created < 2**32 else 0.0
    return RunRow(run, date, source=str(record.get("source") or ""))


def _described(row: RunRow, watched: WatchedRun) -> RunRow:
    if watched.problem:
        return replace(row, status="unreadable", problem=watched.problem)
    if not watched.is_known:
        return replace(row, status="reading")
    held = [verdict.holds for verdict in watched.verdicts]
    state = watched.now
    finished = watched.status == "finished"
    if start := state.start:
        method = method_label(start.method, state.plan and state.plan.head)
        row = replace(row, method=method, model=start.model, protocol=start.protocol, seed=str(start.seed))
    return replace(
        row,
        status=watched.live_status,
        done=1.0 if finished else state.step / max(state.total_steps, state.step, 1),
        seconds_left=state.seconds_left if watched.status == "running" else None,
        metrics=summarise(state, row.run.path)["metrics"] if finished else metrics_so_far(state),
        alerts=len(state.alerts),
        gates="" if not held else "held" if all(held) else "missed",
    )


# The last is where `init` writes.
PROFILE_PATTERNS = ("*.toml", "profiles/*.toml", "*/picca.toml")


@dataclass(frozen=True)
class OfferedProfile:
    name: str
    """The name as it is typed after `picca-tui run`."""
    text: str
    shipped: bool


def offered_profiles(runs: Sequence[RunRow]) -> list[OfferedProfile]:
    """Returns the user's profiles, from the listed runs and the working folder, and then the shipped ones."""
    files = sorted(shipped_profiles().items(), key=lambda item: (item[0] != "demo", item[0]))
    shipped = [OfferedProfile(name, _profile_text(path), shipped=True) for name, path in files]
    paths = [Path(row.source) for row in runs]
    paths += [path for pattern in PROFILE_PATTERNS for path in sorted(Path().glob(pattern))]
    by_file: dict[str, OfferedProfile] = {}
    for path in dict.fromkeys(paths):
        text = _profile_text(path)
        # A clone of the project holds copies of the shipped profiles, which are not the user's.
        if _is_profile(text) and all(text != profile.text for profile in shipped):
            by_file.setdefault(os.path.realpath(path), OfferedProfile(str(path), text, shipped=False))
    return [*by_file.values(), *shipped]


def _profile_text(path: Path) -> str:
    with suppress(OSError, InputError):
        if path.is_file() and path.stat().st_size <= limits.PROFILE_BYTES:
            return read_text(path)
    return ""


def _is_profile(text: str) -> bool:
    """Returns whether the text is a profile, even a mistyped one, whose error the form can point at."""
    try:
        return "benchmark" in tomli.loads(text)
    except (ValueError, RecursionError):
        return "[benchmark" in text
