"""The model and the data of the stored samples, which are too large to store but can be made again exactly.

Folder 1 was written by the first release. When a release stores anything in a new way, add its samples beside
the old ones, and never touch those. From a checkout of that release:

    PYTHONPATH=.:engine python PATH/tests/formats/samples.py PATH/tests/formats/NUMBER
"""

import shutil
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import open_clip
import safetensors.torch
import torch

import picca_engine
from tests.resume.streams import STEPS, choosing, stop_after, write_stream
from tests.support.engine import new_run, train

HOME = Path("/home/me/project")
"""Where the samples say that they were made."""
SMALL = ("lora.rank=2", "lora.blocks=1", "method.kept_adapters=2", "method.k=4", "method.h=16")
SMALL += ("method.guard_rank=4", "head.name=ridge", "head.features=16", "model.pretrained=own")
WEIGHTS = "open_clip_model.safetensors"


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
    return profile


def copy_moving_paths(source, target, old, new):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.lock", "*.log", "snapshot.json"))
    for file in target.rglob("*.*"):
        if file.suffix != ".safetensors":
            text = file.read_text().replace(str(old), str(new))
            file.write_text(text.replace(f'"{socket.gethostname()}"', '"workstation"'))
    return target


def unpack(sample, folder):
    """A sample as its release wrote it, in a folder that `write_inputs` has filled."""
    copy = copy_moving_paths(sample, folder / sample.name, HOME, folder)
    if (copy / WEIGHTS).exists():
        base, changed = (safetensors.torch.load_file(one / WEIGHTS) for one in (folder / "model", sample))
        safetensors.torch.save_file(base | changed, copy / WEIGHTS)
    return copy


def store(target):
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        profile = write_inputs(scratch)
        overrides = (*choosing("picca", profile), *SMALL)
        finished, stopped = train(profile, *overrides), stop_after(STEPS + 1, new_run(profile, *overrides))
        picca_engine.export(finished.path, scratch / "export")
        for name, path in (("finished", finished.path), ("stopped", stopped.path)):
            copy_moving_paths(path, target / name, scratch, HOME)
        export = copy_moving_paths(scratch / "export", target / "export", scratch, HOME)
        # Of the merged model, only what training changed: the vocabulary alone takes 6 MB.
        base, merged = (safetensors.torch.load_file(scratch / one / WEIGHTS) for one in ("model", "export"))
        changed = {name: tensor for name, tensor in merged.items() if not tensor.equal(base[name])}
        safetensors.torch.save_file(changed, export / WEIGHTS)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
