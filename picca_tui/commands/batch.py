"""`picca-tui batch`"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.run_folder import slug
from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.headless.folders import line_up
from picca_tui.headless.scheduler import run_entries
from picca_tui.headless.verdict import Judge, requirements_for


def batch(
    profiles: Annotated[
        list[str], typer.Argument(metavar="PROFILE", help="Profile files, or names of shipped ones.")
    ],
    overrides: options.Overrides = None,
    logs: options.Logs = options.DEFAULT_LOGS,
    parent: options.Parent = None,
    force: options.Force = False,
    trust_code: options.TrustCode = False,
    seeds: options.Seeds = None,
    require: options.Require = None,
    json: options.Json = False,
    summary: options.SummaryFile = None,
    name: options.Name = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="With --name: skip finished runs, resume the others, start the rest."),
    ] = False,
    devices: options.Devices = None,
    jobs: options.Jobs = 1,
) -> None:
    """Train without the dashboard, for scripts and CI. Ending this command saves and stops its runs.

    Exit codes: 0 done, 1 a run failed, 2 bad input, 3 a --require was missed, 130 interrupted.
    """
    if resume and name is None:
        raise InputError("--resume finds its runs by name; add --name NAME, or use `picca-tui resume RUN`")
    seed_list, gpus = options.parse_seeds(seeds), options.parse_devices(devices)
    plans = _plan_profiles(
        profiles, overrides or [], logs, name, parent=parent, force=force, trust_code=trust_code
    )
    if seed_list is not None:
        plans = [_seeded(plan, seed) for plan in plans for seed in seed_list]
    judge = Judge(requirements_for(plans, require or []), json, summary)
    entries = line_up(plans, logs, resume=resume, trust_code=trust_code)
    judge.check_evidence(entries)
    ended = run_entries(entries, logs, devices=gpus, jobs=jobs, on_end=judge.on_end)
    raise typer.Exit(judge.conclude(ended))


def _plan_profiles(
    profiles: Sequence[str], overrides: Sequence[str], logs: Path, name: str | None, **about_parent: Any
) -> list[PlannedRun]:
    """Raises the problems of all profiles together."""
    plans, problems = [], []
    for profile in profiles:
        own_name = f"{name}-{slug(Path(profile).stem)}" if name and len(profiles) > 1 else name
        try:
            plans.append(plan_run(profile, overrides, logs, name=own_name, **about_parent))
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*dict.fromkeys(problems))
    return plans


def _seeded(plan: PlannedRun, seed: int) -> PlannedRun:
    return replace(plan.with_seed(seed), name=plan.name and f"{plan.name}-seed{seed}")
