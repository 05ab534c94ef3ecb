"""Measures how the data check grows with a manifest's rows, and training with a task's classes.

python benchmarks/data_scale.py rows 100000 1000000
python benchmarks/data_scale.py classes 250 1000
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image

from picca_engine.contract.launching import ARGUMENTS_FILE, PYTHON
from picca_engine.contract.new_run import create_run
from picca_engine.settings.benchmark import BenchmarkSettings

CLASSES = 1_000
IMAGES_A_CLASS = 2


def write_manifest(folder: Path, rows: int, classes: int) -> Path:
    """A class's images are hard links to a file for each split, which spares the disk and no work."""
    with (folder / "manifest.csv").open("w") as manifest:
        manifest.write("image,label,split\n")
        for label in range(classes):
            (class_folder := folder / str(label)).mkdir()
            pixels = np.random.default_rng(label).integers(0, 256, (2, 16, 16, 3), np.uint8)
            for number in range(rows // classes):
                file, trains = class_folder / f"{number}.jpg", number % 5 > 0
                if number < 2:
                    Image.fromarray(pixels[number]).save(file)
                else:
                    file.hardlink_to(class_folder / f"{int(trains)}.jpg")
                manifest.write(f"{label}/{number}.jpg,kind {label},{'train' if trains else 'test'}\n")
    return folder / "manifest.csv"


def cost(command: list[str], cache: Path) -> tuple[float, float]:
    """(CPU seconds, peak resident MB) of a process."""
    process = subprocess.Popen(command, env=os.environ | {"PICCA_CACHE": str(cache)})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def measure_rows(folder: Path, rows: int) -> str:
    task = {"name": "large", "path": str(write_manifest(folder, rows, CLASSES))}
    benchmark = BenchmarkSettings.model_validate({"tasks": [task]}).model_dump_json()
    (folder / ARGUMENTS_FILE).write_text(json.dumps({"benchmark": benchmark}))
    command = [*PYTHON, "-m", "picca_engine.jobs", "check_benchmark", str(folder)]
    (first, memory), (again, _) = cost(command, folder / "cache"), cost(command, folder / "cache")
    return f"{rows:,} rows: {first:.1f} CPU s, {memory:,.0f} MB; checked again, {again:.1f} CPU s"


def measure_classes(folder: Path, classes: int) -> str:
    task = {"name": "large", "path": str(write_manifest(folder, IMAGES_A_CLASS * classes, classes))}
    profile = {"model": {"name": "bridge"}, "train": {"steps": 5}, "benchmark": {"tasks": [task]}}
    (folder / "large.toml").write_text(tomli_w.dumps(profile))
    run = create_run(folder / "large.toml", logs=folder / "logs")
    seconds, memory = cost([*PYTHON, "-m", "picca_engine", str(run.path)], folder / "cache")
    return f"{classes:,} classes: {seconds:.1f} CPU s, {memory:,.0f} MB"


def main() -> None:
    measures = {"rows": measure_rows, "classes": measure_classes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=measures)
    parser.add_argument("sizes", type=int, nargs="+")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            print(measures[arguments.what](Path(folder), size), flush=True)


if __name__ == "__main__":
    main()
