"""Checkpoints as people have them: each gives the saved model's embeddings, or a refusal that names why."""

import argparse
import collections
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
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
from picca_engine.models.factory import build_frozen_model, build_model
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import ModelSettings
from tests.models import plain_user
from tests.models.test_libraries import embeddings
from tests.support.engine import train
from tests.support.tiny import TINY_CLIP, write_tiny_clip

CLIPS = ["open_clip-clip", "transformers-clip"]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 605143284\n"


@pytest.fixture
def tuned(profile_of):
    """(the model's name, what the library loads by it, with other weights)"""

    def load(kind):
        name = load_profile(profile_of(kind)).model.name
        reference = plain_user.load(name)
        for parameter in reference["model"].parameters():
            parameter.data *= 1.1
        return name, reference

    return load


@pytest.fixture
def clip_folder(profile_of, tmp_path):
    return shutil.copytree(profile_of("transformers-clip").parent / "base", tmp_path / "base")


def prefixed(net, prefix):
    return {prefix + name: tensor for name, tensor in net.state_dict().items()}


def loop_state(net):
    optimiser = torch.optim.AdamW(net.parameters(), lr=1e-4 * np.cos(0.5))
    for parameter in net.parameters():
        optimiser.state[parameter] = {"exp_avg": torch.zeros_like(parameter)}
    return {
        "opt": optimiser.state_dict(),
        "args": argparse.Namespace(out=Path("runs"), betas=np.ones(2), seen={1, 2}),
        "counts": collections.defaultdict(list, a=collections.deque([1])),
        "best": torch.tensor(0.3),
        "rng_state": torch.get_rng_state(),
    }


SAVERS = {
    "compiled, then parallel": lambda net, file: torch.save(prefixed(net, "module._orig_mod."), file),
    "parallel, then compiled": lambda net, file: torch.save(
        {"model": prefixed(net, "_orig_mod.module.")}, file
    ),
    "compiled towers": lambda net, file: torch.save(
        {name.replace(".", "._orig_mod.", 1): one for name, one in net.state_dict().items()}, file
    ),
    "a loop's state": lambda net, file: torch.save(
        {"model_state_dict": net.state_dict(), **loop_state(net)}, file
    ),
    "inside a wrapper": lambda net, file: torch.save(
        {"state_dict": prefixed(net, "clip.")}, file, pickle_protocol=4
    ),
    "before torch 1.6": lambda net, file: torch.save(
        {"net": net.state_dict()}, file, _use_new_zipfile_serialization=False
    ),
    "the whole module": torch.save,
    "safetensors by another name": lambda net, file: safetensors.torch.save_file(
        prefixed(net, "module."), file
    ),
}


@pytest.mark.parametrize(
    ("kind", "saver"), [*((CLIPS[0], saver) for saver in SAVERS), (CLIPS[1], "a loop's state")]
)
def test_the_weights_are_found_however_they_were_saved(kind, saver, tuned, tmp_path, photos):
    name, reference = tuned(kind)
    SAVERS[saver](reference["model"], tmp_path / "saved.pt")
    loaded = picca_engine.load_checkpoint(name, tmp_path / "saved.pt")
    assert_close(embeddings(loaded, photos), plain_user.embeddings(photos, **reference))


@pytest.mark.filterwarnings("ignore")
def test_openai_s_torchscript_is_read_and_gets_quick_gelu(tuned, tmp_path, photos, monkeypatch):
    _, reference = tuned(CLIPS[0])
    for name, size in {"input_resolution": 32, "context_length": 32, "vocab_size": 49408}.items():
        vars(reference["model"]).pop(name, None)
        reference["model"].register_buffer(name, torch.tensor(size))
    traced = torch.jit.trace_module(
        reference["model"], {"encode_image": torch.zeros(1, 3, 32, 32)}, check_trace=False
    )
    traced.save(tmp_path / "ViT.pt")
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("its code was loaded"))
    name = write_tiny_clip(tmp_path / "gelu", TINY_CLIP | {"quick_gelu": False})["name"]
    loaded = picca_engine.load_checkpoint(name, tmp_path / "ViT.pt")
    assert_close(embeddings(loaded, photos), plain_user.embeddings(photos, **reference))


