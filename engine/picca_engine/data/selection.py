"""Which of a dataset's images are trained on and which are scored, so that no image is both."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple, Self

from picca_engine.data.dataset import UNSPLIT, Dataset, Example
from picca_engine.data.decoding import FATAL_ENDINGS
from picca_engine.data.judging import refuse_two_labels
from picca_engine.data.splits import splits_we_divide, take_shots, train_and_scored
from picca_engine.data.task_records import TaskRecord
from picca_engine.data.verify import find_identities, find_unreadable
from picca_engine.errors import InputError, Progress
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings

UNREADABLE_SHARE = 0.05
MOST_LISTED = 20


@dataclass(frozen=True)
class Reading:
    """What a run keeps, so that it scores the same images once the training images are deleted."""

    had_splits: bool = False
    twins: dict[str, str] = field(default_factory=dict)
    """For an image that we split, the key of the copy whose side it takes."""
    unscored: list[str] = field(default_factory=list)
    """The keys of copies of training images."""

    @classmethod
    def of(cls, record: TaskRecord | None) -> Self:
        stored = record.reading if record else {}
        return cls(**{key.name: stored[key.name] for key in fields(cls) if key.name in stored})


class Selection(NamedTuple):
    train: list[Example]
    scored: list[Example]
    unreadable: dict[str, str]
    reading: Reading
    notes: list[str]


def select(
    entry: TaskSettings,
    dataset: Dataset,
    benchmark: BenchmarkSettings,
    kept: Collection[int],
    learned: Collection[int],
    reading: Reading | None,
    progress: Progress,
) -> Selection:
    """Selects the images of the `kept` labels, and verifies those that are scored or `learned`.

    A run's `reading` holds, and is not decided again.
    """
    held_out = entry in benchmark.holdout
    divided = splits_we_divide(dataset, benchmark)
    images = _Images(f"Checking {entry.name}", progress)

    def split(twins: Mapping[str, str], unscored: Collection[str]) -> tuple[list[Example], list[Example]]:
        train, scored = train_and_scored(_with_twins(dataset, twins, divided), benchmark, held_out=held_out)
        if benchmark.shots and dataset.kind == "classes":
            train = take_shots(train, benchmark.shots, benchmark.seed)
        train = [e for e in train if e.label in kept and not held_out]
        scored = [e for e in scored if e.label in kept and e.key not in unscored]
        images.verify([*scored, *(e for e in train if e.label in learned)])
        return train, scored

    if reading is not None:
        return Selection(*split(reading.twins, set(reading.unscored)), images.unreadable, reading, [])
    train, scored = split({}, ())
    notes = []
    pool = [e for name in divided for e in dataset.splits.get(name, ()) if e.label in kept and not held_out]
    if twins := _twins_among(pool, images.identify(pool)):
        train, scored = split(twins, ())
        notes.append(f"our split keeps copies on one side; there are {len(twins):,}, such as {min(twins)}")
    identities = images.identify(train if learned or not dataset.published else [])
    if dataset.kind == "classes" and not dataset.published:
        # An image that is not used goes by its name, so that shots hide no clash between rows.
        named = (
            (identities.get(name := e.image.name, name), e) for e in dataset.examples() if e.label in kept
        )
        refuse_two_labels(named, dataset.classes)
    trained_on = {identities.get(example.image.name) for example in train} - {None}
    copies = [example for example in scored if identities.get(example.image.name) in trained_on]
    notes += _judge_copies(dataset, copies, len(scored))
    unscored = set() if dataset.published else {example.key for example in copies}
    reading = Reading(UNSPLIT not in dataset.splits, twins, sorted(unscored))
    return Selection(train, [e for e in scored if e.key not in unscored], images.unreadable, reading, notes)


def refuse_unreadable(name: str, examples: list[Example], unreadable: dict[str, str]) -> None:
    """Raises for unreadable images, unless they are few enough to skip."""
    if fatal := [line for line in skipped_lines(unreadable) if line.endswith(FATAL_ENDINGS)]:
        raise InputError(f"{name}: {_first_of(fatal).lstrip()}")
    total = len({example.image.name for example in examples}) if unreadable else 0
    if len(unreadable) > UNREADABLE_SHARE * total:
        raise InputError(
            f"{name}: {len(unreadable):,} of its {total:,} images cannot be read, and at most "
            f"{UNREADABLE_SHARE:.0%} are skipped; repair or remove them:"
            f"{_first_of(skipped_lines(unreadable))}"
        )


def skipped_lines(unreadable: dict[str, str]) -> Sequence[str]:
    return [f"{name}: {reason}" for name, reason in unreadable.items()]


class _Images:
    """Verifies and identifies images, and reads none twice."""

    def __init__(self, what: str, progress: Progress) -> None:
        self.what = what
        self.progress = progress
        self.unreadable: dict[str, str] = {}
        self._identities: dict[str, str] = {}
        self._verified: set[str] = set()

    def verify(self, examples: list[Example]) -> None:
        if new := [example.image for example in examples if example.image.name not in self._verified]:
            self.unreadable |= find_unreadable(new, self.what, self.progress)
            self._verified.update(image.name for image in new)
            self._identities |= {img.name: img.identity for img in new if img.name not in self.unreadable}

    def identify(self, examples: list[Example]) -> Mapping[str, str]:
        """Returns the identities of these images and of the verified ones, by name, where readable."""
        known = self._verified | self._identities.keys() if self.unreadable else self._identities
        if new := [example.image for example in examples if example.image.name not in known]:
            self._identities |= find_identities(new, self.what, self.progress)
        return self._identities


def _twins_among(examples: Iterable[Example], identities: Mapping[str, str]) -> dict[str, str]:
    first: dict[str, str] = {}
    known = [(identities[e.image.name], e.key) for e in examples if e.image.name in identities]
    for identity, key in known:
        first[identity] = min(key, first.get(identity, key))
    return {key: first[identity] for identity, key in known if first[identity] != key}


def _with_twins(dataset: Dataset, twins: Mapping[str, str], splits: Collection[str]) -> Dataset:
    """Gives copies one key, so that seeded choices keep them together."""
    joined = {
        split: [e._replace(key=twins[e.key]) if e.key in twins else e for e in examples]
        for split, examples in dataset.splits.items()
        if twins and split in splits
    }
    return replace(dataset, splits=dataset.splits | joined)


def _judge_copies(dataset: Dataset, copies: list[Example], scored: int) -> list[str]:
    if not copies:
        return []
    first = copies[0].image.name
    finding = f"{len(copies):,} of its {scored:,} scored images, such as {first}, are trained on too"
    if dataset.published:
        return [f"{finding}, as in the published split"]
    if len(copies) == scored:
        raise InputError(f"{finding}, which leaves none to score; score other images, or remove that split")
    return [f"{finding}, so they are left out of scoring"]


def _first_of(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - MOST_LISTED:,} more"] if lines[MOST_LISTED:] else []
    return "".join(f"\n  {line}" for line in (*lines[:MOST_LISTED], *more))
