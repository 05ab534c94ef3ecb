"""The `[benchmark]` table: which tasks, where they lie and how they are split."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from picca_engine import limits
from picca_engine.protocols import DEFAULT_PROTOCOL, PROTOCOLS, Protocol, ProtocolName
from picca_engine.settings.section import LocalPath, Section


def _has_slot(template: str) -> str:
    if "{}" not in template:
        raise ValueError('put {} where the class name goes, as in "a photo of a {}."')
    return template


def _within_limits(text: str) -> str:
    if fault := limits.text_fault(text):
        raise ValueError(f"it {fault}")
    return text


Words = Annotated[str, AfterValidator(_within_limits)]
Template = Annotated[Words, AfterValidator(_has_slot)]
Layout = Literal["class folders", "split folders", "table"]


class Columns(Section):
    """The columns of a manifest or a Hugging Face dataset, where they have unusual names."""

    image: str | None = Field(None, description="The column of images, or of their paths.")
    label: str | None = Field(None, description="The column of class names.")
    caption: str | None = Field(None, description="The column of captions.")
    negative: str | None = Field(None, description="The column of false captions.")
    split: str | None = Field(None, description="The column that says train, val or test; empty for none.")


class TaskSettings(Section):
    name: str = Field(
        min_length=1, max_length=limits.NAME_LENGTH, description="A catalogue name or your own."
    )
    path: str | None = Field(
        None, description="A folder or file, from the profile's folder or else from the root."
    )
    images: str | None = Field(
        None,
        description="The images' folder, where `path` only names them; from `path`'s folder or the root.",
    )
    columns: Columns | None = Field(None, description="Which column holds what.")
    layout: Layout | None = Field(
        None, description="How the folder is read, where it fits two layouts or much of it is left out."
    )
    parts: int = Field(1, ge=1, le=limits.TASKS, description="Cut the dataset by class into this many tasks.")
    classes: list[Words] | None = Field(None, min_length=1, description="Keep these classes, in this order.")
    class_names: list[Words] | dict[str, Words] | None = Field(
        None, description="Names for the prompts: a list in label order, or a table of old = new."
    )
    templates: list[Template] | None = Field(
        None, min_length=1, description="Training uses the first; scoring averages them all."
    )
    steps: int | None = Field(None, ge=1, description="Overrides `train.steps`.")
    epochs: float | None = Field(None, gt=0, description="Overrides the length, as passes over the data.")
    learning_rate: float | None = Field(None, gt=0, description="Overrides `train.learning_rate`.")
    augment: bool | None = Field(None, description="Overrides `train.augment`.")

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("it has both steps and epochs; keep one")
        return self

    def part_names(self) -> list[str]:
        """Returns the names under which this entry's tasks are reported."""
        if self.parts == 1:
            return [self.name]
        return [f"{self.name} {part}/{self.parts}" for part in range(1, self.parts + 1)]


class Skipped(Section):
    """What `missing = "skip"` found missing. A run fills this in when it starts, and keeps to it."""

    tasks: list[TaskSettings] = Field(default_factory=list, description="The tasks that were left out.")
    holdout: list[TaskSettings] = Field(
        default_factory=list, description="The held-out sets that were left out."
    )


class BenchmarkSettings(Section):
    protocol: ProtocolName = Field(DEFAULT_PROTOCOL, description="How tasks are trained and scored.")
    root: LocalPath | None = Field(None, description="Folder of the datasets. Default: `$PICCA_DATA`.")
    missing: Literal["refuse", "skip"] = Field(
        "refuse",
        description="`skip` leaves out the sets that are not on disk, and keeps their class names.",
    )
    shots: int = Field(0, ge=0, description="Training images for each class; 0 takes them all.")
    split: Literal["test", "val"] = Field("test", description="The split that is scored.")
    split_source: Literal["auto", "coop", "torchvision"] = Field(
        "auto", description="Whose splits a catalogue set takes, where both are on disk. `auto` is CoOp's."
    )
    folds: int = Field(
        0, ge=0, description='With `split = "val"`: cross-validate over the training and validation images.'
    )
    fold: int = Field(0, ge=0, description="The fold that is scored, counted from 0.")
    seed: int = Field(42, ge=0, description="Seed of the shots and of splits that we have to make.")
    prompts: Literal["official", "plain"] = Field(
        "official", description='The benchmark\'s own names and templates, or "a photo of a {}." throughout.'
    )
    tasks: list[TaskSettings] = Field(
        min_length=1, max_length=limits.TASKS, description="The tasks, in training order."
    )
    holdout: list[TaskSettings] = Field(
        default_factory=list, max_length=limits.TASKS, description="Sets that are scored, never trained on."
    )
    skipped: Skipped | None = Field(None, description="Written by a run: the sets that it left out.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = self.task_names() + self.holdout_names()
        if len(names) > limits.TASKS:
            raise ValueError(f"it has {len(names):,} tasks; the limit is {limits.TASKS:,}")
        repeated = [name for name, count in Counter(names).items() if count > 1]
        if repeated:
            raise ValueError(f"{repeated[0]!r} is named twice; give each task and held-out set its own name")
        if self.folds and (self.split != "val" or self.folds < 2):
            raise ValueError(f'folds is {self.folds}; use 2 or more, together with split = "val"')
        if self.fold >= max(self.folds, 1):
            raise ValueError(f"fold is {self.fold}; use less than folds, which is {self.folds}")
        return self

    @property
    def rules(self) -> Protocol:
        return PROTOCOLS[self.protocol]

    @property
    def entries(self) -> list[TaskSettings]:
        return [*self.tasks, *self.holdout]

    @property
    def root_folder(self) -> Path | None:
        return Path(self.root) if self.root else None

    @property
    def left_out(self) -> Skipped:
        return self.skipped or Skipped()

    @property
    def wanted_source(self) -> str:
        """Whose splits the benchmark needs. X-TAIL is defined on CoOp's, and MTIL's `auto` takes either."""
        is_coop = self.rules.published_splits == "coop" and self.split_source == "auto"
        return "coop" if is_coop else self.split_source

    def skipping(self, names: Collection[str]) -> Self:
        """Returns the benchmark with exactly these sets left out."""
        tasks, holdout = [*self.tasks, *self.left_out.tasks], [*self.holdout, *self.left_out.holdout]
        skipped = Skipped(
            tasks=[entry for entry in tasks if entry.name in names],
            holdout=[entry for entry in holdout if entry.name in names],
        )
        return self.model_copy(
            update={
                "tasks": [entry for entry in tasks if entry.name not in names],
                "holdout": [entry for entry in holdout if entry.name not in names],
                "skipped": skipped,
            }
        )

    def task_names(self) -> list[str]:
        return [name for task in self.tasks for name in task.part_names()]

    def entry_of(self, task: str) -> TaskSettings:
        """Returns a task's entry, or one that overrides nothing if it is not listed."""
        return next((entry for entry in self.tasks if task in entry.part_names()), TaskSettings(name=task))

    def holdout_names(self) -> list[str]:
        return [name for task in self.holdout for name in task.part_names()]
