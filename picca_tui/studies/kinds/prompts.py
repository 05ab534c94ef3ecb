"""`study prompts`: accuracy under perturbed and unseen templates, with and without the prompt term."""

from collections.abc import Callable, Sequence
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
    settings, protocol = certificate_of(request.profile, "prompts"), request.profile.benchmark.protocol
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
    wanted = {
        str(member.run.path): str(_file(study, member).absolute())
        for group in study.groups
        for member in group.finished
        if _scores(study, member) is None
    }
    if not wanted:
        return ExitCode.DONE
    return run_job("prompts", files=wanted, strengths=STRENGTHS, draws=study.record.draws, gpu=gpu)


def analyse(study: Study) -> Section:
    effects: list[list[Cell]] = []
    accuracies: list[list[Cell]] = []
    plots = []
    for templates in TEMPLATES:
        with_term, without = (_curves(study, group, "trained", templates) for group in study.groups)
        untrained = _curves(study, study.groups[0], "untrained", templates)
        for name, of_curve, sign in MEASURES:
            ours, theirs = (
                {seed: of_curve(one) for seed, one in own.items()} for own in (with_term, without)
            )
            changes = paired(ours, theirs)
            spreads = [spread_of(list(own.values())) for own in (ours, theirs)]
            effects.append([templates, name, *spreads, mean_interval(changes), verdict(changes, sign)])
        for place, strength in enumerate(STRENGTHS):
            spreads = [
                spread_of([one[place] for one in own.values()]) for own in (with_term, without, untrained)
            ]
            accuracies.append([templates, strength, *spreads[:2], spreads[2] and spreads[2].mean])
        traces = [
            mean_trace(group.label, _points(own), markers=True)
            for group, own in zip(study.groups, (with_term, without), strict=True)
        ]
        traces.append(Trace("untrained", mean_trace("", _points(untrained)).points, reference=True))
        plots.append(Plot(f"{templates.title()} templates", "Perturbation strength", "Accuracy", traces))
    unscored = [one.run.name for group in study.groups for one in group.finished if not _scores(study, one)]
    text = [f"Not scored yet: {', '.join(unscored)}. Repeat the study's command."] if unscored else []
    caption = "Mean accuracy over the tasks after the last. Bands span the lowest and the highest seed."
    return Section("Prompts", [*_tables(effects, accuracies, study), Figure("prompts", caption, plots)], text)


def _tables(effects: list[list[Cell]], accuracies: list[list[Cell]], study: Study) -> list[Table]:
    templates = Column("templates", "Templates")
    arms = [Column("with", "With", 1), Column("without", "Without", 1)]
    judged = [Column("difference", "Difference", 1, signed=True), Column("verdict", "Verdict")]
    paired_note = "The difference is with the term minus without it, seed by seed, and its 95% t interval."
    drawn_note = (
        f"Each figure is the mean over {study.record.draws} perturbed templates, the same for every run, "
        "each used alone for all classes. Training perturbs the familiar templates and never sees the others."
    )
    by_strength = [templates, Column("strength", "Strength", 1), *arms, Column("untrained", "Untrained", 1)]
    return [
        Table(
            "prompt-term",
            "Effect of the prompt term",
            [templates, Column("measure", "Measure"), *arms, *judged],
            effects,
            paired_note,
        ),
        Table("prompts", "Accuracy by strength", by_strength, accuracies, drawn_note),
    ]


def _points(curves: Curves) -> list[list[tuple[float, float]]]:
    return [list(zip(STRENGTHS, curve, strict=True)) for curve in curves.values()]


def _curves(study: Study, group: Group, model: str, templates: str) -> Curves:
    return {one.seed: scores[model][templates] for one in group.finished if (scores := _scores(study, one))}


def _file(study: Study, member: Member) -> Path:
    return study.folder / "prompts" / f"{member.run.name}.json"


def _scores(study: Study, member: Member) -> dict[str, Any] | None:
    """None where they have yet to be measured, or measured again."""
    with suppress(InputError):
        scores = read_json(_file(study, member))
        made_for = [STRENGTHS, study.record.draws, member.run.record().get("created")]
        if [scores.get(key) for key in ("strengths", "draws", "run_created")] == made_for:
            return scores
    return None
