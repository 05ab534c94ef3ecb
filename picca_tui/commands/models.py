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
from picca_tui.commands.options import option, run_argument


def export(
    run: options.RunName,
    to: Annotated[Path, option("--to", "DIR", "A new or empty folder.")],
    onnx: Annotated[
        bool, typer.Option("--onnx", help="Also write both towers and the whole classifier for onnxruntime.")
    ] = False,
    after: options.After = None,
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
        option(
            "--labels",
            "LIST",
            'What to choose from, as in cat,dog,"a, b". Repeatable. Default: every class of the run.',
        ),
    ] = None,
    template: Annotated[
        str | None,
        option(
            "--template",
            "TEXT",
            'The prompt, with {} for the label. Default: the run\'s own, or "a photo of a {}."',
        ),
    ] = None,
    top: Annotated[int, option("--top", "N", "Labels shown for each image.", min=1)] = 3,
    after: options.After = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
    logs: options.Logs = options.DEFAULT_LOGS,
) -> None:
    """Show each image's likeliest labels under the base model and under the trained one."""
    model = {"run": find_run(run, logs).path, "after": after, "device": device}
    choices = {"labels": parse_labels(labels) if labels else None, "template": template, "top": top}
    raise typer.Exit(run_job("predict", images=images, as_json=as_json, **model, **choices))


def parse_labels(lists: list[str]) -> list[str]:
    """Splits labels at commas and at line ends, as `--labels "$(cat labels.txt)"` gives them."""
    lines = [line.strip() for text in lists for line in text.removeprefix("\ufeff").splitlines()]
    try:
        rows = [next(csv.reader([line], skipinitialspace=True, strict=True)) for line in lines]
    except csv.Error as error:
        raise InputError(f'--labels: {error}; quote a label that holds a comma, as in cat,"a, b"') from None
    return [cell.strip() for row in rows for cell in row if cell.strip()]


def audit(
    tuned: Annotated[
        str, run_argument("MODEL", "A run, a model's folder, a checkpoint file, or NAME@WEIGHTS.")
    ],
    base: Annotated[
        str | None,
        option(
            "--base", "MODEL", "Its origin, as in ViT-B-16-quickgelu@openai. Default: a run's base model."
        ),
    ] = None,
    pairs: Annotated[
        list[str] | None,
        option(
            "--pairs",
            "SET",
            "A path, a catalogue name, one of the run's sets, or a profile. Repeatable. "
            "Default: the run's held-out sets.",
        ),
    ] = None,
    root: Annotated[
        Path | None, option("--root", "DIR", "Where catalogue sets lie. Default: the run's, or $PICCA_DATA.")
    ] = None,
    after: options.After = None,
    require: Annotated[
        list[str] | None,
        option("--require", "CONDITION", 'Exit 3 unless it holds, as in "accuracy_change>=-2". Repeatable.'),
    ] = None,
    limit: Annotated[
        int | None, option("--limit", "N", "A fixed sample of this many images a set.", min=4)
    ] = None,
    directions: Annotated[
        int, option("--directions", "K", "Most canonical directions compared.", min=1)
    ] = 32,
    to: Annotated[
        Path | None, option("--to", "DIR", "Write a report there too.", callback=options.expand_home)
    ] = None,
    json: options.Json = False,
    device: options.Device = "auto",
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
        result = job.result()
    verdicts = [Verdict(**verdict) for verdict in result["verdicts"]]
    if result["run"]:
        keep_verdicts(RunFolder(Path(result["run"])), verdicts, f" in {result['scope']}")
    show_audit(result["audit"], verdicts, json=json, to=to)
    if misses(verdicts):
        raise typer.Exit(ExitCode.REQUIREMENT_MISSED)
