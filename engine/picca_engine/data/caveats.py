"""Why a catalogue set, as it was found, may give scores that cannot be compared with published ones."""

from collections.abc import Sequence

from picca_engine.data.dataset import UNSPLIT, Dataset
from picca_engine.data.tasks import Task
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.catalogue import CATALOGUE, Known, Sizes

SOURCES = {"coop": "CoOp's", "torchvision": "torchvision's"}


def caveats(entry: TaskSettings, dataset: Dataset, benchmark: BenchmarkSettings) -> list[str]:
    catalogued = CATALOGUE.get(entry.name)
    if catalogued is None:
        return []
    wanted = benchmark.wanted_source
    reasons = [*_counts(dataset, catalogued, wanted), *dataset.caveats]
    if "coop" in catalogued.sizes and dataset.source not in (SOURCES if wanted == "auto" else [wanted]):
        missing = SOURCES.get(wanted, "CoOp's or torchvision's")
        reasons.append(f"{missing} split is not on disk, so {SOURCES.get(dataset.source, 'another')} is used")
    elif UNSPLIT in dataset.splits and entry not in benchmark.holdout:
        reasons.append("it has no official split on disk, so the split is our own")
    if entry.classes and len(entry.classes) < len(dataset.classes):
        reasons.append(f"only {len(entry.classes):,} of its {len(dataset.classes):,} classes are kept")
    return reasons


def skipped_caveats(benchmark: BenchmarkSettings, rivals: Sequence[Task]) -> list[str]:
    """Returns a line for the skipped sets whose class names still compete, and one for the others."""
    named = [task.name for task in rivals]
    left_out = (*benchmark.left_out.tasks, *benchmark.left_out.holdout)
    others = [entry.name for entry in left_out if entry.name not in named]
    count = sum(len(task.classes) for task in rivals)
    return [
        f"{', '.join(names)}: not on disk, so skipped{rest}"
        for names, rest in ((named, f"; {count:,} class names still compete"), (others, ""))
        if names
    ]


def _counts(dataset: Dataset, catalogued: Known, wanted: str) -> list[str]:
    official = (
        catalogued.sizes.get(wanted)
        or catalogued.sizes.get(dataset.source)
        or next(iter(catalogued.sizes.values()))
    )
    sizes = {split: len(examples) for split, examples in dataset.splits.items()}
    on_disk = Sizes(
        len(dataset.classes), sizes.get("train"), sizes.get("test") or sizes.get("val"), sum(sizes.values())
    )
    differences = [
        f"{count:,} {what} (official: {expected:,})"
        for what, count, expected in zip(
            ("classes", "training images", "test images", "pairs"), on_disk, official, strict=True
        )
        if count and expected and count != expected
    ]
    return [f"it has {', '.join(differences)}"] if differences else []
