"""Turns a study's variants into runs. A run made before with the same settings and code is used again."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from picca_engine.contract.method_code import code_version
from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.requirements import figure_names
from picca_engine.contract.run_folder import RunFolder, list_runs, slug
from picca_engine.errors import InputError, suggest
from picca_engine.settings.idle import acting_settings, idle_keys
from picca_engine.settings.loading import differences, flatten, to_table
from picca_engine.settings.methods import BUILT_IN_METHODS
from picca_engine.settings.profile import Profile
from picca_tui.studies.study import STUDIES, Study, StudyRecord, Variant, VariantRecord

# The probe and the samples decide the drift figures, and the device the step times, so those count.
CHANGES_NO_RESULT = re.compile(
    r"train\.workers|monitor\.(enabled|budget|every)|(checkpoint|cache|alerts|logging)\..*"
)


class Arm(NamedTuple):
    variant: Variant
    """The variant with all the overrides that make it, the command's included."""
    plans: list[PlannedRun]
    """A plan for each seed, named after its folder."""


def fingerprint(profiles: Iterable[Profile], code: str = "") -> str:
    settings = [
        {key: value for key, value in flatten(to_table(profile)) if not CHANGES_NO_RESULT.fullmatch(key)}
        for profile in profiles
    ]
    return hashlib.sha256(json.dumps([settings, code], sort_keys=True).encode()).hexdigest()[:10]


def plan_arms(
    base: PlannedRun, overrides: Sequence[str], variants: Sequence[Variant], seeds: Sequence[int], logs: Path
) -> list[Arm]:
    """Plans each variant's runs, and writes nothing. Of variants with equal settings, the first stays."""
    methods = {base.profile.method.name, *(_method_of(variant, base) for variant in variants)}
    distinct: dict[str, tuple[Variant, PlannedRun]] = {}
    problems = []
    for variant in variants:
        method = _method_of(variant, base)
        varied = [override for override in variant.overrides if _applies(override, method, methods)]
        shared = [override for override in overrides if _applies(override, method, methods)]
        try:
            plan = _reordered(plan_run(base.source, [*shared, *varied], logs), variant.order)
        except InputError as error:
            problems += error.problems
            continue
        label = _without(variant.label, set(variant.overrides) - set(varied))
        distinct.setdefault(
            fingerprint([plan.profile]), (Variant(label, shared + varied, variant.order), plan)
        )
    if problems:
        raise InputError(*dict.fromkeys(problems))
    earlier = _EarlierRuns(logs)
    return [
        Arm(variant, [earlier.named(plan.with_seed(seed), variant) for seed in seeds])
        for variant, plan in distinct.values()
    ]


def without_idle_variants(arms: Sequence[Arm]) -> tuple[list[Arm], list[str]]:
    """Returns the arms that train different models, and a note on each other. Raises if one is left."""
    distinct: dict[str, Arm] = {}
    notes = []
    for arm in arms:
        profile = arm.plans[0].profile
        twin = distinct.setdefault(json.dumps(acting_settings(profile), sort_keys=True), arm)
        if twin is not arm:
            idle = idle_keys(profile) | idle_keys(twin.plans[0].profile)
            reasons = [
                f"{key} cannot act, as {idle.get(key, 'it is capped at half of method.h')}"
                for key, _, _ in differences(profile, twin.plans[0].profile)
                if not CHANGES_NO_RESULT.fullmatch(key)
            ]
            notes.append(
                f"{arm.variant.label} is the same model as {twin.variant.label}: {'; '.join(reasons)}"
            )
    if len(distinct) == 1 and notes:
        raise InputError(
            f"the study would train one model. {notes[0]}. Change that with --set, or vary another key"
        )
    return list(distinct.values()), [f"Left out: {note}." for note in notes]


def plan_study(
    kind: str,
    profile: str,
    arms: Sequence[Arm],
    logs: Path,
    *,
    name: str | None,
    metric: str | None,
    draws: int,
    left_out: Sequence[str] = (),
) -> Study:
    """Returns the study of these arms, whose default name stays the same with more seeds or newer code."""
    record = StudyRecord(
        kind=kind,
        profile=profile,
        seeds=[plan.profile.train.seed for plan in arms[0].plans],
        metric=_metric(metric, arms),
        draws=draws,
        left_out=list(left_out),
        variants=[
            VariantRecord(
                label=cell.label, overrides=list(cell.overrides), runs=[plan.label for plan in plans]
            )
            for cell, plans in arms
        ],
    )
    key = fingerprint(arm.plans[0].with_seed(0).profile for arm in arms)
    stem = slug(Path(arms[0].plans[0].source).stem)
    return Study(logs / STUDIES / (name or f"{kind}-{stem}-{key[:6]}"), record)


