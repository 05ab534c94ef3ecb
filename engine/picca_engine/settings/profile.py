"""Every key of a profile, declared once. Defaults suit CLIP; `model_defaults` has `bridge`'s."""

import math
import os
from typing import Any, Literal, Self

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from picca_engine.errors import suggest
from picca_engine.protocols import protocols_for
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.methods import (
    BUILT_IN_METHODS,
    CustomSettings,
    MethodSettings,
    PiccaSettings,
    is_custom,
    own_head,
)
from picca_engine.settings.section import Section, absolute
from picca_engine.stored import FORMAT

WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".npz")
STEPS_PER_ROOT = 5
# Adam's first steps move every weight by the whole rate, before any loss can hold them back.
WARMUP, LEAST_WARMUP_STEPS = 0.1, 5
Fit = Literal["crop", "pad", "squash"]


class ModelSettings(Section):
    name: str = Field(
        "ViT-B-16-quickgelu",
        min_length=1,
        description="An open_clip name, `hf-hub:REPO`, `local-dir:DIR`, `transformers:REPO_OR_DIR` or "
        "`bridge`.",
    )
    pretrained: str = Field(
        "openai", description="A tag, a checkpoint file, or `none` for random weights from the run's seed."
    )
    fit: Fit | None = Field(None, description="How an image is made square. Default: the model's own way.")
    preprocess: str = Field(
        "auto",
        description="`auto` normalises images and lowers texts as the published model does. For a checkpoint "
        "file, an open_clip tag says which model that is. `library` does only what the library does unasked.",
    )
    ignore: list[str] | None = Field(
        None, description="Tensors of the checkpoint to leave unused, as patterns such as `head.*`."
    )
    strict: bool = Field(
        True,
        description="Check the checkpoint against the model. `false` leaves loading and preprocessing to its "
        "library.",
    )

    @property
    def corrects_preprocessing(self) -> bool:
        return self.strict and self.preprocess != "library"

    @field_validator("name")
    @classmethod
    def _locate_folder(cls, name: str, info: ValidationInfo) -> str:
        scheme, _, folder = name.partition(":")
        is_folder = folder.startswith((".", "~", "/")) or os.path.isdir(absolute(folder, info))  # noqa: PTH112 (never raises)
        if scheme == "local-dir" or (scheme == "transformers" and is_folder):
            return f"{scheme}:{absolute(folder, info)}"
        return name

    @field_validator("pretrained")
    @classmethod
    def _locate_file(cls, pretrained: str, info: ValidationInfo) -> str:
        is_file = "/" in pretrained or pretrained.endswith(WEIGHT_SUFFIXES)
        return absolute(pretrained, info) if is_file else pretrained


class LoraSettings(Section):
    rank: int = Field(16, ge=1, le=1024, description="Columns in each low-rank factor.")
    scale: float = Field(2.0, gt=0, description="Factor on the update (peft's alpha divided by the rank).")
    towers: Literal["both", "image", "text"] = Field(
        "both",
        description="The towers that are trained; the other stays as it is. It may change under `--from`.",
    )
    targets: Literal["attention", "all"] = Field(
        "all", description="A block's q, k, v and o, or those and its MLP."
    )
    blocks: int = Field(1, ge=0, description="Adapt only this many last blocks of a tower; 0 adapts all.")


class HeadSettings(Section):
    name: Literal["none", "gaussian", "ridge"] = Field(
        "none", description="A closed-form classifier beside the model. On labels, `picca` takes `gaussian`."
    )
    weight: float = Field(0.5, ge=0, description="`gaussian`: its weight beside the model's logits.")
    gate: bool = Field(
        True, description="`gaussian`: favour learned labels for images that look like theirs."
    )
    refuse: float = Field(
        0.05,
        ge=0,
        lt=1,
        description='`gaussian`: the share of known images that may be called "none of these".',
    )
    features: int = Field(15_000, ge=1, description="`ridge`: width of the random features.")
    ridge: float = Field(0.1, gt=0, description="`ridge`: the regression's ridge.")
    share: float = Field(0.8, ge=0, le=1, description="`ridge`: its share of a learned class's score.")


