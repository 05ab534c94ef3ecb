"""Anchors: a large vocabulary of prompts that needs no images."""

from pathlib import Path

from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES

from picca_engine import limits
from picca_engine.batches.texts import Phrases
from picca_engine.data.perturb import DEFAULT_TEMPLATE
from picca_engine.errors import InputError
from picca_engine.host.text import read_text
from picca_engine.methods.base import Context

FEWEST = 2


def anchor_names(path: str | None) -> list[str]:
    if path is None:
        return list(IMAGENET_CLASSNAMES)
    try:
        lines = read_text(Path(path)).splitlines()
    except OSError as error:
        raise InputError(
            f"method.anchors: {path} cannot be read: {error.strerror}; correct the path"
        ) from None
    if any("\0" in line for line in lines):
        raise InputError(f"method.anchors: {path} holds zero bytes, so it is not text; save it as UTF-8")
    for number, line in enumerate(lines, 1):
        if fault := limits.text_fault(line):
            raise InputError(f"method.anchors: {path}: line {number:,} {fault}")
    names = list(dict.fromkeys(" ".join(words) for line in lines if (words := line.split())))
    if not FEWEST <= len(names) <= limits.CLASSES_PER_TASK:
        raise InputError(
            f"method.anchors: {path} has {len(names):,} distinct names; "
            f"give {FEWEST} to {limits.CLASSES_PER_TASK:,}, one a line"
        )
    return names


def as_prompts(names: list[str], context: Context) -> Phrases:
    # A user's own names would outlive their file in the cache.
    cache = context.reader.cache if set(names) <= set(IMAGENET_CLASSNAMES) else None
    return Phrases(context.model, names, DEFAULT_TEMPLATE, cache)
