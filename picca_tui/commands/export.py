"""`picca-tui export`"""

from pathlib import Path
from typing import Annotated

import typer

from picca_engine.contract.launching import run_job
from picca_engine.contract.run_folder import find_run
from picca_tui.commands.options import DEFAULT_LOGS, Force, Logs, RunName

After = Annotated[
    str | None,
    typer.Option(
        "--after",
        metavar="TASK",
        help="The model as it was after this task, by name or number. Default: the last finished one.",
    ),
]


def export(
    run: RunName,
    to: Annotated[Path, typer.Option("--to", metavar="DIR", help="A new or empty folder.")],
    after: After = None,
    force: Force = False,
    logs: Logs = DEFAULT_LOGS,
) -> None:
    """Write a merged model that open_clip or transformers loads as it is.

    Beside it go a peft adapter, the certificate, the head if there is one, and a model card.
    """
    raise typer.Exit(run_job("export", run=find_run(run, logs).path, to=to, after=after, force=force))
