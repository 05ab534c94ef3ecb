"""`picca-tui check`"""

from typing import Annotated

import typer

from picca_tui.commands.options import Overrides, ProfileName
from picca_tui.launch import run_job


def check(
    profile: ProfileName,
    overrides: Overrides = None,
    download: Annotated[
        bool,
        typer.Option("--download", help="Fetch the weights, the tokenizer and missing data. Needs no GPU."),
    ] = False,
) -> None:
    """Read all of a profile's data and show each task, or everything that is wrong. Trains nothing."""
    raise typer.Exit(run_job("check", profile=profile, overrides=overrides or [], download=download))
