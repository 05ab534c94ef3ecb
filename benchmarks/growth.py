"""What ten times the steps, tasks, images or classes cost, and the share of a run that live estimates take.

From the project's root: PICCA_DATA=DIR python -m benchmarks.growth [memory] [estimates] [breakdown]
"""

import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from unittest.mock import patch

import tomli_w

from benchmarks.data_scale import cost, write_manifest
from picca_engine.contract.breakdown import Breakdown
from picca_engine.contract.launching import PYTHON
from picca_engine.contract.new_run import create_run

STREAM = Path(__file__).parent / "methods" / "stream-a.toml"
USUAL = {"steps": 20, "tasks": 2, "images": 1000}
CLASSES, CACHE_GB = 10, 0.05


def peak_megabytes(steps: int, tasks: int, images: int) -> float:
    from tests.support.tiny import TINY_CLIP, write_tiny_clip

    # Images of CLIP's size, so that keeping them would show.
    config = TINY_CLIP | {"vision_cfg": TINY_CLIP["vision_cfg"] | {"image_size": 224, "patch_size": 56}}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        manifest = str(write_manifest(folder, images, CLASSES))
        profile = {
            "model": write_tiny_clip(folder / "model", config),
            "train": {"steps": steps, "batch_size": 16, "device": "cpu"},
            "method": {"lambda3": 0},
            "cache": {"disk_gb": CACHE_GB, "memory_gb": CACHE_GB},
            "evaluation": {"tasks": "seen"},
            "benchmark": {"tasks": [{"name": f"task {number}", "path": manifest} for number in range(tasks)]},
        }
        (folder / "profile.toml").write_text(tomli_w.dumps(profile))
        run = create_run(folder / "profile.toml", logs=folder / "logs")
        return cost([*PYTHON, "-m", "picca_engine", str(run.path)], folder / "cache")[1]


def memory() -> None:
    usual = peak_megabytes(**USUAL)
    print(f"{USUAL}: {usual:,.0f} MB", flush=True)
    for key, value in USUAL.items():
        peak = peak_megabytes(**USUAL | {key: 10 * value})
        print(f"ten times the {key}: {peak:,.0f} MB, {peak / usual:.2f}×", flush=True)


def estimates() -> None:
    from picca_engine.process.engine import run_engine
    from picca_engine.training.evaluations import Evaluations

    seconds: list[float] = []

    def timing(name: str) -> AbstractContextManager[object]:
        original = getattr(Evaluations, name)

        def timed(*arguments: object, **keywords: object) -> None:
            began = time.perf_counter()
            original(*arguments, **keywords)
            seconds.append(time.perf_counter() - began)

        return patch.object(Evaluations, name, timed)

    with tempfile.TemporaryDirectory() as logs, timing("prepare"), timing("_write_live"):
        run, began = create_run(STREAM, logs=Path(logs)), time.perf_counter()
        with run.liveness.held():
            run_engine(run)
        whole = time.perf_counter() - began
    spent = sum(seconds)
    print(f"{len(seconds) - 1} estimates and their set-up: {spent:.1f} of {whole:.0f} s, {spent / whole:.1%}")


def breakdown_maker(classes: int, images_each: int = 10) -> Callable[[], str]:
    """Counts and serialises answers of which half are at random."""
    import numpy as np

    from picca_engine.data.tasks import Label
    from picca_engine.evaluation.answers import Answers

    rng, truth = np.random.default_rng(0), np.arange(classes).repeat(images_each)
    labels = [Label(f"class {n:06d}", "ours" if n < classes else "theirs", ()) for n in range(2 * classes)]
    served = np.where(rng.random(len(truth)) < 0.5, truth, rng.integers(len(labels), size=len(truth)))
    answers = Answers("ours", labels, np.arange(classes), truth, served, truth, None)
    before = rng.random(len(truth)) < 0.5

    return lambda: Breakdown(step=0, row=0, sets={"ours": answers.figures(before)}).model_dump_json()


def breakdown() -> None:
    few, many = breakdown_maker(1_000), breakdown_maker(10_000)

    def ms(work: Callable[[], str], times: int) -> float:
        return 1e3 * timeit.timeit(work, timer=time.process_time, number=times) / times

    # In turns, and for equally long, so that whatever else the machine does meets both alike.
    rounds = [(ms(few, 10), ms(many, 1)) for _ in range(21)]
    costs = {"ms": map(median, zip(*rounds, strict=True)), "kB": (len(few()) / 1e3, len(many()) / 1e3)}
    for unit, (small, large) in costs.items():
        print(f"1,000 and 10,000 classes: {small:,.1f} and {large:,.1f} {unit}, {large / small:.1f}×")


if __name__ == "__main__":
    parts = {"memory": memory, "estimates": estimates, "breakdown": breakdown}
    for name in sys.argv[1:] or parts:
        parts[name]()
