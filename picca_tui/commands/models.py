"""The commands that take a trained model: `export`, `predict` and `audit`."""

import csv
import sys
from pathlib import Path
from typing import Annotated

import typer

from picca_engine.contract.audit_request import AuditRequest
from picca_engine.contract.launching import Job, run_job
from picca_engine.contract.requirements import Verdict, misses, parse_requirements
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.errors import ExitCode, InputError
from picca_tui.commands import options
from picca_tui.commands.options import DEFAULT_LOGS, Force, Json, Logs, RunName
from picca_tui.headless.results import keep_verdicts
from picca_tui.output import open_console, print_json, say
from picca_tui.reports.audit import (
    Audit,
    audit_document,
    figure_names,
    figures_of,
    means,
    model_name,
    pairs_named,
    subjects,
)
from picca_tui.reports.folder import check_room, write_report
from picca_tui.reports.tables import print_document

After = Annotated[
    str | None,
    typer.Option(
        "--after",
        metavar="TASK",
        help="The model as it was after this task, by name or number. Default: the last finished one.",
    ),
]


def export(
    run: RunName,
    to: Annotated[Path, typer.Option("--to", metavar="DIR", help="A new or empty folder.")],
    after: After = None,
    force: Force = False,
    logs: Logs = DEFAULT_LOGS,
) -> None:
    """Write a merged model that open_clip or transformers loads as it is.

    Beside it go a peft adapter, the certificate, the head if there is one, and a model card.
    """
    raise typer.Exit(run_job("export", run=find_run(run, logs).path, to=to, after=after, force=force))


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
    to: Annotated[Path | None, typer.Option("--to", metavar="DIR", help="Write a report there too.")] = None,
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
    theirs, ours = subjects(tuned, base, after, logs)
    sets = pairs_named(pairs or [], theirs, ours, root)
    requirements = parse_requirements(require or [], figure_names(sets))
    if to is not None:
        check_room(to)
    request = AuditRequest(
        base=theirs, tuned=ours, pairs=sets, limit=limit, directions=directions, device=device
    )
    found = _measured(request)
    verdicts = [requirement.judge(figures_of(found)) for requirement in requirements]
    found["requirements"] = [one.model_dump(include={"requirement", "value", "holds"}) for one in verdicts]
    if ours.run:
        keep_verdicts(RunFolder(Path(ours.run)), [_of_the_audit(one, request) for one in verdicts])
    print_document(open_console(sys.stderr if json else sys.stdout), audit_document(found, in_full=False))
    if json:
        print_json(found)
    errors = open_console(sys.stderr)
    for verdict in verdicts:
        say(errors, verdict.message, "green" if verdict.holds else "bold red")
    if to is not None:
        say(errors, str(write_report(audit_document(found, in_full=True), to)))
    if misses(verdicts):
        raise typer.Exit(ExitCode.REQUIREMENT_MISSED)


def _measured(request: AuditRequest) -> Audit:
    with Job("audit", request.model_dump()) as job:
        if code := job.wait():
            raise typer.Exit(code)
        found = job.result()
    named = {
        "model": model_name(request.base or request.tuned),
        "base": request.base.label if request.base else "its untrained model",
        "tuned": request.tuned.label,
        "figures": means(found["sets"]),
    }
    return {"format": found["format"], **named, **found}


def _of_the_audit(verdict: Verdict, request: AuditRequest) -> Verdict:
    """Its key says what was measured, so that an audit of other sets or models lifts no miss."""
    what = f"the audit on {', '.join(sorted(pairs.entry.name for pairs in request.pairs))}"
    what += f" after {request.tuned.after}" if request.tuned.after else ""
    what += f" against {request.base.label}" if request.base else ""
    return verdict.model_copy(
        update={"key": f"{verdict.key} in {what}", "message": f"{verdict.message} in {what}"}
    )
