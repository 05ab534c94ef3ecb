"""`gift` and `apr`: their terms against values worked out another way, and GIFT's drawing."""

import copy
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from torch.nn import functional

from picca_engine.data.stream import load_pairs
from picca_engine.data.tasks import pair_texts
from picca_engine.devices.placement import seeded
from picca_engine.errors import InputError, ignore_progress
from picca_engine.methods import gift_drawing
from picca_engine.methods.apr import match_drop
from picca_engine.methods.gift import consolidation
from picca_engine.methods.picca.memory import read_prompts
from picca_engine.methods.registry import check_method
from picca_engine.models.factory import build_model
from picca_engine.settings.loading import load_profile
from tests.resume.streams import assert_same_run, stop_after
from tests.support.engine import new_run, resume, train
from tests.support.libraries import write_model
from tests.support.steps import AsOnGpu, Stepper
from tests.support.tiny import write_tiny_profile


@pytest.fixture
def replay(tiny):
    return tiny.parent / "data" / "rest"


def in_second_task(bench):
    """A batch, once the model has moved since that task began, and the adapters as they were then."""
    bench.learn(0)
    start, batch = bench.adapters.snapshot(), bench.begin(1)
    bench.take_steps()
    return batch, start


def test_gift_s_terms_and_their_gradient_follow_the_formulas(workbench, replay):
    bench = workbench("gift", f"method.replay={replay}", "method.consolidation=3", "method.weight=0.7")
    (batch, start), model, parameters = in_second_task(bench), bench.model, bench.adapters.parameters()
    # A step takes all 28 pairs, and no term depends on their order.
    pairs = load_pairs(str(replay), None)
    texts = pair_texts(pairs, pairs.test)
    pixels = torch.stack([model.backbone.resizer(image.open()) for image in pairs.test.images])

    def logits():
        images = model.embed_images(model.prepare_images(pixels))
        return model.logit_scale * images @ model.embed_texts(model.prepare_texts(texts)).T

    with bench.adapters.as_of(start):
        teacher = logits()
    student, same = logits(), torch.tensor([[one == other for other in texts] for one in texts]).float()
    targets = 0.8 * same / same.sum(dim=1, keepdim=True) + 0.2 / len(texts)
    ways = ((teacher, student), (teacher.T, student.T))
    expected = {
        "distil": 0.7
        * sum(-4 * ((p / 2).softmax(1) * (q / 2).log_softmax(1)).sum(1).mean() for p, q in ways),
        "align": 0.25 * sum(-(targets * q.log_softmax(1)).sum(1).mean() for _, q in ways),
    }
    slopes = torch.autograd.grad(sum(expected.values()), list(parameters.values()), retain_graph=True)
    expected["pull"] = 3 * sum(
        (slope**2 / (slope**2).mean() * (now - start[name]) ** 2).sum()
        for slope, (name, now) in zip(slopes, parameters.items(), strict=True)
    )
    found = bench.method.losses(batch)
    del found["task"]
    assert all(term > 1e-3 for term in expected.values())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    ours, theirs = (
        torch.autograd.grad(sum(terms.values()), list(parameters.values())) for terms in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("size", [1.0, 1e-25])
def test_consolidation_weighs_by_the_gradient_s_shape_alone(size):
    # F is (9, 16, 0) / (25 / 3).
    change = torch.tensor([1.0, 2.0, 7.0])
    assert consolidation(size * torch.tensor([3.0, -4.0, 0.0]), change) == pytest.approx(3 * (9 + 64) / 25)
    assert consolidation(torch.zeros(3), change) == 0


def plain_clip(bench):
    """open_clip's own text tower and ours of the images, with the adapters as they stand merged in."""
    other = build_model(bench.profile, bench.model.placement)
    with torch.no_grad():
        for name, update in bench.updates().items():
            other.adapters.layers[name].base_layer.weight.add_(update)
    return other


def probability(model, images, tokens, batch, shift):
    """Of each image's true prompt among all the prompts, with that prompt's token embeddings shifted."""
    net = model.backbone.net

    def encode(embedded, ids):
        hidden = net.transformer(embedded + net.positional_embedding, attn_mask=net.attn_mask)
        return functional.normalize(
            net.ln_final(hidden)[range(len(ids)), ids.argmax(1)] @ net.text_projection
        )

    own = tokens[batch.matches]
    true = (encode(net.token_embedding(own) + shift, own) * images).sum(dim=1)
    every = (model.logit_scale * images @ encode(net.token_embedding(tokens), tokens).T).exp()
    rivals = every.sum(dim=1) - every[range(len(images)), batch.matches]
    return (model.logit_scale * true).exp() / ((model.logit_scale * true).exp() + rivals)


@pytest.mark.parametrize(
    ("overrides", "teachers"),
    [(["lora.blocks=0"], [0, 1]), (["method.teachers=1"], [1]), (["cache.memory_gb=0"], [0, 1])],
    ids=["all blocks", "the last block and teacher", "attacked at each step"],
)
def test_apr_s_term_follows_the_formula(workbench, overrides, teachers):
    bench, earlier = workbench("apr", "method.attack_steps=3", "method.attack_size=0.05", *overrides), []
    for task in range(2):
        bench.learn(task)
        earlier.append(plain_clip(bench))
    batch = bench.begin(2)
    bench.take_steps()
    student, expected = plain_clip(bench), 0
    prompts = [f"a photo of a {name}." for task in (2, 1, 0) for name in bench.tasks[task].classes]
    tokens = bench.model.backbone.tokenize(prompts)[0]
    table = student.backbone.net.token_embedding.weight
    for teacher in (earlier[place] for place in teachers):
        shift = still = torch.zeros(len(batch), tokens.shape[1], table.shape[1])
        seen = {model: model.embed_images(batch.images).detach() for model in (teacher, student)}
        for _ in range(3):
            shift = shift.clone().requires_grad_()
            (slope,) = torch.autograd.grad(
                probability(teacher, seen[teacher], tokens, batch, shift).sum(), shift
            )
            shift = shift.detach() - 0.05 * table.std() * slope.sign()
        theirs, ours = (
            probability(model, images, tokens, batch, still)
            - probability(model, images, tokens, batch, shift)
            for model, images in seen.items()
        )
        assert theirs.min() > 0
        expected += 2 * (theirs - ours).abs().mean().item()
    found = bench.method.losses(batch)["apr"]
    assert expected > 1e-3 and found.item() == pytest.approx(expected, rel=1e-2)
    assert all(bench.gradient_norms(found).values())


def test_apr_takes_no_gradient_from_a_gap_that_is_mere_rounding(workbench):
    """Or a task's first step would depend on the processor, and on the number of ranks."""
    bench = workbench("apr", "method.attack_steps=1")
    bench.learn(0)
    batch = bench.begin(1)

    def gradient_after_moving(size):
        with seeded(0), torch.no_grad():
            for parameter in bench.adapters.parameters().values():
                parameter.add_(size * torch.randn_like(parameter))
        return sum(bench.gradient_norms(bench.method.losses(batch)["apr"]).values())

    assert gradient_after_moving(1e-6) == 0 < gradient_after_moving(0.1)


def test_apr_s_rival_for_a_concept_is_the_false_caption_alone(workbench):
    batch = copy.copy(workbench("apr").begin(0))
    vars(batch).update(kind="concepts", matches=torch.tensor([1, 0]), phrases=np.zeros(2))
    images, attacked, *texts = functional.normalize(
        torch.randn(4, 2, 5, generator=torch.manual_seed(0)), dim=2
    )
    scale = batch.model.logit_scale
    expected = [
        softmax([scale * image @ true, scale * image @ false])[0]
        - np.exp(log_softmax([scale * image @ hard, scale * image @ false])[0])
        for image, true, false, hard in zip(images, texts[0].flip(0), texts[1], attacked, strict=True)
    ]
    assert match_drop(batch, images, torch.cat(texts), attacked).tolist() == pytest.approx(expected, abs=1e-5)


def test_apr_leaves_earlier_adapters_as_they_were_and_starts_a_fresh_one(workbench):
    bench = workbench("apr", "method.attack_steps=1")
    rank = bench.profile.lora.rank
    bench.learn(0)
    first = bench.adapters.absorbed()
    assert not any(update.any() for update in bench.updates(bench.adapters.snapshot()).values())
    bench.learn(1)
    for name, both in bench.adapters.absorbed().items():
        side = int(name.endswith("up"))
        assert both.shape[side] == 2 * rank and both.narrow(side, 0, rank).equal(first[name])


@pytest.mark.parametrize("kind", ["transformers-clip", "transformers-siglip", "gpu"])
def test_apr_s_attack_reaches_other_towers(tmp_path, kind):
    model = {} if kind == "gpu" else write_model(kind, tmp_path / "base")
    profile = write_tiny_profile(tmp_path, ("low", "mid"), model=model)
    overrides = ("method.attack_steps=2", "train.micro_batch=4")
    stepper = Stepper(profile, *overrides, method="apr", placement=AsOnGpu() if kind == "gpu" else None)
    stepper.in_second_task()
    (earlier,) = stepper.learner.method.earlier
    assert earlier.judge(next(stepper.batches))[1].min() > 0
    assert stepper.step()[0]["apr"] > 0


@pytest.mark.parametrize("method", ["gift", "apr"])
def test_they_train_the_text_tower_alone(tiny, replay, method):
    own = [f"method.replay={replay}"] if method == "gift" else ["method.attack_steps=1"]
    stepper = Stepper(tiny, "lora.towers=text", *own, method=method).in_second_task()
    losses, finite = stepper.step()
    assert finite and len(losses) > 1 and all(losses.values())


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """A real Stable Diffusion, with random weights, that draws 16 × 16 pixels."""
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(0)
    letters = [chr(code) + end for code in range(33, 127) for end in ("", "</w>")]
    vocabulary = {token: place for place, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    small = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = {
        "unet": UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            cross_attention_dim=8,
            attention_head_dim=2,
            **small,
        ),
        "vae": AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **small
        ),
        "text_encoder": CLIPTextModel(CLIPTextConfig(vocab_size=190, bos_token_id=0, eos_token_id=1, **text)),
        "tokenizer": CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        "scheduler": DDIMScheduler(clip_sample=False, steps_offset=1),
    }
    folder = tmp_path_factory.mktemp("pipeline")
    StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def drawing(pipeline, tmp_path, monkeypatch):
    """Overrides that draw 6 pairs from two public names, into an empty cache, and the prompts drawn."""
    painted, paint = [], gift_drawing.Painter.paint

    def painting(painter, orders, report):
        pixels = paint(painter, orders, report)
        painted.extend(prompt for prompt, _ in orders)
        return pixels

    monkeypatch.setenv("PICCA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(gift_drawing, "anchor_names", lambda _: ["cat", "ship"])
    monkeypatch.setattr(gift_drawing.Painter, "paint", painting)
    return [f"method.generator={pipeline}", "method.generator_steps=2", "method.pairs=6"], painted


def test_each_image_is_drawn_once_though_drawing_is_stopped(workbench, drawing):
    overrides, painted = drawing
    bench, reports = workbench("gift", *overrides), []

    def stopping(what, done, total):
        reports.append((what, done, total))
        if reports.count(("drawing images", 4, 6)) == 2:
            raise KeyboardInterrupt

    bench.reader.progress = stopping
    with pytest.raises(KeyboardInterrupt):
        bench.begin(0)
    assert len(painted) == 4
    bench.reader.progress = ignore_progress
    bench.learn(0)
    assert len(painted) == 6 and set(painted) == {"a photo of a cat.", "a photo of a ship."}
    bench.begin(1)
    taught = set(read_prompts(bench.method.carried["prompts"]))
    assert taught == {f"a photo of a {name}." for name in ("zero", "one", "two")}
    assert set(painted[6:]) & taught and set(painted[6:]) <= taught | set(painted[:6])


def test_a_run_on_drawn_pairs_resumes_exactly_even_without_its_cache(drawing, pipeline, tmp_path):
    (overrides, painted), profile = drawing, write_tiny_profile(tmp_path, ("low", "mid"))
    overrides = ["method.name=gift", *overrides, "monitor.enabled=false"]
    whole, cut = train(profile, *overrides), stop_after(6, new_run(profile, *overrides))
    assert len(painted) == 12
    shutil.rmtree(tmp_path / "cache")
    assert resume(cut) == 0
    assert painted[12:] == painted[6:12]
    assert_same_run(cut, whole)
    assert f"gift replays images drawn by {pipeline} in 2 steps" in whole.summary()["notes"]


def test_results_name_the_images_that_were_replayed(tiny, replay):
    run = train(tiny, "method.name=gift", f"method.replay={replay}", "train.steps=1", "monitor.enabled=false")
    assert any(f"gift replays captioned images from {replay}" in note for note in run.summary()["notes"])


def test_black_images_are_dropped(workbench, drawing, monkeypatch):
    paint = gift_drawing.Painter.paint

    def no_cats(painter, orders, report):
        return paint(painter, orders, report) * ("cat" not in orders[0][0])

    monkeypatch.setattr(gift_drawing.Painter, "paint", no_cats)
    bench = workbench("gift", *drawing[0], "method.pairs=8")
    pixels, prompts = gift_drawing.draw_pairs(bench.method.settings, bench.feed_of(0), [])
    assert (
        prompts == [prompt for prompt in drawing[1] if "ship" in prompt] and len(pixels) == len(prompts) < 8
    )
    monkeypatch.setattr(gift_drawing, "anchor_names", lambda _: ["cat"])
    with pytest.raises(InputError, match=r"8 of the 8 images .* are black"):
        bench.begin(0)


def test_gift_refuses_a_source_that_cannot_work(tiny, replay, tmp_path, monkeypatch, workbench):
    def refused(message, *overrides):
        with pytest.raises(InputError, match=message):
            check_method(load_profile(tiny, ["method.name=gift", *overrides]))

    refused(r"needs pairs to replay; set method\.replay")
    refused("both set", f"method.replay={replay}", "method.generator=some/pipeline")
    refused(r"method\.replay: .*gone", f"method.replay={tmp_path / 'gone'}")
    refused("no folder with a model_index.json", f"method.generator={tmp_path}")
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "Nothing"}))
    with pytest.raises(InputError, match=r"method\.generator: .* cannot be loaded"):
        workbench("gift", f"method.generator={tmp_path}").begin(0)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    refused(r'pip install "\.\[generator\]"', "method.generator=some/pipeline")
