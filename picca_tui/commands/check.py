"""`picca-tui check`"""

from pathlib import Path
from typing import Annotated

import typer

from picca_engine.contract.launching import run_job
from picca_engine.errors import InputError
from picca_tui.commands import options


def check(
    profile: options.ProfileName,
    overrides: options.Overrides = None,
    download: Annotated[
        bool,
        typer.Option("--download", help="Fetch the weights, the tokenizer and missing data. Needs no GPU."),
    ] = False,
    preview: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Draw images as the model will see them, with their prompts."),
    ] = None,
    parent: options.Parent = None,
    logs: options.Logs = options.DEFAULT_LOGS,
    force: options.Force = False,
    trust_code: options.TrustCode = False,
) -> None:
    """Read a profile's data and model; show each task and the machine, or what is wrong. Trains nothing."""
    asked = {"parent": parent, "logs": logs, "force": force, "trust_code": trust_code}
    if preview is not None:
        if preview.suffix.lower() != ".png":
            raise InputError(f"--preview is {str(preview)!r}; name a file that ends in .png")
        asked["preview"] = preview
    raise typer.Exit(run_job("check", profile=profile, overrides=overrides or [], download=download, **asked))
