"""What an evaluation stores of each class and task. It holds counts alone, and nothing of a single image.

    breakdowns/after-002.json    the whole test sets, after two tasks; after-000 is the base model
    breakdowns/live-002.json     the newest live sample of the second task, which the next one replaces

The files lie beside the events, so that no event, snapshot or viewer grows with the classes.
"""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from picca_engine.contract.run_folder import RunFolder
from picca_engine.stored import FORMAT, DamageError, is_sound, seal, unreadable, unsound, write_atomically

MOST_MISTAKES = 3


class Mistake(NamedTuple):
    task: str
    """The task whose class was answered: the scored set if it has the class, else the latest that has."""
    name: str
    images: int


class ClassFigures(NamedTuple):
    name: str
    images: int
    hits: int
    mistakes: list[Mistake]
    """The commonest wrong answers, most often first."""
    broken: int | None = None
    """Images that the reference model got right and this one gets wrong. None if they were not paired."""
    fixed: int | None = None

    @property
    def hits_before(self) -> int | None:
        """The hits of the reference model: the parent's last under --from, and else the base model."""
        return None if self.broken is None or self.fixed is None else self.hits + self.broken - self.fixed


class EstimatedClass(NamedTuple):
    """A class's served score as estimated with none of its images, and its interval."""

    name: str
    images: int
    """The test images that it had."""
    score: float | None
    """None for a class that had too few images for a sum."""
    low: float
    high: float
    mistaken_for: list[tuple[str, str]]
    """(task, class), the likeliest first."""


class SetFigures(BaseModel, defer_build=True):
    """Counts of the served model's answers on one labelled set. An image is a hit, confused or taken."""

    images: int
    hits: int
    hits_within: int
    """The hits if only the set's own classes had competed."""
    answered_by: dict[str, int]
    """Images whose answer was another task's class, by that task, most first. Confused ones count too."""
    classes: list[ClassFigures]
    """The classes that have scored images."""
    within_by_class: list[int] = []
    merged_by_class: list[int] = []
    """Each class's hits among the set's own classes, and the merged model's. Dropping one needs them."""

    @property
    def confused(self) -> int:
        """The images that are wrong even among the set's own classes."""
        return self.images - self.hits_within

    @property
    def taken(self) -> int:
        """The images that are right among the set's own classes, and lost to another task's."""
        return self.hits_within - self.hits

    def unpaired(self) -> "SetFigures":
        classes = [counts._replace(broken=None, fixed=None) for counts in self.classes]
        return self.model_copy(update={"classes": classes})


class Breakdown(BaseModel, defer_build=True):
    format: int = FORMAT
    step: int
    row: int
    """The task that it was taken after or, if live, during; -1 for the base model."""
    sets: dict[str, SetFigures]
    """Tasks and held-out sets, by name."""
    estimated: dict[str, list[EstimatedClass]] = {}
    """For the tasks in the event's `estimated`."""
    before: "Breakdown | None" = None
    """That of the event's `before`."""


def breakdown_file(run: RunFolder, row: int, *, live: bool = False) -> Path:
    return run.path / "breakdowns" / f"{'live' if live else 'after'}-{row + 1:03d}.json"


def write_breakdown(run: RunFolder, breakdown: Breakdown, *, live: bool = False) -> None:
    file = breakdown_file(run, breakdown.row, live=live)
    file.parent.mkdir(exist_ok=True)
    write_atomically(file, seal(breakdown.model_dump_json().encode(), run.id), durable=not live)


def read_breakdown(run: RunFolder, row: int, *, live: bool = False) -> Breakdown | None:
    """Returns a row's breakdown, or None if the run has none. Raises InputError if it is damaged."""
    file = breakdown_file(run, row, live=live)
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(file, error) from None
    if not is_sound(content, run.id):
        raise unsound(file)
    try:
        breakdown = Breakdown.model_validate_json(content)
    except ValidationError:
        raise DamageError.of(file, "it is damaged") from None
    if breakdown.row != row:
        raise DamageError.of(file, "it is that of another task")
    return breakdown
