"""Each fast path against the plain way to the same numbers."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, strategies
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch.nn import functional
from torch.testing import assert_close
from transformers import BertConfig, BertModel

from picca_engine.batches import texts
from picca_engine.batches.texts import TextBank
from picca_engine.devices.placement import Placement, seeded
from picca_engine.evaluation.evaluate import FeatureCache, evaluate
from picca_engine.evaluation.live import LiveSamples
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.sets import TestSets
from picca_engine.geometry.cca import LEAST_ITERATED_RIDGE, iterated_whitener, mean_variance, moment, whitener
from picca_engine.jobs.bench.clock import MemoryMeter, flop_counter
from picca_engine.jobs.bench.geometry import Geometry, LiteralGeometry
from picca_engine.jobs.bench.workload import Plain, Workload
from picca_engine.methods.base import Method, RunningState
from picca_engine.models.adapters import Adapters
from picca_engine.models.bridge import Bridge
from picca_engine.models.encoder import DualEncoder, Texts, lay_out
from picca_engine.settings.methods import PiccaSettings
from picca_engine.settings.profile import LoraSettings, TrainSettings
from picca_engine.training.step import Optimiser
from tests.support.engine import train
from tests.support.steps import AsOnGpu, Stepper, distance
from tests.support.tiny import TINY_CLIP, write_tiny_clip, write_tiny_profile

TEXTS = [f"a {'very ' * (number % 11)}small {number}" for number in range(70)]


@pytest.fixture(scope="module")
def ours(tiny):
    return Stepper(tiny, "lora.blocks=0", method="lora").shake(1)


@pytest.fixture(scope="module")
def deeper(tmp_path_factory):
    """Recomputing holds one block at a time, which saves little where there are two."""
    folder = tmp_path_factory.mktemp("deeper")
    profile = write_tiny_profile(folder)
    write_tiny_clip(folder / "model", TINY_CLIP | {"vision_cfg": TINY_CLIP["vision_cfg"] | {"layers": 4}})
    return profile


def plain_twin(stepper):
    """open_clip's own model under peft, with the same weights and adapters."""
    plain = Plain(Workload(stepper.profile, stepper.stream.tasks[0], Placement(), 1, 1.0), stepper.model)
    plain.net.load_state_dict(stepper.model.backbone.net.state_dict())
    return plain


def pixels_of(stepper, split):
    return torch.stack([stepper.model.backbone.resizer(image.open()) for image in split.images])


@pytest.mark.parametrize("blocks", [0, 1])
def test_our_lora_steps_are_those_of_a_plain_open_clip_loop(tiny, blocks):
    """Trimmed prompts, held lower blocks, the last block's one token, lean GELU and the fused optimiser."""
    stepper = Stepper(tiny, "train.batch_size=24", f"lora.blocks={blocks}", method="lora").shake(1)
    plain = plain_twin(stepper)
    stepper.begin(0)
    losses = torch.stack([terms["task"] for terms in stepper.losses(5)])
    assert_close(losses, torch.stack([plain.step() for _ in range(5)]), rtol=1e-4, atol=0)
    assert losses[-1] < 0.99 * losses[0]


@pytest.mark.parametrize(
    "lora", [[], ["lora.blocks=0"], ["lora.blocks=0", "lora.targets=attention"], ["lora.towers=text"]]
)
def test_fused_blocks_give_the_layers_own_losses_and_gradients(tiny, lora):
    """Through a fold of the adapters, the guard's hooks, and both kinds of teacher."""
    common = (*lora, "cache.memory_gb=0", "train.cuda_graphs=false")
    plain, packed = (Stepper(tiny, *common, placement=one) for one in (None, AsOnGpu()))
    assert_close(packed.in_second_task().losses(2), plain.in_second_task().losses(2), rtol=1e-3, atol=1e-6)
    assert 0 < distance(packed.gradients(), plain.gradients()) < 1e-3


@pytest.mark.parametrize("quick_gelu", [False, True])
def test_fused_blocks_follow_a_change_to_any_weight(tmp_path, quick_gelu):
    profile = write_tiny_profile(tmp_path)
    write_tiny_clip(tmp_path / "model", TINY_CLIP | {"quick_gelu": quick_gelu})
    plain, packed = (
        Stepper(profile, "lora.blocks=0", method="lora", placement=one).model for one in (None, AsOnGpu())
    )
    pixels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    for _ in range(2):
        state = plain.backbone.state_dict()
        state = {name: tensor + 0.05 * torch.randn_like(tensor) for name, tensor in state.items()}
        for model in (plain, packed):
            model.backbone.load_state_dict(state)
        wanted = plain.embed_images(pixels)
        assert_close(packed.embed_images(pixels), wanted)
        with plain.adapters.merged():
            assert_close(plain.embed_images(pixels), wanted)
        assert_close(TextBank(packed, TEXTS).embed_all(), TextBank(plain, TEXTS).embed_all())


