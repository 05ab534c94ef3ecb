"""Whether a task makes sense, whichever reader made it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from ftfy.badness import is_bad

from picca_engine import limits
from picca_engine.data.classes import WORDNET_ID, spelling
from picca_engine.data.dataset import Example, are_numbers, named_like_splits
from picca_engine.data.readers.records import NO_VALUE
from picca_engine.data.tasks import Task, fill
from picca_engine.errors import InputError, counted, some_of

Tokenize = Callable[[Sequence[str]], tuple[Any, Any]]
"""Returns a model's token ids for each text, and their lengths."""

MOST_NAMED = 10
SAMPLED_CAPTIONS = 2_000
IMBALANCE = 10
# Unlike NO_VALUE, each of these is some dataset's class.
_LIKELY_MISSING = {"NA", "None", "null", "Null", "NaT", "undefined", "-", "--", "?", "\\N"}
_CONTAINER = re.compile(r"(jpeg)?images|imgs|(part|batch|fold|shard|chunk)\d+")
_FOREIGN = re.compile("[\x80-\xff\u0152-\u02dc\u2013-\u2122]{4}|[\x80-\x9f]")


def judge(task: Task, *, meant: Collection[str], alone: bool) -> list[str]:
    """Returns notes on a task, or raises if it makes no sense.

    The profile has spelt out the `meant` class names. A task is `alone` if no other task's classes
    compete.
    """
    if task.kind != "classes":
        captions = [texts[0] for texts in task.test.captions[:SAMPLED_CAPTIONS]]
        garbled = list(filter(_is_garbled, captions))
        faults = [_garbled(garbled[0])] if 2 * len(garbled) > len(captions) else []
    else:
        faults = [*_faults_of_labels(task, alone=alone), *_faults_of_names(task, meant)]
    if faults and not task.published:
        raise InputError(*(f"{task.name}: {task.location}: {fault}" for fault in faults))
    return list(_notes(task)) if task.kind == "classes" else []


def refuse_two_labels(examples: Iterable[tuple[str, Example]], classes: Sequence[str]) -> None:
    """Raises if an image has two labels. Each example comes with a key that equal images share."""
    first: dict[str, Example] = {}
    clashes = [
        (earlier, example)
        for same, example in examples
        if (earlier := first.setdefault(same, example)).label != example.label
    ]
    if clashes:
        lines = (
            f"\n  {left.image.name} is {classes[left.label]!r}, and "
            f"{'also' if left.image.name == right.image.name else f'its copy {right.image.name} is'} "
            f"{classes[right.label]!r}"
            for left, right in clashes[:MOST_NAMED]
        )
        raise InputError(
            f"one image has two labels, in {counted(len(clashes), 'case')}; "
            f"keep one label for each, as a task has one for an image:{''.join(lines)}"
        )


def judge_texts(tasks: Iterable[Task], tokenize: Tokenize) -> list[str]:
    """Returns notes on texts that the model cannot tell apart, or raises for such classes."""
    notes, problems = [], []
    for task in tasks:
        if task.kind != "classes":
            notes += [f"{task.name}: {note}" for note in _cut_captions(task, tokenize)]
        elif twins := _same_prompts(task, tokenize):
            finding = (
                f"{task.name}: the classes {twins[0]!r} and {twins[1]!r} have the same prompt once it is "
                "tokenised and cut to the model's context, so no model can tell them apart"
            )
            if task.published:
                notes.append(finding)
            else:
                problems.append(f"{finding}; give them short, distinct class_names")
    if problems:
        raise InputError(*problems)
    return notes


def _faults_of_labels(task: Task, *, alone: bool) -> Iterator[str]:
    trained, scored = set(task.train.labels), set(task.test.labels)
    if trained and not trained & scored:
        yield (
            f"its scored classes ({_named(task, scored)}) share nothing with those it trains on "
            f"({_named(task, trained)}); name them alike, or remove the split that has no labels"
        )
    elif len(trained) == 1 and alone:
        yield (
            f"it has one class to train on, {_named(task, trained)}, so there is nothing to learn; "
            "set path to the folder that holds a folder for each class, or add a class"
        )
    first: dict[str, int] = {}
    for label, name in enumerate(task.classes):
        if (earlier := first.setdefault(spelling(name), label)) != label:
            yield (
                f"its classes {earlier} and {label}, {task.classes[earlier]!r} and {name!r}, read alike; "
                "spell the class one way if they are one, or tell them apart with class_names"
            )
            break


