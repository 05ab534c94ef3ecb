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
from picca_engine.settings.methods import CertificateSettings, MethodSettings, PaperSettings
from picca_engine.settings.overrides import assign, is_moved
from picca_engine.settings.profile import Profile
from picca_engine.settings.section import explain

ADJUSTABLE = re.compile(
    r"train\.(devices?|micro_batch|gradient_checkpointing|workers|cuda_graphs|max_skipped_steps)"
    r"|evaluation\.batch_size|(checkpoint|cache|alerts|logging)\.\w+"
    r"|benchmark\.(root|(tasks|holdout)\.\d+\.(path|images))"
)


class Change(NamedTuple):
    key: str
    """The dotted key, down to one key of one task, as in benchmark.tasks.0.path."""
    now: Any
    before: Any

    @property
    def keeps_the_experiment(self) -> bool:
        return bool(ADJUSTABLE.fullmatch(self.key)) or is_moved(self.now, self.before)


def changes(now: Profile, before: Profile) -> Iterator[Change]:
    for difference in differences(now, before):
        yield from _narrowed(Change(*difference))


def asked_changes(given: Profile, stated: frozenset[str], stored: Profile) -> list[Change]:
    """Returns what a repeated command states differently. A default that has changed gives way."""
    # A requeued job may find its data in another folder, and say so through the environment.
    stated = stated | ({"benchmark.root"} if os.environ.get("PICCA_DATA") else set())
    return [
        change
        for change in changes(_skipping_alike(given, stored), stored)
        if any(f"{change.key}.".startswith(f"{key}.") for key in stated)
    ]


def _skipping_alike(given: Profile, stored: Profile) -> Profile:
    """Returns `given` with the stored run's skipped sets, as a set that came or went is no change to it."""
    now, before = given.benchmark, stored.benchmark
    if before.skipped is None or now.missing != before.missing:
        return given
    aligned = now.skipping({entry.name for entry in (*before.skipped.tasks, *before.skipped.holdout)})
    for key in ("tasks", "holdout"):
        order = [entry.name for entry in getattr(before, key)]
        entries = list(getattr(aligned, key))
        # Those that are gone now were put last, and go back to where they stood.
        for entry in [
            entry for entry in entries if entry in getattr(now.left_out, key) and entry.name in order
        ]:
            entries.remove(entry)
            entries.insert(order.index(entry.name), entry)
        aligned = aligned.model_copy(update={key: entries})
    return given.model_copy(update={"benchmark": aligned})


def adjusted(profile: Profile, made: list[Change]) -> Profile:
    """Returns the profile after those changes. Paths that lay under the root move with it."""
    table = profile.model_dump()
    for change in made:
        if change.key == "benchmark.root":
            for key in ("tasks", "holdout"):
                entries = getattr(profile.benchmark, key)
                table["benchmark"][key] = [
                    under_new_root(entry, change.before, change.now).model_dump() for entry in entries
                ]
    for change in made:
        assign(table, change.key, change.now)
    return Profile.model_validate(table)


