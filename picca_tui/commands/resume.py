"""`picca-tui resume`"""

from dataclasses import replace
from typing import Annotated

import typer

from picca_engine.contract.launching import start_engine
from picca_engine.contract.method_code import MethodCode, admit_code, method_file
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.errors import InputError
from picca_engine.settings.changes import adjusted, changes
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import Profile
from picca_tui.commands import options
from picca_tui.headless.folders import existing_entry, ready_folder
from picca_tui.headless.scheduler import run_entries
from picca_tui.headless.verdict import Judge, requirements_for
from picca_tui.output import has_terminal
from picca_tui.view_options import AsciiOption, RefreshOption, Theme, ThemeOption, ViewOptions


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
    from picca_tui.app import watch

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
