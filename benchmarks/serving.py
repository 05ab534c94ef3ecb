"""Measures the served model's confidence, its refusals, and its accuracy on long tails.

    python -m benchmarks.serving XTAIL_ROOT SPECIALIST_ROOT

The rules were chosen on dtd, eurosat, pets and mnist, so those are never learned here, and serve as foreign.
"""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.estimates import CLASSES, EVERY_RUN, class_names, set_list
from benchmarks.tables import markdown, publish
from benchmarks.trials import Figures, Stored, sharing_frozen_work, trial
from picca_engine.api.restore import served_at
from picca_engine.api.task_ends import find_task_end
from picca_engine.batches.images import ImageReader
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.stream import load_stream
from picca_engine.devices.choosing import choose_placement
from picca_engine.errors import ignore_progress
from picca_engine.evaluation.answers import classifier_of
from picca_engine.evaluation.evaluate import FeatureCache, evaluate
from picca_engine.evaluation.sets import TestSets
from picca_engine.settings.loading import find_profile

STORED, SEED = Stored(Path(__file__).with_suffix(".jsonl")), 1
# So many of each set's classes are learned, and the others are its unlearned ones.
LEARNED = {"plantvillage": 6, "steel": 4, "flowers": 12, "food": 10, "caltech101": 10, "cars": 8}
STREAMS = {name: (name,) for name in LEARNED} | {"all six": tuple(LEARNED)}
FOREIGN = ("dtd", "eurosat", "mnist", "pets")
TAILS = {
    "digits": (150, 100, 60, 30, 16, 8, 5, 3, 2, 1),
    "leaves and cars": (46, 30, 16, 8, 5, 3, 2, 1, 1, 1, 200),
}
TAIL_SEEDS, TEST_IMAGES, CUT = (1, 2), 20, "benchmark.shots=16"


def refusals(run: RunFolder) -> Figures:
    """Gathers the shares refused, and that of the base model's softmax with as many known answered."""
    profile, serving = run.profile(), run.summary()["serving"]
    served = served_at(find_task_end(run), choose_placement(profile.train))
    sets, base = (
        TestSets.of(load_stream(profile.benchmark), profile),
        replace(served.base, tasks=served.tasks),
    )
    embedded = evaluate(
        base, sets, FeatureCache(ImageReader(base.encoder, profile, ignore_progress))
    ).embedded
    classifier = classifier_of(base, [embedded[task.name] for task in sets.tasks], joined=True)
    groups = {
        "known": [task.name for task in sets.tasks],
        "unlearned": [f"unlearned {task.name}" for task in sets.tasks],
        "foreign": FOREIGN,
        "blank": ["blank"],
    }
    images = {group: [embedded[name].images for name in names] for group, names in groups.items()}
    figures = {
        group: np.average(
            [serving["refused_of"][name] for name in names], weights=list(map(len, images[group]))
        )
        for group, names in groups.items()
    }
    known, unlearned = (
        classifier.predict(torch.cat(images[group])).confidence for group in ("known", "unlearned")
    )
    by_softmax = 100 * (unlearned < known.quantile(figures["known"] / 100)).float().mean().item()
    return {
        "refused": figures | {"by softmax": by_softmax},
        "calibration_error": serving["calibration_error"],
    }


def months(names: Sequence[str], roots: Mapping[str, Path], scratch: Path) -> list[str]:
    classes = {name: class_names(name, roots[name]) for name in names}
    tasks = [
        {"name": name, "path": roots[name] / name, "classes": classes[name][: LEARNED[name]]}
        for name in names
    ]
    holdout = [
        task | {"name": f"unlearned {name}", "classes": classes[name][LEARNED[name] :]}
        for name, task in zip(names, tasks, strict=True)
    ]
    holdout += [{"name": name, "path": roots[name] / name / "val"} for name in FOREIGN]
    (scratch / "blank").mkdir(exist_ok=True)
    for colour in ("white", "grey", "black"):
        Image.new("RGB", (224, 224), colour).save(scratch / "blank" / f"{colour}.png")
    return [
        set_list("tasks", tasks),
        set_list("holdout", [*holdout, {"name": "blank", "path": scratch / "blank"}]),
    ]


def long_tail(name: str, roots: Mapping[str, Path], scratch: Path) -> str:
    """Writes class folders of `TAILS`' sizes: scikit-learn's digits, or plant diseases beside cars."""
    pools: dict[str, list[Path]] = {}
    if name == "digits":
        digits = load_digits()
        for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
            Image.fromarray((15 * pixels).astype("uint8")).save(file := scratch / f"{index}.png")
            pools.setdefault(f"the digit {digit}", []).append(file)
    else:
        for source, names in ((each, class_names(each, roots[each])) for each in ("plantvillage", "cars")):
            for label in names:
                files = sorted((roots[source] / source).glob(f"t*/{label}/*"))
                pools.setdefault("car" if source == "cars" else label, []).extend(files)
    for (label, files), size in zip(pools.items(), TAILS[name], strict=True):
        order = np.random.default_rng(0).permutation(len(files))
        for split, rows in (("test", order[:TEST_IMAGES]), ("train", order[TEST_IMAGES:][:size])):
            (folder := scratch / name / split / label).mkdir(parents=True)
            for row in rows:
                (folder / f"{row}{files[row].suffix}").symlink_to(files[row].resolve())
    return set_list("tasks", [{"name": "tail", "path": scratch / name}])


def tables() -> dict[str, str]:
    rows = []
    for name in STREAMS:
        figures = STORED.get(name, SEED, EVERY_RUN)
        refused = [
            figures["refused"][key] for key in ("known", "foreign", "blank", "unlearned", "by softmax")
        ]
        rows.append(
            [name, *(f"{value:.1f}" for value in (figures["last"], figures["calibration_error"], *refused))]
        )
    header = [
        "Months",
        "Accuracy",
        "Calibration error",
        "Known refused",
        "Foreign",
        "Blank",
        "Unlearned",
        "By softmax",
    ]
    tails = []
    for name in TAILS:
        runs = [[STORED.get(name, seed, (*EVERY_RUN, *cut)) for seed in TAIL_SEEDS] for cut in ((), (CUT,))]
        means = (
            np.mean([run[key] for run in group]) for key in ("last", "last_without_head") for group in runs
        )
        tails.append([name, *(f"{mean:.1f}" for mean in means)])
    tail_header = ["Classes", "All images", "Cut to 16", "Merged, all", "Merged, cut"]
    return {"serving": markdown(header, rows), "tails": markdown(tail_header, tails)}


def main(xtail: Path, specialist: Path) -> None:
    roots = dict.fromkeys(LEARNED, specialist) | dict.fromkeys((*CLASSES, *FOREIGN), xtail)
    profile = find_profile("xtail")
    with sharing_frozen_work(), tempfile.TemporaryDirectory() as scratch:
        for name, tasks in STREAMS.items():
            trial(
                STORED,
                profile,
                EVERY_RUN,
                SEED,
                *months(tasks, roots, Path(scratch)),
                name=name,
                measure=refusals,
            )
        for name in TAILS:
            tasks = long_tail(name, roots, Path(scratch))
            for seed in TAIL_SEEDS:
                for cut in ((), (CUT,)):
                    trial(STORED, profile, (*EVERY_RUN, *cut), seed, tasks, name=name)
    print(*tables().values(), sep="\n")
    publish(tables())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
