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
    return [Variant(cell.label, [*cell.overrides, VALIDATION]) for cell in combinations(request.varied)]


def analyse(study: Study) -> Section:
    metric = metric_column(study.record.metric)
    scored = [
        (variant, seeds, spread)
        for variant, seeds in zip(study.record.variants, map(study.by_seed, study.groups), strict=True)
        if (spread := spread_of(list(seeds.values())))
    ]
    # A variant that fails on some seeds must not win on the others.
    scored.sort(key=lambda entry: (-len(entry[1]), -study.sign * entry[2].mean))
    rows: list[list[Cell]] = []
    for rank, (variant, seeds, spread) in enumerate(scored, 1):
        changes = paired(seeds, scored[0][1]) if rank > 1 else []
        against_first = [mean_interval(changes), verdict(changes, study.sign)]
        rows.append([variant.label, rank, len(seeds), spread, *against_first])
    columns = [Column("Variant"), Column("Rank", 0), Column("n", 0), metric]
    columns += [Column("Against the first", 1, signed=True, key="change"), Column("Verdict")]
    note = (
        "Differences are taken seed by seed, with their 95% t interval. A variant with fewer finished seeds "
        "ranks lower. The first was chosen on these images, so its score here is too good."
    )
    title = f"{metric.title} on the validation splits"
    table = Table(f"Ranking by {title}", columns, rows, note, "ranking")
    if not scored:
        return Section("Grid", [table])
    dots = [(variant.label, Interval(spread.mean), list(seeds.values())) for variant, seeds, spread in scored]
    caption = f"The first {len(dots[:MOST_DRAWN])} variants: the mean (dot) and each seed (tick)."
    figure = Figure("ranking", caption, [Dots(title, "Percent", dots[:MOST_DRAWN])])
    command = _command(study, scored[0][0].overrides)
    return Section("Grid", [table, figure], [f"To score the first on the test splits: {command}"])


def _command(study: Study, best: list[str]) -> str:
    overrides = [*(override for override in best if override != VALIDATION), "benchmark.split=test"]
    if next(member for group in study.groups for member in group.finished).settings["benchmark.folds"]:
        overrides += ["benchmark.folds=0", "benchmark.fold=0"]
    words = ["picca-tui", "batch", study.record.profile, "--seeds", ",".join(map(str, study.record.seeds))]
    return shlex.join([*words, *(word for override in overrides for word in ("--set", override))])
