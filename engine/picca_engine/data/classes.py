"""Which of a dataset's classes an entry keeps, what it calls them, and how they are cut into parts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from picca_engine import limits
from picca_engine.data.dataset import Dataset, are_numbers, in_label_order, marks_unlabelled
from picca_engine.data.files import read_lines
from picca_engine.errors import InputError, counted, some_of, suggest
from picca_engine.host.text import plain_text
from picca_engine.settings.benchmark import TaskSettings

LISTED_AT_MOST = 12
WORDNET_ID = re.compile(r"n\d{8}")


def spelling(name: str) -> str:
    """Returns a key that is equal for names which differ only in form.

    The form is case, width, separators, a final dot and a number's format.
    """
    name = plain_text(unicodedata.normalize("NFKC", name)).casefold()
    name = name.removesuffix(".").removesuffix("\u3002") or name
    if are_numbers([name]) and len(name.partition("e")[2]) < 5:
        return str(Decimal(name).normalize()) if len(name) < 20 else name
    # Between digits a separator tells 1-10 from 11-0.
    name = re.sub(r"(?<=[^\W_])[-_ \u2010-\u2015]+(?=[^\W_])", " ", name)
    return re.sub(r"(?<!\d) | (?!\d)", "", name)


def tidied(dataset: Dataset, entry: TaskSettings) -> Dataset:
    """Merges the spellings of each class, and leaves out the images that are marked unlabelled."""
    if dataset.published or len(set(dataset.classes)) < len(dataset.classes):
        return dataset
    groups: dict[str, list[str]] = {}
    written = {*(entry.classes or ()), *(entry.class_names if isinstance(entry.class_names, dict) else ())}
    dropped = [
        n for n in dataset.classes if dataset.kind == "classes" and marks_unlabelled(n) and n not in written
    ]
    for name in (name for name in dataset.classes if name not in dropped):
        groups.setdefault(spelling(name), []).append(name)
    alike = [names for names in groups.values() if len(names) > 1 and not _may_differ(names, written)]
    if not alike and not dropped:
        return dataset
    # The scored images' spelling, which stays when the training images are deleted.
    scored = dataset.splits.get("test") or dataset.splits.get("val") or dataset.examples()
    uses = Counter(dataset.classes[example.label] for example in scored)
    merged = {
        name: max(names, key=lambda spelt: (uses[spelt], spelt.isascii(), -len(spelt), spelt))
        for names in alike
        for name in names
    }
    classes = list(dict.fromkeys(merged.get(name, name) for name in dataset.classes if name not in dropped))
    classes = in_label_order(classes) if list(dataset.classes) == in_label_order(dataset.classes) else classes
    label_of = {name: label for label, name in enumerate(classes)}
    labels = [label_of.get(merged.get(name, name)) for name in dataset.classes]
    splits = {
        split: [e._replace(label=label) for e in examples if (label := labels[e.label]) is not None]
        for split, examples in dataset.splits.items()
    }
    notes = [f"{' and '.join(map(repr, names))} are read as one class" for names in alike[:LISTED_AT_MOST]]
    if alike[LISTED_AT_MOST:]:
        notes.append(f"{len(alike) - LISTED_AT_MOST:,} more classes are spelt in several ways")
    if dropped:
        count = sum(labels[example.label] is None for example in dataset.examples())
        notes.append(f"{counted(count, 'image')} left out, as {dropped[0]!r} marks them as unlabelled")
    return replace(dataset, splits=splits, classes=classes, notes=[*dataset.notes, *notes])


def _may_differ(names: list[str], written: set[str]) -> bool:
    """Tells whether like names may differ: a and A, 1.1 and 1.10, or names that the profile keeps apart."""
    if are_numbers([spelling(names[0]).lower()]):
        return len({name.partition(".")[2] for name in names}) > 1 and float(spelling(names[0])) % 1 != 0
    return len(written.intersection(names)) > 1 or (names[0].isascii() and len(spelling(names[0])) <= 2)


def prompt_names(dataset: Dataset, names: list[str], recorded: Collection[str]) -> list[str]:
    """Puts class names into words, but keeps a number or an id that a run has `recorded` as the name."""
    codes = [dataset.numbers.get(on_disk, name) for on_disk, name in zip(dataset.classes, names, strict=True)]
    return [
        code if code in recorded and words not in recorded else words
        for code, words in zip(codes, _in_words(names), strict=True)
    ]


def _in_words(names: list[str]) -> list[str]:
    """Turns WordNet ids into their first lemma, with its definition where two classes share it."""
    if not any(map(WORDNET_ID.fullmatch, names)):
        return names
    words = [
        _wordnet("lemma").get(name, name).partition(",")[0] if WORDNET_ID.fullmatch(name) else name
        for name in names
    ]
    shared = Counter(map(spelling, words))
    return [
        f"{word}, {meaning.partition(';')[0]}"
        if shared[spelling(word)] > 1 and (meaning := _wordnet("definition").get(name))
        else word
        for name, word in zip(names, words, strict=True)
    ]


@cache
def _wordnet(what: str) -> dict[str, str]:
    """Reads one of timm's tables for ImageNet-21k, without importing timm, which would import torch."""
    spec = find_spec("timm")
    file = Path((spec and spec.origin) or "timm").parent / f"data/_info/imagenet_synset_to_{what}.txt"
    return dict(line.partition("\t")[::2] for line in read_lines(file)) if file.is_file() else {}


