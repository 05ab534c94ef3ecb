"""The commands that prepare a profile: `check` and `init`."""

from pathlib import Path
from typing import Annotated

import typer

from picca_engine.contract.launching import run_job
from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.commands.options import option


def check(
    profile: options.ProfileName,
    overrides: options.Overrides = None,
    download: Annotated[
        bool,
        typer.Option("--download", help="Fetch the weights, the tokenizer and missing data. Needs no GPU."),
    ] = False,
    preview: Annotated[
        Path | None,
        option("--preview", "FILE.png", "Draw images as the model will see them, with their prompts."),
    ] = None,
    parent: options.Parent = None,
    logs: options.Logs = options.DEFAULT_LOGS,
    force: options.Force = False,
    trust_code: options.TrustCode = False,
) -> None:
    """Read a profile's data and model; show each task and the machine, or what is wrong. Trains nothing."""
    arguments = {"parent": parent, "logs": logs, "force": force, "trust_code": trust_code}
    if preview is not None:
        if preview.suffix.lower() != ".png":
            raise InputError(f"--preview is {str(preview)!r}; name a file that ends in .png")
        arguments["preview"] = preview
    raise typer.Exit(
        run_job("check", profile=profile, overrides=overrides or [], download=download, **arguments)
    )


def init(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A folder with a folder or manifest for each task.")
    ],
    to: Annotated[
        str | None, option("--to", "FILE", "The profile to write or add to. Default: DIR/picca.toml.")
    ] = None,
) -> None:
    """Write a commented profile for a folder of your own tasks, or add the new ones to it."""
    raise typer.Exit(run_job("init", folder=folder, to=to))
