"""CLIP and SigLIP of both libraries, as the engine sees them."""

import json
import logging
import shutil
import sys
from unittest.mock import PropertyMock, patch

import open_clip
import pytest
import safetensors.torch
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import picca_engine
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError
from picca_engine.evaluation.served import ServedModel
from picca_engine.jobs.bench.clock import flop_counter
from picca_engine.models.factory import build_model, check_model
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import ModelSettings
from tests.models import plain_user
from tests.support.engine import adapter_of
from tests.support.libraries import KINDS, TOWER, VISION, write_model
from tests.support.steps import AsOnGpu
from tests.support.tiny import TINY_CLIP, write_tiny_clip


def embeddings(model, photos):
    return model.embed_images(photos), model.embed_texts(plain_user.TEXTS)


def gradients(profile, *overrides):
    """Of some embeddings, with the adapters moved off zero. Also how many numbers autograd kept."""
    model, kept = build_model(load_profile(profile, overrides), Placement()), []
    parameters = model.adapters.parameters()
    for parameter in parameters.values():
        parameter.data += 0.01
    pixels = torch.arange(2 * 3 * 32 * 32).view(2, 3, 32, 32).to(torch.uint8)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor.numel()) or tensor, lambda x: x
    ):
        images = model.embed_images(model.prepare_images(pixels))
        texts = model.embed_texts(model.prepare_texts(plain_user.TEXTS))
    return torch.autograd.grad((images @ texts.T).sum(), list(parameters.values())), sum(kept)


@pytest.mark.parametrize("blocks", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_zero_adapters_give_the_library_s_own_embeddings(kind, blocks, profile_of, photos):
    profile = load_profile(profile_of(kind), [f"lora.blocks={blocks}"])
    loaded = picca_engine.Model(ServedModel(build_model(profile, Placement())))
    reference = plain_user.embeddings(photos, **plain_user.load(profile.model.name))
    assert_close(embeddings(loaded, photos), reference)
    live = loaded.served.encoder.embed_texts(loaded.served.encoder.prepare_texts(plain_user.TEXTS))
    assert_close(live, reference[1])


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("kind", ["transformers-clip", "transformers-siglip"])
def test_a_cut_tower_gives_the_library_s_features_and_gradients_for_less(kind, blocks, profile_of, tmp_path):
    with patch.dict(TOWER, num_hidden_layers=4), patch.dict(VISION, num_hidden_layers=4):
        name = write_model(kind, tmp_path)["name"]
    profile = load_profile(profile_of(kind), [f"model.name={name}", f"lora.blocks={blocks}"])
    model = build_model(profile, Placement())
    parameters = list(model.adapters.parameters().values())
    for parameter in parameters:
        parameter.data += 0.01
    pixels = torch.arange(2 * 3 * 32 * 32).view(2, 3, 32, 32).remainder(251).to(torch.uint8)

    def step():
        images, texts = model.prepare_images(pixels), model.prepare_texts(plain_user.TEXTS)
        with flop_counter() as counter:
            logits = model.embed_images(images) @ model.embed_texts(texts).T
        results = logits, model.head_features(images), torch.autograd.grad(logits.sum(), parameters)
        return results, counter.get_total_flops()

    cut, fewer = step()
    model.backbone.tune(model.adapters, model.placement, model.recorder, 0)
    whole, more = step()
    assert_close(cut, whole, atol=1e-5, rtol=1e-3)
    assert fewer < 0.9 * more


@pytest.mark.parametrize("kind", KINDS)
def test_training_lowers_the_loss_and_reaches_every_adapter(kind, run_of):
    run = run_of(kind)
    losses = [event["losses"]["task"] for event in picca_engine.read_run(run.path).events("step")]
    assert sum(losses[9:12]) < 0.95 * sum(losses[:3])
    start, end = build_model(run.profile(), Placement()).adapters, adapter_of(run)
    assert set(start.tower_of.values()) == {"image", "text"}
    # Each tower's last block has q, k, v, o and the MLP's two, where timm has one qkv.
    assert len(start.layers) == (10 if kind == "open_clip-siglip" else 12)
    # With no weight decay, only a gradient moves a factor. The first task's lead the store.
    for name in start.layers:
        up, down = start.factors(name, start.parameters())
        assert not torch.allclose(up, end[f"{name}.kept_up"][:, : len(down)]), name
        assert not torch.allclose(down, end[f"{name}.kept_down"][: len(down)]), name


@pytest.mark.parametrize("kind", ["open_clip-siglip", "transformers-siglip"])
def test_siglip_trains_with_its_own_sigmoid_loss_and_bias(kind, profile_of):
    profile = load_profile(profile_of(kind))
    model, net = build_model(profile, Placement()), plain_user.load(profile.model.name)["model"]
    images = model.prepare_images(
        torch.arange(3 * 3 * 32 * 32).view(3, 3, 32, 32).remainder(251).to(torch.uint8)
    )
    rows = torch.arange(3)
    texts = model.prepare_texts(plain_user.TEXTS)
    batch = picca_engine.Batch(model, "captions", 0, None, images, texts, rows, rows.numpy(), rows.numpy(), 0)
    embedded = batch.embed()
    expected = open_clip.loss.SigLipLoss()(
        embedded.images, embedded.texts, net.logit_scale.exp(), net.logit_bias
    )
    assert net.logit_bias.item() == -10
    assert_close(batch.task_loss(embedded), expected.reshape(()))
    assert set(texts.lengths) == {16}


def test_siglip_is_masked_where_its_processor_gives_a_mask(tmp_path, profile_of, photos):
    name = write_model("transformers-siglip", tmp_path, model_input_names=["input_ids", "attention_mask"])[
        "name"
    ]
    masked = embeddings(picca_engine.load_checkpoint(name), photos)
    assert_close(masked, plain_user.embeddings(photos, **plain_user.load(name)))
    unmasked = picca_engine.load_checkpoint(profile_of("transformers-siglip").parent / "base")
    assert not torch.allclose(masked[1], unmasked.embed_texts(plain_user.TEXTS), atol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"custom_text": True},
        {
            "vision_cfg": {
                "image_size": 32,
                "layers": [1, 1, 1, 1],
                "width": 8,
                "head_width": 32,
                "patch_size": None,
            }
        },
        {"text_cfg": TINY_CLIP["text_cfg"] | {"no_causal_mask": True}},
    ],
    ids=["own text tower", "resnet", "bidirectional"],
)
def test_other_open_clip_architectures_keep_their_embeddings(changes, tmp_path, profile_of, photos):
    name = write_tiny_clip(tmp_path, TINY_CLIP | changes)["name"]
    reference = plain_user.load(name)
    safetensors.torch.save_file(reference["model"].state_dict(), tmp_path / "open_clip_model.safetensors")
    profile = load_profile(profile_of("open_clip-clip"), [f"model.name={name}"])
    loaded = picca_engine.Model(ServedModel(build_model(profile, Placement())))
    assert_close(embeddings(loaded, photos), plain_user.embeddings(photos, **reference))