def test_the_shortcuts_do_less_arithmetic_unless_a_hook_wants_every_token(ours):
    pixels, plain = pixels_of(ours, ours.stream.tasks[0].test), plain_twin(ours)
    with flop_counter() as theirs:
        wanted = functional.normalize(plain.encode_images(pixels))
    with flop_counter() as short:
        assert_close(ours.model.embed_images(pixels), wanted)
    assert short.get_total_flops() < 0.8 * theirs.get_total_flops()

    seen = []
    last = ours.model.backbone.net.visual.transformer.resblocks[-1].attn.out_proj
    with last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1])):
        assert_close(ours.model.embed_images(pixels), wanted)
    assert seen == [17]


@pytest.mark.parametrize("lora", ["lora.targets=attention", "lora.targets=all", "lora.towers=text"])
def test_kept_lower_blocks_change_no_loss_or_gradient_and_save_their_arithmetic(deeper, lora):
    kept, whole = (Stepper(deeper, "lora.blocks=1", lora) for _ in range(2))
    whole.model.backbone.tune(whole.model.adapters, Placement(), whole.model.recorder, 0)
    found = []
    for stepper in (kept.in_second_task(), whole.in_second_task()):
        losses = stepper.losses(2)
        with flop_counter() as meter:
            found.append((losses, stepper.gradients(), meter))
    assert_close(found[0][0], found[1][0], rtol=1e-3, atol=1e-6)
    assert distance(found[0][1], found[1][1]) < 1e-3
    assert found[0][2].get_total_flops() < 0.5 * found[1][2].get_total_flops()


def for_evaluation(stepper, **changes):
    model = ServedModel(stepper.model, stepper.model.adapters.state_dict())
    sets = TestSets.of(stepper.stream, stepper.profile.model_copy(update=changes))
    return model, sets, FeatureCache(stepper.reader)


def test_runs_that_keep_different_blocks_do_not_read_each_other_s_cache(tiny, own_cache):
    found = []
    for blocks in (1, 0, 99, 1):
        stepper = Stepper(tiny, f"lora.blocks={blocks}", method="lora")
        found.append(evaluate(*for_evaluation(stepper), {"low"}).embedded["low"][1:3])
    assert_close(found[1:], found[:-1])


@pytest.mark.parametrize("most_kept", [4096, 10])
def test_kept_trimmed_and_joined_texts_embed_as_whole_ones_do(ours, monkeypatch, most_kept):
    monkeypatch.setattr(texts, "MOST_KEPT", most_kept)
    plain, bank = plain_twin(ours), TextBank(ours.model, TEXTS)
    wanted = functional.normalize(plain.encode_texts(*ours.model.backbone.tokenize(TEXTS)))
    short, long = np.array([11, 0, 0, 23]), np.arange(69, 5, -1)
    joined = Texts.join([bank.take(short), bank.take(long)])
    assert joined.features.shape[1] < 32
    assert_close(ours.model.embed_texts(joined), wanted[np.concatenate([short, long])])
    assert_close(bank.embed_all(), wanted)
    with ours.model.adapters.off():
        untouched = ours.model.embed_texts(ours.model.prepare_texts(TEXTS))
    assert_close(bank.base(short), untouched[short])
    assert distance(untouched, wanted.detach()) > 0.01


def test_merged_and_cached_evaluation_is_the_plain_one_and_restores_every_bit(ours, own_cache):
    plain, arguments = plain_twin(ours), (*for_evaluation(ours), {"low"})
    before = {name: tensor.clone() for name, tensor in ours.model.backbone.state_dict().items()}
    cold, warm = evaluate(*arguments).embedded["low"], evaluate(*arguments)
    wanted = functional.normalize(plain.encode_images(pixels_of(ours, ours.stream.tasks[0].test)))
    assert_close(cold.images, wanted)
    assert_close(cold.texts, plain.embed_classes())
    assert torch.equal(warm.embedded["low"].images, cold.images)
    assert warm.score("low") == plain.evaluate(batch_size=5, workers=0)
    assert_close(ours.model.backbone.state_dict(), before, rtol=0, atol=0)


def test_samples_taken_from_a_full_evaluation_are_those_that_an_estimate_embeds(ours):
    monitor = ours.profile.monitor.model_copy(update={"samples": 7, "probe_pairs": 9})
    model, sets, cache = for_evaluation(ours, monitor=monitor)
    samples = LiveSamples(sets, cache)
    taken = samples.within(evaluate(model, sets, cache)).embedded.values()
    embedded = samples.evaluate(model).embedded.values()
    assert [len(found.images) for found in taken] == [7, 7, 9]
    assert_close([found[1:3] for found in taken], [found[1:3] for found in embedded])


