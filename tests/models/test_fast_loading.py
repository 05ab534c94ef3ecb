"""What spares a model time must leave its weights, their hash and its answers as they are."""

import hashlib

import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from picca_engine import load_checkpoint
from picca_engine.api import model as model_module
from picca_engine.devices.placement import Placement
from picca_engine.models import factory, modes
from picca_engine.models.disk_cache import DiskCache
from picca_engine.models.modes import NoRandomWeights, OneDnnProducts
from picca_engine.settings.profile import CacheSettings, Profile
from tests.support.tiny import write_tiny_clip

WEIGHTS = "open_clip_model.safetensors"


@pytest.mark.parametrize("maps_file", [False, True])
def test_a_model_without_a_random_start_draws_nothing_and_loads_every_weight(maps_file):
    weights, generator = nn.Linear(3, 2).state_dict(), torch.get_rng_state()
    with NoRandomWeights(maps_file=maps_file):
        net = nn.Linear(3, 2)
        net.load_state_dict(weights)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert (net.weight.data_ptr() == weights["weight"].data_ptr()) == maps_file


@pytest.mark.parametrize(("maker", "prefers"), [("AuthenticAMD", True), ("GenuineIntel", False)])
def test_only_amd_s_processors_take_onednn(maker, prefers, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nvendor_id\t: {maker}\n")
    monkeypatch.setattr(modes, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert modes.prefers_onednn.__wrapped__() == prefers


def test_a_large_product_differs_only_by_rounding(monkeypatch):
    monkeypatch.setattr(modes, "prefers_onednn", lambda: True)
    inputs, weight, bias = torch.randn(2, 128, 512), torch.randn(512, 512), torch.randn(512)
    with OneDnnProducts():
        product = functional.linear(inputs, weight, bias)
    torch.testing.assert_close(product, functional.linear(inputs, weight, bias), rtol=0, atol=1e-3)


def test_a_remembered_hash_is_the_sha256_and_follows_one_changed_weight(monkeypatch):
    monkeypatch.setattr(factory, "LEAST_REMEMBERED_BYTES", 0)
    net, cache = nn.Linear(3, 2, bias=False).requires_grad_(False), DiskCache(CacheSettings())
    for change in (0, 0, 1):
        net.weight[0, 0] += change
        expected = hashlib.sha256(b"weight" + net.weight.numpy().tobytes()).hexdigest()
        assert factory._hash_weights(net, cache) == expected


@pytest.fixture
def name(tmp_path):
    name = write_tiny_clip(tmp_path)["name"]
    save_file(open_clip.create_model(name, load_weights=False).state_dict(), tmp_path / WEIGHTS)
    return name


def test_a_model_to_train_has_the_library_s_weights_and_adapters_that_follow_the_seed(name):
    tasks = {"tasks": [{"name": "task", "path": "."}]}
    first, again, other = (
        factory.build_model(Profile(model={"name": name}, benchmark=tasks, train={"seed": seed}), Placement())
        for seed in (0, 0, 1)
    )
    weights = first.backbone.library_state(first.adapters.merged_state())
    torch.testing.assert_close(weights, dict(open_clip.create_model(name).state_dict()), rtol=0, atol=0)
    for key, factor in first.adapters.snapshot().items():
        if "lora_A" in key:
            assert float(factor.std()) == pytest.approx((3 * factor.shape[1]) ** -0.5, rel=0.2)
            assert torch.equal(factor, again.adapters.snapshot()[key])
            assert not torch.equal(factor, other.adapters.snapshot()[key])


def test_images_keep_their_order_over_parts_and_a_local_file_may_be_overwritten(name, tmp_path, monkeypatch):
    model = load_checkpoint(name, device="cpu")
    images = [Image.new("RGB", (40, 40), (50 * shade, 0, 0)) for shade in range(5)]
    singly = torch.cat([model.embed_images(image) for image in images])
    (tmp_path / WEIGHTS).write_bytes(bytes((tmp_path / WEIGHTS).stat().st_size))
    monkeypatch.setattr(model_module, "AT_ONCE", 2)
    torch.testing.assert_close(model.embed_images(iter(images)), singly)