@pytest.mark.parametrize("kind", KINDS)
def test_gradient_checkpointing_keeps_less_and_changes_no_gradient(kind, profile_of):
    plain, plain_kept = gradients(profile_of(kind))
    recomputed, kept = gradients(profile_of(kind), "train.gradient_checkpointing=true")
    assert_close(recomputed, plain)
    assert kept < plain_kept / 2


@pytest.mark.parametrize("kind", ["open_clip-clip", "transformers-clip"])
def test_a_checkpoint_file_refolders_the_folder_s_weights(kind, profile_of, tmp_path, photos):
    name = load_profile(profile_of(kind)).model.name
    reference = plain_user.load(name)
    for parameter in reference["model"].parameters():
        parameter.data *= 1.1
    state = {f"module.{key}": value for key, value in reference["model"].state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "epoch_3.pt")
    loaded = picca_engine.load_checkpoint(name, tmp_path / "epoch_3.pt")
    assert_close(embeddings(loaded, photos), plain_user.embeddings(photos, **reference))


def test_a_peft_adapter_s_folder_is_a_model(profile_of, tmp_path, photos):
    reference = plain_user.load(load_profile(profile_of("transformers-clip")).model.name)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(reference["model"], config).save_pretrained(tmp_path)
    assert_close(
        embeddings(picca_engine.load_checkpoint(tmp_path), photos), plain_user.embeddings(photos, **reference)
    )


