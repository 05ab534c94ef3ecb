"""Times a whole run of X-TAIL's size, from an empty cache, on generated photos and random weights.

From the project's root, with a GPU and 20 GB of temporary space: python -m benchmarks.xtail_sized
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice, pairwise
from pathlib import Path

import tomli_w
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES

from picca_engine import read_run
from picca_engine.contract.launching import PYTHON
from picca_engine.jobs.bench.workload import write_photo

# (classes, test images) of X-TAIL's ten tasks
SIZES = [(100, 3333), (100, 2465), (47, 1692), (10, 8100), (102, 2463)]
SIZES += [(101, 30300), (10, 10000), (37, 3669), (196, 8041), (397, 19850)]
SHOTS = 16


def write_stream(folder: Path, share: float) -> Path:
    """A class's test images are hard links to one JPEG. Each is decoded, but none is read from disk."""
    known = list(dict.fromkeys(name for name in IMAGENET_CLASSNAMES if "/" not in name))
    names, numbers = iter([*known, *(f"small {name}" for name in known)]), count()
    with ThreadPoolExecutor() as pool:
        for task, (classes, tested) in enumerate(SIZES):
            for index, name in enumerate(islice(names, classes)):
                train, test = (folder / str(task) / split / name for split in ("train", "test"))
                for made in (train, test):
                    made.mkdir(parents=True)
                # No file may have two labels, and a head counts copies as one image.
                *_, photo = pool.map(write_photo, [*[train] * SHOTS, test], numbers)
                for copy in range(1, len(range(index, round(share * tested), classes))):
                    (test / f"copy {copy}.jpg").hardlink_to(photo.path)
    tasks = [{"name": f"task {task}", "path": str(task)} for task in range(len(SIZES))]
    profile = {
        "model": {"pretrained": "none"},
        "benchmark": {"protocol": "xtail", "shots": SHOTS, "prompts": "plain", "tasks": tasks},
    }
    (folder / "xtail.toml").write_text(tomli_w.dumps(profile))
    return folder / "xtail.toml"


def describe(events: list[dict], seconds: float) -> str:
    """The time until the next event is put down to the phase or the step that came last."""
    steps = [event for event in events if event["type"] == "step"]
    spent = Counter({"starting": seconds - (events[-1]["time"] - events[0]["time"])})
    for event, following in pairwise(event for event in events if event["type"] in ("phase", "step", "end")):
        name = event["name"].partition(" task ")[0] if event["type"] == "phase" else "steps and estimates"
        spent[name] += following["time"] - event["time"]
    by_task = [
        statistics.mean(step["ms"] + step["data_ms"] for step in steps if step["task"] == task)
        for task in range(len(SIZES))
    ]
    lines = [
        f"{seconds:.0f} s for {len(steps):,} steps, of which {sum(step['skipped'] for step in steps)} were "
        f"skipped, and {sum(event['type'] == 'evaluation' for event in events)} evaluations",
        f"Mean step of each task, ms: {', '.join(f'{ms:.1f}' for ms in by_task)}",
    ]
    return "\n".join(lines + [f"{took:7.1f} s  {name}" for name, took in spent.most_common() if took >= 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to picca-tui batch.")
    parser.add_argument("--share", type=float, default=1.0, help="of the test images, for a short trial")
    parser.add_argument("--keep", type=Path, help="a folder for the run, which a cut then leaves readable")
    arguments, passed_on = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        profile, began = write_stream(folder, arguments.share), time.perf_counter()
        logs = arguments.keep or folder / "logs"
        subprocess.run(
            [*PYTHON, "-m", "picca_tui", "batch", str(profile), "--logs", str(logs), *passed_on],
            env=os.environ | {"PICCA_CACHE": str(folder / "cache")},
            check=True,
        )
        seconds, run = time.perf_counter() - began, read_run(logs=logs)
        print(describe(list(run.events()), seconds))
        shutil.rmtree(run.path / "checkpoints")


if __name__ == "__main__":
    main()
