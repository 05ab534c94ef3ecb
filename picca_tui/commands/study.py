"""`picca-tui study`"""

import shlex
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.requirements import figure_names
from picca_engine.contract.run_folder import slug
from picca_engine.errors import ExitCode, InputError, suggest
from picca_tui.commands import options
from picca_tui.headless.lineup import Outcome, QueuedRun, line_up
from picca_tui.headless.scheduler import run_entries
from picca_tui.output import open_console, print_json, print_table, say
from picca_tui.reports.document import counted
from picca_tui.reports.tables import print_document
from picca_tui.studies.kinds import KINDS
from picca_tui.studies.planning import Arm, fingerprint, plan_arms
from picca_tui.studies.running import study_document, study_json
from picca_tui.studies.study import (
    MOST_VARIANTS,
    STUDIES,
    Study,
    StudyOptions,
    StudyRecord,
    VariantRecord,
    parse_varied,
)

KindName = StrEnum("KindName", list(KINDS))  # type: ignore[misc]
DEFAULT_ORDERS, DEFAULT_DRAWS = 5, 12


def study(
    kind: Annotated[KindName, typer.Argument(metavar="KIND", help=f"One of {', '.join(KINDS)}.")],
    profile: options.ProfileName,
    overrides: options.Overrides = None,
    seeds: options.Seeds = "0,1,2",
    vary: Annotated[
        list[str] | None,
        typer.Option("--vary", metavar="KEY=V1,V2", help="grid, capacity, drift: values to try. Repeatable."),
    ] = None,
    orders: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=2, max=MOST_VARIANTS, help=f"orders: how many. Default: {DEFAULT_ORDERS}."
        ),
    ] = None,
    draws: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help=f"prompts: templates for each strength. Default: {DEFAULT_DRAWS}."
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Judge the variants by this key of --require. Default: average."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Name the study's folder.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs, and train nothing.")] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print the results on stdout as a line of JSON.")
    ] = False,
    logs: options.Logs = options.DEFAULT_LOGS,
    devices: options.Devices = None,
    jobs: options.Jobs = 1,
) -> None:
    """Run one of the PI-CCA paper's experiments, or a grid, over seeds.

    Runs that were made before with the same settings and code are used again, so repeating the command
    goes on where it stopped. Exit codes: 0 done, 1 a run failed, 2 bad input, 130 interrupted.
    """
    _refuse_other_kinds_options(kind, {"--vary": vary, "--orders": orders, "--draws": draws})
    seed_list, gpus = options.parse_seeds(seeds) or [], options.parse_devices(devices)
    base = plan_run(profile, overrides or [], logs, name=name)
    request = StudyOptions(base.profile, parse_varied(vary or []), orders or DEFAULT_ORDERS)
    arms = plan_arms(base, overrides or [], KINDS[kind].variants(request), seed_list, logs)
    record = StudyRecord(
        kind=kind,
        profile=profile,
        seeds=seed_list,
        metric=_metric(metric, arms),
        draws=draws or DEFAULT_DRAWS,
        variants=[
            VariantRecord(label=one.label, overrides=list(one.overrides), runs=[plan.label for plan in plans])
            for one, plans in arms
        ],
    )
    # Seed by seed, so that a study that is cut short has every variant.
    plans = [plan for seed in zip(*(arm.plans for arm in arms), strict=True) for plan in seed]
    entries = line_up(plans, logs, resume=True)
    if dry_run:
        _list_runs(arms, entries, json=json)
        return
    planned = Study(logs / STUDIES / (name or _default_name(kind, base, arms)), record)
    planned.write()
    batch = _train(entries, len(arms), logs, gpus, jobs)
    raise typer.Exit(_conclude(planned, batch, gpus, json=json))


def _refuse_other_kinds_options(kind: str, given: dict[str, object]) -> None:
    for option, value in given.items():
        if value and option not in KINDS[kind].options:
            takers = [name for name, other in KINDS.items() if option in other.options]
            raise InputError(f"{option} means nothing to `study {kind}`; it is for {', '.join(takers)}")


def _metric(asked: str | None, arms: Sequence[Arm]) -> str:
    profiles = [arm.plans[0].profile for arm in arms]
    whole_matrix = all(one.evaluation.tasks == "all" and one.evaluation.every == 1 for one in profiles)
    metric = asked or ("average" if whole_matrix else "last")
    for profile in profiles:
        if metric not in (names := figure_names(profile)):
            raise InputError(f"--metric {metric}: there is no such figure; {suggest(metric, names)}")
        needs = {
            "a held-out set": metric.startswith("holdout") and not profile.benchmark.holdout,
            "two tasks": metric.startswith(("transfer", "forgetting"))
            and len(profile.benchmark.task_names()) < 2,
            "every task scored after every task": metric.startswith(("average", "transfer"))
            and not whole_matrix,
        }
        for need in filter(needs.get, needs):
            raise InputError(f"--metric {metric}: it needs {need}; change the profile, or use --metric last")
    return metric


def _default_name(kind: str, base: PlannedRun, arms: Sequence[Arm]) -> str:
    """The same with more seeds or newer code."""
    key = fingerprint(arm.plans[0].with_seed(0).profile for arm in arms)
    return f"{kind}-{slug(Path(base.source).stem)}-{key[:6]}"


def _list_runs(arms: Sequence[Arm], entries: Sequence[QueuedRun], *, json: bool) -> None:
    labels = {plan.label: arm.variant.label for arm in arms for plan in arm.plans}
    rows = [
        {
            "variant": labels[entry.plan.label],
            "seed": entry.plan.profile.train.seed,
            "plan": "done" if entry.summary else "resume" if entry.run and not entry.start_over else "start",
            "run": entry.plan.label,
        }
        for entry in entries
    ]
    if json:
        for row in rows:
            print_json(row)
        return
    cells = [list(map(str, row.values())) for row in rows]
    print_table(open_console(sys.stdout), [key.title() for key in rows[0]], cells, words=4)


def _train(entries: list[QueuedRun], variants: int, logs: Path, gpus: list[int], jobs: int) -> Outcome:
    console = open_console(sys.stderr)
    waiting = [entry for entry in entries if entry.exit_code is None]
    done = len(entries) - len(waiting)
    say(
        console,
        f"{counted(len(entries), 'run')} of {counted(variants, 'variant')}; {done} done already",
        "bold",
    )

    def count(entry: QueuedRun) -> None:
        # A terminal has a bar for this.
        if entry in waiting and not console.is_terminal:
            say(console, f"{sum(one.exit_code is not None for one in entries)}/{len(entries)} runs ended")

    if not waiting:
        return Outcome(entries)
    return run_entries(entries, logs, devices=gpus, jobs=jobs, on_end=count)


def _conclude(planned: Study, batch: Outcome, gpus: list[int], *, json: bool) -> int:
    code: int = batch.exit_code
    if (measure := KINDS[planned.record.kind].measure) and not batch.interrupted:
        measured = measure(planned, gpus[0] if gpus else None)
        code = code or (measured if measured in (ExitCode.DONE, ExitCode.INTERRUPTED) else ExitCode.FAILED)
    document = study_document(planned, in_full=False)
    if batch.finished:
        print_document(open_console(sys.stderr if json else sys.stdout), document)
    if json:
        print_json(study_json(planned, document))
    errors = open_console(sys.stderr)
    if code:
        say(errors, "\nThe study is not complete. The same command goes on with it.", "yellow")
    if batch.finished:
        say(errors, f"\nFor its figures: picca-tui report {shlex.quote(str(planned.folder))} --to DIR")
    return code
