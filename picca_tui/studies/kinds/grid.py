"""`study grid`: any keys and values, ranked on validation splits."""

import shlex

from picca_engine.errors import InputError
from picca_tui.reports.comparison import metric_column
from picca_tui.reports.document import Dots, Figure, Section
from picca_tui.reports.tables import Cell, Column, Interval, Table, spread_of
from picca_tui.studies.statistics import mean_interval, paired, verdict
from picca_tui.studies.study import Study, StudyOptions, Variant, combinations

VALIDATION = "benchmark.split=val"
SCORED_IMAGES = ("benchmark.split", "benchmark.folds", "benchmark.fold", "benchmark.seed")
MOST_DRAWN = 30


def variants(request: StudyOptions) -> list[Variant]:
    if not request.varied:
        raise InputError("study grid: say what to try, as in --vary train.learning_rate=0.001,0.003")
    for key in request.varied.keys() & set(SCORED_IMAGES):
        raise InputError(
            f"--vary {key}: a grid ranks its variants on one set of validation images; leave it out"
        )
    return [Variant(one.label, [*one.overrides, VALIDATION]) for one in combinations(request.varied)]


def analyse(study: Study) -> Section:
    metric = metric_column(study.record.metric)
    scored = [
        (variant, seeds, spread)
        for variant, seeds in zip(study.record.variants, map(study.by_seed, study.groups), strict=True)
        if (spread := spread_of(list(seeds.values())))
    ]
    # A variant that fails on some seeds must not win on the others.
    scored.sort(key=lambda one: (-len(one[1]), -study.sign * one[2].mean))
    rows: list[list[Cell]] = []
    for rank, (variant, seeds, spread) in enumerate(scored, 1):
        changes = paired(seeds, scored[0][1]) if rank > 1 else []
        rows.append(
            [variant.label, rank, len(seeds), spread, mean_interval(changes), verdict(changes, study.sign)]
        )
    columns = [
        *(Column("variant", "Variant"), Column("rank", "Rank", 0), Column("n", "n", 0), metric),
        *(Column("change", "Against the first", 1, signed=True), Column("verdict", "Verdict")),
    ]
    note = (
        "Differences are taken seed by seed, with their 95% t interval. A variant with fewer finished seeds "
        "ranks lower. The first was chosen on these images, so its score here is too good."
    )
    table = Table("ranking", f"Ranking by {metric.title} on the validation splits", columns, rows, note)
    if not scored:
        return Section("Grid", [table])
    dots = [
        (one.label, Interval(spread.mean), list(seeds.values())) for one, seeds, spread in scored[:MOST_DRAWN]
    ]
    caption = f"The first {len(dots)} variants: the mean (dot) and each seed (tick)."
    figure = Figure("ranking", caption, [Dots(f"{metric.title} on the validation splits", "Percent", dots)])
    return Section(
        "Grid",
        [table, figure],
        [f"To score the first on the test splits: {_command(study, scored[0][0].overrides)}"],
    )


def _command(study: Study, best: list[str]) -> str:
    record = study.record
    on_test = ["benchmark.split=test", "benchmark.folds=0", "benchmark.fold=0"]
    settings = next(member.settings for group in study.groups for member in group.finished)
    overrides = [one for one in best if one != VALIDATION] + on_test[
        : 3 if settings["benchmark.folds"] else 1
    ]
    words = ["picca-tui", "batch", record.profile, "--seeds", ",".join(map(str, record.seeds))]
    return shlex.join([*words, *(word for override in overrides for word in ("--set", override))])
