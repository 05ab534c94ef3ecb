"""The `[method]` table: one class of settings for each method."""

import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from picca_engine.settings.recipes import own_defaults
from picca_engine.settings.section import LocalPath, Section, absolute


def is_custom(name: str) -> bool:
    return ".py:" in name


@dataclass(frozen=True)
class Switch:
    """Marks a setting that `study ablation` turns off. Settings of one `part` go off together."""

    part: str
    off: float = 0
    needs_joint_labels: bool = False
    is_term: bool = False
    """Whether the part is one of the losses that read the certificate."""


class MethodSettings(Section):
    """The settings of a method with nothing to set, and the base of the others."""

    name: str = Field("picca", description="A built-in method, or `file.py:Class` for your own.")


class CustomSettings(MethodSettings):
    """A custom method's settings, which the engine checks against its `Settings`, as that needs torch."""

    model_config = ConfigDict(extra="allow")

    @field_validator("name")
    @classmethod
    def _locate_file(cls, name: str, info: ValidationInfo) -> str:
        file, _, class_name = name.rpartition(":")
        return f"{absolute(file, info)}:{class_name}"


class AnchorSettings(MethodSettings):
    anchors: LocalPath | None = Field(
        None, description="A text file of anchor names, one a line. Default: ImageNet's class names."
    )
    anchors_per_step: int = Field(48, ge=2, description="Anchor prompts sampled at each step.")


def _weight_of(term: str) -> Any:
    return Field(ge=0, description=f"Weight of the {term} term; 0 turns it off.")


SpectralWeight = Annotated[float, Switch("spectral term", is_term=True), _weight_of("spectral")]
SubspaceWeight = Annotated[float, Switch("subspace term", is_term=True), _weight_of("subspace")]
PromptWeight = Annotated[float, Switch("prompt term", is_term=True), _weight_of("prompt")]
RefreshRate = Annotated[
    float,
    Switch("certificate refresh"),
    Field(ge=0, le=1, description="Certificate refresh rate; 0 keeps it fixed."),
]
Perturbations = Annotated[int, Field(ge=1, description="Prompt perturbations at each step (the paper's m).")]


class CertificateSettings(MethodSettings):
    """The settings that `picca` and `picca-paper` share."""

    reference: LocalPath | None = Field(
        None, description="Image-text pairs, in any layout we read, to measure the certificate on."
    )
    certificate: LocalPath | None = Field(None, description="A saved certificate.safetensors to use.")
    k: int = Field(64, ge=1, description="Canonical directions kept.")
    h: int = Field(256, ge=2, description="Sketch width.")
    sketch: Literal["gaussian", "hadamard"] = Field("gaussian", description="Kind of random sketch.")
    lambda1: SpectralWeight = 1.0
    lambda2: SubspaceWeight = 0.1
    lambda3: PromptWeight = 0.05
    xi: float = Field(0.2, ge=0, description="Weight of the spectrum's sum in the spectral term.")
    eta: float = Field(1.0, ge=0, description="Weight of the spread among perturbations.")
    alpha: RefreshRate = 0.001
    beta: Annotated[float, Switch("smoothing", off=1)] = Field(
        0.05, gt=0, le=1, description="Smoothing rate of statistics; 1 is no smoothing."
    )
    ridge: float = Field(0.385, gt=0, description="CCA ridge, in units of the mean text variance.")
    refresh_every: int = Field(20, ge=1, description="Steps between exact decompositions.")
    perturbations: Perturbations = 4
    perturbation_strength: float = Field(
        0.3, ge=0, le=1, description="Chance that a word outside the class name is changed."
    )


class PaperSettings(CertificateSettings):
    reading: Literal["first-task", "anchors"] = Field(
        "first-task",
        description="What the certificate is made from, unless `reference` or `certificate` is set: the "
        "first task's pairs, or anchor prompts with no images.",
    )
    anchors: LocalPath | None = Field(
        None, description="For that reading, a text file of names. Default: ImageNet's class names."
    )


