"""What may change in the course of a run: where and how it is computed, but not what it computes."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from picca_engine.contract.benchmark_settings import TaskSettings
from picca_engine.contract.overrides import is_moved
from picca_engine.contract.profile import differences
from picca_engine.contract.settings import Profile

if TYPE_CHECKING:
    from picca_engine.contract.new_run import PlannedRun

ADJUSTABLE = re.compile(
    r"train\.(devices?|micro_batch|gradient_checkpointing|workers|compile|cuda_graphs|max_skipped_steps)"
    r"|evaluation\.batch_size|(checkpoint|cache|alerts|logging)\.\w+"
    r"|benchmark\.(root|(tasks|holdout)\.\d+\.(path|images))"
)


class Change(NamedTuple):
    key: str
    """Dotted, down to one key of one task, as in benchmark.tasks.0.path."""
    now: Any
    before: Any

    @property
    def keeps_the_experiment(self) -> bool:
        return bool(ADJUSTABLE.fullmatch(self.key)) or is_moved(self.now, self.before)


def changes(now: Profile, before: Profile) -> Iterator[Change]:
    for key, ours, theirs in differences(now, before):
        yield from _narrowed(Change(key, ours, theirs))


def asked_changes(asked: "PlannedRun", stored: Profile) -> list[Change]:
    """Where a repeated command differs in what it states. A default that has changed gives way."""
    # A requeued job may find its data in another place, and say so through the environment.
    stated = asked.stated | ({"benchmark.root"} if os.environ.get("PICCA_DATA") else set())
    return [
        change
        for change in changes(_skipping_alike(asked.profile, stored), stored)
        if any(f"{change.key}.".startswith(f"{key}.") for key in stated)
    ]


def _skipping_alike(asked: Profile, stored: Profile) -> Profile:
    """A set that has come or gone since the run began is no change to the command."""
    ours, theirs = asked.benchmark, stored.benchmark
    if theirs.skipped is None or ours.missing != theirs.missing:
        return asked
    aligned = ours.skipping({entry.name for entry in (*theirs.skipped.tasks, *theirs.skipped.holdout)})
    for key in ("tasks", "holdout"):
        order = [entry.name for entry in getattr(theirs, key)]
        entries = list(getattr(aligned, key))
        # Those that are gone now were put last, and go back to where they stood.
        for entry in [
            entry for entry in entries if entry in getattr(ours.left_out, key) and entry.name in order
        ]:
            entries.remove(entry)
            entries.insert(order.index(entry.name), entry)
        aligned = aligned.model_copy(update={key: entries})
    return asked.model_copy(update={"benchmark": aligned})


def adjusted(profile: Profile, made: list[Change]) -> Profile:
    """The profile after those changes. Paths that lay under the root move with it."""
    table = profile.model_dump()
    for change in made:
        if change.key == "benchmark.root":
            for key in ("tasks", "holdout"):
                entries = getattr(profile.benchmark, key)
                table["benchmark"][key] = [
                    under_new_root(entry, change.before, change.now).model_dump() for entry in entries
                ]
    for change in made:
        *path, leaf = change.key.split(".")
        place = table
        for part in path:
            place = place[int(part)] if isinstance(place, list) else place[part]
        place[leaf] = change.now
    return Profile.model_validate(table)


def under_new_root(entry: TaskSettings, old: str | None, new: str | None) -> TaskSettings:
    """Stored paths are absolute. One that lay under the old root follows, if the new root holds it."""
    if not (old and new and entry.path and Path(entry.path).is_relative_to(old)):
        return entry
    moved = Path(new, Path(entry.path).relative_to(old))
    return entry.model_copy(update={"path": str(moved)}) if moved.exists() else entry


def _narrowed(change: Change) -> Iterator[Change]:
    key, now, before = change
    if isinstance(now, list) and isinstance(before, list):
        now, before = dict(enumerate(now)), dict(enumerate(before))
    if not isinstance(now, dict) or not isinstance(before, dict):
        yield change
        return
    for part in now | before:
        if now.get(part) != before.get(part):
            yield from _narrowed(Change(f"{key}.{part}", now.get(part), before.get(part)))
