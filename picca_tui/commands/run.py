"""`picca-tui run`"""

import typer

from picca_engine.contract.launching import start_engine
from picca_engine.contract.new_run import plan_run
from picca_tui.commands import options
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
        from picca_tui.commands.batch import batch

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
    from picca_tui.app import watch

    raise typer.Exit(watch(folder, logs=logs, view=ViewOptions(ascii, theme, refresh)))
