"""A run's final accuracy under perturbed templates, familiar and unseen."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from picca_engine.compute.seeds import generator
from picca_engine.contract.errors import Progress
from picca_engine.data.perturb import FAMILIAR_TEMPLATES, UNSEEN_TEMPLATES, perturb_words
from picca_engine.evaluation.scorer import Scorer
from picca_engine.evaluation.test_set import Embedded, TestSet
from picca_engine.feeding.texts import TextBank

TEMPLATES = {"familiar": FAMILIAR_TEMPLATES, "unseen": UNSEEN_TEMPLATES}
Curves = dict[str, list[float]]
"""For each kind of template, the accuracy at each strength."""


def drawn_templates(kind: str, strength: float, draws: int) -> list[str]:
    """The same for every run, and perturbed from the same templates at every strength."""
    templates = TEMPLATES[kind]
    order = generator(0, "scored templates").permutation(len(templates))
    return [
        perturb_words(templates[order[draw % len(order)]], strength, generator(draw, f"scored {kind}"))
        for draw in range(draws)
    ]


def prompt_curves(
    scorer: Scorer, strengths: Sequence[float], draws: int, progress: Progress, *, untouched: bool
) -> Curves:
    """The mean over the tasks, under the run's protocol and without a head."""
    model, wanted = scorer.model, range(scorer.tasks)
    embedded = scorer.embed(wanted, untouched=untouched)
    drawn = {kind: [drawn_templates(kind, strength, draws) for strength in strengths] for kind in TEMPLATES}
    distinct = list(dict.fromkeys(one for points in drawn.values() for point in points for one in point))

    def in_template(found: Embedded, template: str) -> Embedded:
        reworded = TestSet(replace(found.set.task, templates=(template,)), found.set.split)
        return Embedded(reworded, found.images, reworded.pooled(TextBank(model, reworded.texts).embed_all()))

    accuracy: dict[str, float] = {}
    with model.adapters.off() if untouched else model.adapters.merged():
        for template in distinct:
            progress("scoring perturbed prompts", len(accuracy), len(distinct))
            row = scorer.score([in_template(found, template) for found in embedded], wanted)
            accuracy[template] = fmean(score for score in row.scores if score is not None)
    return {
        kind: [fmean(map(accuracy.__getitem__, point)) for point in points] for kind, points in drawn.items()
    }
