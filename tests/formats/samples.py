"""The model and the data of the stored samples, which are too large to store but can be made again exactly.

When a format changes, store new samples beside the old ones, and never touch those:

    python -m tests.formats.samples tests/formats/FORMAT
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

from tests.resume.streams import STEPS, choosing, stop_after, write_stream
from tests.support.engine import new_run, train

HOME = Path("/home/me/project")
"""Where the samples say that they were made."""
SMALL = ("lora.rank=2", "lora.blocks=1", "method.kept_adapters=2", "method.k=4", "method.h=16")
SMALL += ("method.guard_rank=4", "head.name=ridge", "head.features=16", "model.pretrained=own")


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
    safetensors.torch.save_file(weights, folder / "model" / "open_clip_model.safetensors")
    return profile


def copy_moving_paths(source, target, old, new):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.lock", "*.log", "snapshot.json"))
    for name in ("profile.toml", "run.json", "summary.json", "events.jsonl"):
        text = (target / name).read_text().replace(str(old), str(new))
        (target / name).write_text(text.replace(f'"{socket.gethostname()}"', '"workstation"'))
    return target


def store(target):
    with tempfile.TemporaryDirectory() as scratch:
        profile = write_inputs(Path(scratch))
        overrides = (*choosing("picca", profile), *SMALL)
        finished, stopped = train(profile, *overrides), stop_after(STEPS + 1, new_run(profile, *overrides))
        for name, run in (("finished", finished), ("stopped", stopped)):
            copy_moving_paths(run.path, target / name, scratch, HOME)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