def _faults_of_names(task: Task, meant: Collection[str]) -> Iterator[str]:
    names = [name for name in task.classes if name not in meant]
    way_out = "If the names are meant so, list them all in classes = [...]"
    if splits := named_like_splits(names):
        yield (
            f"its classes would be {', '.join(map(repr, splits))}, which are named like splits; put a folder "
            f"for each class into each split, or list the images and labels in a table. {way_out}"
        )
    if containers := [name for name in names if _CONTAINER.fullmatch(spelling(name))]:
        yield (
            f"{containers[0]!r} would be a class, but is named like a store of images; set path to the "
            f"folder that holds a folder for each class, or list the images in a table. {way_out}"
        )
    for name in (name for name in names if name in NO_VALUE or name in _LIKELY_MISSING):
        yield (
            f"the label {name!r}{_example(task, name)} marks a missing value; give its images a class, "
            f"or remove them. {way_out}"
        )
    if name := _several_labels(names):
        yield f"{name!r}{_example(task, name)} holds several labels; give each image one. {way_out}"
    if name := next(filter(_is_garbled, names), ""):
        yield f"{_garbled(name)}. {way_out}"


def _several_labels(classes: Sequence[str]) -> str:
    """Returns a name that is made of other classes, unlike "tabby, striped" or the odd "orange juice"."""
    known = {spelling(name) for name in classes}
    orders: dict[frozenset[str], list[str]] = {}
    for name in classes:
        parts = [spelling(part) for part in re.split("[|;,+&/]", name) if part.strip()]
        reordered = orders.setdefault(frozenset(parts), parts) != parts
        if len(parts) > 1 and (re.search("[|;]", name) or reordered or known.issuperset(parts)):
            return name
    worded = [name for name in classes if " " in name and all(spelling(w) in known for w in name.split())]
    numbered = [name for name in classes if " " in name and are_numbers(name.split())]
    return next((names[0] for names in (worded, numbered) if 5 * len(names) > len(classes)), "")


def _is_garbled(text: str) -> bool:
    return not text.isascii() and bool(_FOREIGN.search(text) or is_bad(text))


def _garbled(text: str) -> str:
    return f"{text[:60]!r} is no word, so its file is in another encoding; save the file as UTF-8"


def _example(task: Task, name: str) -> str:
    label = task.classes.index(name)
    splits = [split for split in (task.train, task.test) if label in split.labels]
    return f" of {splits[0].images[splits[0].labels.index(label)].name}" if splits else ""


def _named(task: Task, labels: Iterable[int]) -> str:
    return some_of([repr(task.classes[label]) for label in sorted(labels)], 3)


def _notes(task: Task) -> Iterator[str]:
    if are_numbers(task.classes) or any(map(WORDNET_ID.fullmatch, task.classes)):
        what = "numbers" if are_numbers(task.classes) else "WordNet ids"
        yield f"its class names are {what}, which mean little in a prompt; set class_names"
    trained = Counter(task.train.labels)
    scored = set(task.test.labels)
    if trained and (unseen := set(range(len(task.classes))) - trained.keys()):
        yield f"no training image for {len(unseen):,} of its classes: {_named(task, unseen)}"
    if unscored := trained.keys() - scored:
        yield f"no scored image for {len(unscored):,} of its classes: {_named(task, unscored)}"
    if trained and max(trained.values()) >= IMBALANCE * min(trained.values()) and not task.published:
        (large, most), (small, least) = trained.most_common()[0], trained.most_common()[-1]
        yield (
            f"{task.classes[large]!r} has {most:,} training images and {task.classes[small]!r} {least:,}; "
            "read the mean score per class beside the accuracy"
        )


def _tokens(texts: Iterable[str], tokenize: Tokenize) -> list[Hashable]:
    tokens: list[Hashable] = []
    cut = (text[: limits.TOKENISED_LENGTH] for text in texts)
    while chunk := list(islice(cut, 1024)):
        ids, lengths = tokenize(chunk)
        tokens += [tuple(row[:length]) for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
    return tokens


def _same_prompts(task: Task, tokenize: Tokenize) -> tuple[str, str] | None:
    """Returns two classes that have the same tokens under the template that training uses."""
    first: dict[Hashable, int] = {}
    prompts = (fill(task.templates[0], name) for name in task.classes)
    for label, tokens in enumerate(_tokens(prompts, tokenize)):
        if (earlier := first.setdefault(tokens, label)) != label:
            return task.classes[earlier], task.classes[label]
    return None


def _cut_captions(task: Task, tokenize: Tokenize) -> Iterator[str]:
    every = list(dict.fromkeys(text for captions in task.test.captions for text in captions))
    texts = every[:: len(every) // SAMPLED_CAPTIONS + 1]
    if not texts:
        return
    # A text is cut if one more word at its end changes nothing.
    as_written, longer = _tokens(texts, tokenize), _tokens((f"{text} end" for text in texts), tokenize)
    if cut := [tokens for tokens, other in zip(as_written, longer, strict=True) if tokens == other]:
        equal = sum(count for count in Counter(cut).values() if count > 1)
        yield (
            f"{len(cut):,} of {len(texts):,} scored captions are cut to the model's context"
            + (f", and {equal:,} then equal another; put what tells them apart first" if equal else "")
        )
