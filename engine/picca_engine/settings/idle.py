"""Settings that cannot act, because of other settings. A study would train one model many times for them."""

import math
from collections.abc import Iterator

from picca_engine.limits import FEWEST_IMAGES, IMAGES_PER_DIRECTION
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.catalogue import CATALOGUE
from picca_engine.settings.loading import flatten, to_table
from picca_engine.settings.methods import BUILT_IN_METHODS, CertificateSettings, PaperSettings
from picca_engine.settings.profile import Profile

TERMS = ("lambda1", "lambda2", "lambda3")
NEEDED_WEIGHTS = {
    **dict.fromkeys(("k", "h", "alpha", "beta", "ridge", "refresh_every", "transport_ridge"), TERMS),
    "xi": ("lambda1",),
    "sketch": ("lambda2", "lambda3"),
    **dict.fromkeys(("prompt_target", "eta", "perturbations", "perturbation_strength"), ("lambda3",)),
    **dict.fromkeys(("perturbed_anchors", "perturbed_names"), ("lambda3",)),
    "guard_rank": ("guard",),
    "guard_images": ("guard", "aim"),
    "names_per_step": ("tether_names",),
    "attack_steps": ("weight",),
    "attack_size": ("weight",),
    "teachers": ("weight",),
    "temperature": ("weight",),
    "alignment_smoothing": ("alignment",),
}
"""The weights of which one must be on, for each key of `[method]` that needs any."""
HEAD_KEYS = {"gaussian": ("weight", "gate"), "ridge": ("features", "ridge", "share")}
ISSUING_KEYS = ("k", "h", "sketch")
TRAINING_KEYS = (
    *("steps", "epochs", "learning_rate", "schedule", "warmup", "weight_decay", "label_smoothing"),
    *("clip_norm", "augment", "crop_area", "flip", "earlier_negatives", "max_prompts", "batch_size"),
)


def idle_keys(profile: Profile) -> dict[str, str]:
    """Returns each dotted key whose value changes no result of this profile, with the reason."""
    return {key: reason for keys, reason in _idle(profile) for key in keys}


def acting_settings(profile: Profile) -> dict[str, object]:
    """Returns the settings that act, with k as the certificate caps it."""
    idle = idle_keys(profile)
    settings = {key: value for key, value in flatten(to_table(profile)) if key not in idle}
    if isinstance(profile.method, CertificateSettings) and "method.k" in settings:
        settings["method.k"] = min(profile.method.k, profile.method.h // 2)
    return settings


def _idle(profile: Profile) -> Iterator[tuple[list[str], str]]:
    method = dict(profile.method)
    train, benchmark = profile.train, profile.benchmark
    if built_in := BUILT_IN_METHODS.get(profile.method.name):
        to_model = method.get("prompt_target") == "model"
        if to_model:
            yield ["method.eta"], 'method.prompt_target is "model"'
        for key, weights in NEEDED_WEIGHTS.items():
            # That form of the prompt term reads nothing of the certificate but its covariance.
            if to_model and weights != ("lambda3",):
                weights = tuple(weight for weight in weights if weight != "lambda3")
            if key in method and all(weight in method and not method[weight] for weight in weights):
                yield [f"method.{key}"], f"{' and '.join(weights)} {'are' if weights[1:] else 'is'} off"
        if method.get("certificate"):
            yield [f"method.{key}" for key in ISSUING_KEYS], "method.certificate fixes it"
        if isinstance(profile.method, PaperSettings) and _never_refreshes(profile.method, benchmark):
            yield ["method.alpha"], f"no task has {IMAGES_PER_DIRECTION} images for each canonical direction"
        if built_in.implementation == "base:Frozen":
            keys = [*(f"train.{key}" for key in TRAINING_KEYS), "lora.rank", "lora.scale", "lora.targets"]
            yield keys, f"{profile.method.name} takes no training steps"
    if not benchmark.rules.joint_labels:
        yield (
            ["method.boundary", "train.earlier_negatives"],
            f"tasks share no labels under {benchmark.protocol}",
        )
    if benchmark.rules.kind != "classes":
        yield ["method.tether_names", "method.names_per_step"], f"{benchmark.protocol} has no class names"
    for head, head_keys in HEAD_KEYS.items():
        if profile.head_name != head:
            yield [f"head.{key}" for key in head_keys], f"the run has no {head} head"
    if not (train.augment or any(task.augment for task in benchmark.tasks)):
        yield ["train.crop_area", "train.flip"], "train.augment is off"
    if train.epochs is not None:
        yield ["train.steps"], "train.epochs replaces it"
    if profile.gallery is None:
        yield ["evaluation.gallery"], f"nothing is retrieved under {benchmark.protocol}"


def _never_refreshes(method: PaperSettings, benchmark: BenchmarkSettings) -> bool:
    """Whether the shots and the class counts show that every task is too small to refresh the certificate."""
    classes = [_class_count(task) for task in benchmark.tasks]
    if method.certificate or method.reference or benchmark.folds or not benchmark.shots or 0 in classes:
        return False
    directions = min(method.k, method.h // 2)
    if method.reading == "first-task" and benchmark.shots >= FEWEST_IMAGES:
        directions = min(directions, classes[0] - 1)
    elif method.anchors:
        return False
    return benchmark.shots * max(classes) < IMAGES_PER_DIRECTION * directions


def _class_count(task: TaskSettings) -> int:
    """Returns the most classes in a part of this entry, or 0 if only its data could tell."""
    sizes = CATALOGUE[task.name].sizes.values() if task.name in CATALOGUE and not task.path else ()
    count = len(task.classes or ()) or max((size.classes or 0 for size in sizes), default=0)
    return math.ceil(count / task.parts)
