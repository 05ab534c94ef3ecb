"""`study ablation`: the method without each of its terms."""

import json

from picca_engine.settings.methods import CertificateSettings, Switch, switches, turned_on
from picca_tui.reports.comparison import metric_column
from picca_tui.reports.document import Dots, Figure, Section
from picca_tui.reports.of_runs import headline_metrics
from picca_tui.reports.tables import Cell, Column, Table
from picca_tui.studies.statistics import mean_interval, paired, verdict
from picca_tui.studies.study import Study, StudyOptions, Variant, certificate_of

DRAWN = ("last", "forgetting", "holdout")


def variants(request: StudyOptions) -> list[Variant]:
    settings = certificate_of(request.profile, "ablation")
    parts, papers = switches(type(settings)), switches(CertificateSettings)

    def is_on(part: Switch) -> bool:
        acts = request.profile.benchmark.rules.joint_labels or not part.needs_joint_labels
        return acts and any(getattr(settings, key) != part.off for key in parts[part])

    def without(*off: Switch) -> list[str]:
        values = {key: type(getattr(settings, key))(part.off) for part in off for key in parts[part]}
        return [f"method.{key}={json.dumps(value)}" for key, value in values.items()]

    found = [Variant(settings.name)]
    for part, keys in papers.items():
        # A part that the profile has off is tried the other way round.
        published = [f"method.{key}={turned_on(settings, key)}" for key in keys]
        found.append(
            Variant(f"no {part.part}", without(part))
            if is_on(part)
            else Variant(f"with {part.part}", published)
        )
    if own := [part for part in parts if part not in papers and is_on(part)]:
        found += [Variant(f"no {part.part}", without(part)) for part in own]
        found.append(Variant("no certificate", without(*(part for part in parts if part.is_term))))
        found.append(Variant("certificate alone", without(*(part for part in own if not part.is_term))))
    return [*found, Variant("plain LoRA", ["method.name=lora"])]


def analyse(study: Study) -> Section:
    whole, *others = study.groups
    metric = metric_column(study.record.metric)
    rows: list[list[Cell]] = []
    for group in others:
        changes = paired(study.by_seed(group), study.by_seed(whole))
        rows.append([group.label, len(changes), mean_interval(changes), verdict(changes, study.sign)])
    columns = [
        Column("variant", "Variant"),
        Column("n", "n", 0),
        Column("change", "Change", 1, signed=True),
        Column("verdict", "Verdict"),
    ]
    note = (
        f"Points against {whole.label} with the same seed: the mean over n seeds, and its 95% t interval. "
        "An interval that holds 0 is within noise."
    )
    panels = []
    for key in dict.fromkeys([metric.key, *(key for key in DRAWN if key in headline_metrics(study.groups))]):
        seeds = [paired(study.by_seed(group, key), study.by_seed(whole, key)) for group in others]
        dots = [(group.label, mean_interval(own), own) for group, own in zip(others, seeds, strict=True)]
        panels.append(Dots(metric_column(key).title, f"Points against {whole.label}", dots, line_at=0))
    caption = "Each variant's change: the mean (dot), its 95% interval (line) and each seed (tick)."
    table = Table("ablation", f"Change in {metric.title}", columns, rows, note)
    return Section("Ablation", [table, Figure("ablation", caption, panels)])
