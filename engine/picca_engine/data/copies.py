"""Copies between the sets of a run and its ancestors, so that no image is both trained on and scored.

What came first stays, so scores compare from month to month. A published split gives up nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from picca_engine.data.tasks import Split, Task
from picca_engine.errors import some_of
from picca_engine.stored import FORMAT, verify_task_file

HASHES_FILE = "hashes.safetensors"
# At eight bytes, a million images against a million match by chance once in twenty million runs.
HASH_DIGITS = 16


def hashes_of(split: Split) -> np.ndarray:
    return _parsed(image.identity[:HASH_DIGITS] for image in split.images)


def _parsed(hashes: Iterable[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(hashes)), dtype="<i8")


def _spelt(hashes: Iterable[int]) -> list[str]:
    return sorted(value.to_bytes(HASH_DIGITS // 2, "little", signed=True).hex() for value in hashes)


class Hashes(NamedTuple):
    """The hashes of a set's images, which outlive the images."""

    trained: np.ndarray
    scored: np.ndarray

    @classmethod
    def of(cls, task: Task, earlier: "Hashes | None" = None) -> "Hashes":
        parts = [cls(hashes_of(task.train), hashes_of(task.test)), *([earlier] if earlier else [])]
        # They are sorted, so that they say nothing of an image's class.
        return cls(*(np.unique(np.concatenate(side)) for side in zip(*parts, strict=True)))


def dump_hashes(hashes: Mapping[str, Hashes]) -> bytes:
    arrays = {
        f"{side}.{name}": getattr(both, side) for name, both in hashes.items() for side in Hashes._fields
    }
    return safetensors.numpy.save(arrays, {"format": str(FORMAT)})


def read_hashes(folder: Path, names: Collection[str]) -> dict[str, Hashes]:
    verify_task_file(file := folder / HASHES_FILE)
    arrays = safetensors.numpy.load_file(file)
    return {name: Hashes(*(arrays[f"{side}.{name}"] for side in Hashes._fields)) for name in names}


@dataclass(frozen=True)
class Copies:
    """What a set shares with others. Its run records this, and so reads the set alike ever after."""

    untrained: list[str] = field(default_factory=list)
    """The hashes of the images that are left out of training."""
    unscored: list[str] = field(default_factory=list)
    caveat: str | None = None
    """The caveat of a published split that keeps images which were trained on."""

    def left_out_of(self, task: Task) -> Task:
        train, test = _without(task.train, self.untrained), _without(task.test, self.unscored)
        return replace(task, train=train, test=test)


def _without(split: Split, hashes: Sequence[str]) -> Split:
    if not hashes:
        return split
    return split.take(np.flatnonzero(~np.isin(hashes_of(split), _parsed(hashes))).tolist())


class Separation:
    """Decides, for sets that are given oldest first, which of their images to leave out."""

    def __init__(
        self, sets: Sequence[Task], stored: Mapping[str, Hashes], published: Collection[str]
    ) -> None:
        """Takes the `stored` hashes of the ancestors' sets, and the names of the `published` sets."""
        self.published = published
        self._hashes = {task.name: Hashes.of(task, stored.get(task.name)) for task in sets}
        # Only the shared hashes go through Python, and usually there are none.
        trained, scored = map(np.concatenate, zip(*self._hashes.values(), strict=True))
        self._shared = np.intersect1d(trained, scored)
        self._trained_by: dict[int, list[str]] = defaultdict(list)
        self._scored_by: dict[int, list[str]] = defaultdict(list)
        for name, hashes in self._hashes.items():
            if name in stored or name in published:
                self._claim(self._trained_by, name, hashes.trained)
            if name in published:
                self._claim(self._scored_by, name, hashes.scored)

    def of(self, task: Task) -> tuple[Copies, list[str]]:
        """Returns what to leave out of a set, and notes that say why."""
        if not len(self._shared):
            return Copies(), []
        if task.name in self.published:
            return self._of_published(task)
        leaked = self._claimed(self._trained_by, hashes_of(task.test))
        self._claim(self._scored_by, task.name, self._hashes[task.name].scored, but=leaked)
        taken = self._claimed(self._scored_by, hashes_of(task.train))
        self._claim(self._trained_by, task.name, hashes_of(task.train), but=taken)
        notes = [
            f"{_finding(split, what, owners, use)}, so they are left out of {end}"
            for split, what, owners, use, end in (
                (task.test, "scored", leaked, "trained on", "scoring"),
                (task.train, "training", taken, "scored", "training"),
            )
            if owners
        ]
        return Copies(_spelt(taken), _spelt(leaked)), notes

    def _of_published(self, task: Task) -> tuple[Copies, list[str]]:
        claimed = self._claimed(self._trained_by, hashes_of(task.test))
        if foreign := _owned_by_others(claimed, self.published):
            return Copies(caveat=_finding(task.test, "scored", foreign, "trained on")), []
        if official := _owned_by_others(claimed, [task.name]):
            return Copies(), [f"{_finding(task.test, 'scored', official, 'trained on')}, as published"]
        return Copies(), []

    def _claim(
        self, owners: dict[int, list[str]], name: str, hashes: np.ndarray, but: Iterable[int] = ()
    ) -> None:
        for value in set(self._in_shared(hashes)).difference(but):
            owners[value].append(name)

    def _claimed(self, owners: Mapping[int, list[str]], hashes: np.ndarray) -> dict[int, list[str]]:
        return {value: owners[value] for value in self._in_shared(hashes) if value in owners}

    def _in_shared(self, hashes: np.ndarray) -> list[int]:
        return list(np.intersect1d(hashes, self._shared).tolist())


def _owned_by_others(owners: Mapping[int, list[str]], names: Collection[str]) -> dict[int, list[str]]:
    others = {value: [name for name in owning if name not in names] for value, owning in owners.items()}
    return {value: owning for value, owning in others.items() if owning}


def _finding(split: Split, what: str, owners: Mapping[int, list[str]], use: str) -> str:
    rows = [row for row, value in enumerate(hashes_of(split).tolist()) if value in owners]
    names = sorted({name for owning in owners.values() for name in owning})
    return (
        f"{len(rows):,} of its {len(split):,} {what} images, such as {split.images[rows[0]].name}, "
        f"are {use} in {some_of(names, 3)}"
    )
