"""The base model's scores beside the published ones: the quickest sign of wrong data or weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import RunState
from picca_engine.errors import InputError
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.catalogue import CATALOGUE
from picca_engine.settings.profile import ModelSettings, Profile

# A tag of `openai` brings QuickGELU under either name.
MODELS = ("ViT-B-16-quickgelu", "ViT-B-16", "ViT-B/16")
SOURCES = {
    "mtil": "results.ipynb of the ZSCL repository",
    "xtail": "results/xtail_results.json of the ML-RAIL repository, a rerun of RAIL",
}
# OpenAI's CLIP ViT-B/16, in order I. MTIL's are on torchvision's splits.
PUBLISHED = {
    "mtil": {
        **{"aircraft": 24.3, "caltech101": 88.4, "cifar100": 68.2, "dtd": 44.6, "eurosat": 54.9},
        **{"flowers": 71.0, "food": 88.5, "mnist": 59.4, "pets": 89.0, "cars": 64.7, "sun397": 65.2},
    },
    "xtail": {
        **{"aircraft": 24.18, "caltech101": 74.16, "dtd": 36.64, "eurosat": 37.35, "flowers": 64.23},
        **{"food": 83.49, "mnist": 43.84, "pets": 87.74, "cars": 65.49, "sun397": 61.02},
    },
}
# X-TAIL's sets that share class names with caltech101, and how many.
SHARED_NAMES = {"flowers": 2, "food": 1, "sun397": 1}
# Libraries resize and round differently.
ROUNDING = 1.0
STANDARD_ERRORS = 3


class Beside(NamedTuple):
    """A task's zero-shot score beside the published one."""

    task: str
    score: float
    published: float
    images: int | None
    noise: float | None
    """The widest gap that chance explains; None where the number of images is unknown."""

    @property
    def gap(self) -> float:
        return self.score - self.published

    @property
    def is_off(self) -> bool:
        return self.noise is not None and abs(self.gap) > self.noise


def beside_published(profile: Profile, state: RunState, images: Mapping[str, int]) -> list[Beside]:
    """Returns a row for each task whose model, protocol and prompts are those of a published figure."""
    benchmark = profile.benchmark
    if not is_published_model(profile.model) or not _is_official(benchmark):
        return []
    if state.start is None or state.start.parent or state.plan is None:
        return []
    published = PUBLISHED[benchmark.protocol]
    scores = dict(zip(state.tasks, state.row(-1), strict=True))
    rows = []
    for name in (entry.name for entry in benchmark.tasks if _has_official_prompts(entry)):
        if name in published and (score := scores.get(name)) is not None:
            count = images.get(name) or (None if state.plan.caveats else _official_count(name, benchmark))
            noise = count and _noise(published[name], count) + _ties(name, benchmark)
            rows.append(Beside(name, score, published[name], count, noise))
    return rows


def zero_shot_of(run: RunFolder, state: RunState) -> list[Beside]:
    """Returns a run's rows, or none if its profile cannot be read, as a viewer shows its scores anyway."""
    with suppress(InputError):
        return beside_published(run.profile(), state, state.plan.scored_images if state.plan else {})
    return []


def zero_shot_notices(
    profile: Profile, state: RunState, images: Mapping[str, int]
) -> Iterator[tuple[str, bool]]:
    """Yields (message, whether it is a warning), once the base model has been scored."""
    rows = beside_published(profile, state, images)
    if rows:
        pairs = ", ".join(f"{row.task} {row.score:.1f} ({row.published:.1f})" for row in rows)
        within = "" if any(row.is_off for row in rows) else "; all within noise"
        yield f"zero-shot (published): {pairs}{within}", False
    if gaps := name_gaps(rows):
        yield gaps, True


def name_gaps(rows: Sequence[Beside]) -> str:
    gaps = [f"{row.task} {row.gap:+.1f} (noise {row.noise:.1f})" for row in rows if row.is_off]
    if not gaps:
        return ""
    suspect = "the weights and the data" if 2 * len(gaps) > len(rows) else "those images, splits and names"
    return f"zero-shot is off the published row: {', '.join(gaps)}; check {suspect}"


def is_published_model(model: ModelSettings) -> bool:
    return model.name in MODELS and model.pretrained == "openai" and model.fit in (None, "crop")


def _is_official(benchmark: BenchmarkSettings) -> bool:
    if benchmark.prompts != "official" or benchmark.protocol not in PUBLISHED:
        return False
    if benchmark.rules.joint_labels:
        # Every set's names compete, so one changed set changes every score.
        entries = [*benchmark.tasks, *benchmark.left_out.tasks]
        whole = {entry.name for entry in entries} == PUBLISHED[benchmark.protocol].keys()
        return whole and all(map(_has_official_prompts, entries)) and benchmark.split_source != "torchvision"
    return benchmark.split_source == benchmark.rules.published_splits


def _has_official_prompts(entry: TaskSettings) -> bool:
    return not (entry.classes or entry.class_names or entry.templates or entry.parts > 1)


def _official_count(name: str, benchmark: BenchmarkSettings) -> int | None:
    sizes = CATALOGUE[name].sizes
    official = sizes.get("") or sizes[benchmark.rules.published_splits]
    return official.test if benchmark.split == "test" else None


def _noise(percent: float, images: int) -> float:
    return ROUNDING + STANDARD_ERRORS * math.sqrt(percent * (100 - percent) / images)


def _ties(name: str, benchmark: BenchmarkSettings) -> float:
    """Returns the points that the task order may move a score by.

    Of two classes with one name the first wins, and in the published order that is caltech101's.
    """
    if not benchmark.rules.joint_labels:
        return 0.0
    order = [entry.name for entry in (*benchmark.tasks, *benchmark.left_out.tasks)]
    ahead = [other for other in SHARED_NAMES if order.index(other) < order.index("caltech101")]
    swapped = sum(SHARED_NAMES[other] for other in ahead if name in (other, "caltech101"))
    return swapped and 100 * swapped / (CATALOGUE[name].sizes["coop"].classes or 1)
