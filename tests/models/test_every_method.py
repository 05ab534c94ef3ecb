"""A real open_clip ViT in the real engine, under every method."""

import pytest
import safetensors.torch
import torch

from picca_engine.methods.registry import built_in_method
from picca_engine.settings.methods import BUILT_IN_METHODS
from picca_engine.training.learner import Learner
from picca_engine.training.step import Optimiser
from tests.support.engine import train
from tests.support.steps import quickly


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_frozen_weights_stay_and_every_adapter_gets_a_gradient(method, profile_of, monkeypatch):
    profile, learners, reached = profile_of("open_clip-clip"), [], set()
    begin_task, gradients = Learner.begin_task, Optimiser.gradients

    def watch_task(learner, feed):
        learners.append(learner)
        begin_task(learner, feed)

    def watch_gradients(optimiser, total):
        parameters = learners[-1].method.trainable()
        slopes = torch.autograd.grad(total, list(parameters.values()), retain_graph=True)
        reached.update(name for name, slope in zip(parameters, slopes, strict=True) if slope.any())
        return gradients(optimiser, total)

    monkeypatch.setattr(Learner, "begin_task", watch_task)
    monkeypatch.setattr(Optimiser, "gradients", watch_gradients)
    sizes = ["train.steps=2", "lora.blocks=0", "head.features=64"]
    run = train(profile, *quickly(profile, method), *sizes)

    model = learners[-1].model
    adapters = model.adapters
    trained = {
        "keeplora": {name for name in adapters.parameters() if "lora_B" in name},
        "lada": set(learners[-1].method.parameters()),
    }.get(method, set(learners[-1].method.trainable()))
    assert reached == (trained if built_in_method(method).trains else set())
    assert method in ("keeplora", "lada") or set(adapters.parameters()) <= trained
    assert run.summary()["skipped_steps"] == 0
    net = model.backbone.net
    assert all(".lora_" in name for name, weight in net.named_parameters() if weight.requires_grad)
    # These fold adapters into the weights by design, and keep the first ones for `off`.
    with adapters.off() if method in ("picca", "c-clip", "apr", "keeplora") else torch.no_grad():
        frozen = {
            name.replace(".base_layer", ""): tensor
            for name, tensor in net.state_dict().items()
            if ".lora_" not in name
        }
    saved = safetensors.torch.load_file(profile.parent / "base" / "open_clip_model.safetensors")
    torch.testing.assert_close(model.backbone.library_state(frozen), saved, rtol=0, atol=0)
