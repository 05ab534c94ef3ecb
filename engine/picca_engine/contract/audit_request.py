"""What `picca-tui audit` asks of the process that loads the models."""

from pydantic import BaseModel

from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings

FIGURES = (
    "image_angle",
    "text_angle",
    "spectral",
    "image_cka",
    "text_cka",
    "base_accuracy",
    "accuracy",
    "accuracy_change",
)


class Subject(BaseModel):
    """A run, or a name with its weights, or a bare file of weights."""

    label: str
    run: str | None = None
    after: str | None = None
    name: str = ""
    pretrained: str | None = None
    file: str | None = None


class Pairs(BaseModel):
    entry: TaskSettings
    benchmark: BenchmarkSettings
    """Says how the entry is split and worded, and whether it was trained on."""


class AuditRequest(BaseModel):
    base: Subject | None
    """None for the model that the tuned run began with."""
    tuned: Subject
    pairs: list[Pairs]
    limit: int | None
    directions: int
    device: str