@pytest.mark.parametrize("method", ["picca", "lwf"])
def test_held_images_and_their_teacher_s_embeddings_change_no_loss(tiny, method):
    held, decoded = (
        Stepper(tiny, f"cache.memory_gb={room}", method=method).in_second_task() for room in (2, 0)
    )
    with flop_counter() as few:
        found = held.losses(4)
    with flop_counter() as many:
        wanted = decoded.losses(4)
    assert_close(found, wanted, rtol=1e-3, atol=1e-6)
    assert few.get_total_flops() < many.get_total_flops()


def test_a_finished_task_s_images_are_freed_whoever_keeps_its_feed(tiny, monkeypatch):
    kept, alive = [], []

    def keeping(method, feed):
        alive.append([images() is not None for _, images in kept])
        kept.append((feed, weakref.ref(feed._held)))

    monkeypatch.setattr(Method, "begin_task", keeping)
    train(tiny, "method.name=lora")
    assert alive == [[], [False]]


def test_loader_processes_give_the_batches_of_the_main_process(tiny):
    alone, helped = (
        Stepper(tiny, "train.augment=true", f"train.workers={workers}", method="lora").feed(0).batches(997)
        for workers in (0, 2)
    )
    assert_close([batch.images for batch in helped], [batch.images for batch in alone], rtol=0, atol=0)


@pytest.mark.parametrize("method", ["picca", "lwf-anchors", "c-clip"])
@pytest.mark.parametrize("saving", ["train.micro_batch=3", "train.gradient_checkpointing=true"])
def test_saving_memory_changes_no_gradient(deeper, method, saving):
    """Teachers swap the weights between the forward pass and its recomputation."""
    found, common = [], ("lora.blocks=0", "cache.memory_gb=0")
    for overrides in ([], [saving]):
        stepper = Stepper(deeper, *common, *overrides, method=method).in_second_task()
        with MemoryMeter() as meter:
            found.append((stepper.gradients(), meter.peak))
    (wanted, whole), (gradients, less) = found
    assert distance(gradients, wanted) < 1e-4
    assert less < 0.8 * whole


def test_bf16_towers_keep_the_direction_of_the_gradient_and_leave_the_rest_in_fp32(tiny):
    exact, rounded = (Stepper(tiny, f"train.precision={kind}").in_second_task() for kind in ("fp32", "bf16"))
    assert 1e-4 < distance(rounded.gradients(), exact.gradients()) < 0.2
    losses, finite = rounded.step()
    kinds = {
        tensor.dtype
        for tensor in (*losses.values(), *(rounded.learner.state() | rounded.training.state()).values())
    }
    assert finite and kinds == {torch.float32}


@pytest.mark.parametrize("target", ["model", "certificate"])
def test_the_held_frame_gives_the_losses_of_eigh_and_svd_at_a_refresh(target):
    settings = PiccaSettings(k=8, h=24, refresh_every=2, prompt_target=target)
    held, literal = (kind(settings, 48, 16, Placement()) for kind in (Geometry, LiteralGeometry))
    for _ in range(3):
        found, wanted = held.take_step(), literal.take_step()
        assert_close(found, wanted, rtol=5e-3, atol=0)


def test_an_unformed_average_is_the_formed_one_and_forgets_a_skipped_step():
    thin, (unformed, formed) = torch.randn(7, 3), (RunningState(), RunningState())
    for finite in (False, True, True, False, True):
        left, right = torch.randn(5, 7), torch.randn(2, 5, 7) * (1 if finite else torch.nan)
        found = unformed.averages("some", 0.3, left.device).moment("H", left, right)
        wanted = formed.averages("some", 0.3, left.device)("H", moment(left, right))
        assert_close(found.times(thin), wanted @ thin, equal_nan=True)
        assert_close(found.transposed().times(thin), wanted.mT @ thin, equal_nan=True)
        for running in (unformed, formed):
            running.commit(torch.tensor(finite))
        assert_close(unformed.values, formed.values)


def test_the_fused_optimiser_is_clipped_adamw_and_skips_what_is_not_finite():
    draws = torch.Generator().manual_seed(0)
    fused, plain = (torch.nn.Parameter(torch.ones(5, 3)) for _ in range(2))
    ours = Optimiser({"weight": fused}, TrainSettings(clip_norm=2, weight_decay=0.1), Placement())
    theirs = torch.optim.AdamW([plain], 0.01, weight_decay=0.1)
    for size, loss in ((0.1, 1), (10, 1), (torch.inf, 1), (1, torch.nan), (0.3, 1)):
        gradient = size * torch.randn(5, 3, generator=draws)
        counted = ours.update(torch.tensor(float(loss)), [gradient.clone()], 0.01)
        assert counted == (size != torch.inf and loss == 1)
        if counted:
            plain.grad = gradient
            torch.nn.utils.clip_grad_norm_([plain], 2)
            theirs.step()
        assert_close(fused, plain)


