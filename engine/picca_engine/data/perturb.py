"""Prompt perturbations: another template, and words outside the class name changed at random."""

import re
from collections.abc import Sequence

import numpy as np

from picca_engine.data.tasks import fill

_GROUPS = """
photo picture image photograph shot
a one some
the this that
of showing depicting
good nice fine clear
blurry fuzzy unfocused
small little tiny
large big huge
cropped trimmed clipped
bright sunny well-lit
dark dim shadowy
close-up detailed zoomed
scene view setting
in inside within
on atop upon
near beside by
man guy gentleman
woman lady
child kid youngster
people persons folks
group bunch crowd
several many multiple
street road
building structure
house home
car automobile
field meadow
sitting seated resting
walking strolling
running sprinting racing
holding carrying
looking gazing staring
"""
SYNONYMS = {
    word: tuple(other for other in group if other != word)
    for group in map(str.split, _GROUPS.splitlines())
    for word in group
}


DEFAULT_TEMPLATE = "a photo of a {}."
FAMILIAR_TEMPLATES = (
    "a photo of the {}.",
    "a picture of a {}.",
    "an image of a {}.",
    "a close-up photo of a {}.",
    "a good photo of the {}.",
    "a blurry photo of a {}.",
    "a photo of a small {}.",
    "a photo of a large {}.",
    "a cropped photo of the {}.",
    "a bright photo of a {}.",
    "this is a {}.",
    "there is a {} in the scene.",
)
UNSEEN_TEMPLATES = (
    "someone took this snapshot of a {}.",
    "look at the {} over here.",
    "a {} as seen by a camera.",
    "what you see is probably a {}.",
    "{}, shown in a still frame.",
    "here we have an example of {}.",
)
"""Templates that are never trained on, so that robustness to new wording can be tested."""
CAPTION_TEMPLATES = ("{}", "a photo of {}", "a picture showing {}", "in this image, {}")


def perturb_name(
    name: str, strength: float, rng: np.random.Generator, templates: Sequence[str] = FAMILIAR_TEMPLATES
) -> str:
    return fill(perturb_words(templates[int(rng.integers(len(templates)))], strength, rng), name)


def perturb_templates(count: int, strength: float, rng: np.random.Generator) -> list[str]:
    chosen = rng.choice(len(FAMILIAR_TEMPLATES), count, replace=False)
    return [perturb_words(FAMILIAR_TEMPLATES[index], strength, rng) for index in chosen]


def perturb_caption(caption: str, strength: float, rng: np.random.Generator) -> str:
    """Perturbs a caption. It has no class name, so any of its words may change."""
    return fill(
        CAPTION_TEMPLATES[rng.integers(len(CAPTION_TEMPLATES))], perturb_words(caption, strength, rng)
    )


def perturb_words(text: str, strength: float, rng: np.random.Generator) -> str:
    """Replaces, drops or swaps each word but `{}`, with probability `strength`."""
    words: list[str] = []
    for word in text.split():
        if "{}" in word or rng.random() >= strength:
            words.append(word)
            continue
        bare = re.sub(r"\W+$", "", word)
        synonyms = SYNONYMS.get(bare.lower(), ())
        change = rng.choice(["drop", "swap", "synonym"] if synonyms else ["drop", "swap"])
        if change == "synonym":
            words.append(synonyms[rng.integers(len(synonyms))] + word[len(bare) :])
        elif change == "swap":
            words.insert(max(len(words) - 1, 0), word)
    return " ".join(words) or text
