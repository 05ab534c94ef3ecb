"""The commands that train: `run`, `batch` and `resume`."""

from typing import Annotated

import typer

from picca_engine.contract.launching import start_engine
from picca_engine.contract.method_code import admit_code
from picca_engine.contract.new_run import plan_run
from picca_engine.contract.requirements import misses, standing_verdicts, unjudged
from picca_engine.contract.run_folder import find_run
from picca_engine.errors import ExitCode, InputError
from picca_tui.commands import options
from picca_tui.commands.options import option
from picca_tui.output import has_terminal, warn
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
    # The app is imported once the engine is on its way, so that the two load side by side.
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
    from picca_tui.headless.lineup import line_up, plan_batch
    from picca_tui.headless.results import Judge, requirements_for
    from picca_tui.headless.scheduler import run_entries

    if resume and name is None:
        raise InputError("--resume finds its runs by name; add --name NAME, or use `picca-tui resume RUN`")
    gpus = options.parse_devices(devices)
    about_parent = {"parent": parent, "force": force, "trust_code": trust_code}
    plans = plan_batch(profiles, overrides or [], options.parse_seeds(seeds), logs, name, **about_parent)
    judge = Judge(requirements_for(plans, require or []), json, summary)
    entries = line_up(plans, logs, resume=resume, trust_code=trust_code)
    judge.begin(entries)
    ended = run_entries(entries, logs, devices=gpus, jobs=jobs, on_end=judge.on_end)
    raise typer.Exit(judge.conclude(ended))


def resume(
    run: options.RunName,
    logs: options.Logs = options.DEFAULT_LOGS,
    overrides: Annotated[
        list[str] | None,
        option("--set", "KEY=VALUE", "Change where or how it runs, as in train.micro_batch=16."),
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

    The requirements that it was started with are judged at its end. A finished run is only shown.
    No terminal, --json, --require and --summary each imply --headless.
    """
    from picca_tui.headless.lineup import adjust, existing_entry, ready_folder
    from picca_tui.headless.results import Judge, requirements_for
    from picca_tui.headless.scheduler import run_entries

    folder = find_run(run, logs)
    entry = existing_entry(folder)
    judge = Judge(requirements_for([entry.plan], require or []), json, summary)
    unfinished = entry.status != "finished"
    is_overdue = not unfinished and bool(unjudged(folder))
    if overrides and (unfinished or require or is_overdue):
        adjust(entry, folder, overrides)
    if entry.plan.code is not None:
        entry.plan.code.trust()
    elif unfinished:
        admit_code(folder, trust=trust_code)
    judge.begin([entry])
    if headless or json or require or summary or is_overdue or not has_terminal():
        raise typer.Exit(judge.conclude(run_entries([entry], logs, on_end=judge.on_end)))
    if unfinished:
        start_engine(ready_folder(entry, logs), detach=True)
    from picca_tui.dashboard.app import watch

    code = watch(folder, logs=logs, view=ViewOptions(ascii, theme, refresh))
    has_finished = code == ExitCode.DONE and folder.state().status == "finished"
    missed = misses(standing_verdicts(folder)) if has_finished else []
    for verdict in missed:
        warn(verdict.message)
    raise typer.Exit(ExitCode.REQUIREMENT_MISSED if missed else code)
