"""Which runs the comparison consists of."""

from trials import Trial, Trials

STREAMS = ("A", "B")
SEEDS = (0, 1, 2)
FOLDS = (0, 1, 2)
VALIDATION = ("benchmark.split=val", "benchmark.folds=3")
SEARCHED_STREAM = "B"
# CLIP's own defaults, at the size of `bridge`'s runs.
CLIP_LAST_BLOCK = (
    "model.name=ViT-B-16-quickgelu",
    "lora.blocks=1",
    "benchmark.prompts=plain",
    "train.steps=60",
    "train.batch_size=32",
    "head.features=4096",
)


def _values(key: str, *values: float) -> dict[str, tuple[str, ...]]:
    return {f"{key} {value:g}": (f"method.{key}={value}",) for value in values}


def _paper_weights(factor: float) -> tuple[str, ...]:
    return tuple(f"method.lambda{n}={factor * weight:g}" for n, weight in ((1, 1), (2, 0.1), (3, 0.05)))


SEARCHES = {
    "lwf-anchors": _values("weight", 0.3, 1, 3),
    "lwf": _values("weight", 0.3, 1, 3),
    "wise-ft": _values("weight", 0.3, 0.5, 0.8),
    "zscl": _values("consolidation", 0.001, 0.03, 1),
    "mod-x": _values("weight", 20, 200, 2000),
    "c-clip": _values("weight", 0.3, 1, 3),
    "picca-paper": {f"λ × {factor:g}": _paper_weights(factor) for factor in (0.01, 0.1, 1)},
}


def searched(trials: Trials, method: str) -> dict[str, float]:
    """For each value tried, the mean of Average and Last on a validation fold."""
    scores = {}
    for label, overrides in SEARCHES[method].items():
        found = trials.figures(Trial(SEARCHED_STREAM, 0, (f"method.name={method}", *overrides, *VALIDATION)))
        scores[label] = (found["average"] + found["last"]) / 2
    return scores


def tuned(trials: Trials, method: str) -> tuple[str, ...]:
    if method not in SEARCHES:
        return (f"method.name={method}",)
    scores = searched(trials, method)
    return (f"method.name={method}", *SEARCHES[method][max(scores, key=scores.__getitem__)])


HEADLESS = (
    "zero-shot",
    "lora",
    "wise-ft",
    "lwf",
    "mod-x",
    "c-clip",
    "zscl",
    "lwf-anchors",
    "picca-paper",
    "picca",
)
CLIP_METHODS = ("zero-shot", "lora", "wise-ft", "c-clip", "lwf-anchors", "picca-paper", "picca")
WITH_HEAD = {"rail": ("method.name=rail",), "picca": ("method.name=picca", "head.name=ridge")}
PROTOCOLS = {"mtil": (), "xtail": ("benchmark.protocol=xtail",)}


def _off(*keys: str) -> tuple[str, ...]:
    return tuple(f"method.{key}=0" for key in keys)


WITHOUT = {
    "nothing": (),
    "spectral term": _off("lambda1"),
    "subspace term": _off("lambda2"),
    "prompt term": _off("lambda3"),
    "all three": _off("lambda1", "lambda2", "lambda3"),
    "guard": _off("guard"),
    "image tether": _off("tether_image"),
    "anchor tether": _off("tether_text"),
    "name tether": _off("tether_names"),
    "fresh adapters": _off("kept_adapters"),
    "aiming": ("method.aim=false",),
    "nothing, plus averaging": ("method.averaging=true",),
}
WITHOUT_UNDER_XTAIL = {"nothing": (), "boundary": _off("boundary"), "name tether": _off("tether_names")}
# One fold would leave it open whether these belong in the default.
ON_EVERY_FOLD = ("nothing", "aiming", "name tether")


def tested(stream: str, overrides: tuple[str, ...]) -> list[Trial]:
    return [Trial(stream, seed, overrides) for seed in SEEDS]


def cross_validated(stream: str, overrides: tuple[str, ...], folds: int) -> list[Trial]:
    """Each fold with a seed of its own."""
    return [
        Trial(stream, fold, (*overrides, *VALIDATION, f"benchmark.fold={fold}")) for fold in FOLDS[:folds]
    ]
