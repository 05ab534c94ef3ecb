"""`picca-tui init`"""

from typing import Annotated

import typer

from picca_engine.contract.launching import run_job


def init(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A folder with a folder or manifest for each task.")
    ],
    to: Annotated[
        str | None,
        typer.Option("--to", metavar="FILE", help="The profile to write or add to. Default: DIR/picca.toml."),
    ] = None,
) -> None:
    """Write a commented profile for a folder of your own tasks, or add the new ones to it."""
    raise typer.Exit(run_job("init", folder=folder, to=to))