class TrainSettings(Section):
    steps: int | None = Field(
        None, ge=1, description=f"Steps for each task. Default: {STEPS_PER_ROOT} × the root of its images."
    )
    epochs: float | None = Field(None, gt=0, description="Passes over each task; replaces `steps`.")
    batch_size: int = Field(64, ge=2, description="Images in a step, over all devices.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of everything random in training.")
    learning_rate: float = Field(
        0.001, gt=0, description="AdamW's peak rate in each task. On labels, `picca` takes 0.002."
    )
    schedule: Literal["constant", "cosine"] = Field("cosine", description="The rate's course over a task.")
    warmup: float | None = Field(
        None,
        ge=0,
        le=1,
        description=f"Share of a task's steps spent warming up. Default: {WARMUP}, and {LEAST_WARMUP_STEPS} "
        "steps at least.",
    )
    weight_decay: float = Field(0.0, ge=0, description="AdamW's decay.")
    label_smoothing: float = Field(0.0, ge=0, lt=1, description="Smoothing of the task loss's targets.")
    clip_norm: float = Field(1.0, ge=0, description="Largest gradient norm; 0 clips nothing.")
    augment: bool = Field(False, description="Random resized crops; stops image caching.")
    crop_area: float = Field(
        0.9, gt=0, le=1, description="With `augment`, the least share of an image in a crop."
    )
    flip: bool = Field(False, description="With `augment`, mirror half of the images.")
    earlier_negatives: bool = Field(
        True, description="Under `incremental` and `xtail`, train against earlier class names too."
    )
    balance: bool = Field(
        True,
        description="Draw classes evenly where one has over twice another's images; not in benchmarks.",
    )
    max_prompts: int = Field(
        512,
        ge=2,
        description="Class prompts in a step; past it, the batch's classes and a sample of the rest.",
    )
    max_skipped_steps: int = Field(10, ge=1, description="Non-finite steps in a row that end the run.")
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        description="`auto`, `cpu`, `mps`, `cuda` or `cuda:N`.",
    )
    devices: int = Field(1, ge=1, description="Processes that share each batch, one to a GPU.")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="Of the towers. `auto` is bf16 on a GPU, or fp16 on one without it."
    )
    cuda_graphs: bool = Field(True, description="On a GPU, replay the fixed parts of a step as CUDA graphs.")
    micro_batch: int = Field(
        0,
        ge=0,
        description="Accumulate gradients over chunks of this many images; 0 waits until memory runs out.",
    )
    gradient_checkpointing: bool = Field(False, description="Recompute each block in the backward pass.")
    workers: int | None = Field(
        None, ge=0, description="Image loader processes. Default: up to 16 with a GPU, else none."
    )

    def steps_for(self, images: int) -> int:
        """Returns a task's steps without epochs. A small task needs more passes than a large one."""
        return self.steps or math.ceil(STEPS_PER_ROOT * math.sqrt(images))

    def warmup_steps(self, steps: int) -> int:
        if self.warmup is None:
            return max(round(WARMUP * steps), LEAST_WARMUP_STEPS)
        return round(self.warmup * steps)


class EvaluationSettings(Section):
    tasks: Literal["all", "seen"] = Field(
        "all", description="Score every task, or only those trained so far."
    )
    every: int = Field(1, ge=1, description="Score after every nth task, and always after the last.")
    gallery: Literal["task", "pooled"] = Field(
        "task", description="Retrieval searches a task's own test set, or all tasks' together."
    )
    batch_size: int = Field(256, ge=1, description="Images in a scoring pass on a GPU.")


class MonitorSettings(Section):
    enabled: bool = Field(True, description="Estimate scores and drift during each task.")
    budget: float = Field(0.08, gt=0, le=1, description="Share of the training time that estimates may take.")
    every: int | None = Field(None, ge=1, description="Estimate every n steps, whatever it costs.")
    samples: int = Field(128, ge=2, description="Test images of each task in an estimate.")
    probe_pairs: int = Field(512, ge=4, description="Pairs on which drift is measured.")
    probe_directions: int = Field(32, ge=1, description="Canonical directions that are watched.")


class CheckpointSettings(Section):
    every_seconds: float = Field(300.0, ge=0, description="Time between checkpoints inside a task.")
    keep: int = Field(2, ge=2, description="Checkpoints kept; the older stands in for a damaged newest.")


