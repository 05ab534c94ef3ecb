"""Settings that cannot act, because of other settings. A study would train one model many times for them."""

from collections.abc import Iterator

from picca_engine.settings.loading import flatten, to_table
from picca_engine.settings.methods import BUILT_IN_METHODS, CertificateSettings
from picca_engine.settings.profile import Profile

TERMS = ("lambda1", "lambda2", "lambda3")
NEEDED_WEIGHTS = {
    **dict.fromkeys(("k", "h", "alpha", "beta", "ridge", "refresh_every", "transport_ridge"), TERMS),
    "xi": ("lambda1",),
    "sketch": ("lambda2", "lambda3"),
    **dict.fromkeys(
        (
            "prompt_target",
            "eta",
            "perturbations",
            "perturbation_strength",
            "perturbed_anchors",
            "perturbed_names",
        ),
        ("lambda3",),
    ),
    "guard_rank": ("guard",),
    "guard_images": ("guard", "aim"),
    "names_per_step": ("tether_names",),
    "attack_steps": ("weight",),
    "attack_size": ("weight",),
    "teachers": ("weight",),
    "temperature": ("weight",),
    "alignment_smoothing": ("alignment",),
}
"""For a key of `[method]`, the weights of which one must be on."""
HEAD_KEYS = {"gaussian": ("weight", "gate"), "ridge": ("features", "ridge", "share")}
ISSUING_KEYS = ("k", "h", "sketch")
TRAINING_KEYS = (
    *("steps", "epochs", "learning_rate", "schedule", "warmup", "weight_decay", "label_smoothing"),
    *("clip_norm", "augment", "crop_area", "flip", "earlier_negatives", "max_prompts", "batch_size"),
)


def idle_keys(profile: Profile) -> dict[str, str]:
    """Each dotted key whose value changes no result of this profile, with the reason."""
    return {key: reason for keys, reason in _idle(profile) for key in keys}


def acting_settings(profile: Profile) -> dict[str, object]:
    """The settings that act, with k as the certificate caps it."""
    idle = idle_keys(profile)
    settings = {key: value for key, value in flatten(to_table(profile)) if key not in idle}
    if isinstance(profile.method, CertificateSettings) and "method.k" in settings:
        settings["method.k"] = min(profile.method.k, profile.method.h // 2)
    return settings


def _idle(profile: Profile) -> Iterator[tuple[list[str], str]]:
    method, train, benchmark = dict(profile.method), profile.train, profile.benchmark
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
