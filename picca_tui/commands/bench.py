"""`picca-tui bench`"""

from typing import Annotated

import typer

from picca_engine.contract.launching import run_job
from picca_tui.commands.options import Overrides


def bench(
    overrides: Overrides = None,
    rounds: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=100, help="Rounds of timing. Default: 7, and 3 on a CPU."),
    ] = None,
    classes: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, max=512, help="Class prompts. Default: 100, and 12 on a CPU."),
    ] = None,
    images: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=100_000,
            help="Images in the evaluation. Default: 8192 on CUDA, else a batch.",
        ),
    ] = None,
    counts: Annotated[bool, typer.Option(help="Also count what the X-TAIL step launches on a GPU.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one line of JSON.")] = False,
) -> None:
    """Time a training step, the geometry and an evaluation, each in turn with a plain baseline.

    The model is ViT-B/16 with random weights, at batch 64, or 8 on a CPU; --set changes either. It needs
    no data and no download, and takes some minutes on a CPU.
    """
    code = run_job(
        "bench",
        overrides=overrides or [],
        rounds=rounds,
        classes=classes,
        images=images,
        counts=counts,
        as_json=as_json,
    )
    raise typer.Exit(code)
