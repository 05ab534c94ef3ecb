"""The commands that take a trained model: `export`, `predict` and `audit`."""

import csv
from pathlib import Path
from typing import Annotated

import typer

from picca_engine.contract.launching import Job, run_job
from picca_engine.contract.requirements import Verdict, misses
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.errors import ExitCode, InputError
from picca_tui.commands import options

After = Annotated[
    str | None,
    typer.Option(
        "--after",
        metavar="TASK",
        help="The model as it was after this task, by name or number. Default: the last finished one.",
    ),
]


def export(
    run: options.RunName,
    to: Annotated[Path, typer.Option("--to", metavar="DIR", help="A new or empty folder.")],
    onnx: Annotated[
        bool, typer.Option("--onnx", help="Also write both towers and the whole classifier for onnxruntime.")
    ] = False,
    after: After = None,
    force: options.Force = False,
    logs: options.Logs = options.DEFAULT_LOGS,
) -> None:
    """Write a merged model that open_clip or transformers loads as it is.

    Beside it go a peft adapter, the certificate, the head if there is one, and a model card.
    """
    folder = find_run(run, logs).path
    raise typer.Exit(run_job("export", run=folder, to=to, after=after, force=force, onnx=onnx))


def predict(
    run: options.RunName,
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
    as_json: options.Json = False,
    logs: options.Logs = options.DEFAULT_LOGS,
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


def audit(
    tuned: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A run, a model's folder, a checkpoint file, or NAME@WEIGHTS.",
            autocompletion=options.complete_run,
        ),
    ],
    base: Annotated[
        str | None,
        typer.Option(
            "--base",
            metavar="MODEL",
            help="Its origin, as in ViT-B-16-quickgelu@openai. Default: a run's untrained model.",
        ),
    ] = None,
    pairs: Annotated[
        list[str] | None,
        typer.Option(
            "--pairs",
            metavar="SET",
            help="A path, a catalogue name, one of the run's sets, or a profile. Repeatable. "
            "Default: the run's held-out sets.",
        ),
    ] = None,
    root: Annotated[
        Path | None,
        typer.Option(
            "--root", metavar="DIR", help="Where catalogue sets lie. Default: the run's, or $PICCA_DATA."
        ),
    ] = None,
    after: Annotated[
        str | None,
        typer.Option("--after", metavar="TASK", help="The run's model after this task, or this many."),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            "--require",
            metavar="CONDITION",
            help='Exit 3 unless it holds, as in "accuracy_change>=-2". Repeatable.',
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=4, help="A fixed sample of this many images a set.")
    ] = None,
    directions: Annotated[
        int, typer.Option(metavar="K", min=1, help="Most canonical directions compared.")
    ] = 32,
    to: Annotated[
        Path | None,
        typer.Option("--to", metavar="DIR", help="Write a report there too.", callback=options.expand_home),
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print the results on stdout as a line of JSON.")
    ] = False,
    device: Annotated[
        str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, mps, cuda or cuda:N.")
    ] = "auto",
    logs: options.Logs = options.DEFAULT_LOGS,
) -> None:
    """Measure how far a fine-tuned model has drifted from its base, wherever it was trained.

    Exit codes: 0 done, 1 it could not be measured, 2 bad input, 3 a --require was missed, 130 interrupted.
    """
    from picca_tui.headless.results import keep_verdicts
    from picca_tui.reports.audit import show_audit
    from picca_tui.reports.folder import check_room

    if to is not None:
        check_room(to)
    models = {"tuned": tuned, "base": base, "after": after, "logs": logs, "device": device}
    measured = {"pairs": pairs or [], "root": root, "limit": limit, "directions": directions}
    with Job("audit", {**models, **measured, "require": require or []}) as job:
        if code := job.wait():
            raise typer.Exit(code)
        found = job.result()
    verdicts = [Verdict(**one) for one in found["verdicts"]]
    if found["run"]:
        keep_verdicts(RunFolder(Path(found["run"])), verdicts, f" in {found['scope']}")
    show_audit(found["audit"], verdicts, json=json, to=to)
    if misses(verdicts):
        raise typer.Exit(ExitCode.REQUIREMENT_MISSED)
