"""`picca-tui study`"""

from enum import StrEnum
from typing import Annotated

import typer

from picca_engine.contract.new_run import plan_run
from picca_engine.errors import InputError
from picca_tui.commands import options
from picca_tui.commands.options import option
from picca_tui.output import warn
from picca_tui.studies.kinds import KINDS
from picca_tui.studies.planning import plan_arms, plan_study, without_idle_variants
from picca_tui.studies.running import list_planned, run_study
from picca_tui.studies.study import MOST_VARIANTS, StudyOptions, parse_varied

KindName = StrEnum("KindName", list(KINDS))  # type: ignore[misc]
DEFAULT_ORDERS = 5
DEFAULT_DRAWS = 12


def study(
    kind: Annotated[KindName, typer.Argument(metavar="KIND", help=f"One of {', '.join(KINDS)}.")],
    profile: options.ProfileName,
    overrides: options.Overrides = None,
    seeds: options.Seeds = "0,1,2",
    vary: Annotated[
        list[str] | None, option("--vary", "KEY=V1,V2", "grid, capacity, drift: values to try. Repeatable.")
    ] = None,
    orders: Annotated[
        int | None,
        option("--orders", "N", f"orders: how many. Default: {DEFAULT_ORDERS}.", min=2, max=MOST_VARIANTS),
    ] = None,
    draws: Annotated[
        int | None,
        option("--draws", "N", f"prompts: templates for each strength. Default: {DEFAULT_DRAWS}.", min=1),
    ] = None,
    metric: Annotated[
        str | None,
        option("--metric", "KEY", "Judge the variants by this key of --require. Default: average."),
    ] = None,
    name: Annotated[str | None, option("--name", "NAME", "Name the study's folder.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs, and train nothing.")] = False,
    json: options.Json = False,
    logs: options.Logs = options.DEFAULT_LOGS,
    devices: options.Devices = None,
    jobs: options.Jobs = 1,
) -> None:
    """Run one of the PI-CCA paper's experiments, or a grid, over seeds.

    Runs that were made before with the same settings and code are used again, so repeating the command
    goes on where it stopped. Exit codes: 0 done, 1 a run failed, 2 bad input, 130 interrupted.
    """
    _refuse_other_kinds_options(kind, {"--vary": vary, "--orders": orders, "--draws": draws})
    seed_list = options.parse_seeds(seeds) or []
    gpus = options.parse_devices(devices)
    base = plan_run(profile, overrides or [], logs, name=name)
    request = StudyOptions(base.profile, parse_varied(vary or []), orders or DEFAULT_ORDERS)
    arms = plan_arms(base, overrides or [], KINDS[kind].variants(request), seed_list, logs)
    arms, left_out = without_idle_variants(arms)
    draws = draws or DEFAULT_DRAWS
    planned = plan_study(kind, profile, arms, logs, name=name, metric=metric, draws=draws, left_out=left_out)
    for note in left_out:
        warn(note)
    if dry_run:
        list_planned(arms, logs, json=json)
    else:
        raise typer.Exit(run_study(planned, arms, logs, gpus, jobs, json=json))


def _refuse_other_kinds_options(kind: str, given: dict[str, object]) -> None:
    for flag, value in given.items():
        if value and flag not in KINDS[kind].options:
            takers = [name for name, other in KINDS.items() if flag in other.options]
            raise InputError(f"{flag} means nothing to `study {kind}`; it is for {', '.join(takers)}")