def _metric(requested: str | None, arms: Sequence[Arm]) -> str:
    profiles = [arm.plans[0].profile for arm in arms]
    whole_matrix = all(
        (profile.evaluation.tasks, profile.evaluation.every) == ("all", 1) for profile in profiles
    )
    metric = requested or ("average" if whole_matrix else "last")
    for profile in profiles:
        if metric not in (names := figure_names(profile)):
            raise InputError(f"--metric {metric}: there is no such figure; {suggest(metric, names)}")
        needs = {
            "a held-out set": metric.startswith("holdout") and not profile.benchmark.holdout,
            "two tasks": metric.startswith(("transfer", "forgetting"))
            and len(profile.benchmark.task_names()) < 2,
            "every task scored after every task": metric.startswith(("average", "transfer"))
            and not whole_matrix,
        }
        for need in filter(needs.get, needs):
            raise InputError(f"--metric {metric}: it needs {need}; change the profile, or use --metric last")
    return metric


def _method_of(variant: Variant, base: PlannedRun) -> str:
    chosen = dict(override.split("=", 1) for override in variant.overrides).get("method.name")
    return base.profile.method.name if chosen is None else chosen.strip("\"'")


def _applies(override: str, method: str, methods: set[str]) -> bool:
    """Returns whether a method takes an override, which it does not if only other methods have the key."""
    section, _, key = override.partition("=")[0].strip().partition(".")
    # A custom method's keys are unknown until its code runs, so it may have any.
    takers = {
        name
        for name in methods
        if name not in BUILT_IN_METHODS or key in BUILT_IN_METHODS[name].settings.model_fields
    }
    return section != "method" or method in takers or not takers


def _without(label: str, overrides: set[str]) -> str:
    for override in overrides:
        for spelling in (override, override.partition(".")[2]):
            label = f" {label} ".replace(f" {spelling} ", " ").strip()
    return label


def _reordered(plan: PlannedRun, order: Sequence[int]) -> PlannedRun:
    benchmark = plan.profile.benchmark
    tasks = [benchmark.tasks[index] for index in order] or benchmark.tasks
    profile = plan.profile.model_copy(update={"benchmark": benchmark.model_copy(update={"tasks": tasks})})
    return replace(plan, profile=profile)


class _EarlierRuns:
    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self._codes: dict[str, str] = {}
        self._by_fingerprint: dict[str, list[RunFolder]] = {}
        for run in list_runs(logs):
            # A run that cannot be read is in nobody's way.
            with suppress(InputError):
                record = run.record()
                if not record.get("parent") and not record.get("earlier_code"):
                    # The engine adds a custom method's defaults to the profile, so the name counts too.
                    keys = {fingerprint([run.profile()], record.get("code", "")), run.name[-10:]}
                    for key in keys:
                        self._by_fingerprint.setdefault(key, []).append(run)

    def named(self, plan: PlannedRun, variant: Variant) -> PlannedRun:
        method = plan.profile.method.name
        code = self._codes.get(method) or self._codes.setdefault(method, code_version(plan.profile))
        key = fingerprint([plan.profile], code)
        earlier = [run for run in self._by_fingerprint.get(key, []) if run.record().get("code", code) == code]
        finished = (run for run in earlier if run.state().status == "finished")
        # Another command's unfinished run is that command's to go on with.
        begun = (run for run in earlier if run.name.endswith(key))
        run = next(itertools.chain(finished, begun), None)
        name = run.name if run else self._free_name(plan, variant, key)
        return replace(plan, name=name, stated=frozenset())

    def _free_name(self, plan: PlannedRun, variant: Variant, key: str) -> str:
        stem = f"{slug(f'{Path(plan.source).stem}-{variant.label}')}-seed{plan.profile.train.seed}"
        names = (f"{stem}{f'-{attempt}' * (attempt > 1)}-{key}" for attempt in itertools.count(1))
        runs = (RunFolder(self.logs / name) for name in names)
        return next(run.name for run in runs if not os.path.lexists(run.path) or run.is_half_made())
