"""`picca-tui predict`"""

import csv
from typing import Annotated

import typer

from picca_engine.contract.launching import run_job
from picca_engine.contract.run_folder import find_run
from picca_engine.errors import InputError
from picca_tui.commands.export import After
from picca_tui.commands.options import DEFAULT_LOGS, Json, Logs, RunName


def predict(
    run: RunName,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE", help="Image files, or folders of them.")],
    labels: Annotated[
        list[str] | None,
        typer.Option(
            "--labels",
            metavar="LIST",
            help='What to choose from, as in cat,dog,"a, b". Repeatable. Default: every class of the run.',
        ),
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(
            "--template",
            metavar="TEXT",
            help='The prompt, with {} for the label. Default: the run\'s own, or "a photo of a {}."',
        ),
    ] = None,
    top: Annotated[int, typer.Option("--top", metavar="N", min=1, help="Labels shown for each image.")] = 3,
    after: After = None,
    device: Annotated[
        str, typer.Option("--device", metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")
    ] = "auto",
    as_json: Json = False,
    logs: Logs = DEFAULT_LOGS,
) -> None:
    """Show each image's likeliest labels under the base model and under the trained one."""
    arguments = {
        "run": str(find_run(run, logs).path),
        "images": images,
        "labels": parse_labels(labels) if labels else None,
        "template": template,
        "top": top,
        "after": after,
        "device": device,
        "as_json": as_json,
    }
    raise typer.Exit(run_job("predict", **arguments))


def parse_labels(lists: list[str]) -> list[str]:
    """Separated by commas or by lines, as `--labels "$(cat labels.txt)"` gives them."""
    lines = [line.strip() for text in lists for line in text.removeprefix("\ufeff").splitlines()]
    try:
        rows = [next(csv.reader([line], skipinitialspace=True, strict=True)) for line in lines]
    except csv.Error as error:
        raise InputError(f'--labels: {error}; quote a label that holds a comma, as in cat,"a, b"') from None
    return [cell.strip() for row in rows for cell in row if cell.strip()]
