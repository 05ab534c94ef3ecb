"""`keeplora` and `lada`, against their formulas."""

import math
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from open_clip.transformer import ResidualAttentionBlock
from torch.nn import functional

from picca_engine.errors import InputError
from picca_engine.evaluation.heads import HeadInputs, LadaHead
from picca_engine.methods.base import under
from picca_engine.methods.keeplora import principal_inputs, widened
from picca_engine.methods.lada import Branch, text_mlps
from picca_engine.settings.catalogue import CATALOGUE
from picca_engine.settings.loading import load_profile
from picca_engine.settings.methods import LadaSettings
from picca_engine.training.preparation import _steps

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


def test_lada_s_adapter_has_as_many_parameters_as_the_published_one():
    branch = Branch(512, LadaSettings())
    assert 12 * sum(parameter.numel() for parameter in branch.parameters()) == 215_244


@pytest.mark.parametrize("adapter", ["published", "simple"])
def test_lada_s_branch_reads_the_residual_stream_unless_it_is_simple(adapter):
    block = ResidualAttentionBlock(8, 2)
    torch.nn.init.normal_(block.ln_2.weight)
    net = torch.nn.ModuleDict({"text": torch.nn.ModuleDict({"resblocks": torch.nn.ModuleList([block])})})
    (mlp,) = text_mlps(SimpleNamespace(backbone=SimpleNamespace(net=net, text_tower="text")), 0)
    branch, hidden = Branch(8, LadaSettings(adapter=adapter)), torch.randn(3, 8)
    torch.nn.init.normal_(branch[-1].weight)
    alone = block.mlp(block.ln_2(hidden))
    with ExitStack() as hooks:
        branch.attach(mlp, hooks)
        added = block.mlp(block.ln_2(hidden)) - alone
    assert torch.allclose(added, branch(hidden if adapter == "published" else block.ln_2(hidden)), atol=1e-5)


def planned_steps(name, method):
    profile = load_profile(name, [f"method.name={method}"])
    benchmark = profile.benchmark
    steps = {}
    for entry in benchmark.tasks:
        sizes = CATALOGUE[entry.name].sizes
        size = sizes.get(benchmark.rules.published_splits) or next(iter(sizes.values()))
        images = benchmark.shots * size.classes if benchmark.shots else size.train
        steps[entry.name] = _steps(entry, SimpleNamespace(train=range(images)), profile)
    return steps


def test_rivals_take_their_published_numbers_of_steps_under_the_shipped_profiles():
    assert list(planned_steps("xtail", "lada").values()) == [
        1000,
        250,
        360,
        300,
        780,
        130,
        600,
        100,
        1470,
        1000,
    ]
    assert sum(planned_steps("xtail-full", "lada").values()) == 42_268
    assert sum(planned_steps("mtil", "keeplora").values()) == 43_160
    for name, method, steps in [
        ("xtail", "keeplora", 500),
        ("mtil-coop-16shot", "zscl", 1000),
        ("xtail-full", "picca", 1000),
    ]:
        assert set(planned_steps(name, method).values()) == {steps}


@pytest.mark.parametrize("method", ["lora", "zscl", "gift", "lada", "keeplora"])
def test_a_rival_adapts_every_block_on_a_benchmark(method):
    assert load_profile("xtail", [f"method.name={method}"]).lora.blocks == 0


def test_a_fallback_yields_to_the_profile_and_its_mistakes_are_named():
    assert load_profile("mtil-coop", ["train.steps=7"]).train.epochs is None
    assert load_profile("mtil", ["train.epochs=2"]).train.steps is None
    for mistake, message in [
        ("fallback.train.step=5", "did you mean fallback.train.steps"),
        ("fallback.train.steps=0", "fallback.train.steps is 0; use 1 or more"),
        ("fallback.model.name=x", "takes only the tables"),
    ]:
        with pytest.raises(InputError, match=message):
            load_profile("mtil", ["method.name=zscl", mistake])


def test_a_stored_run_keeps_its_own_length_and_adapter(tmp_path):
    (tmp_path / "run.json").write_text("{}")

    def stored(method):
        (tmp_path / "profile.toml").write_text(
            f'format = 1\n[model]\n[method]\nname = "{method}"\n'
            '[benchmark]\nprotocol = "mtil"\ntasks = [{name = "mnist"}]'
        )
        return load_profile(tmp_path / "profile.toml")

    assert stored("zscl").train.steps is None
    assert stored("lada").method.adapter == "simple"


def test_a_counted_epoch_sees_every_image(workbench):
    bench = workbench("lora", "train.batch_size=10", "benchmark.tasks.0.epochs=1")
    feed = bench.feed_of(0)
    batches = [feed._indices(step) for step in range(math.ceil(len(feed.task.train) / 10))]
    assert len(feed.task.train) % 10
    assert {len(set(batch)) for batch in batches} == {10}
    assert set(np.concatenate(batches)) == set(range(len(feed.task.train)))
