"""`picca-tui resume`"""

import re
from dataclasses import replace
from typing import Annotated

import typer

from picca_engine.contract.errors import InputError
from picca_engine.contract.profile import differences, load_profile
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.contract.settings import Profile
from picca_tui.commands import options
from picca_tui.headless.folders import existing_entry
from picca_tui.headless.scheduler import run_entries
from picca_tui.headless.verdict import Verdict, requirements_for
from picca_tui.launch import has_terminal, start_engine
from picca_tui.view_options import AsciiOption, RefreshOption, Theme, ThemeOption, ViewOptions

# Where and how a run is computed, as against what it computes.
ADJUSTABLE = re.compile(
    r"train\.(device|micro_batch|gradient_checkpointing|workers|compile|max_skipped_steps)"
    r"|evaluation\.batch_size|(checkpoint|cache|alerts|logging)\.\w+"
    r"|benchmark\.(root|(tasks|holdout)\.\d+\.(path|images))"
)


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
    ascii: AsciiOption = False,
    theme: ThemeOption = Theme.DARK,
    refresh: RefreshOption = 1.0,
) -> None:
    """Go on with a stopped, failed or crashed run, from its last checkpoint and with its stored settings.

    No terminal, --json, --require and --summary each imply --headless. A finished run is only shown.
    """
    folder = find_run(run, logs)
    entry = existing_entry(folder)
    verdict = Verdict(requirements_for([entry.plan], require or []), json, summary)
    unfinished = entry.status != "finished"
    if overrides and unfinished:
        entry.plan = replace(entry.plan, profile=_adjust(folder, overrides))
    if headless or json or require or summary or not has_terminal():
        raise typer.Exit(verdict.conclude(run_entries([entry], logs, on_end=verdict.on_end)))
    if unfinished:
        start_engine(folder, detach=True)
    from picca_tui.app import watch

    raise typer.Exit(watch(folder, logs=logs, view=ViewOptions(ascii, theme, refresh)))


def _adjust(folder: RunFolder, overrides: list[str]) -> Profile:
    adjusted = load_profile(folder.profile_file, overrides)
    for override in overrides:
        key = override.partition("=")[0].strip()
        if not ADJUSTABLE.fullmatch(key):
            raise InputError(
                f"--set {key}: that would change the experiment halfway; start a new run. A resumed run "
                "takes paths, train.device, memory settings, [checkpoint], [cache], [alerts] and [logging]"
            )
    if any(differences(adjusted, folder.profile())):
        with folder.liveness.held():
            folder.write_profile(adjusted)
    return adjusted
