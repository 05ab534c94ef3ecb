"""Models as people bring them: with a text tower of transformers, from other libraries, or only cached."""

import json
import shutil
import socket

import huggingface_hub
import open_clip
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import constants
from torch.testing import assert_close

import picca_engine
from picca_engine.devices.placement import seeded
from picca_engine.errors import InputError
from picca_engine.models.factory import check_model
from picca_engine.models.open_clip.hub_towers import TEMPLATES
from picca_engine.models.sources import NotLoadedError, cache_first
from picca_engine.settings.profile import ModelSettings
from tests.models import plain_user
from tests.models.test_libraries import embeddings, gradients
from tests.support.engine import train
from tests.support.libraries import TOWER, letter_tokenizer, python_blocks
from tests.support.tiny import TINY_CLIP, write_tiny_clip, write_tiny_profile


@pytest.fixture
def silent_hub(cached, monkeypatch):
    """A socket that never answers, to which every request of the hub's client goes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.close_session()
        yield server
        huggingface_hub.close_session()


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Returns a repository's folder in a hub cache of the test's own, with the hub switched off."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(repository):
        folder = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (folder / "refs").mkdir(parents=True)
        (folder / "refs/main").write_text("0" * 40)
        return folder / "snapshots" / ("0" * 40)

    return snapshot


def write_with_text_tower(folder, tower):
    """A model in BiomedCLIP's form, whose configuration names the folder `tower`."""
    tokenizer = letter_tokenizer()
    transformers.RobertaConfig(vocab_size=len(tokenizer), hidden_act="relu", **TOWER).save_pretrained(tower)
    tokenizer.save_pretrained(folder)
    text = {"hf_model_name": str(tower), "hf_tokenizer_name": str(tower), "context_length": 32}
    name = write_tiny_clip(folder, TINY_CLIP | {"text_cfg": text})["name"]
    net = open_clip.create_model(name, load_weights=False, pretrained_text=False)
    safetensors.torch.save_file(net.state_dict(), folder / "open_clip_model.safetensors")
    return {"name": name, "pretrained": "own"}


def test_an_export_needs_no_folder_of_its_text_tower(cached, tmp_path, photos):
    model = write_with_text_tower(tmp_path / "base", tmp_path / "tower")
    profile = write_tiny_profile(tmp_path, ("low",), model=model, monitor={"enabled": False})
    run = train(profile, "method.name=lora", "train.steps=2")
    trained = embeddings(picca_engine.load_model(run.path), photos)
    picca_engine.export(run.path, tmp_path / "out", onnx=True)
    export = (tmp_path / "out").rename(tmp_path / "moved")
    for name in ("base", "tower"):
        shutil.rmtree(tmp_path / name)
    assert not [file for file in export.rglob("*.*") if bytes(tmp_path) in file.read_bytes()]
    assert_close(embeddings(picca_engine.load_checkpoint(export), photos), trained)

    names = {"folder": str(export)}
    _, by_onnx, by_open_clip, _ = python_blocks((export / "README.md").read_text())
    exec(by_onnx, names)
    assert_close(torch.from_numpy(names["embed_texts"](plain_user.TEXTS)), trained[1])
    exec(by_open_clip, names)
    assert_close(plain_user.embeddings(photos, **names), trained)
    # With the hub, open_clip needs no further argument.
    transformers.RobertaConfig().save_pretrained(cached(TEMPLATES["roberta"]))
    assert_close(plain_user.embeddings(photos, **plain_user.load(f"local-dir:{export}")), trained)
    assert TEMPLATES.keys() == open_clip.hf_configs.arch_dict.keys()


@pytest.mark.usefixtures("cached")
def test_a_missing_text_tower_is_named_and_a_copy_of_its_configuration_will_do(tmp_path):
    write_with_text_tower(tmp_path / "base", tmp_path / "tower")
    file = tmp_path / "base/open_clip_config.json"
    file.write_text(file.read_text().replace(str(tmp_path / "tower"), "lab/clinical-bert"))
    with pytest.raises(
        InputError, match=r"lab/clinical-bert, of which only config\.json .* copy in .*base/text_tower"
    ):
        picca_engine.load_checkpoint(tmp_path / "base")
    (tmp_path / "tower").rename(tmp_path / "base/text_tower")
    assert picca_engine.load_checkpoint(tmp_path / "base").embed_texts("a").shape == (1, 32)


