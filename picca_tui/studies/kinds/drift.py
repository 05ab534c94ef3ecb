"""`study drift`: whether the geometry's drift tells how much accuracy was lost."""

from itertools import product

from picca_engine.contract.metrics import Score, difference, mean_of_all
from picca_engine.contract.summary import Summary
from picca_engine.settings.methods import CertificateSettings, method_label
from picca_tui.reports.document import Figure, Plot, Section, Trace
from picca_tui.reports.of_runs import DRIFT_COLUMNS
from picca_tui.reports.tables import Cell, Column, Table
from picca_tui.standings import known
from picca_tui.studies.kinds import ablation
from picca_tui.studies.statistics import FEWEST_CLUSTERS, correlation
from picca_tui.studies.study import Study, StudyOptions, Variant, combinations

RATE_FACTORS = (0.25, 0.5, 2)
DRIFTS = (Column("Mean angle (°)", 1, key="angle"), *DRIFT_COLUMNS)
LOSSES = (Column("Held-out points lost", 1, key="holdout_lost"), Column("Forgetting", 1))


def variants(request: StudyOptions) -> list[Variant]:
    """Returns models that drift little and much: the ablation's, and plain LoRA at other rates."""
    if request.varied:
        return combinations(request.varied)
    profile = request.profile
    variants = [Variant(method_label(profile.method.name, None)), Variant("plain LoRA", ["method.name=lora"])]
    if isinstance(profile.method, CertificateSettings):
        variants = ablation.variants(request)
    # Indices count the profile's tasks, the skipped ones too.
    by_name = bool(profile.benchmark.left_out.tasks)
    rates = {"train": profile.train.learning_rate} | {
        f"benchmark.tasks.{task.name if by_name else index}": task.learning_rate
        for index, task in enumerate(profile.benchmark.tasks)
        if task.learning_rate
    }
    for factor in RATE_FACTORS:
        scaled = [f"{table}.learning_rate={factor * rate}" for table, rate in rates.items()]
        variants.append(Variant(f"plain LoRA, rate x {factor}", ["method.name=lora", *scaled]))
    return variants


def _figures(summary: Summary) -> dict[str, Score]:
    drift = summary["drift"]
    return drift | {
        "angle": mean_of_all([drift["image_angle"], drift["text_angle"]]),
        "holdout_lost": difference(0, summary["metrics"]["holdout_change"]),
        "forgetting": summary["metrics"]["forgetting"],
    }


def analyse(study: Study) -> Section:
    runs = {
        group.label: {
            member.seed: _figures(member.summary) for member in group.finished if member.summary["drift"]
        }
        for group in study.groups
    }
    rows: list[list[Cell]] = []
    plots = []
    for loss, drift in product(LOSSES, DRIFTS):
        points = {
            label: known((x, run[loss.key]) for run in seeds.values() if (x := run[drift.key]) is not None)
            for label, seeds in runs.items()
        }
        if not (count := sum(map(len, points.values()))):
            continue
        pearson, spearman = (correlation(list(points.values()), ranks=ranks) for ranks in (False, True))
        rows.append([loss.title, drift.title, count, pearson, spearman])
        if drift.key in ("angle", "spectral"):
            traces = [Trace(label, points[label], line=False, markers=True) for label in points]
            title = f"Pearson {pearson.value:z.2f}" if pearson else "No correlation to measure"
            plots.append(Plot(title, drift.title, loss.title, traces))
    columns = [Column("Accuracy lost", key="lost"), Column("Drift"), Column("n", 0)]
    columns += [Column("Pearson", 2), Column("Spearman", 2)]
    note = (
        "Over n runs, after their last task. The 95% intervals are a percentile bootstrap over variants, "
        f"each with all its seeds, and need {FEWEST_CLUSTERS} variants."
    )
    table = Table("Correlation of drift with accuracy lost", columns, rows, note, "correlations")
    rows = [
        [label, str(seed), *(run[column.key] for column in DRIFTS + LOSSES)]
        for label, seeds in runs.items()
        for seed, run in seeds.items()
    ]
    columns = [Column("Variant"), Column("Seed"), *DRIFTS, *LOSSES]
    by_run = Table("Each run's drift and loss", columns, rows, name="drift-points", folded=True)
    caption = "One point for each run. The mean angle is that of both towers."
    figures = [Figure("drift-and-loss", caption, plots)] if plots else []
    return Section("Drift against accuracy lost", [table, *figures, by_run])
