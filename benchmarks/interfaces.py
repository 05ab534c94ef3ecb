"""Times each interface on CLIP ViT-B/16, in turns with the script in `plain` that does its job.

    python -m benchmarks.interfaces XTAIL_ROOT SCRATCH [INTERFACE...]

Figures are processor seconds, of a command with all its children or of a call to a loaded model. SCRATCH
keeps the inputs, runs and exports for the next time. With no interface named, all are timed.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import constants as hub

import picca_engine
from benchmarks import plain
from benchmarks.tables import ROOT, markdown, publish
from benchmarks.trials import Stored

STORED = Stored(Path(__file__).with_suffix(".jsonl"))
# Each task has as many training images as test images, and enough of each in a class to fit a head.
TASKS, EACH, BATCH, CALLS = (10, 100), 5, 4, (1, 10)
SIZES = {
    **dict.fromkeys(("run", "check", "export", "diff", "audit", "report"), TASKS),
    "predict": (1, 100),
    **dict.fromkeys(("embed_images", "classify", "PiccaLoss", "onnx"), CALLS),
}
SMALL, EXPORTED = f"task{TASKS[0]}", "exported"
Timed = Callable[[], float]


def command(module: str, *arguments: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


ours, script = partial(command, "picca_tui"), partial(command, "benchmarks.plain")


def call(function: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def write_inputs(xtail: Path) -> None:
    classes = sorted((xtail / "pets" / "test").iterdir())
    for size in TASKS:
        for split in ("train", "test"):
            for name in (folder.name for folder in classes[: size // EACH]):
                (folder := Path(f"task{size}", split, name)).mkdir(parents=True, exist_ok=True)
                for file in sorted((xtail / "pets" / split / name).iterdir())[:EACH]:
                    shutil.copy(file, folder)
        task = f'[[benchmark.tasks]]\nname = "task"\npath = "task{size}"'
        Path(f"task{size}.toml").write_text(f"[train]\nsteps = 2\nbatch_size = {BATCH}\n{task}\n")
    for size in SIZES["predict"]:
        Path(f"photos{size}").mkdir()
        for index, file in enumerate(sorted((xtail / "food" / "test").glob("*/*"))[:size]):
            shutil.copy(file, f"photos{size}/{index}{file.suffix}")


def to_first_step(task: str) -> float:
    """Trains a task whose images are not cached, and returns the time until its first step."""
    shutil.rmtree(Path("logs", task), ignore_errors=True)
    for file in Path(task).rglob("*.*"):
        file.touch()
    events, seconds = Path("logs", task, "events.jsonl"), 0.0
    arguments = [sys.executable, "-m", "picca_tui", "run", f"{task}.toml", "--name", task]
    with psutil.Popen(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (events.exists() and b'"type":"step"' in events.read_bytes()):
            time.sleep(0.1)
            with suppress(psutil.Error):
                seconds = sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(True)))
    if process.returncode:
        raise SystemExit(f"{task}: its run failed")
    return seconds


def commands(name: str, size: int, scratch: Path) -> tuple[Timed, Timed | None]:
    task = SMALL if name == "predict" else f"task{size}"
    if name not in ("run", "check") and not Path("logs", task).exists():
        to_first_step(task)
    labels = ",".join(plain.labelled(Path(SMALL, "test"))[2])
    # An audit is of images that no run has cached, while `diff` is always of a run's own.
    pairs = shutil.copytree(task, scratch / "pairs")
    return {
        "run": (partial(to_first_step, task), partial(script, "run", task, BATCH)),
        "check": (partial(ours, "check", f"{task}.toml"), partial(script, "check", task)),
        "predict": (
            partial(ours, "predict", task, f"photos{size}", "--json"),
            partial(script, "predict", EXPORTED, f"photos{size}", labels),
        ),
        "export": (
            partial(ours, "export", task, "--to", scratch / "ours"),
            partial(script, "export", f"{EXPORTED}/adapter", scratch / "plain"),
        ),
        "diff": (partial(ours, "diff", task), partial(script, "diff", EXPORTED, task)),
        "audit": (partial(ours, "audit", task, "--pairs", pairs), partial(script, "audit", EXPORTED, pairs)),
        "report": (partial(ours, "report", task, "--to", scratch / "report"), None),
    }[name]


def calls(name: str, stack: ExitStack) -> tuple[Callable[[Any], object], Callable[[Any], object]]:
    """Returns our function of some image files, and the plain one."""
    _, labels, names = plain.labelled(Path(SMALL, "test"))
    clip = plain.Clip(*plain.BASE)
    if name == "onnx":
        card: dict[str, Any] = {"folder": EXPORTED}
        exec(json.loads(Path(EXPORTED, "export.json").read_bytes())["onnx"]["lines"], card)
        card["session"] = plain.session(Path(EXPORTED, "onnx", "classifier.onnx"))
        return card["predict"], plain.onnx_classifier(clip, names, Path("plain.onnx"))
    if name == "PiccaLoss":
        net = plain.Clip(*plain.BASE).net
        loss = picca_engine.PiccaLoss(net, clip.tokenizer)
        stack.enter_context(loss.task(names))

        def train(step: Callable[..., None], files: list[Path]) -> None:
            step(clip.pixels(files), clip.prompts(names), labels[:1].expand(len(files)))

        steps = plain.stepper(net, loss.parameters(), loss), plain.distilling_stepper(clip.net)
        return partial(train, steps[0]), partial(train, steps[1])
    model, vectors = picca_engine.load_model(f"logs/{SMALL}", device="cpu"), clip.texts(names)
    if name == "classify":
        return model.classify, lambda files: (100 * clip.images(files) @ vectors.T).softmax(dim=1)
    return model.embed_images, clip.images


def measure(name: str) -> Iterator[tuple[int, float, float | None]]:
    """Yields each size with our seconds and the plain script's."""
    if SIZES[name] is not CALLS:
        for size in SIZES[name]:
            with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:
                timed, rival = commands(name, size, Path(scratch))
                yield size, timed(), rival and rival()
        return
    files = sorted(Path("photos100").iterdir())
    with ExitStack() as stack:
        functions = calls(name, stack)
        for size in CALLS:
            # The least of a few short calls leaves out the first, which warms up.
            rounds = [[call(each, files[:size]) for each in functions] for _ in range(3 if size == 1 else 1)]
            yield size, min(first for first, _ in rounds), min(second for _, second in rounds)


