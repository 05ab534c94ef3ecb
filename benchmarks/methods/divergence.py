"""How far each run's plain model has moved its answers on its first held-out set.

    python -m benchmarks.methods.divergence RUN...

It prints the mean KL divergence from the untouched model's softmax. A few hundred images show that
far more finely than they show a change in accuracy.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.api.restore import restore_encoder
from picca_engine.api.task_ends import find_task_end
from picca_engine.batches.images import ImageReader
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.stream import load_entry
from picca_engine.data.tasks import fill
from picca_engine.devices.choosing import place
from picca_engine.errors import ignore_progress


@torch.no_grad()
def divergence(run: RunFolder) -> float:
    profile = run.profile()
    model = restore_encoder(find_task_end(run), place(profile.train), ignore_progress)
    (task,) = load_entry(profile.benchmark.holdout[0], profile.benchmark, ignore_progress)
    reader = ImageReader(model, profile, ignore_progress)
    prompts = model.prepare_texts([fill(task.templates[0], name) for name in task.classes])

    def answers() -> Tensor:
        images = reader.embed(task.test.images, "embedding", cached=True)
        return (model.logit_scale * images @ model.embed_texts(prompts).T).log_softmax(dim=1)

    with model.adapters.off():
        before = answers()
    return functional.kl_div(answers(), before, reduction="batchmean", log_target=True).item()


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        print(f"{divergence(RunFolder(Path(folder))):.3f} {folder}")
