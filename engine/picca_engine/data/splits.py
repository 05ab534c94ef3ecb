"""Seeded choices of images: splits, folds and shots.

Each rests on a hash of the seed and the image's key, so none depends on the order of the
examples, on where the dataset lies or on the other tasks.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from picca_engine.data.dataset import UNSPLIT, Dataset, Example, Splits
from picca_engine.errors import InputError
from picca_engine.settings.benchmark import BenchmarkSettings

VAL_SHARE = 0.2
Pair = tuple[list[Example], list[Example]]


def draw(salt: str, key: str) -> float:
    """Returns a key's seeded number, uniform in [0, 1)."""
    hashed = hashlib.blake2b(f"{salt}:{key}".encode(errors="surrogatepass"), digest_size=6)
    return int.from_bytes(hashed.digest()) / 2**48


def train_and_scored(dataset: Dataset, benchmark: BenchmarkSettings, *, held_out: bool) -> Pair:
    splits = {name: examples for name, examples in dataset.splits.items() if examples}
    if held_out and len(splits) == 1:
        return [], next(iter(splits.values()))
    train, val = splits.get("train", []) + splits.get(UNSPLIT, []), splits.get("val", [])
    if "test" in splits:
        test = splits["test"]
    elif val:
        test, val = val, []
    else:
        train, test = _set_aside(train, dataset.test_share, f"{benchmark.seed}:test", dataset)
    if benchmark.split == "test":
        return train, test
    if not train and (benchmark.folds or not val):
        raise InputError(
            f'{dataset.location}: split = "val" takes its images from a training split; none is here'
        )
    if benchmark.folds:
        return _fold(train + val, benchmark, dataset)
    return (train, val) if val else _set_aside(train, VAL_SHARE, f"{benchmark.seed}:val", dataset)


def splits_we_divide(dataset: Dataset, benchmark: BenchmarkSettings) -> set[str]:
    """Returns the splits from which the scored images are drawn, or none if they are given."""
    given = {name for name, examples in dataset.splits.items() if examples} & {"val", "test"}
    if benchmark.folds:
        return {"train", UNSPLIT, *(given - {"test"} if "test" in given else ())}
    return set() if len(given) >= (1 if benchmark.split == "test" else 2) else {"train", UNSPLIT}


def take_shots(examples: list[Example], shots: int, seed: int) -> list[Example]:
    """Takes at most `shots` images of each class. Fewer shots give a subset of more."""
    chosen = {key for keys in _shuffled_by_class(examples, f"{seed}:shots") for key in keys[:shots]}
    return [example for example in examples if example.key in chosen]


def take_sample(examples: list[Example], limit: int) -> list[Example]:
    order = sorted(range(len(examples)), key=lambda index: draw("sample", examples[index].key))
    return [examples[index] for index in sorted(order[:limit])]


def torch_random_split(examples: Sequence[Example]) -> Splits:
    """Makes MTIL's 80/20 split, as `torch.utils.data.random_split` does from seed 42."""
    count = len(examples)
    # torch.randperm is a forward Fisher-Yates shuffle on the Mersenne Twister's raw 32-bit output.
    raw = np.random.RandomState(42).randint(0, 2**32, count, dtype=np.uint32).tolist()
    shuffled = list(examples)
    for index in range(count - 1):
        other = index + raw[index] % (count - index)
        shuffled[index], shuffled[other] = shuffled[other], shuffled[index]
    cut = int(0.8 * count)
    return {"train": shuffled[:cut], "test": shuffled[cut:]}


def _set_aside(examples: list[Example], share: float, salt: str, dataset: Dataset) -> Pair:
    """Returns (the rest, about `share` of the images). Every class keeps a training image."""
    aside: set[str] = set()
    groups = _shuffled_by_class(examples, salt)
    for keys in groups:
        if dataset.stratify and dataset.classes:
            count = max(round(share * len(keys)), 1)
        else:
            count = sum(draw(salt, key) < share for key in keys)
        aside.update(keys[: min(count, len(keys) - 1)])
    return _divide(examples, aside or {keys[0] for keys in groups if len(keys) > 1})


def _fold(examples: list[Example], benchmark: BenchmarkSettings, dataset: Dataset) -> Pair:
    salt = f"{benchmark.seed}:fold"
    folds = benchmark.folds
    keys = [key for group in _shuffled_by_class(examples, salt) for key in group]
    if dataset.classes:
        # The keys are dealt like cards, so folds differ by at most one image, in each class and in all.
        return _divide(examples, set(list(dict.fromkeys(keys))[benchmark.fold :: folds]))
    return _divide(examples, {key for key in keys if int(draw(salt, key) * folds) == benchmark.fold})


def _shuffled_by_class(examples: Iterable[Example], salt: str) -> list[list[str]]:
    keys = defaultdict(set)
    for example in examples:
        keys[example.label].add(example.key)
    return [sorted(keys[label], key=lambda key: (draw(salt, key), key)) for label in sorted(keys)]


def _divide(examples: list[Example], aside: set[str]) -> Pair:
    return [e for e in examples if e.key not in aside], [e for e in examples if e.key in aside]
