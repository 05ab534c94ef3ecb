"""The commands that look after runs: `attach`, `runs` and `stop`."""

from typing import Annotated

import typer

from picca_engine.contract.run_folder import find_run
from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.commands.options import run_argument
from picca_tui.output import has_terminal
from picca_tui.view_options import AsciiOption, RefreshOption, Theme, ThemeOption, ViewOptions


def attach(
    run: Annotated[
        str | None, run_argument("[RUN]", "A run folder, or its name. Default: the newest.")
    ] = None,
    logs: options.Logs = options.DEFAULT_LOGS,
    readonly: Annotated[
        bool, typer.Option("--readonly", help="Only watch: no key pauses, stops, resumes or launches.")
    ] = False,
    ascii: AsciiOption = False,
    theme: ThemeOption = Theme.DARK,
    refresh: RefreshOption = 1.0,
) -> None:
    """Open the dashboard of a run, live or ended."""
    folder = find_run(run, logs)
    if not has_terminal():
        raise InputError("attach needs a terminal (with ssh, add -t); without one, use `picca-tui runs`")
    from picca_tui.dashboard.app import watch

    # The home screen then lists the run's neighbours, wherever it lies.
    view = ViewOptions(ascii, theme, refresh)
    raise typer.Exit(watch(folder, logs=folder.path.parent, view=view, readonly=readonly))


def runs(logs: options.Logs = options.DEFAULT_LOGS, json: options.Json = False) -> None:
    """List the runs, oldest first, with their true status."""
    from picca_tui.reports.compare import print_runs

    print_runs(logs, json=json)


def stop(
    run: options.RunName,
    logs: options.Logs = options.DEFAULT_LOGS,
    force: Annotated[
        bool,
        typer.Option("--force", help="Kill an engine on this host that has not stopped after 3 seconds."),
    ] = False,
) -> None:
    """Make a run save and stop, and wait for its end. It works from any host that can write to the run."""
    from picca_tui.headless.stopping import stop_run

    stop_run(find_run(run, logs), force=force)
