"""Peak memory with ten times the steps, tasks or images, and the share of a run that live estimates take.

From the project's root: PICCA_DATA=DIR python -m benchmarks.growth [memory] [estimates]
"""

import sys
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import tomli_w

from benchmarks.data_scale import cost, write_manifest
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

        def timed(*arguments: object) -> None:
            began = time.perf_counter()
            original(*arguments)
            seconds.append(time.perf_counter() - began)

        return patch.object(Evaluations, name, timed)

    with tempfile.TemporaryDirectory() as logs, timing("prepare"), timing("_write_live"):
        run, began = create_run(STREAM, logs=Path(logs)), time.perf_counter()
        with run.liveness.held():
            run_engine(run)
        whole = time.perf_counter() - began
    spent = sum(seconds)
    print(f"{len(seconds) - 1} estimates and their set-up: {spent:.1f} of {whole:.0f} s, {spent / whole:.1%}")


if __name__ == "__main__":
    parts = {"memory": memory, "estimates": estimates}
    for name in sys.argv[1:] or parts:
        parts[name]()
