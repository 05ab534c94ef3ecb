"""`study ablation`: the method without each of its terms."""

import json

from picca_engine.settings.methods import CertificateSettings, Switch, switches, turned_on
from picca_tui.reports.comparison import headline_metrics, metric_column
from picca_tui.reports.document import Dots, Figure, Section
from picca_tui.reports.tables import Cell, Column, Table
from picca_tui.studies.statistics import mean_interval, paired, verdict
from picca_tui.studies.study import Study, StudyOptions, Variant, certificate_of

DRAWN = ("last", "forgetting", "holdout")


def variants(request: StudyOptions) -> list[Variant]:
    settings = certificate_of(request.profile, "ablation")
    parts = switches(type(settings))
    papers = switches(CertificateSettings)

    def is_on(part: Switch) -> bool:
        acts = request.profile.benchmark.rules.joint_labels or not part.needs_joint_labels
        return acts and any(getattr(settings, key) != part.off for key in parts[part])

    def without(*off: Switch) -> list[str]:
        values = {key: type(getattr(settings, key))(part.off) for part in off for key in parts[part]}
        return [f"method.{key}={json.dumps(value)}" for key, value in values.items()]

    variants = [Variant(settings.name)]
    for part, keys in papers.items():
        if is_on(part):
            variants.append(Variant(f"no {part.part}", without(part)))
        else:
            # A part that the profile has off is tried the other way round.
            variants.append(
                Variant(f"with {part.part}", [f"method.{k}={turned_on(settings, k)}" for k in keys])
            )
    if added := [part for part in parts if part not in papers and is_on(part)]:
        variants += [Variant(f"no {part.part}", without(part)) for part in added]
        variants.append(Variant("no certificate", without(*(part for part in parts if part.is_term))))
        variants.append(Variant("certificate alone", without(*(part for part in added if not part.is_term))))
    return [*variants, Variant("plain LoRA", ["method.name=lora"])]


def analyse(study: Study) -> Section:
    whole, *others = study.groups
    metric = metric_column(study.record.metric)
    rows: list[list[Cell]] = []
    for group in others:
        changes = paired(study.by_seed(group), study.by_seed(whole))
        rows.append([group.label, len(changes), mean_interval(changes), verdict(changes, study.sign)])
    columns = [Column("Variant"), Column("n", 0), Column("Change", 1, signed=True), Column("Verdict")]
    note = (
        f"Points against {whole.label} with the same seed: the mean over n seeds, and its 95% t interval. "
        "An interval that holds 0 is within noise."
    )
    panels = []
    for key in dict.fromkeys([metric.key, *(key for key in DRAWN if key in headline_metrics(study.groups))]):
        seeds = {
            group.label: paired(study.by_seed(group, key), study.by_seed(whole, key)) for group in others
        }
        dots = [(label, mean_interval(changes), changes) for label, changes in seeds.items()]
        panels.append(Dots(metric_column(key).title, f"Points against {whole.label}", dots, line_at=0))
    caption = "Each variant's change: the mean (dot), its 95% interval (line) and each seed (tick)."
    table = Table(f"Change in {metric.title}", columns, rows, note, "ablation")
    return Section("Ablation", [table, Figure("ablation", caption, panels)])