class CacheSettings(Section):
    enabled: bool = Field(True, description="Keep decoded test images on disk, under `$PICCA_CACHE`.")
    training: bool = Field(False, description="Keep training images there too, beyond the end of their task.")
    disk_gb: float = Field(30.0, gt=0, description="Size of the disk cache; the least recently used goes.")
    memory_gb: float = Field(2.0, ge=0, description="Room for a task's decoded training images.")


class AlertSettings(Section):
    forgetting: float | None = Field(None, ge=0, description="Alert when a task has lost more points.")
    drift: float | None = Field(None, ge=0, description="Alert when a tower has turned more degrees.")
    holdout_loss: float | None = Field(
        None, ge=0, description="Alert when a held-out set has lost more points."
    )
    stalled_seconds: float | None = Field(
        None, gt=0, description="Alert when nothing has moved for this long."
    )
    stop: bool = Field(False, description="Save and stop at the first alert.")


class LoggingSettings(Section):
    tensorboard: bool = Field(False, description="Mirror the events to `tensorboard/` in the run folder.")


class Profile(Section):
    format: int = Field(FORMAT, description="The profile's format number.")
    model: ModelSettings = Field(default_factory=ModelSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    method: SerializeAsAny[MethodSettings] = Field(default_factory=PiccaSettings)
    head: HeadSettings = Field(default_factory=HeadSettings)
    benchmark: BenchmarkSettings
    train: TrainSettings = Field(default_factory=TrainSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    monitor: MonitorSettings = Field(default_factory=MonitorSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    cache: CacheSettings = Field(default_factory=CacheSettings)
    alerts: AlertSettings = Field(default_factory=AlertSettings)
    logging: LoggingSettings = Field(default_factory=LoggingSettings)

    @field_validator("method", mode="before")
    @classmethod
    def _settings_of_the_named_method(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict):
            return table
        return method_settings_class(table.get("name", "picca")).model_validate(table, context=info.context)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        protocol = self.benchmark.protocol
        if self.has_head and self.benchmark.rules.kind != "classes":
            key = (
                f"method.name is {self.method.name!r}"
                if own_head(self.method.name)
                else f"head.name is {self.head.name!r}"
            )
            way_out = " or ".join(protocols_for("classes"))
            raise ValueError(f"{key}, which needs class labels, and {protocol} has none; use {way_out}")
        if self.train.devices > self.train.batch_size:
            raise ValueError(f"train.devices is {self.train.devices}; use at most train.batch_size")
        return self

    def epochs_of(self, entry: TaskSettings) -> float | None:
        """Returns a task's length in epochs, or None if it is given in steps."""
        return entry.epochs or (None if entry.steps else self.train.epochs)

    @property
    def head_name(self) -> str | None:
        """The kind of head that the run has, if any."""
        return own_head(self.method.name) or (None if self.head.name == "none" else self.head.name)

    @property
    def has_head(self) -> bool:
        return self.head_name is not None

    @property
    def gallery(self) -> str | None:
        """The gallery that retrieval searches, or None where nothing is retrieved."""
        return self.evaluation.gallery if self.benchmark.rules.kind == "captions" else None


def method_settings_class(name: object) -> type[MethodSettings]:
    if not isinstance(name, str):
        return MethodSettings
    if is_custom(name):
        return CustomSettings
    if name not in BUILT_IN_METHODS:
        raise ValueError(f"name is {name!r}; {suggest(name, BUILT_IN_METHODS)}")
    return BUILT_IN_METHODS[name].settings


Table = dict[str, Any]

BRIDGE: Table = {
    "lora": {"rank": 8},
    "head": {"features": 4096},
    "benchmark": {"prompts": "plain"},
    "train": {"steps": 60, "batch_size": 32, "learning_rate": 0.002, "schedule": "constant", "warmup": 0.0},
    "monitor": {"samples": 40, "probe_pairs": 200},
}
BRIDGE_METHOD: Table = {"k": 32, "h": 192, "perturbations": 2}


def model_defaults(model: object, method: object) -> Table:
    """Returns the tables that lie beneath a profile which names this model and method."""
    if model == "bridge":
        known = BUILT_IN_METHODS[method].settings.model_fields if method in list(BUILT_IN_METHODS) else {}
        return {
            **BRIDGE,
            "model": {"pretrained": "own"},
            "method": {key: value for key, value in BRIDGE_METHOD.items() if key in known},
        }
    # A hub repository or a folder brings its own weights.
    return {"model": {"pretrained": "own"}} if isinstance(model, str) and ":" in model else {}
