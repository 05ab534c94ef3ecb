"""The lines of events.jsonl. `step` counts training steps over the whole run, from 1."""

import math
import time
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from picca_engine.stored import FORMAT

Number = Annotated[
    float | None, AfterValidator(lambda value: value if value is None or math.isfinite(value) else None)
]
"""A float whose NaN and infinity become None at the door, so nothing downstream has to expect them."""

Status = Literal["running", "finished", "stopped", "failed", "crashed"]


class BaseEvent(BaseModel, defer_build=True):
    """An event. Unknown fields are ignored, so that events can gain some."""

    time: float = Field(default_factory=time.time, allow_inf_nan=False)


class Start(BaseEvent):
    """An engine has taken the run, for the first time or to resume it."""

    type: Literal["start"] = "start"
    format: int = FORMAT
    protocol: str
    method: str
    model: str
    seed: int
    tasks: list[str]
    holdout: list[str] = []
    parent: str | None = None
    inherited: int = 0
    """How many of `tasks`, from the front, the parent run trained."""


class Phase(BaseEvent):
    """Progress of anything but training steps. A total of 0 means unknown."""

    type: Literal["phase"] = "phase"
    name: str
    done: int = 0
    total: int = 0


class Plan(BaseEvent):
    """What is known once the data and the model have been read."""

    type: Literal["plan"] = "plan"
    steps: list[int]
    """The steps of each task; 0 for inherited ones."""
    metric: str
    """What the matrix holds, such as "Accuracy"."""
    metrics: dict[str, str] = {}
    """What each task and held-out set is scored by."""
    device: str
    gallery: str | None = None
    split: str = "test"
    head: str | None = None
    unscored: list[str] = []
    no_accuracy: list[str] = []
    """The held-out sets with no labels or one class, which show only the share that is refused, and sets
    whose classes were all dropped."""
    caveats: list[str] = []
    """Why the scores cannot be compared with published ones."""
    notes: list[str] = []
    """What reading the data left out, decided or found doubtful."""
    skipped_images: dict[str, int] = {}
    scored_images: dict[str, int] = {}
    scored_sha256: dict[str, str] = {}
    """The hash of the images and labels that each set is scored on."""


class Step(BaseEvent):
    type: Literal["step"] = "step"
    step: int
    task: int
    task_step: int
    losses: dict[str, Number]
    figures: dict[str, Number] = {}
    """What the method logged beside its losses."""
    ms: Number = None
    data_ms: Number = None
    images: int = 0
    learning_rate: Number = None
    skipped: bool = False


class IndexRecall(BaseModel, defer_build=True):
    """Text queries on a set's images: the share of a query's n images that are among its first n results.

    Old is the parent's last model under --from, and else the base model.
    """

    old_on_old: float
    new_on_old: float
    """The new model's queries on the old model's image embeddings."""
    new_on_new: float


class EstimatedScore(BaseModel, defer_build=True):
    """A task's score as estimated with none of its images, and an interval meant to hold nine in ten."""

    score: float
    low: float
    high: float
    within: float | None = None
    """The served model's score if only the task's own classes competed."""


class Serving(BaseModel, defer_build=True):
    """The served model among all learned labels, as `predict` answers. Figures are in percent."""

    calibration_error: float | None = None
    """The expected calibration error of the best label's score, over the learned tasks' test images."""
    refused: float | None = None
    """The share of those images that it calls none of these."""
    calibration_error_of: dict[str, float] = {}
    refused_of: dict[str, float] = {}
    """For each learned task and each held-out set."""


class Estimate(BaseEvent):
    """Scores on a fixed sample of each test set, as if `task` ended now (-1 before the first)."""

    type: Literal["estimate"] = "estimate"
    step: int
    task: int
    scores: list[Number]
    holdout: dict[str, Number] = {}
    within: list[Number] = []
    """Each task's score among its own classes alone, as in an `Evaluation`."""
    without_head: list[Number] = []
    """The merged model's scores, in a run with a head."""
    holdout_without_head: dict[str, Number] = {}
    estimated: dict[str, EstimatedScore] = {}
    """For the earlier tasks whose test images are gone."""
    estimated_without_head: dict[str, EstimatedScore] = {}


class Evaluation(BaseEvent):
    """Scores on whole test sets after task `row`. Row -1 is the base model."""

    type: Literal["evaluation"] = "evaluation"
    step: int
    row: int
    scores: list[Number]
    holdout: dict[str, Number] = {}
    further: dict[str, list[Number]] = {}
    """Rows of the matrices that stand beside the main one."""
    holdout_without_head: dict[str, Number] = {}
    within: list[Number] = []
    """Each task's score among its own classes alone. Empty where no others compete."""
    estimated: dict[str, EstimatedScore] = {}
    """For the labelled tasks so far, measured or not. A task's own row holds its starting point."""
    estimated_without_head: dict[str, EstimatedScore] = {}
    serving: Serving | None = None
    index: dict[str, IndexRecall] = {}
    """Each set's index recall, in the run's last row."""
    before: "Evaluation | None" = None
    """The parent's last row, in the last row of a run that only changed classes."""


class Movement(BaseModel, defer_build=True):
    """A CCA as it is now, against what it was. Angles are in degrees, ascending."""

    spectrum: list[Number]
    start_spectrum: list[Number]
    image_angles: list[Number]
    text_angles: list[Number]


class Drift(Movement, BaseEvent):
    """The probe's CCA against the base model's."""

    type: Literal["drift"] = "drift"
    step: int
    task: int
    certificate: Movement | None = None
    """What the certificate's terms measured in the last step, against the certificate as it was issued."""


class System(BaseEvent):
    type: Literal["system"] = "system"
    step: int
    gpu_percent: Number = None
    gpu_memory_gb: Number = None
    gpu_memory_total_gb: Number = None
    gpu_watts: Number = None
    host_memory_gb: Number = None


class Saved(BaseEvent):
    type: Literal["checkpoint"] = "checkpoint"
    step: int
    carried_bytes: int = 0
    """What the method and the head carry from task to task, adapters aside."""


class Notice(BaseEvent):
    type: Literal["notice"] = "notice"
    level: Literal["info", "warning"] = "warning"
    message: str


class Alert(BaseEvent):
    type: Literal["alert"] = "alert"
    step: int
    kind: str
    subject: str = ""
    message: str


class Pause(BaseEvent):
    type: Literal["pause"] = "pause"
    paused: bool


class End(BaseEvent):
    type: Literal["end"] = "end"
    status: Literal["finished", "stopped", "failed"]
    exit_code: int
    message: str = ""


Event = (
    Start
    | Phase
    | Plan
    | Step
    | Estimate
    | Evaluation
    | Drift
    | System
    | Saved
    | Notice
    | Alert
    | Pause
    | End
)
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


def parse_event(line: bytes) -> Event | None:
    """Returns a line's event, or None if the line is damaged or its type is unknown."""
    try:
        return _EVENT.validate_json(line)
    except ValidationError:
        return None
