"""The settings that a method's name brings with it. They lie beneath a profile, which may state others."""

from typing import Any

from picca_engine.protocols import DEFAULT_PROTOCOL, PROTOCOLS

Recipe = dict[str, dict[str, Any]]
"""Tables of a profile. `tasks` holds keys for the catalogue's sets, by name."""

PICCA: Recipe = {"head": {"name": "gaussian"}, "train": {"learning_rate": 0.002}}
# CLIP-LoRA's rate. Five times as much wrecks a model whose every block is adapted.
LORA: Recipe = {"lora": {"blocks": 0}, "train": {"learning_rate": 0.0002}}
# ZSCL and GIFT train all weights, and this is the nearest that adapters come.
ZSCL: Recipe = {
    "lora": {"blocks": 0, "targets": "all"},
    "train": LORA["train"] | {"steps": 1000, "label_smoothing": 0.2, "clip_norm": 0.0, "augment": True},
}
# One cycle of the rate is a warm-up over three tenths of the steps, and then a cosine.
ONE_CYCLE = {"learning_rate": 0.001, "warmup": 0.3, "clip_norm": 0.0}
KEEPLORA: Recipe = {
    "lora": {"rank": 16, "scale": 1 / 16, "targets": "attention", "blocks": 0},
    "train": ONE_CYCLE | {"weight_decay": 0.01, "epochs": 10, "earlier_negatives": False},
    "tasks": {"sun397": {"epochs": 5}},
}
# It was published on whole sets alone, and ten epochs of a few shots are only tens of steps.
KEEPLORA_FEW_SHOT: Recipe = {
    "lora": KEEPLORA["lora"],
    "train": ONE_CYCLE | {"weight_decay": 0.01, "steps": 500},
}
# With 16 shots, and on the whole set.
LADA_EPOCHS = {
    "aircraft": (40, 60),
    "caltech101": (10, 20),
    "dtd": (30, 30),
    "eurosat": (100, 20),
    "flowers": (30, 40),
    "food": (5, 10),
    "mnist": (200, 20),
    "pets": (10, 10),
    "cars": (30, 20),
    "sun397": (10, 2),
}


def _lada(is_few_shot: bool) -> Recipe:
    tasks = {name: {"epochs": few if is_few_shot else whole} for name, (few, whole) in LADA_EPOCHS.items()}
    train = {"epochs": 30, "weight_decay": 0.0005, "earlier_negatives": False}
    return {
        "lora": {"towers": "text", "targets": "attention", "blocks": 0},
        "train": ONE_CYCLE | train | {"augment": True, "crop_area": 0.08, "flip": True},
        "tasks": tasks | {name: tasks[name] | {"augment": False} for name in ("eurosat", "mnist")},
    }


def own_defaults(method: object, protocol: object = DEFAULT_PROTOCOL) -> Recipe:
    """Returns the defaults that we chose for our own method, which were chosen on labels alone."""
    rules = PROTOCOLS.get(str(protocol))
    return PICCA if method == "picca" and rules and "classes" in rules.kinds else {}


def published_recipe(method: object, protocol: object, shots: object) -> Recipe:
    """Returns a rival's recipe. Those that need a GPU hold only where scores meet published ones."""
    if method == "lada":
        return _lada(bool(shots))
    if method == "keeplora":
        return KEEPLORA_FEW_SHOT if shots else KEEPLORA
    rules = PROTOCOLS.get(str(protocol))
    if rules is None or rules.kind != "classes" or rules.grows:
        return {}
    return {"lora": LORA, "zscl": ZSCL, "gift": ZSCL}.get(str(method), {})
