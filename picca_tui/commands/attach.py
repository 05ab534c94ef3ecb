"""`picca-tui attach`"""

from typing import Annotated

import typer

from picca_engine.contract.run_folder import find_run
from picca_engine.errors import InputError
from picca_tui.commands.options import DEFAULT_LOGS, Logs, complete_run
from picca_tui.output import has_terminal
from picca_tui.view_options import AsciiOption, RefreshOption, Theme, ThemeOption, ViewOptions


def attach(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]",
            help="A run folder, or its name. Default: the newest.",
            autocompletion=complete_run,
        ),
    ] = None,
    logs: Logs = DEFAULT_LOGS,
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
    from picca_tui.app import watch

    # The home screen then lists the run's neighbours, wherever it lies.
    view = ViewOptions(ascii, theme, refresh)
    raise typer.Exit(watch(folder, logs=folder.path.parent, view=view, readonly=readonly))
