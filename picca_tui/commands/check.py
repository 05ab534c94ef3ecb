"""`picca-tui check`"""

from typing import Annotated

import typer

from picca_engine.contract.launching import run_job
from picca_tui.commands import options


def check(
    profile: options.ProfileName,
    overrides: options.Overrides = None,
    download: Annotated[
        bool,
        typer.Option("--download", help="Fetch the weights, the tokenizer and missing data. Needs no GPU."),
    ] = False,
    parent: options.Parent = None,
    logs: options.Logs = options.DEFAULT_LOGS,
    force: options.Force = False,
    trust_code: options.TrustCode = False,
) -> None:
    """Read all of a profile's data and show each task and the machine, or what is wrong. Trains nothing."""
    asked = {"parent": parent, "logs": logs, "force": force, "trust_code": trust_code}
    raise typer.Exit(run_job("check", profile=profile, overrides=overrides or [], download=download, **asked))