def table() -> str:
    rows = []
    for name, sizes in SIZES.items():
        row = [f"`{name}`", ", ".join(map(str, sizes))]
        for figures in (STORED.get(name, size) or {} for size in sizes):
            seconds, rival = figures.get("ours"), figures.get("plain")
            row += [f"{seconds:.3g}" if seconds else "", f"{seconds / rival:.2f}" if rival else ""]
        rows.append(row)
    return markdown(["Interface", "Images", "Small, s", "Ratio", "Large, s", "Ratio"], rows, words=2)


def main(xtail: str, scratch: str, *names: str) -> None:
    if unknown := set(names) - set(SIZES):
        raise SystemExit(f"{unknown.pop()} is no interface; choose from {', '.join(SIZES)}")
    root = Path(xtail).absolute()
    Path(scratch).mkdir(parents=True, exist_ok=True)
    os.chdir(scratch)
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "engine")))
    os.environ["PICCA_CACHE"] = str(Path("cache").absolute())
    # Otherwise the plain scripts would spend time on the network, which our commands do not.
    os.environ |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    hub.HF_HUB_OFFLINE = True
    if not Path(SMALL).exists():
        write_inputs(root)
    if not Path(EXPORTED).exists():
        # A machine's first run also embeds the certificate's prompts, which stay in the cache.
        STORED.put({"ours": round(to_first_step(SMALL), 3)}, "first run", TASKS[0])
        ours("export", SMALL, "--to", EXPORTED, "--onnx")
    for name in names or SIZES:
        for size, seconds, rival in measure(name):
            STORED.put({"ours": round(seconds, 3), "plain": rival and round(rival, 3)}, name, size)
    publish({"interfaces": table()})
    print(table())


if __name__ == "__main__":
    main(*sys.argv[1:])
