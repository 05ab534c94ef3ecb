"""The commands that train: `run`, `batch` and `resume`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from picca_engine.contract.launching import start_engine
from picca_engine.contract.method_code import MethodCode, admit_code, method_file
from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.run_folder import RunFolder, find_run, slug
from picca_engine.errors import InputError
from picca_engine.settings.changes import adjusted, changes
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import Profile
from picca_tui.commands import options
from picca_tui.headless.lineup import existing_entry, line_up, ready_folder
from picca_tui.headless.results import Judge, requirements_for
from picca_tui.headless.scheduler import run_entries
from picca_tui.output import has_terminal
from picca_tui.view_options import AsciiOption, RefreshOption, Theme, ThemeOption, ViewOptions


def run(
    profile: options.ProfileName,
    overrides: options.Overrides = None,
    logs: options.Logs = options.DEFAULT_LOGS,
    parent: options.Parent = None,
    force: options.Force = False,
    trust_code: options.TrustCode = False,
    name: options.Name = None,
    json: options.Json = False,
    require: options.Require = None,
    ascii: AsciiOption = False,
    theme: ThemeOption = Theme.DARK,
    refresh: RefreshOption = 1.0,
) -> None:
    """Start a run and watch it in the dashboard. The run goes on when you leave.

    Without a terminal, or with --json or --require, this behaves as `batch`.
    """
    if json or require or not has_terminal():
        return batch(
            [profile], overrides, logs, parent, force, trust_code, require=require, json=json, name=name
        )
    plan = plan_run(
        profile, overrides or [], logs, name=name, parent=parent, force=force, trust_code=trust_code
    )
    plan.refuse_missing_data()
    folder = plan.create(logs)
    start_engine(folder, detach=True)
    # Imported once the engine is on its way, so that the two load side by side.
    from picca_tui.dashboard.app import watch

    raise typer.Exit(watch(folder, logs=logs, view=ViewOptions(ascii, theme, refresh)))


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


def resume(
    run: options.RunName,
    logs: options.Logs = options.DEFAULT_LOGS,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change where or how it runs, as in train.micro_batch=16."
        ),
    ] = None,
    headless: Annotated[bool, typer.Option("--headless", help="Behave as `batch`.")] = False,
    json: options.Json = False,
    require: options.Require = None,
    summary: options.SummaryFile = None,
    trust_code: options.TrustCode = False,
    ascii: AsciiOption = False,
    theme: ThemeOption = Theme.DARK,
    refresh: RefreshOption = 1.0,
) -> None:
    """Go on with a stopped, failed or crashed run, from its last checkpoint and with its stored settings.

    No terminal, --json, --require and --summary each imply --headless. A finished run is only shown.
    """
    folder = find_run(run, logs)
    entry = existing_entry(folder)
    judge = Judge(requirements_for([entry.plan], require or []), json, summary)
    unfinished = entry.status != "finished"
    if overrides and (unfinished or require):
        profile = _adjusted(folder, overrides)
        is_named = any(override.partition("=")[0].strip() == "method.name" for override in overrides)
        named = method_file(profile) if is_named else None
        entry.plan = replace(entry.plan, profile=profile, code=MethodCode.read(named))
        entry.adjusted = True
    if entry.plan.code is not None:
        entry.plan.code.trust()
    elif unfinished:
        admit_code(folder, trust=trust_code)
    judge.check_evidence([entry])
    if headless or json or require or summary or not has_terminal():
        raise typer.Exit(judge.conclude(run_entries([entry], logs, on_end=judge.on_end)))
    if unfinished:
        start_engine(ready_folder(entry, logs), detach=True)
    from picca_tui.dashboard.app import watch

    raise typer.Exit(watch(folder, logs=logs, view=ViewOptions(ascii, theme, refresh)))


def _adjusted(folder: RunFolder, overrides: list[str]) -> Profile:
    stored = folder.profile()
    made = list(changes(load_profile(folder.profile_file, overrides), stored))
    for change in made:
        if not change.keeps_the_experiment:
            raise InputError(
                f"--set {change.key}: that would change the experiment halfway; start a new run. "
                "A resumed run takes paths, devices, memory settings, [checkpoint], [cache], [alerts] "
                "and [logging]"
            )
    return adjusted(stored, made)
