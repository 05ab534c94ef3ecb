"""`study prompts`: accuracy under perturbed and unseen templates, with and without the prompt term."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from picca_engine.contract.launching import run_job
from picca_engine.errors import ExitCode, InputError
from picca_engine.protocols import PROTOCOLS
from picca_engine.settings.methods import turned_on
from picca_engine.stored import read_json
from picca_tui.reports.comparison import Group, Member
from picca_tui.reports.document import Figure, Plot, Section, Trace, mean_trace
from picca_tui.reports.tables import Cell, Column, Table, spread_of
from picca_tui.studies.statistics import mean_interval, paired, verdict
from picca_tui.studies.study import Study, StudyOptions, Variant, certificate_of

STRENGTHS = [0.0, 0.2, 0.4, 0.6, 0.8, 1.0]
TEMPLATES = ("familiar", "unseen")
Curves = dict[int | None, list[float]]
"""For each seed, the accuracy at each strength."""
# (what, from a curve, whether more is better). The paper's claim ends at a strength of 0.6.
MEASURES: Sequence[tuple[str, Callable[[list[float]], float], int]] = (
    ("accuracy, mean of 0 to 0.6", lambda curve: fmean(curve[: STRENGTHS.index(0.6) + 1]), 1),
    ("decline from 0 to 0.6", lambda curve: curve[0] - curve[STRENGTHS.index(0.6)], -1),
    ("decline from 0 to 1", lambda curve: curve[0] - curve[-1], -1),
)


def variants(request: StudyOptions) -> list[Variant]:
    settings = certificate_of(request.profile, "prompts")
    protocol = request.profile.benchmark.protocol
    if PROTOCOLS[protocol].kind != "classes":
        raise InputError(
            f"study prompts: benchmark.protocol is {protocol!r}, whose captions have no templates; "
            "use a profile with mtil or xtail"
        )
    papers = [f"method.lambda3={turned_on(settings, 'lambda3')}"]
    return [
        Variant("with prompt term", [] if settings.lambda3 else papers),
        Variant("no prompt term", ["method.lambda3=0"]),
    ]


def measure(study: Study, gpu: int | None) -> int:
    files = {
        str(member.run.path): str(_file(study, member).absolute())
        for group in study.groups
        for member in group.finished
        if _scores(study, member) is None
    }
    if not files:
        return ExitCode.DONE
    return run_job("prompts", files=files, strengths=STRENGTHS, draws=study.record.draws, gpu=gpu)


def analyse(study: Study) -> Section:
    effects: list[list[Cell]] = []
    accuracies: list[list[Cell]] = []
    plots = []
    for templates in TEMPLATES:
        arms = [_curves(study, group, "trained", templates) for group in study.groups]
        base = mean_trace("base model", _points(_curves(study, study.groups[0], "untrained", templates)))
        for name, of_curve, sign in MEASURES:
            with_term, without = ({seed: of_curve(curve) for seed, curve in arm.items()} for arm in arms)
            changes = paired(with_term, without)
            spreads = [spread_of(with_term.values()), spread_of(without.values())]
            effects.append([templates, name, *spreads, mean_interval(changes), verdict(changes, sign)])
        for index, strength in enumerate(STRENGTHS):
            spreads = [spread_of(curve[index] for curve in arm.values()) for arm in arms]
            accuracies.append([templates, strength, *spreads, dict(base.points).get(strength)])
        labels = [group.label for group in study.groups]
        traces = [
            mean_trace(label, _points(arm), markers=True) for label, arm in zip(labels, arms, strict=True)
        ]
        traces.append(Trace(base.label, base.points, reference=True))
        plots.append(Plot(f"{templates.title()} templates", "Perturbation strength", "Accuracy", traces))
    unscored = [run.run.name for group in study.groups for run in group.finished if not _scores(study, run)]
    text = [f"Not scored yet: {', '.join(unscored)}. Repeat the study's command."] if unscored else []
    caption = "Mean accuracy over the tasks after the last. Bands span the lowest and the highest seed."
    return Section("Prompts", [*_tables(effects, accuracies, study), Figure("prompts", caption, plots)], text)


def _tables(effects: list[list[Cell]], accuracies: list[list[Cell]], study: Study) -> Iterator[Table]:
    arms = [Column("With", 1), Column("Without", 1)]
    columns = [Column("Templates"), Column("Measure"), *arms, Column("Difference", 1, signed=True)]
    note = "The difference is with the term minus without it, seed by seed, and its 95% t interval."
    yield Table("Effect of the prompt term", [*columns, Column("Verdict")], effects, note, "prompt-term")
    columns = [Column("Templates"), Column("Strength", 1), *arms, Column("Base model", 1, key="untrained")]
    note = (
        f"Each figure is the mean over {study.record.draws} perturbed templates, the same for every run, "
        "each used alone for all classes. Training perturbs the familiar templates and never sees the others."
    )
    yield Table("Accuracy by strength", columns, accuracies, note, "prompts")


def _points(curves: Curves) -> list[list[tuple[float, float]]]:
    return [list(zip(STRENGTHS, curve, strict=True)) for curve in curves.values()]


def _curves(study: Study, group: Group, model: str, templates: str) -> Curves:
    return {run.seed: scores[model][templates] for run in group.finished if (scores := _scores(study, run))}


def _file(study: Study, member: Member) -> Path:
    return study.folder / "prompts" / f"{member.run.name}.json"


def _scores(study: Study, member: Member) -> dict[str, Any] | None:
    """Returns a run's stored scores, or None where they have yet to be measured, or measured again."""
    with suppress(InputError):
        scores = read_json(_file(study, member))
        made_for = [STRENGTHS, study.record.draws, member.run.record().get("created")]
        if [scores.get(key) for key in ("strengths", "draws", "run_created")] == made_for:
            return scores
    return None