def class_parts(entry: TaskSettings, dataset: Dataset, names: Sequence[str]) -> list[dict[int, str]]:
    """Returns {the dataset's label: the name in prompts} for each part, in the part's label order."""
    if not dataset.classes:
        for key in ("classes", "class_names", "parts"):
            if getattr(entry, key) not in (None, 1):
                raise InputError(f"{key} is set, but the dataset has no classes; remove that key")
        return [{}]
    find = partial(_labels_named, dataset, names)
    labels = find("classes", entry.classes) if entry.classes else list(range(len(names)))
    kept = {label: names[label] for label in labels}
    if isinstance(entry.class_names, dict):
        renamed = zip(find("class_names", list(entry.class_names)), entry.class_names.values(), strict=True)
        kept |= {label: name for label, name in renamed if label in kept}
    elif entry.class_names is not None:
        if len(entry.class_names) != len(kept):
            raise InputError(
                f"class_names has {len(entry.class_names):,} names for {len(kept):,} classes "
                f"({some_of([*kept.values()], LISTED_AT_MOST)}); give one for each, or a table of old = new"
            )
        kept = dict(zip(kept, entry.class_names, strict=True))
    return _cut(list(kept.items()), entry.parts)


def _cut(classes: list[tuple[int, str]], parts: int) -> list[dict[int, str]]:
    if parts > len(classes):
        raise InputError(f"parts is {parts}, but there are {len(classes)} classes; use fewer parts")
    ends = [-(-len(classes) * part // parts) for part in range(parts + 1)]
    if ends[1] > limits.CLASSES_PER_TASK:
        raise InputError(
            f"it has {ends[1]:,} classes; the limit for a task is {limits.CLASSES_PER_TASK:,}. "
            "Check that the labels are class names, or set parts"
        )
    return [dict(classes[ends[part] : ends[part + 1]]) for part in range(parts)]


def _labels_named(dataset: Dataset, names: Sequence[str], key: str, wanted: list[str]) -> list[int]:
    """Returns the labels of the classes that a profile's `key` names, as on disk or as in prompts."""
    numbers = [dataset.numbers.get(name, name) for name in dataset.classes]
    exact = {name: label for listed in (numbers, names, dataset.classes) for label, name in enumerate(listed)}
    loose = {spelling(name): label for name, label in exact.items()}
    problems = []
    for name in (name for name in wanted if spelling(name) not in loose):
        hint = suggest(name, dataset.classes)
        hint = hint if hint.endswith("?") else f"use one of {some_of(dataset.classes, LISTED_AT_MOST)}"
        problems.append(f"{key} has {name!r}, which is not a class; {hint}")
    if problems:
        raise InputError(*problems)
    return [exact.get(name, loose[spelling(name)]) for name in wanted]