@pytest.mark.parametrize("zipped", [True, False])
def test_nothing_that_a_file_names_is_run(zipped, tuned, tmp_path):
    class Calls:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    name, reference = tuned(CLIPS[0])
    saved = {"state_dict": reference["model"].state_dict(), "hook": Calls()}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with nullcontext() if zipped else pytest.raises(InputError, match="save its weights alone"):
        picca_engine.load_checkpoint(name, tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", CLIPS)
@pytest.mark.parametrize(
    ("saved", "named", "pattern"),
    [
        (lambda state: {"state_dict": state | {"head.weight": torch.ones(2, 32)}}, "head.weight", "head.*"),
        (lambda state: {"model": state, "probe": {"weight": torch.ones(2)}}, "probe.weight", "probe.*"),
        (lambda state: {"model": state, "ema": state}, "such as ema.", "ema.*"),
    ],
)
def test_a_tensor_is_left_unused_only_on_request(kind, saved, named, pattern, tuned, tmp_path):
    name, reference = tuned(kind)
    torch.save(saved(reference["model"].state_dict()), tmp_path / "a.pt")
    settings = ModelSettings(name=name, pretrained=str(tmp_path / "a.pt"))
    with pytest.raises(InputError) as refused:
        build_frozen_model(settings, Placement())
    assert named in str(refused.value) and f'model.ignore = ["{pattern}"]' in str(refused.value)
    loaded = build_frozen_model(settings.model_copy(update={"ignore": [pattern]}), Placement())
    assert loaded.logit_scale == reference["model"].logit_scale.exp().item()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_projection": None}, "lacks 1 of the model's tensors, such as text_projection"),
        (
            {"token_embedding.weight": torch.ones(49409, 32)},
            r"token_embedding.weight is \(49409, 32\).*added",
        ),
        ({"visual.proj": torch.ones(32, 32, dtype=torch.int8)}, "visual.proj is quantised"),
        ({"visual.conv1.lora_A": torch.ones(2)}, "visual.conv1.lora_A; merge the adapter"),
    ],
)
def test_weights_that_do_not_fit_are_named(changes, message, tuned, tmp_path):
    name, reference = tuned(CLIPS[0])
    state = reference["model"].state_dict() | changes
    torch.save({key: one for key, one in state.items() if one is not None}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        picca_engine.load_checkpoint(name, tmp_path / "a.pt")


@pytest.mark.parametrize("kind", CLIPS)
@pytest.mark.parametrize(
    ("content", "message"), [(POINTER, "a Git LFS pointer"), ("<!DOCTYPE html>", "a web page"), ("", "empty")]
)
def test_a_failed_download_is_called_one(kind, content, message, profile_of, tmp_path):
    shutil.copytree(profile_of(kind).parent / "base", tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_text(content)
    with pytest.raises(InputError, match=f"{file.name}: it is {message}"):
        picca_engine.load_checkpoint(tmp_path)


def test_a_file_that_was_cut_short_is_called_so(tuned, tmp_path):
    name, reference = tuned(CLIPS[0])
    torch.save(reference["model"].state_dict(), tmp_path / "a.pt")
    os.truncate(tmp_path / "a.pt", 100_000)
    with pytest.raises(InputError, match="cut short"):
        picca_engine.load_checkpoint(name, tmp_path / "a.pt")


def test_of_several_checkpoints_in_a_folder_none_is_guessed(tmp_path):
    write_tiny_clip(tmp_path)
    for name in ("epoch_1.pth", "epoch_9.pth"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"epoch_1\.pth, epoch_9\.pth; set model\.pretrained"):
        picca_engine.load_checkpoint(tmp_path)


def test_the_configuration_beside_the_weights_is_used_unless_the_library_loads_them(
    profile_of, tmp_path, photos
):
    config = {
        "model_cfg": TINY_CLIP | {"quick_gelu": False},
        "preprocess_cfg": {"mean": [0.5] * 3, "resize_mode": "squash"},
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    file = shutil.copy(profile_of(CLIPS[0]).parent / "base/open_clip_model.safetensors", tmp_path)
    for strict in ("true", "false"):
        profile = load_profile(profile_of(CLIPS[0]), [f"model.pretrained={file}", f"model.strict={strict}"])
        name = f"local-dir:{tmp_path}" if profile.model.strict else profile.model.name
        loaded = picca_engine.Model(ServedModel(build_model(profile, Placement())))
        assert_close(embeddings(loaded, photos), plain_user.embeddings(photos, **plain_user.load(name)))


def test_other_sizes_are_run_and_exported_as_they_were_trained(profile_of, tmp_path, photos):
    larger = {
        "vision_cfg": TINY_CLIP["vision_cfg"] | {"image_size": 48},
        "text_cfg": TINY_CLIP["text_cfg"] | {"context_length": 40},
    }
    reference = plain_user.load(write_tiny_clip(tmp_path / "larger", TINY_CLIP | larger)["name"])
    torch.save(reference["model"].state_dict(), tmp_path / "a.pt")
    run = train(profile_of(CLIPS[0]), f"model.pretrained={tmp_path / 'a.pt'}", "method.name=lora")
    loaded = picca_engine.load_model(run.path)
    assert_close(embeddings(loaded.untrained, photos), plain_user.embeddings(photos, **reference))
    assert "images of 48 px" in picca_engine.export(run.path, tmp_path / "out")["base"]["notes"][0]
    exported = plain_user.load(f"local-dir:{tmp_path / 'out'}")
    assert_close(embeddings(loaded, photos), plain_user.embeddings(photos, **exported))


def test_a_transformers_folder_with_prefixes_and_another_size_is_read(clip_folder):
    config = transformers.AutoConfig.from_pretrained(clip_folder)
    config.vision_config.image_size = 48
    net = transformers.CLIPModel(config)
    safetensors.torch.save_file(
        prefixed(net, "_orig_mod."), clip_folder / "model.safetensors", {"format": "pt"}
    )
    loaded = picca_engine.load_checkpoint(clip_folder).served.encoder.backbone
    assert loaded.resizer.size == (48, 48)
    assert_close(loaded.net.state_dict(), net.state_dict())


def test_texts_with_an_added_token_are_pooled_at_their_end(clip_folder):
    net, processor = (
        kind.from_pretrained(clip_folder) for kind in (transformers.CLIPModel, transformers.AutoProcessor)
    )
    processor.tokenizer.add_tokens(["acme"])
    processor.save_pretrained(clip_folder)
    with pytest.raises(InputError, match="its tokenizer has 515 tokens, and the model embeds 514"):
        picca_engine.load_checkpoint(clip_folder)
    net.text_model.resize_token_embeddings(515, mean_resizing=False)
    net.config.text_config.update({"vocab_size": 515, "eos_token_id": 2})
    net.save_pretrained(clip_folder)
    texts = ["acme bolt", "acme nut"]
    ended = net.text_model(**processor.tokenizer(texts[:1], return_tensors="pt")).last_hidden_state[:, -1]
    loaded = picca_engine.load_checkpoint(clip_folder).embed_texts(texts)
    assert_close(loaded[:1], torch.nn.functional.normalize(net.text_projection(ended)))
    assert not torch.allclose(loaded[0], loaded[1], atol=1e-3)


def write_adapter(kind, base, folder):
    """Returns its merged weights."""
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    sizes = {"projection_dim": 32} if kind.endswith("Projection") else {}
    adapted = get_peft_model(getattr(transformers, kind).from_pretrained(base, **sizes), config)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().state_dict()


@pytest.mark.parametrize("kind", ["CLIPVisionModel", "CLIPTextModel", "CLIPVisionModelWithProjection"])
def test_an_adapter_of_one_tower_changes_that_tower_alone(kind, clip_folder, tmp_path):
    merged, tower = (
        write_adapter(kind, clip_folder, tmp_path / "one"),
        "text_model." if "Text" in kind else "vision_model.",
    )
    wanted = transformers.CLIPModel.from_pretrained(clip_folder).state_dict()
    wanted |= {name if name in wanted else tower + name: tensor for name, tensor in merged.items()}
    assert_close(
        picca_engine.load_checkpoint(tmp_path / "one").served.encoder.backbone.net.state_dict(), wanted
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(min(tensors)), "lacks 1 of the model's tensors, such as .*lora_A"),
        (lambda tensors: tensors.update({"base_model.model.head.weight": torch.ones(2)}), "head.weight"),
    ],
)
def test_an_adapter_that_does_not_fit_whole_is_refused(edit, message, clip_folder, tmp_path):
    write_adapter("CLIPModel", clip_folder, tmp_path / "one")
    tensors = safetensors.torch.load((file := tmp_path / "one/adapter_model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(InputError, match=message):
        picca_engine.load_checkpoint(tmp_path / "one")
