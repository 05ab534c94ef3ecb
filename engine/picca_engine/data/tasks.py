"""What the readers hand to the engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from PIL import Image

from picca_engine.host.text import class_key
from picca_engine.protocols import Kind


class ImageSource(Protocol):
    """An image, wherever it is stored. It is small and picklable, as loader workers receive it."""

    @property
    def name(self) -> str:
        """The image's location, for messages."""

    @property
    def identity(self) -> str:
        """A hash that changes with the image, and not when the dataset is moved or copied."""

    @property
    def cache_key(self) -> str:
        """A key that differs between any two images on a machine, and changes when one is edited."""

    @property
    def origins(self) -> tuple[str, ...]:
        """The `file_version` of each of the user's files that hold it. What is cached goes when they do."""

    def open(self) -> Image.Image:
        """Returns the image decoded, upright and RGB. Raises OSError if it cannot be read."""


@dataclass(frozen=True)
class Split:
    """Parallel sequences, one entry for each example."""

    images: Sequence[ImageSource] = ()
    labels: Sequence[int] = ()
    """classes: an index into the task's classes."""
    captions: Sequence[tuple[str, ...]] = ()
    """captions: all of the image's captions. concepts: (true caption, false caption)."""

    def __len__(self) -> int:
        return len(self.images)

    def take(self, indices: Sequence[int]) -> Self:
        return type(self)(
            [self.images[index] for index in indices],
            [self.labels[index] for index in indices] if self.labels else (),
            [self.captions[index] for index in indices] if self.captions else (),
        )


@dataclass(frozen=True)
class Task:
    name: str
    kind: Kind
    train: Split
    test: Split
    """The split that is scored: the validation images under `benchmark.split = "val"`."""
    classes: Sequence[str] = ()
    templates: Sequence[str] = ()
    """Each has `{}` for the class name. Training uses the first."""
    location: str = ""
    layout: str = ""
    skipped: Sequence[str] = ()
    """Each unreadable image, with the reason."""
    caveats: Sequence[str] = ()
    """Why scores on it cannot be compared with published ones."""
    notes: Sequence[str] = ()
    """What reading it left out, decided or found doubtful."""
    published: bool = False
    """Whether it is a benchmark's, and so is taken as it is."""
    reading: dict[str, Any] | None = None
    """A `Reading`, for the run's record."""
    words: Sequence[str] = ()
    """What stands for each class in prompts, if any was renamed: the name that the model learned."""


@dataclass(frozen=True)
class Stream:
    tasks: list[Task]
    holdout: list[Task] = field(default_factory=list)
    rivals: list[Task] = field(default_factory=list)
    """Skipped sets, without images. Under `xtail` their class names compete, after all the tasks'."""


def fill(template: str, name: str) -> str:
    # Users' templates and names may hold other braces, on which str.format would fail.
    return template.replace("{}", name)


class HasClasses(Protocol):
    """A task, or a run's record of one."""

    @property
    def name(self) -> str: ...

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def templates(self) -> Sequence[str]: ...

    @property
    def words(self) -> Sequence[str]: ...


def class_words(task: HasClasses) -> Sequence[str]:
    return task.words or task.classes


class Label(NamedTuple):
    name: str
    task: str
    templates: Sequence[str]
    words: str = ""
    """What a renamed class was learned as."""

    @property
    def wording(self) -> str:
        """What its prompts and the head call it."""
        return self.words or self.name

    @property
    def prompts(self) -> list[str]:
        """The prompts whose mean embedding, at unit length, is the label's vector. Training uses the
        first.
        """
        return [fill(template, self.wording) for template in self.templates]


def every_class(tasks: Iterable[HasClasses]) -> list[Label]:
    return [
        Label(name, task.name, task.templates, words * (words != name))
        for task in tasks
        for name, words in zip(task.classes, class_words(task), strict=True)
    ]


def label_space(tasks: Iterable[HasClasses]) -> list[Label]:
    """Returns the labels that a model serves after these tasks: one for each wording, in order of arrival.

    The latest task that has a name gives its spelling and its templates, as it was the last to train it.
    """
    return list({class_key(label.wording): label for label in every_class(tasks)}.values())


def pair_phrases(task: Task, split: Split) -> list[str]:
    """Returns each image's class name, or else its first (true) caption."""
    if task.kind == "classes":
        return [class_words(task)[label] for label in split.labels]
    return [captions[0] for captions in split.captions]


def pair_template(task: Task) -> str | None:
    return task.templates[0] if task.kind == "classes" else None


def pair_texts(task: Task, split: Split) -> list[str]:
    return [fill(pair_template(task) or "{}", phrase) for phrase in pair_phrases(task, split)]
