"""`study drift`: whether the geometry's drift tells how much accuracy was lost."""

from collections.abc import Callable

from picca_engine.contract.metrics import Score, difference, mean_of_all
from picca_engine.contract.summary import Summary
from picca_engine.settings.methods import CertificateSettings, method_label
from picca_tui.reports.document import Figure, Plot, Section, Trace
from picca_tui.reports.tables import Cell, Column, Table
from picca_tui.studies.kinds import ablation
from picca_tui.studies.statistics import FEWEST_CLUSTERS, correlation
from picca_tui.studies.study import Study, StudyOptions, Variant, combinations

RATE_FACTORS = (0.25, 0.5, 2)
Measure = tuple[str, Callable[[Summary], Score]]
"""A title, and the figure of a run that has drift."""
DRIFTS: dict[str, Measure] = {
    "angle": (
        "Mean angle (°)",
        lambda run: mean_of_all(run["drift"][f"{x}_angle"] for x in ("image", "text")),
    ),
    "image_angle": ("Image angle (°)", lambda run: run["drift"]["image_angle"]),
    "text_angle": ("Text angle (°)", lambda run: run["drift"]["text_angle"]),
    "spectral": ("Spectral drift", lambda run: run["drift"]["spectral"]),
}
LOSSES: dict[str, Measure] = {
    "holdout_lost": ("Held-out points lost", lambda run: difference(0, run["metrics"]["holdout_change"])),
    "forgetting": ("Forgetting", lambda run: run["metrics"]["forgetting"]),
}


def variants(request: StudyOptions) -> list[Variant]:
    """Models that drift little and much: the ablation's, and plain LoRA at other rates."""
    if request.varied:
        return combinations(request.varied)
    profile = request.profile
    found = [Variant(method_label(profile.method.name, None)), Variant("plain LoRA", ["method.name=lora"])]
    if isinstance(profile.method, CertificateSettings):
        found = ablation.variants(request)
    # Positions count the profile's tasks, the skipped ones too.
    by_name = bool(profile.benchmark.left_out.tasks)
    rates = {"train": profile.train.learning_rate} | {
        f"benchmark.tasks.{task.name if by_name else place}": task.learning_rate
        for place, task in enumerate(profile.benchmark.tasks)
        if task.learning_rate
    }
    for factor in RATE_FACTORS:
        scaled = [f"{place}.learning_rate={factor * rate}" for place, rate in rates.items()]
        found.append(Variant(f"plain LoRA, rate x {factor}", ["method.name=lora", *scaled]))
    return found


def analyse(study: Study) -> Section:
    runs = {group.label: [one for one in group.finished if one.summary["drift"]] for group in study.groups}
    rows: list[list[Cell]] = []
    plots = []
    for loss, lost in LOSSES.values():
        for key, (drift, drifted) in DRIFTS.items():
            points = {
                label: [
                    (x, y)
                    for one in members
                    if (x := drifted(one.summary)) is not None and (y := lost(one.summary)) is not None
                ]
                for label, members in runs.items()
            }
            if not (count := sum(map(len, points.values()))):
                continue
            coefficients = [correlation(list(points.values()), ranks=ranks) for ranks in (False, True)]
            rows.append([loss, drift, count, *coefficients])
            if key in ("angle", "spectral"):
                traces = [Trace(label, own, line=False, markers=True) for label, own in points.items()]
                title = (
                    f"Pearson {coefficients[0].value:z.2f}"
                    if coefficients[0]
                    else "No correlation to measure"
                )
                plots.append(Plot(title, drift, loss, traces))
    columns = [
        *(Column("lost", "Accuracy lost"), Column("drift", "Drift"), Column("n", "n", 0)),
        *(Column("pearson", "Pearson", 2), Column("spearman", "Spearman", 2)),
    ]
    note = (
        "Over n runs, after their last task. The 95% intervals are a percentile bootstrap over variants, "
        f"each with all its seeds, and need {FEWEST_CLUSTERS} variants."
    )
    measures = DRIFTS | LOSSES
    each = Table(
        "drift-points",
        "Each run's drift and loss",
        [
            *(Column("variant", "Variant"), Column("seed", "Seed")),
            *(Column(key, title, 3 if key == "spectral" else 1) for key, (title, _) in measures.items()),
        ],
        [
            [label, str(one.seed), *(figure(one.summary) for _, figure in measures.values())]
            for label, members in runs.items()
            for one in members
        ],
        folded=True,
    )
    caption = "One point for each run. The mean angle is that of both towers."
    figures = [Figure("drift-and-loss", caption, plots)] if plots else []
    table = Table("correlations", "Correlation of drift with accuracy lost", columns, rows, note)
    return Section("Drift against accuracy lost", [table, *figures, each])
