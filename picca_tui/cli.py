"""The `picca-tui` command: one entry for each file in `commands/`."""

import sys

import typer

from picca_engine.contract.errors import PiccaError

app = typer.Typer(pretty_exceptions_enable=False)


def main() -> None:
    try:
        app()
    except PiccaError as error:
        sys.exit(error.report())