@pytest.mark.usefixtures("cached")
def test_a_missing_tokenizer_or_base_model_is_named(tmp_path, monkeypatch):
    text = TINY_CLIP["text_cfg"] | {"hf_tokenizer_name": "lab/words"}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-tiny", TINY_CLIP | {"text_cfg": text})
    with pytest.raises(InputError, match="its tokenizer, from lab/words"):
        picca_engine.load_checkpoint("ViT-tiny", "none")
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "lab/clip"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with pytest.raises(InputError, match="its base model, lab/clip"):
        picca_engine.load_checkpoint(tmp_path)


def write_sentence_transformer(folder, base, *later):
    shutil.copytree(base, folder / "0_CLIPModel")
    kinds = ("CLIPModel", *later)
    modules = [
        {"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def test_a_sentence_transformers_folder_is_its_model_unless_it_adds_layers(profile_of, tmp_path, photos):
    base = profile_of("transformers-clip").parent / "base"
    model = picca_engine.load_checkpoint(write_sentence_transformer(tmp_path / "a", base, "Normalize"))
    assert_close(
        embeddings(model, photos), plain_user.embeddings(photos, **plain_user.load(f"transformers:{base}"))
    )
    with pytest.raises(InputError, match=r"modules\.json adds sentence_transformers\.models\.Dense"):
        picca_engine.load_checkpoint(write_sentence_transformer(tmp_path / "b", base, "Dense"))


def test_fused_qkv_attention_learns_and_computes_as_the_library_s(tmp_path, photos):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    vision = {"timm_model_name": "eva02_tiny_patch14_224", "timm_pool": "token", "timm_proj": None}
    vision |= {"image_size": 32, "timm_model_kwargs": sizes}
    name = write_tiny_clip(tmp_path / "eva", TINY_CLIP | {"vision_cfg": vision})["name"]
    reference = plain_user.load(name)
    reference["model"].visual.trunk.blocks[-1].attn.v_bias.data.normal_()
    safetensors.torch.save_file(reference["model"].state_dict(), tmp_path / "eva/open_clip_model.safetensors")
    assert_close(
        embeddings(picca_engine.load_checkpoint(name), photos), plain_user.embeddings(photos, **reference)
    )
    profile = write_tiny_profile(tmp_path, ("low",), model={"name": name, "pretrained": "own"})
    slopes, _ = gradients(profile)
    # The image tower comes first, and its qkv has three times its width.
    assert slopes[1].shape == (96, 16) and all(slope.any() for slope in slopes)


@pytest.mark.parametrize("kind", ["tag", "hf-hub", "text tower", "transformers", "sentence-transformers"])
def test_a_cached_model_never_waits_for_the_hub(kind, cached, silent_hub, profile_of, tmp_path, monkeypatch):
    is_transformers = "transformers" in kind
    base = profile_of("transformers-clip" if is_transformers else "open_clip-clip").parent / "base"
    name, tag = f"{'transformers' if is_transformers else 'hf-hub'}:lab/clip", "own"
    folder = cached("lab/clip")
    if kind == "sentence-transformers":
        write_sentence_transformer(folder, base)
    elif kind == "text tower":
        write_with_text_tower(folder, tower := cached("lab/bert"))
        letter_tokenizer().save_pretrained(tower)
        file = folder / "open_clip_config.json"
        file.write_text(file.read_text().replace(str(tower), "lab/bert"))
    else:
        shutil.copytree(base, folder)
    if kind == "tag":
        name, tag = "ViT-tiny", "lab"
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, TINY_CLIP)
        monkeypatch.setitem(
            open_clip.pretrained._PRETRAINED, name, {tag: {"hf_hub": "lab/clip/", "quick_gelu": True}}
        )
    assert check_model(ModelSettings(name=name, pretrained=tag), download=False).endswith(": downloaded")
    assert picca_engine.load_checkpoint(name, tag).embed_texts("a").shape == (1, 32)
    with pytest.raises(BlockingIOError):
        silent_hub.accept()
    # Any request would have reached that socket, as its proxy.
    with pytest.raises(Exception, match="timed out"):
        huggingface_hub.get_session().head(f"https://127.0.0.1:{silent_hub.getsockname()[1]}", timeout=0.02)
    with silent_hub.accept()[0] as connection:
        assert connection.recv(7) == b"CONNECT"


def test_a_model_that_is_not_cached_is_fetched_and_draws_the_same_numbers(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    @cache_first
    def load(is_cached):
        drawn = torch.rand(())
        if huggingface_hub.is_offline_mode() and not is_cached:
            raise NotLoadedError("it is not downloaded")
        return drawn

    draws = []
    for is_cached in (True, False):
        with seeded(0):
            draws.append(load(is_cached))
    assert draws[0] == draws[1] and not huggingface_hub.is_offline_mode()
