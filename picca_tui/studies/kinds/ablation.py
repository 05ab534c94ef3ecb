"""`study ablation`: the method without each of its terms."""

import json
import re
from typing import NamedTuple

from picca_engine.settings.methods import CertificateSettings
from picca_tui.reporting.document import Cell, Column, Dots, Figure, Section, Table
from picca_tui.reporting.estimates import mean_interval
from picca_tui.reporting.of_runs import headline_metrics, metric_column
from picca_tui.studies.design import Request, Variant, certificate_of
from picca_tui.studies.statistics import paired, verdict
from picca_tui.studies.stored import Study


class Term(NamedTuple):
    name: str
    keys: tuple[str, ...]
    off: float = 0


PAPERS_TERMS = (
    Term("spectral term", ("lambda1",)),
    Term("subspace term", ("lambda2",)),
    Term("prompt term", ("lambda3",)),
    Term("certificate refresh", ("alpha",)),
    Term("smoothing", ("beta",), off=1),
)
CERTIFICATE = Term("certificate", ("lambda1", "lambda2", "lambda3"))
# How a setting's description says that it is a switch.
SWITCH = re.compile(r"0 turns|With 0")
XTAIL_ONLY = ("boundary",)
DRAWN = ("last", "forgetting", "holdout")


def own_terms(settings: CertificateSettings) -> list[Term]:
    """Each setting beyond the paper's that can be turned off. Keys that begin alike make one term."""
    keys: dict[str, list[str]] = {}
    for key, field in type(settings).model_fields.items():
        is_switch = field.annotation is bool or SWITCH.search(field.description or "")
        if is_switch and key not in CertificateSettings.model_fields:
            keys.setdefault(key.partition("_")[0], []).append(key)
    return [Term(name if own[1:] else own[0].replace("_", " "), tuple(own)) for name, own in keys.items()]


def variants(request: Request) -> list[Variant]:
    settings = certificate_of(request.profile, "ablation")

    def is_on(term: Term) -> bool:
        if term.name in XTAIL_ONLY and request.profile.benchmark.protocol != "xtail":
            return False
        return any(getattr(settings, key) != term.off for key in term.keys)

    def without(*terms: Term) -> list[str]:
        values = {key: type(getattr(settings, key))(term.off) for term in terms for key in term.keys}
        return [f"method.{key}={json.dumps(value)}" for key, value in values.items()]

    found = [Variant(settings.name)]
    for term in PAPERS_TERMS:
        # A part that the profile has off is tried the other way round.
        papers = [f"method.{key}={CertificateSettings.model_fields[key].default}" for key in term.keys]
        found.append(
            Variant(f"no {term.name}", without(term)) if is_on(term) else Variant(f"with {term.name}", papers)
        )
    if own := list(filter(is_on, own_terms(settings))):
        found += [Variant(f"no {term.name}", without(term)) for term in (*own, CERTIFICATE)]
        found.append(Variant("certificate alone", without(*own)))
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