def test_bridge_s_cached_lower_blocks_and_its_upper_ones_make_up_the_whole_towers():
    words = sorted({word for text in TEXTS for word in text.split()})
    tokenizer = Tokenizer(WordLevel({word: number for number, word in enumerate(words)}))
    tokenizer.pre_tokenizer = Whitespace()
    tokenizer.enable_padding()
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    resnet, bert = timm.create_model("resnet18"), BertModel(BertConfig(vocab_size=len(words), **sizes))
    bridge = Bridge(resnet, bert, tokenizer, adapted_blocks=1).eval()
    bridge.projection = torch.randn(512, 24)
    model = DualEncoder(bridge, Adapters(bridge, LoraSettings(blocks=1, targets="all")), Placement(), "")
    with torch.no_grad():
        for parameter in model.adapters.parameters().values():
            parameter.normal_(std=0.05)
        pixels = torch.randint(256, (2, 3, 128, 128), dtype=torch.uint8)
        images = resnet.forward_features(bridge.normalised(pixels)).mean(dim=(2, 3)) @ bridge.projection
        assert_close(model.embed_images(model.prepare_images(pixels)), functional.normalize(images))
        alone = [bert(bridge.tokenize([text])[0]).last_hidden_state.mean(dim=1) for text in TEXTS]
        assert_close(TextBank(model, TEXTS).embed_all(), functional.normalize(torch.cat(alone)))


def test_a_sample_of_many_classes_always_holds_the_batch_s_own(tiny):
    stepper = Stepper(tiny, "train.max_prompts=5", method="lora")
    task = stepper.stream.tasks[0]
    stepper.stream.tasks[0] = replace(task, classes=[*task.classes, *TEXTS])
    feed = stepper.begin(0)
    batch, every = next(stepper.batches), feed.phrases.bank.embed_all()
    assert len(batch.texts) == 5
    assert_close(batch.embed().texts[batch.matches], every[batch.phrases])


@pytest.mark.parametrize("term", ["spec", "sub", "score", "tether", "guard"])
@pytest.mark.parametrize("tower", ["visual", "transformer"])
def test_bf16_keeps_the_gradient_of_a_small_adapter(tiny, tower, term):
    found = []
    for precision in ("fp32", "bf16"):
        stepper = Stepper(
            tiny,
            "train.cuda_graphs=false",
            "train.batch_size=24",
            "method.tether_image=1",
            placement=AsOnGpu(precision=precision),
        )
        stepper.learner.start(stepper.feed(0))
        stepper.learner.end_task(stepper.begin(0))
        stepper.begin(1)
        parameters = {
            name: one for name, one in stepper.model.adapters.parameters().items() if name.startswith(tower)
        }
        with seeded(0), torch.no_grad():
            for name in filter(lambda name: "lora_B" in name, parameters):
                parameters[name].normal_(std=1e-3)
        if found:
            stepper.model.adapters.load_state_dict(found[0][0])
        loss = stepper.learner.method.losses(next(stepper.batches))[term]
        gradients = torch.autograd.grad(loss, list(parameters.values()))
        found.append((stepper.model.adapters.snapshot(), torch.cat([one.flatten() for one in gradients])))
    assert torch.cosine_similarity(found[0][1].double(), found[1][1].double(), dim=0) > 0.9


@given(strategies.lists(strategies.integers(1, 150), min_size=1, max_size=300))
def test_rows_hold_each_token_once_and_in_order(lengths):
    rows = lay_out(np.array(lengths))
    width, taken = rows.texts.shape[1], set()
    for text, (end, length) in enumerate(zip(rows.ends, lengths, strict=True)):
        slots = range(end - length + 1, end + 1)
        assert slots[0] // width == end // width and taken.isdisjoint(slots)
        assert (rows.texts.flat[slots] == text).all() and rows.positions.flat[slots].tolist() == list(
            range(length)
        )
        taken.update(slots)


@pytest.mark.parametrize("rank", [1, 20, 600])
def test_the_iterated_whitener_is_that_of_eigh_down_to_the_least_ridge(rank):
    with seeded(0):
        rows = torch.randn(2, rank, 512)
    covariance = moment(rows, rows)
    ridge = LEAST_ITERATED_RIDGE * mean_variance(covariance[0]) / 5
    assert (
        distance(iterated_whitener(covariance, ridge), whitener(covariance.double(), ridge.double())) < 0.01
    )