class PiccaSettings(CertificateSettings, AnchorSettings):
    lambda1: SpectralWeight = 100.0
    lambda2: SubspaceWeight = 1.5
    lambda3: PromptWeight = 0.1
    prompt_target: Literal["model", "certificate"] = Field(
        "model",
        description="What the prompt term holds reworded prompts to: the model's own prompts as they are "
        "now, or the certificate's text subspace, as in the paper.",
    )
    perturbations: Perturbations = 2
    alpha: RefreshRate = 0.0
    transport_ridge: float = Field(
        1.15, gt=0, description="Ridge of the transport's fit, in units of the mean text variance."
    )
    perturbed_anchors: int = Field(12, ge=2, description="Anchors in each perturbation.")
    perturbed_names: int = Field(20, ge=0, description="Most current names in each perturbation.")
    score_image: Annotated[float, Switch("score term", is_term=True)] = Field(
        15.0, ge=0, description="Weight of the change in images' scores with the certificate's texts."
    )
    score_text: Annotated[float, Switch("score term", is_term=True)] = Field(
        10.0, ge=0, description="Weight of the change in anchors' scores with the batch's images."
    )
    guard: Annotated[float, Switch("guard")] = Field(
        400.0, ge=0, description="Weight of the guard's mean over layers; 0 turns it off."
    )
    guard_rank: int = Field(256, ge=1, description="Input directions that the guard keeps for a layer.")
    guard_images: int = Field(
        1024,
        ge=1,
        description="Training images that a task adds to the guard, with a direction for every four.",
    )
    tether_image: Annotated[float, Switch("tether")] = Field(
        0.0, ge=0, description="Weight of feature distillation on images; 1 turns it on."
    )
    tether_text: Annotated[float, Switch("tether")] = Field(
        20.0, ge=0, description="Weight of feature distillation on anchors; 0 turns it off."
    )
    tether_names: Annotated[float, Switch("tether")] = Field(
        30.0, ge=0, description="Weight of feature distillation on earlier class prompts; 0 turns it off."
    )
    names_per_step: int = Field(16, ge=1, description="Earlier class prompts sampled at each step.")
    boundary: Annotated[float, Switch("boundary", needs_joint_labels=True)] = Field(
        1.0,
        ge=0,
        description="Under `incremental` and `xtail`, weight of keeping new prompts off earlier images.",
    )
    aim: Annotated[bool, Switch("aim")] = Field(
        True, description="Start a fresh adapter on the inputs that its task uses and the guard does not."
    )
    brake: float = Field(
        1.0,
        ge=0,
        description="Rise of the protecting losses past which the rate falls in step; 0 turns it off.",
    )
    kept_adapters: Annotated[int, Switch("kept adapters")] = Field(
        12,
        ge=0,
        le=1000,
        description="Finished tasks' adapters kept exactly; more are compressed to that rank. With 0, one "
        "adapter goes on through all tasks.",
    )

    @property
    def holds_prompts_to_certificate(self) -> bool:
        return bool(self.lambda3) and self.prompt_target == "certificate"


class LwfSettings(MethodSettings):
    weight: float = Field(1.0, ge=0, description="Weight of the distillation terms.")
    temperature: float = Field(2.0, gt=0, description="Softmax temperature of the distillation.")


class LwfAnchorsSettings(LwfSettings, AnchorSettings):
    pass


class WiseFtSettings(MethodSettings):
    weight: float = Field(0.8, ge=0, le=1, description="Share of the newly tuned weights in the mix.")


class ZsclSettings(LwfSettings):
    reference: LocalPath | None = Field(
        None, description="Captioned images to distil on. Default: coco/val2017 under the data root."
    )
    reference_size: int = Field(4096, ge=2, description="Most reference images, and most captions.")
    consolidation: float = Field(1.0, ge=0, description="Weight of the pull to the task's first weights.")
    snapshots: int = Field(10, ge=0, description="Snapshots averaged over each task; 0 turns that off.")


class ModXSettings(MethodSettings):
    weight: float = Field(20.0, ge=0, description="Weight of the off-diagonal term (the paper's α).")


class CClipSettings(MethodSettings):
    weight: float = Field(1.0, ge=0, description="Weight of contrastive knowledge consolidation.")
    temperature: float = Field(0.07, gt=0, description="Temperature of that term.")
    merge: float = Field(0.5, gt=0, le=1, description="Share of a task's adapter that is kept.")