def test_half_precision_weights_are_trained_in_fp32(profile_of, tmp_path):
    shutil.copytree(profile_of("transformers-clip").parent / "base", tmp_path, dirs_exist_ok=True)
    transformers.CLIPModel.from_pretrained(tmp_path, dtype=torch.float16).save_pretrained(tmp_path)
    net = picca_engine.load_checkpoint(tmp_path).served.encoder.backbone.net
    assert {parameter.dtype for parameter in net.parameters()} == {torch.float32}


@pytest.mark.parametrize("kind", ["open_clip-clip", "transformers-clip"])
def test_random_weights_follow_the_seed_and_raise_no_warning(kind, profile_of, caplog):
    profile, hashes = profile_of(kind), []
    caplog.clear()
    for seed in (1, 1, 2):
        settings = load_profile(profile, ["model.pretrained=none", f"train.seed={seed}"])
        hashes.append(build_model(settings, Placement()).weights_hash)
    assert hashes[0] == hashes[1] != hashes[2]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def without_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


def without_a_tensor(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["text_projection.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


def with_another_processor(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(folder)


def with_one_tower(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config["vision_config"]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_tokenizer, "lacks the files of its tokenizer"),
        (without_a_tensor, "lacks 1 of the model's tensors, such as text_projection.weight"),
        (with_another_processor, "224 × 224 pixels, and the model takes 32 × 32"),
        (with_one_tower, "is a clip_vision_model model"),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
            "a Git LFS pointer",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot be loaded"),
    ],
)
def test_an_incomplete_transformers_folder_is_refused(damage, message, profile_of, tmp_path):
    shutil.copytree(profile_of("transformers-clip").parent / "base", tmp_path, dirs_exist_ok=True)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        picca_engine.load_checkpoint(tmp_path)


def test_an_open_clip_folder_without_weights_is_refused(tmp_path):
    write_tiny_clip(tmp_path)
    with pytest.raises(InputError, match="holds no open_clip_model"):
        picca_engine.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "pretrained", "message"),
    [
        ("{clip}", "openai", 'write "transformers:{clip}"'),
        ("local-dir:{clip}", "own", 'write "transformers:{clip}"'),
        ("transformers:{open}", "own", 'write "local-dir:{open}"'),
        ("transformers:{open}/gone", "own", "is no folder"),
        ("openai/clip-vit-base-patch16", "openai", 'write "transformers:openai/clip-vit-base-patch16"'),
        ("transformer:openai/clip-vit-base-patch16", "own", "did you mean transformers?"),
        ("transformers:no/such/folder", "own", "OWNER/NAME"),
        ("transformers:{clip}", "laion2b_s34b_b88k", "brings its own weights"),
        ("ViT-B16", "openai", "did you mean ViT-B-16?"),
        ("ViT-B/16", "opnai", "did you mean openai?"),
        ("ViT-B-16", "{open}/gone.pt", "no file"),
        ("bridge", "{open}/open_clip_model.safetensors", "bridge has its own weights"),
    ],
)
def test_a_wrong_name_says_what_to_write(name, pretrained, message, profile_of):
    folders = {
        "clip": profile_of("transformers-clip").parent / "base",
        "open": profile_of(KINDS[0]).parent / "base",
    }
    with pytest.raises(InputError) as refused:
        check_model(
            ModelSettings(name=name.format(**folders), pretrained=pretrained.format(**folders)), False
        )
    assert message.format(**folders) in str(refused.value)


def test_a_tokenizer_that_lacks_its_extra_says_how_to_install_it(profile_of, monkeypatch):
    folder = profile_of("transformers-siglip").parent / "base"

    def lacking(*_, **__):
        raise ImportError("SiglipTokenizer requires the SentencePiece library")

    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lacking)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(InputError, match=r"pip install .*\[transformers\]"):
        picca_engine.load_checkpoint(folder)


@torch.no_grad()
def test_fused_blocks_follow_their_weights_where_torch_counts_no_writes(profile_of, monkeypatch):
    monkeypatch.setattr(torch.nn.Parameter, "_version", PropertyMock(side_effect=AttributeError))
    profile = load_profile(profile_of(KINDS[0]))
    embedded = []
    for placement in (Placement(), AsOnGpu()):
        model = build_model(profile, placement)
        model.embed_texts(model.prepare_texts(plain_user.TEXTS))
        model.backbone.net.transformer.resblocks[0].mlp.c_fc.weight.mul_(2)
        embedded.append(model.embed_texts(model.prepare_texts(plain_user.TEXTS)))
    assert_close(*embedded)
