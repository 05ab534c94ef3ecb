"""The stored samples, their images, and their model, which is too large to store and so is made again.

Each folder here holds what one release wrote: `1` is of the first, and the others are named by commit. Never
touch them. When a release stores anything in a new way, add its samples, from a checkout of that release:

    PYTHONPATH=.:engine python PATH/tests/formats/samples.py PATH/tests/formats/COMMIT
"""

import json
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import open_clip
import safetensors.torch
import torch

import picca_engine
from tests.resume.streams import STEPS, choosing, stop_after, write_stream
from tests.support.engine import new_run, resume

HOMES = ("/home/me/project", "/tmp/picca-sample")
"""Where the samples say that they were made."""
SMALL = ("lora.rank=2", "lora.blocks=1", "method.kept_adapters=2", "method.k=4", "method.h=16")
SMALL += ("method.guard_rank=4", "model.pretrained=own", "train.learning_rate=0.02")
WEIGHTS = "open_clip_model.safetensors"
COMMANDS = {
    "predict": "predict finished data/low/test data/rest/test/nine --top 6",
    "predict-labels": "predict continued data/high/test --labels six,One,cat --after mid",
    "diff": "diff finished",
    "diff-since": "diff finished --since low",
    "diff-parent": "diff continued",
    "diff-stored": "diff continued --stored",
    "audit": "audit continued --pairs low --pairs high --pairs rest",
    "audit-export": "audit export --base local-dir:model --pairs data/mid/test",
}
"""With --json, in the folder that holds the samples and their inputs. `outputs/` has what each printed."""


def write_inputs(folder):
    """numpy promises that RandomState's numbers never change; torch makes no such promise."""
    profile, draws = write_stream(folder, ("low", "mid")), np.random.RandomState(0)
    shapes = open_clip.create_model(f"local-dir:{folder / 'model'}").state_dict()
    weights = {
        name: torch.tensor(
            draws.standard_normal(shapes[name].shape) / 5 + ("ln_" in name and "weight" in name)
        )
        for name in sorted(shapes)
    }
    weights["logit_scale"] = torch.tensor(3.0)
    weights = {name: tensor.float() for name, tensor in weights.items()}
    safetensors.torch.save_file(weights, folder / "model" / WEIGHTS)
    # Runs know an image by its bytes, and Pillow's releases compress the same digits differently.
    shutil.unpack_archive(Path(__file__).with_name("images.zip"), folder)
    (folder / "later.toml").write_text("[[benchmark.tasks]]\nname = 'high'\npath = 'data/high'")
    return profile


def unpack(sample, folder):
    """A sample as its release would have written it in `folder`, which `write_inputs` has filled."""
    copy = Path(shutil.copytree(sample, folder / sample.name, ignore=shutil.ignore_patterns("snapshot.json")))
    run_id = (
        json.loads((copy / "run.json").read_bytes()).get("id", "") if (copy / "run.json").exists() else ""
    )
    for file in (file for file in copy.rglob("*.*") if file.suffix != ".safetensors"):
        stored = file.read_bytes()
        moved = re.sub("|".join(HOMES).encode(), lambda _: bytes(folder), stored)
        if moved != stored:
            file.write_bytes(_sealed_again(moved, file.suffix, "" if file.name == "run.json" else run_id))
    if (copy / WEIGHTS).exists():
        base, changed = (safetensors.torch.load_file(one / WEIGHTS) for one in (folder / "model", sample))
        safetensors.torch.save_file(base | changed, copy / WEIGHTS)
    return copy


def _sealed_again(content, suffix, run_id):
    def checksum(text):
        return b"%08x" % zlib.crc32(text, zlib.crc32(run_id.encode()))

    if suffix == ".toml":
        text, mark, rest = content.partition(b"\n# crc32 ")
        return text + mark + checksum(text) + rest[8:] if mark else content
    pattern = (
        rb'(?m)^(\{"crc32":")\w{8}(",)(.*)' if suffix == ".jsonl" else rb'(?s)^(\{"crc32":")\w{8}(",)(.*)'
    )
    return re.sub(pattern, lambda match: match[1] + checksum(match[3]) + match[2] + match[3], content)


def store(target):
    home = Path(HOMES[-1])
    home.mkdir()
    profile = write_inputs(home)
    overrides = (*choosing("picca", profile), *SMALL)
    with mock.patch("socket.gethostname", lambda: "workstation"):
        resume(new_run(profile, *overrides, logs=home, name="finished"))
        stop_after(STEPS + 1, new_run(profile, *overrides, logs=home, name="stopped"))
        resume(new_run(home / "later.toml", parent=home / "finished", logs=home, name="continued"))
    picca_engine.export(home / "finished", home / "export")
    litter = shutil.ignore_patterns("*.lock", "*.log", "heartbeat*")
    for name in ("finished", "stopped", "continued", "export"):
        shutil.copytree(home / name, target / name, ignore=litter)
    # Of the merged model, only what training changed: the vocabulary alone takes 6 MB.
    base, merged = (safetensors.torch.load_file(home / one / WEIGHTS) for one in ("model", "export"))
    changed = {name: tensor for name, tensor in merged.items() if not tensor.equal(base[name])}
    safetensors.torch.save_file(changed, target / "export" / WEIGHTS)
    (target / "outputs").mkdir()
    for name, command in COMMANDS.items():
        words = [sys.executable, "-m", "picca_tui", *command.split(), "--json"]
        printed = subprocess.run(words, cwd=home, check=True, stdout=subprocess.PIPE).stdout
        (target / "outputs" / f"{name}.json").write_bytes(printed)
    shutil.rmtree(home)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
