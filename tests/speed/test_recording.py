"""Recorded steps without a GPU: a stand-in for CUDA graphs repeats the same operations on the same memory."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from picca_engine.devices.recording import Recorder
from tests.support.steps import PAPERS_PROMPT_TERM, AsOnGpu, Stepper, distance


class Graph(TorchDispatchMode):
    replays = 0

    def capture_begin(self, pool, capture_error_mode):
        self.operations = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self.operations.append((func, *given, [one.data for one in tensors_of(result)]))
        return result

    def replay(self):
        Graph.replays += 1
        for func, args, kwargs, kept in self.operations:
            for old, new in zip(kept, tensors_of(func(*args, **kwargs)), strict=True):
                old.copy_(new)


def tensors_of(result):
    return [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]


@pytest.fixture(autouse=True)
def _graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(Recorder, "side_stream", nullcontext)
    monkeypatch.setattr(Graph, "replays", 0)


@pytest.mark.parametrize(
    ("method", "overrides", "replays"),
    [
        ("picca", ["method.refresh_every=3", "method.alpha=0.01", "train.augment=true"], 26),
        ("picca", ["train.precision=bf16"], 28),
        ("picca", ["lora.blocks=0", "lora.targets=attention"], 28),
        ("picca", ["lora.towers=image", "method.lambda1=0", "method.lambda2=0", *PAPERS_PROMPT_TERM], 18),
        ("picca", ["train.micro_batch=3"], 8),
        ("zscl", [], 20),
        ("c-clip", [], 20),
    ],
)
def test_replayed_steps_are_the_eager_ones_task_after_task(tiny, method, overrides, replays):
    placement = AsOnGpu(precision="bf16" if "train.precision=bf16" in overrides else "fp32")
    recorded, eager = (
        Stepper(tiny, *overrides, f"train.cuda_graphs={kind}", method=method, placement=placement)
        for kind in ("true", "false")
    )
    found = []
    for stepper in (recorded, eager):
        stepper.learner.start(stepper.feed(0))
        feed, losses = stepper.shake(1).begin(0), stepper.losses(5)
        stepper.learner.end_task(feed)
        stepper.begin(1)
        found.append((losses + stepper.losses(4), stepper.gradients()))
    assert Graph.replays == 2 * replays
    assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-6)
    assert distance(found[0][1], found[1][1]) < 1e-4


def test_after_a_failed_capture_training_says_so_and_goes_on_eagerly(tiny, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Graph, "capture_begin", refuse)
    fallen, eager = (
        Stepper(tiny, f"train.cuda_graphs={kind}", placement=AsOnGpu()).in_second_task()
        for kind in ("true", "false")
    )
    warnings = []
    fallen.model.warn = warnings.append
    assert_close(fallen.losses(3), eager.losses(3), rtol=0, atol=0)
    (warning,) = warnings
    assert "not permitted" in warning


def test_a_replayed_pass_can_be_differentiated_twice():
    recorder, x = Recorder(), torch.tensor([1.0, 2.0], requires_grad=True)
    recorder.enabled = True
    with recorder.step():
        cubes = recorder.run("cubes", lambda inputs: (inputs["x"] ** 3, None), {"x": x})[0]
        first, second = (torch.autograd.grad(cube, x, retain_graph=True)[0] for cube in cubes)
    assert (first.tolist(), second.tolist(), Graph.replays) == ([3, 0], [0, 12], 3)
