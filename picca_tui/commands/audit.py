"""`picca-tui audit`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from picca_engine.contract.audit_request import AuditRequest
from picca_engine.contract.launching import Job
from picca_engine.contract.requirements import Verdict, misses, parse_requirements
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import ExitCode
from picca_tui.auditing.outcome import Audit, audit_document, figure_names, figures_of, means
from picca_tui.auditing.request import model_name, pairs_named, subjects
from picca_tui.commands import options
from picca_tui.headless.verdict import keep_verdicts
from picca_tui.output import open_console, print_json, say
from picca_tui.reporting.folder import check_room, write_report
from picca_tui.reporting.tables import print_document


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