class GiftSettings(LwfSettings):
    replay: LocalPath | None = Field(
        None, description="Captioned images, in any layout we read, to replay. Set this or `generator`."
    )
    generator: str | None = Field(
        None,
        min_length=1,
        description="A diffusers text-to-image pipeline, as a hub name or a folder, that draws the pairs.",
    )
    generator_steps: int = Field(50, ge=1, le=1000, description="Denoising steps for each drawn image.")
    pairs: int = Field(
        1000, ge=2, le=10_000, description="Pairs drawn for each task, or taken from `replay`."
    )
    pairs_per_step: int = Field(64, ge=2, description="Replayed pairs in a step.")
    alignment: float = Field(0.25, ge=0, description="Weight of image-text alignment on those pairs.")
    alignment_smoothing: float = Field(0.2, ge=0, lt=1, description="Smoothing of that term's targets.")
    consolidation: float = Field(1.0, ge=0, description="Weight of adaptive weight consolidation.")

    @field_validator("generator")
    @classmethod
    def _locate_folder(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name and (name.startswith((".", "~", "/")) or os.path.isdir(absolute(name, info))):  # noqa: PTH112 (never raises)
            return absolute(name, info)
        return name


def source_notes(settings: MethodSettings) -> list[str]:
    """Returns a note for a run's results on where a method took its replayed images from."""
    if not isinstance(settings, GiftSettings):
        return []
    if settings.replay:
        return [f"gift replays captioned images from {settings.replay}, where its paper generates them"]
    return [f"gift replays images drawn by {settings.generator} in {settings.generator_steps} steps"]


class AprSettings(MethodSettings):
    weight: float = Field(2.0, ge=0, description="Weight of pseudo-replay, for each earlier model.")
    attack_steps: int = Field(9, ge=1, le=1000, description="Steps that turn a true text into a false one.")
    attack_size: float = Field(
        0.01, gt=0, description="Size of such a step, in standard deviations of the token embeddings."
    )
    teachers: int = Field(0, ge=0, description="Replay only this many latest models; 0 replays all.")


class KeepLoraSettings(MethodSettings):
    image_share: float = Field(
        0.85,
        ge=0,
        le=1,
        description="Share of an image layer's weight, by energy, whose inputs are protected.",
    )
    text_share: float = Field(0.2, ge=0, le=1, description="The same for a text layer.")
    input_share: float = Field(
        0.99, ge=0, le=1, description="Share of a task's inputs that is protected after it."
    )


class LadaSettings(MethodSettings):
    bottleneck: int = Field(16, ge=1, le=1024, description="Width of the text adapter.")
    adapter: Literal["published", "simple"] = Field(
        "published", description="`simple` reads the MLP's normalised input, and has no learned gain."
    )
    memory: int = Field(16, ge=1, le=1024, description="Memory vectors for each class.")
    alpha: float = Field(1.0, ge=0, description="Weight of the memory's score.")
    beta: float = Field(1.0, gt=0, description="Sharpness of the memory's score.")
    components: int = Field(4, ge=1, le=1024, description="Gaussians that stand for a finished class.")
    replay: float = Field(64.0, ge=0, description="Weight of a finished class's samples, in images.")


class BuiltIn(NamedTuple):
    implementation: str
    """Its `module:Class` under `picca_engine.methods`. Only an engine imports it, as it needs torch."""
    settings: type[MethodSettings] = MethodSettings
    head: str | None = None
    """The kind of head that it cannot do without."""
    kept_features: str | None = None
    """A note on what it keeps of single images."""


BUILT_IN_METHODS = {
    "picca": BuiltIn("picca.method:Picca", PiccaSettings),
    "picca-paper": BuiltIn("picca.paper:PiccaPaper", PaperSettings),
    "zero-shot": BuiltIn("base:Frozen"),
    "lora": BuiltIn("base:Method"),
    "lwf": BuiltIn("lwf:Lwf", LwfSettings),
    "lwf-anchors": BuiltIn("lwf_anchors:LwfAnchors", LwfAnchorsSettings),
    "wise-ft": BuiltIn("wise_ft:WiseFt", WiseFtSettings),
    "zscl": BuiltIn("zscl:Zscl", ZsclSettings),
    "mod-x": BuiltIn("mod_x:ModX", ModXSettings),
    "c-clip": BuiltIn("c_clip:CClip", CClipSettings),
    "gift": BuiltIn("gift:Gift", GiftSettings),
    "apr": BuiltIn("apr:Apr", AprSettings),
    "rail": BuiltIn("base:Frozen", head="ridge"),
    "keeplora": BuiltIn("keeplora:KeepLora", KeepLoraSettings),
    "lada": BuiltIn(
        "lada:Lada",
        LadaSettings,
        "lada",
        "lada keeps features of single training images in its checkpoints and exports: a class's memory "
        "starts as those very features, unless the class has more images than method.memory",
    ),
}


def _entry(name: str) -> BuiltIn:
    """Returns a method's entry. A custom method has no more to it than `lora` has."""
    return BUILT_IN_METHODS.get(name, BUILT_IN_METHODS["lora"])


def own_head(name: str) -> str | None:
    return _entry(name).head


def kept_features(name: str) -> str | None:
    return _entry(name).kept_features


def method_label(name: str, head: object) -> str:
    """Returns a method as lists of runs show it: a custom one by its class, and with any head added to it."""
    usual_head = own_head(name) or own_defaults(name).get("head", {}).get("name")
    return name.rpartition(":")[2] + ("+head" if head and head != usual_head else "")


def turned_on(settings: CertificateSettings, key: str) -> float:
    """Returns a value for one of the paper's parts that these settings have off."""
    default = type(settings).model_fields[key].default
    return float(default or CertificateSettings.model_fields[key].default)


def switches(settings: type[MethodSettings]) -> dict[Switch, list[str]]:
    """Returns the keys of each part that can be turned off."""
    parts: dict[Switch, list[str]] = {}
    for key, field in settings.model_fields.items():
        for switch in (mark for mark in field.metadata if isinstance(mark, Switch)):
            parts.setdefault(switch, []).append(key)
    return parts