def under_new_root(entry: TaskSettings, old: str | None, new: str | None) -> TaskSettings:
    """Moves a set's stored path from under the old root to the new one, if that holds it."""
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
    """Returns a profile of the parent's tasks and held-out sets, followed by the profile's new ones."""
    problems = [
        *_conflicts(profile, parent, source),
        *_unapplied(profile.benchmark, parent.benchmark, source),
    ]
    if problems:
        raise InputError(*problems)
    new, old = profile.benchmark, parent.benchmark
    new_tasks = _without(new.tasks, old.tasks)
    if not new_tasks and (absent := _without(new.left_out.tasks, old.tasks)):
        raise InputError(
            f"{source}: the run given by --from has trained every task that is on disk; "
            f"add the data of {', '.join(entry.name for entry in absent)}"
        )
    if not new_tasks:
        raise InputError(
            f"{source}: the run given by --from has trained every task named here; add a task with a new name"
        )
    followed = [under_new_root(entry, old.root, new.root) for entry in [*old.tasks, *old.holdout]]
    located = {entry.name: entry for entry in [*followed, *new.tasks, *new.holdout]}
    tasks = [*_relocated(old.tasks, located), *new_tasks]
    # A set that is now trained on is held out no longer.
    holdout = _without([*_relocated(old.holdout, located), *_without(new.holdout, old.holdout)], tasks)
    sets = {"tasks": tasks, "holdout": holdout, "skipped": _still_skipped(new, old, [*tasks, *holdout])}
    try:
        benchmark = BenchmarkSettings.model_validate(dict(new) | sets)
    except ValidationError as error:
        findings = explain(error, [], "benchmark.")
        raise InputError(*(f"{source} with --from: {message}" for _, message in findings)) from None
    return profile.model_copy(update={"benchmark": benchmark})


def added_sets(benchmark: BenchmarkSettings, parent: BenchmarkSettings) -> BenchmarkSettings:
    """Returns the sets that must be on disk. What the parent knew may be gone, and is then left unscored."""
    sets = {
        "tasks": _without(benchmark.tasks, parent.tasks),
        "holdout": _without(benchmark.holdout, parent.holdout),
    }
    return benchmark.model_copy(update=sets)


def _still_skipped(
    new: BenchmarkSettings, old: BenchmarkSettings, used: list[TaskSettings]
) -> Skipped | None:
    """Returns the skipped sets, as what the parent skipped stays in the label space until it is trained."""
    if new.missing != "skip" and old.skipped is None:
        return None
    before, now = old.left_out, new.left_out
    return Skipped(
        tasks=_without([*before.tasks, *_without(now.tasks, before.tasks)], used),
        holdout=_without([*before.holdout, *_without(now.holdout, before.holdout)], used),
    )


def _conflicts(profile: Profile, parent: Profile, source: str) -> Iterator[str]:
    new, old = profile.benchmark.rules, parent.benchmark.rules
    # The served label space can take over any tasks that it could have trained itself.
    takes_over = new.grows and old.kind in new.kinds
    # The certificate is made once, before the first task of all.
    issuing = ["reference", "certificate"] * _has_keys_of(parent.method, CertificateSettings)
    issuing += ["reading", "anchors"] * _has_keys_of(parent.method, PaperSettings)
    for key, now, before in differences(profile, parent):
        fixed = not takes_over if key == "benchmark.protocol" else FIXED.fullmatch(key)
        if (fixed or key in (f"method.{name}" for name in issuing)) and not is_moved(now, before):
            yield _conflict(source, key, now, before)


def _has_keys_of(settings: MethodSettings, kind: type[MethodSettings]) -> bool:
    """Whether stored settings are of that kind. A custom method's show that only by their keys."""
    return kind().model_dump(exclude_none=True).keys() <= dict(settings).keys()


def _unapplied(new: BenchmarkSettings, old: BenchmarkSettings, source: str) -> Iterator[str]:
    """Yields a problem for each change to a set that the parent knew, of which only the path may change."""
    trained = {entry.name: entry for entry in old.tasks}
    held_out = {entry.name: entry for entry in old.holdout}
    skipped = {entry.name: entry for entry in (*old.left_out.tasks, *old.left_out.holdout)}
    for table, entries, known in (
        ("tasks", new.tasks, trained),
        ("tasks", new.left_out.tasks, trained | skipped),
        ("holdout", new.holdout, held_out),
        ("holdout", new.left_out.holdout, held_out | skipped),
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


def _relocated(entries: list[TaskSettings], located: dict[str, TaskSettings]) -> list[TaskSettings]:
    def paths(entry: TaskSettings) -> dict[str, str]:
        return located[entry.name].model_dump(include={"path", "images"}, exclude_none=True)

    return [entry.model_copy(update=paths(entry)) for entry in entries]
