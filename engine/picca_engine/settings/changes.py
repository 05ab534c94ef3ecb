"""What a resumed run may change of its profile, and what a run takes over from its parent."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from picca_engine.errors import InputError
from picca_engine.settings.benchmark import BenchmarkSettings, Skipped, TaskSettings
from picca_engine.settings.loading import differences
from picca_engine.settings.methods import CertificateSettings, PaperSettings
from picca_engine.settings.overrides import is_moved
from picca_engine.settings.profile import Profile
from picca_engine.settings.section import explain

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


def asked_changes(asked: Profile, stated: frozenset[str], stored: Profile) -> list[Change]:
    """Where a repeated command differs in what it states. A default that has changed gives way."""
    # A requeued job may find its data in another place, and say so through the environment.
    stated = stated | ({"benchmark.root"} if os.environ.get("PICCA_DATA") else set())
    return [
        change
        for change in changes(_skipping_alike(asked, stored), stored)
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


# The parent's adapters and method state mean nothing under other values of these.
FIXED = re.compile(
    r"(model|head)\.\w+|lora\.(?!towers)\w+"
    r"|method\.(name|k|h|sketch|ridge|perturbations|guard_rank|kept_adapters)"
)


def continued(profile: Profile, parent: Profile, source: str) -> Profile:
    """The parent's tasks and held-out sets, followed by the profile's new ones."""
    problems = [
        *_conflicts(profile, parent, source),
        *_unapplied(profile.benchmark, parent.benchmark, source),
    ]
    if problems:
        raise InputError(*problems)
    ours, theirs = profile.benchmark, parent.benchmark
    new_tasks = _without(ours.tasks, theirs.tasks)
    if not new_tasks and (absent := _without(ours.left_out.tasks, theirs.tasks)):
        raise InputError(
            f"{source}: the run given by --from has trained every task that is on disk; "
            f"add the data of {', '.join(entry.name for entry in absent)}"
        )
    if not new_tasks:
        raise InputError(
            f"{source}: the run given by --from has trained every task named here; add a task with a new name"
        )
    followed = [under_new_root(entry, theirs.root, ours.root) for entry in [*theirs.tasks, *theirs.holdout]]
    places = {entry.name: entry for entry in [*followed, *ours.tasks, *ours.holdout]}
    tasks = [*_relocated(theirs.tasks, places), *new_tasks]
    # A set that is now trained on is held out no longer.
    holdout = _without([*_relocated(theirs.holdout, places), *_without(ours.holdout, theirs.holdout)], tasks)
    sets = {"tasks": tasks, "holdout": holdout, "skipped": _still_skipped(ours, theirs, [*tasks, *holdout])}
    try:
        benchmark = BenchmarkSettings.model_validate(dict(ours) | sets)
    except ValidationError as error:
        findings = explain(error, [], "benchmark.")
        raise InputError(*(f"{source} with --from: {message}" for _, message in findings)) from None
    return profile.model_copy(update={"benchmark": benchmark})


def added_sets(benchmark: BenchmarkSettings, parent: BenchmarkSettings) -> BenchmarkSettings:
    """Only these must be on disk. What the parent knew may be gone, and is then left unscored."""
    sets = {
        "tasks": _without(benchmark.tasks, parent.tasks),
        "holdout": _without(benchmark.holdout, parent.holdout),
    }
    return benchmark.model_copy(update=sets)


def _still_skipped(
    ours: BenchmarkSettings, theirs: BenchmarkSettings, used: list[TaskSettings]
) -> Skipped | None:
    """What the parent skipped stays in the label space until a later run trains it."""
    if ours.missing != "skip" and theirs.skipped is None:
        return None
    before, now = theirs.left_out, ours.left_out
    return Skipped(
        tasks=_without([*before.tasks, *_without(now.tasks, before.tasks)], used),
        holdout=_without([*before.holdout, *_without(now.holdout, before.holdout)], used),
    )


def _conflicts(profile: Profile, parent: Profile, source: str) -> Iterator[str]:
    ours, theirs = profile.benchmark.rules, parent.benchmark.rules
    # The served label space can take over any tasks that it could have trained itself.
    takes_over = ours.grows and theirs.kind in ours.kinds
    # The certificate is made once, before the first task of all.
    issuing = ["reference", "certificate"] * isinstance(parent.method, CertificateSettings)
    issuing += ["reading", "anchors"] * isinstance(parent.method, PaperSettings)
    for key, now, before in differences(profile, parent):
        fixed = not takes_over if key == "benchmark.protocol" else FIXED.fullmatch(key)
        if (fixed or key in (f"method.{name}" for name in issuing)) and not is_moved(now, before):
            yield _conflict(source, key, now, before)


def _unapplied(ours: BenchmarkSettings, theirs: BenchmarkSettings, source: str) -> Iterator[str]:
    """A set that the parent knew stays as it was, and only its place can be given anew."""
    trained = {entry.name: entry for entry in theirs.tasks}
    held_out = {entry.name: entry for entry in theirs.holdout}
    skipped = {entry.name: entry for entry in (*theirs.left_out.tasks, *theirs.left_out.holdout)}
    for table, entries, known in (
        ("tasks", ours.tasks, trained),
        ("tasks", ours.left_out.tasks, trained | skipped),
        ("holdout", ours.holdout, held_out),
        ("holdout", ours.left_out.holdout, held_out | skipped),
    ):
        for entry in entries:
            at = f"benchmark.{table}.{entry.name}"
            if table == "holdout" and entry.name in trained:
                yield (
                    f"{source}: {at}: the run given by --from has trained a task of that name, which "
                    "cannot be held out; remove the set, or rename it"
                )
            elif entry.name in known:
                stated = entry.model_dump(exclude={"path", "images"}, exclude_unset=True, exclude_none=True)
                for key, now in stated.items():
                    if getattr(entry, key) != getattr(known[entry.name], key):
                        before = known[entry.name].model_dump(exclude_none=True).get(key)
                        yield _conflict(source, f"{at}.{key}", now, before)


def _conflict(source: str, key: str, now: object, before: object) -> str:
    return (
        f"{source}: {key} is {now!r}, but the run given by --from has "
        f"{'none' if before is None else repr(before)}; remove the key, or start a run without --from"
    )


def _without(entries: list[TaskSettings], known: list[TaskSettings]) -> list[TaskSettings]:
    names = {entry.name for entry in known}
    return [entry for entry in entries if entry.name not in names]


def _relocated(entries: list[TaskSettings], places: dict[str, TaskSettings]) -> list[TaskSettings]:
    def place(entry: TaskSettings) -> dict[str, str]:
        return places[entry.name].model_dump(include={"path", "images"}, exclude_none=True)

    return [entry.model_copy(update=place(entry)) for entry in entries]
