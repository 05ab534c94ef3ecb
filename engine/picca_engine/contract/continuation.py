"""The profile of a run that continues a finished one."""

import re
from collections.abc import Iterator

from pydantic import ValidationError

from picca_engine.contract.adjustments import under_new_root
from picca_engine.contract.benchmark_settings import BenchmarkSettings, Skipped, TaskSettings
from picca_engine.contract.errors import InputError
from picca_engine.contract.explain import explain
from picca_engine.contract.overrides import is_moved
from picca_engine.contract.profile import differences
from picca_engine.contract.settings import Profile

# The parent's adapters and method state mean nothing under other values of these.
FIXED = re.compile(
    r"(model|lora|head)\.\w+|benchmark\.protocol"
    r"|method\.(name|k|h|sketch|ridge|perturbations|guard_rank|kept_adapters)"
)


def continued(profile: Profile, parent: Profile, source: str) -> Profile:
    """The parent's tasks and held-out sets, followed by the profile's new ones."""
    problems = list(_conflicts(profile, parent, source))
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
    for key, now, before in differences(profile, parent):
        if FIXED.fullmatch(key) and not is_moved(now, before):
            yield (
                f"{source}: {key} is {now!r}, but the run given by --from has {before!r}; "
                "remove the key, or start a run without --from"
            )


def _without(entries: list[TaskSettings], known: list[TaskSettings]) -> list[TaskSettings]:
    names = {entry.name for entry in known}
    return [entry for entry in entries if entry.name not in names]


def _relocated(entries: list[TaskSettings], places: dict[str, TaskSettings]) -> list[TaskSettings]:
    def place(entry: TaskSettings) -> dict[str, str]:
        return places[entry.name].model_dump(include={"path", "images"}, exclude_none=True)

    return [entry.model_copy(update=place(entry)) for entry in entries]
