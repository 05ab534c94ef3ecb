"""What the default X-TAIL step asks of a GPU, counted on any machine.

    python -m benchmarks.counts

No count depends on a tower's width, so a narrow model of ViT-B/16's depth takes the GPU's path on the CPU.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

from picca_engine.batches.feed import Feed
from picca_engine.batches.images import ImageReader
from picca_engine.data.images import PixelImage
from picca_engine.data.prompts import DEFAULT_TEMPLATES, label_space, official, spoken
from picca_engine.data.tasks import Split, Task, fill
from picca_engine.devices.placement import Placement
from picca_engine.devices.recording import Recorder
from picca_engine.errors import Progress, ignore_progress
from picca_engine.jobs.progress import showing_progress
from picca_engine.methods.base import Context
from picca_engine.methods.registry import build_method
from picca_engine.models.encoder import Texts, lay_out
from picca_engine.models.factory import build_model
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import Profile
from picca_engine.training.learner import Learner
from picca_engine.training.step import TaskTraining

NARROW = {
    "embed_dim": 64,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 24, "head_width": 24, "layers": 12},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 1, "layers": 12},
}
# They only describe memory anew, though their schemas do not say so.
UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "lift_fresh"}


class Launches(TorchDispatchMode):
    """Counts the operations that are not views."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += is_launch(func)
        return func(*args, **(kwargs or {}))


def is_launch(func: Any) -> bool:
    return (
        not func.is_view and func.overloadpacket.__name__ not in UNMARKED_VIEWS and func.namespace == "aten"
    )


class _AsOnGpu(Placement):
    saves_launches = True

    def put(self, values: Any) -> Any:
        """Copies the values, as that is a launch on a GPU."""
        return super().put(values).clone()


class _CountedRecorder(Recorder):
    """Counts a graph's replay as one launch, and leaves the recorded results standing."""

    launches: Launches

    @contextmanager
    def capture(self, pool: Any = None) -> Iterator[Any]:
        yield SimpleNamespace(pool=lambda: None, replay=self._count)

    def side_stream(self) -> Any:
        return nullcontext()

    def _count(self) -> None:
        self.launches.count += 1


class _TextsKnown(Exception):
    """Ends a step as soon as its texts are known."""


def xtail_shaped(folder: Path) -> tuple[Profile, list[Task]]:
    """Returns X-TAIL's profile and class names, with the narrow model and a blank image for each class."""
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": NARROW, "preprocess_cfg": {}}))
    narrow = [f"model.name=local-dir:{folder}", "model.pretrained=none", "cache.enabled=false"]
    profile = load_profile("xtail", [*narrow, "train.workers=0"])
    tasks = []
    blank = PixelImage("blank", np.zeros((32, 32), dtype=np.uint8))
    for name in profile.benchmark.task_names():
        classes = [fill(official()[name].get("xtail_name", "{}"), spoken(raw)) for raw in label_space(name)]
        rows = range(max(len(classes), profile.train.batch_size))
        train = Split([blank for _ in rows], [row % len(classes) for row in rows])
        tasks.append(Task(name, "classes", train, train, classes, DEFAULT_TEMPLATES))
    return profile, tasks


def count_step(folder: Path, progress: Progress) -> dict[str, float]:
    """Counts texts at every step of all tasks, and operations over a refresh interval of the last."""
    profile, tasks = xtail_shaped(folder)
    model = build_model(profile, _AsOnGpu(precision="bf16"))
    model.recorder = recorder = _CountedRecorder()
    model.backbone.tune(model.adapters, model.placement, recorder, 0)
    reader = ImageReader(model, profile, ignore_progress)
    learner = Learner(build_method(Context(profile, model, reader)))
    shapes: list[tuple[int, ...]] = []
    tokens = 0

    def look_at(texts: Texts, *, shared: bool) -> None:
        nonlocal tokens
        shapes.append(lay_out(texts.lengths).texts.shape)
        tokens += int(texts.lengths.sum())
        raise _TextsKnown

    for index, task in enumerate(tasks):
        progress("counting X-TAIL's step", index, len(tasks))
        feed = Feed(task, index, profile.train.steps_for(len(task.train)), tasks[:index], reader, profile)
        if not index:
            learner.start(feed)
        learner.begin_task(feed)
        vars(model)["embed_texts"] = look_at
        for batch in feed.batches():
            with suppress(_TextsKnown):
                learner.method.losses(batch)
        del vars(model)["embed_texts"]
        if task is not tasks[-1]:
            learner.end_task(feed)

    def operations(*, cuda_graphs: bool) -> float:
        recorder.enabled = cuda_graphs
        recorder.launches = Launches()
        steps = TaskTraining(learner.method, lambda step: profile.train.learning_rate).steps(
            feed.batches(), lambda *_: None
        )
        interval = dict(profile.method)["refresh_every"]
        for _ in range(2):
            next(steps)
        recorder.launches.count = 0
        with recorder.launches:
            for _ in range(interval):
                next(steps)
        return recorder.launches.count / interval

    return {
        "operations_per_step": operations(cuda_graphs=profile.train.cuda_graphs),
        "operations_per_step_without_graphs": operations(cuda_graphs=False),
        "padding_share": 1 - tokens / sum(rows * width for rows, width in shapes),
        "text_shapes": len(set(shapes)),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, showing_progress() as shown:
        print(json.dumps(count_step(Path(scratch), shown)))
