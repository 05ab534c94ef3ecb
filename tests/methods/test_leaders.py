"""`keeplora` and `lada`, against their formulas."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from picca_engine.evaluation.heads import HeadInputs, LadaHead
from picca_engine.methods.base import under
from picca_engine.methods.keeplora import principal_inputs, widened
from picca_engine.settings.loading import load_profile

XTAIL = "benchmark.protocol=xtail"


def test_keeplora_protects_a_weight_s_leading_inputs_and_then_the_fewest_that_hold_a_task():
    weight = torch.diag(torch.tensor([1.0, 3.0, 2.0, 0.5]))[:3]
    assert principal_inputs(weight, 0.95).abs().argmax(dim=0).tolist() == [1, 2]
    basis = principal_inputs(weight, 0.1)
    assert basis.abs().argmax(dim=0).tolist() == [1]
    moment = torch.diag(torch.tensor([30.0, 50.0, 5.0, 15.0]))
    assert widened(basis, moment, 0.4).shape[1] == 1
    assert widened(basis, moment, 0.9).abs().argmax(dim=0).tolist() == [1, 0, 3]


def test_keeplora_s_update_leaves_the_protected_inputs_alone(workbench):
    bench = workbench("keeplora", "method.input_share=0.9", "method.image_share=0.3")
    bench.learn(0)
    protected = under("basis.", bench.method.carried)
    bench.begin(1)
    start, end = bench.adapters.snapshot(), bench.take_steps()[-1]
    assert all(torch.equal(start[name], end[name]) for name in start if "lora_A" in name)
    for layer, update in bench.updates(end).items():
        assert (update @ protected[layer]).norm() < 1e-3 * update.norm(), layer


def test_lada_s_loss_is_cross_entropy_on_text_and_memory_with_weighted_samples(workbench):
    # With as many Gaussians as images, the samples are the images' own features.
    bench = workbench("lada", XTAIL, "method.components=8", "method.beta=3", "train.augment=false")
    bench.learn(0)
    batch = bench.begin(1)
    found, head = bench.method.losses(batch), under("head.", bench.method.carried)
    bench.method.after_step(batch)

    old, new = (bench.reader.embed(task.train.images, "", cached=False) for task in bench.tasks[:2])
    texts = bench.model.logit_scale * bench.feed.phrases.bank.embed_all()
    old_labels, new_labels = (np.array(task.train.labels) for task in bench.tasks[:2])
    memories = [*head["memory"][:, :8], *(new[new_labels == label] for label in range(3))]

    def error(image, label):
        near = torch.stack([(-3 * (1 - memory @ image)).exp().sum() for memory in memories])
        return -(torch.cat([head["vectors"], texts]) @ image + near).log_softmax(dim=0)[label].item()

    rows = len(batch) + len(old)
    task = sum(error(new[index], 3 + new_labels[index]) for index in batch.indices) / rows
    replay = 64 / 8 * sum(map(error, old, old_labels)) / rows
    assert (found["task"].item(), found["replay"].item()) == pytest.approx((task, replay), rel=1e-3)


def test_lada_leaves_the_model_and_finished_classes_as_they_were(workbench):
    bench = workbench("lada", XTAIL)
    untouched = bench.feed_of(0).phrases.bank.embed_all()
    bench.learn(0)
    first = under("head.", bench.method.carried)
    assert not torch.allclose(functional.normalize(first["vectors"]), untouched, atol=1e-3)
    bench.learn(1)
    assert torch.equal(bench.feed_of(0).phrases.bank.embed_all(), untouched)
    for name in ("vectors", "memory"):
        assert torch.equal(bench.method.carried[f"head.{name}"][:3], first[name])


def test_lada_s_memory_speaks_only_where_a_tuned_vector_beats_the_unlearned_labels():
    tensors = {
        "vectors": torch.tensor([[2.0, 0.0], [1.9, 0.0]]),
        "memory": torch.tensor([[[0.0, 1.0]], [[1.0, 0.0]]]),
        "weights": torch.ones(2, 1),
        "sharpness": torch.tensor(1.0),
    }
    head, image = LadaHead(tensors, [("a", "x"), ("a", "y")], 0.8), torch.tensor([[1.0, 0.0]])
    logits = torch.tensor([[0.0, 0.0, 1.95], [0.0, 0.0, 2.05]])
    assert head.blend(HeadInputs(logits, image.expand(2, -1)), [[0], [1], []]).scores.argmax(
        dim=1
    ).tolist() == [
        1,
        2,
    ]


def test_a_recipe_lies_beneath_what_the_profile_states():
    def lengths(*overrides):
        profile = load_profile("xtail", ["method.name=lada", *overrides])
        entry = profile.benchmark.entry_of("mnist")
        return profile.train.epochs, entry.epochs, entry.augment, profile.train.crop_area

    assert lengths() == (30, 200, False, 0.08)
    assert lengths("train.epochs=3") == (3, None, False, 0.08)
    assert lengths("train.steps=5", "train.augment=true") == (None, None, None, 0.08)
