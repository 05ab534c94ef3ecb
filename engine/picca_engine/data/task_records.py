"""tasks.json: what a run knows of its tasks, so that it notices changed data and outlives deleted data."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from picca_engine import migration
from picca_engine.contract.class_edits import ClassEdits, new_name
from picca_engine.data.copies import Copies
from picca_engine.data.pixels import PixelRule
from picca_engine.data.task_pixels import rule_of
from picca_engine.data.tasks import Split, Task, class_words
from picca_engine.protocols import Kind
from picca_engine.stored import TASKS_FILE, DamageError, read_json, run_id_of, write_json


@dataclass(frozen=True)
class TaskRecord:
    name: str
    kind: Kind
    classes: list[str]
    templates: list[str]
    train_sha256: str | None
    test_sha256: str | None
    steps: int = 0
    inherited: bool = False
    root: str | None = None
    """The data root that it was read under, where a later run with another root may still find it."""
    pixel_rule: PixelRule = field(default_factory=PixelRule)
    reading: dict[str, Any] = field(default_factory=dict)
    """What reading its data found and decided, as a `Reading`."""
    protocol: str | None = None
    """The protocol that an inherited set was first read under, which gave it its names and templates."""
    published: bool = False
    hashed: bool = False
    """Whether the run holds the hashes of its training images."""
    copies: Copies = field(default_factory=Copies)
    words: list[str] = field(default_factory=list)
    label_of: dict[str, int | None] = field(default_factory=dict)
    """Once classes are edited, the label of each name in its data or of old, and None for a dropped one."""

    @classmethod
    def of(
        cls, task: Task, steps: int = 0, *, inherited: bool = False, root: str | None = None
    ) -> "TaskRecord":
        about = (task.name, task.kind, list(task.classes), list(task.templates))
        hashes = (_hash_split(task.train), _hash_split(task.test))
        return cls(
            *about,
            *hashes,
            steps,
            inherited,
            root,
            rule_of(task),
            published=task.published,
            words=list(task.words),
        )

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "TaskRecord":
        entry = migration.task_record(entry)
        values = {key: entry[key] for key in {key_field.name for key_field in fields(cls)} & set(entry)}
        stored = entry["pixel_rule"]
        span = tuple(stored["range"]) if isinstance(stored["range"], list) else stored["range"]
        values["pixel_rule"] = PixelRule(span, stored["ground"])
        values["copies"] = Copies(**entry.get("copies", {}))
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"pixel_rule": self.pixel_rule._asdict()}

    def with_splits_of(self, task: Task) -> "TaskRecord":
        return replace(self, train_sha256=_hash_split(task.train), test_sha256=_hash_split(task.test))

    def without_images(self) -> Task:
        """Returns the set without images. Its class names still compete, and keep their head columns."""
        return Task(self.name, self.kind, Split(), Split(), self.classes, self.templates, words=self.words)

    @property
    def is_emptied(self) -> bool:
        return self.kind == "classes" and not self.classes

    def edited(self, edits: ClassEdits) -> "TaskRecord":
        """Returns the record after these edits. Merged classes keep a label each, under one name."""
        names = {label: new for label, name in enumerate(self.classes) if (new := new_name(edits, name))}
        if list(names.values()) == self.classes:
            return self
        moved: dict[int | None, int] = {label: index for index, label in enumerate(names)}
        label_of = {name: label for label, name in reversed(list(enumerate(self.classes)))} | self.label_of
        record = replace(
            self,
            classes=list(names.values()),
            words=[class_words(self)[label] for label in names],
            label_of={name: moved.get(label) for name, label in label_of.items()},
        )
        # The images may be gone, so the hashes of those that remain are unknown until they are read.
        is_whole = len(names) == len(self.classes)
        return record if is_whole else replace(record, train_sha256=None, test_sha256=None)

    def applied_to(self, task: Task) -> Task:
        """Returns the set as it was just read, but with the edits. One with other classes stays as it is."""
        if not (self.label_of and self.label_of.keys() >= set(task.classes)):
            return task
        labels = {
            old: new for old, name in enumerate(task.classes) if (new := self.label_of[name]) is not None
        }

        def relabelled(split: Split) -> Split:
            kept = split.take([row for row, label in enumerate(split.labels) if label in labels])
            return replace(kept, labels=[labels[label] for label in kept.labels])

        train, test = relabelled(task.train), relabelled(task.test)
        return replace(task, train=train, test=test, classes=self.classes, words=self.words)

    def same_classes(self, other: "TaskRecord") -> bool:
        return (self.kind, self.classes, self.templates) == (other.kind, other.classes, other.templates)

    def changes(self, now: "TaskRecord") -> list[str]:
        """Names what has changed since this record. Splits that are not read any more cannot have."""
        differs = {
            "class names or templates": not self.same_classes(now),
            "training images or labels": _differ(self.train_sha256, now.train_sha256),
            "scored images or labels": _differ(self.test_sha256, now.test_sha256),
        }
        return [what for what, changed in differs.items() if changed]


def read_task_records(run_dir: Path) -> dict[str, TaskRecord]:
    try:
        entries = read_json(run_dir / TASKS_FILE, run_id=run_id_of(run_dir))["tasks"]
        return {entry["name"]: TaskRecord.from_json(entry) for entry in entries}
    except (KeyError, TypeError):
        raise DamageError.of(run_dir / TASKS_FILE, "it is damaged") from None


def write_task_records(run_dir: Path, entries: list[TaskRecord]) -> None:
    write_json(
        run_dir / TASKS_FILE, {"tasks": [entry.to_json() for entry in entries]}, run_id=run_id_of(run_dir)
    )


def _differ(then: str | None, now: str | None) -> bool:
    return None not in (then, now) and then != now


def _hash_split(split: Split) -> str | None:
    if not split:
        return None
    digest = hashlib.sha256(json.dumps([list(map(int, split.labels)), list(split.captions)]).encode())
    for image in split.images:
        digest.update(image.identity.encode())
    return digest.hexdigest()
