"""The GPU box that a user really has: old drivers and cards, MIG slices, quotas and too little memory."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch.testing import assert_close

from benchmarks.counts import Launches
from picca_engine.batches.texts import TextBank
from picca_engine.devices.choosing import choose_placement
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError
from picca_engine.host.resources import visible_gpus
from picca_engine.settings.profile import TrainSettings
from picca_engine.training.step import LOSS_SCALE, Optimiser
from tests.support.steps import AsOnGpu, Stepper, distance


def card(uuid, capability=(9, 0), gb=80, slices=()):
    return SimpleNamespace(uuid=uuid, capability=capability, gb=gb, slices=slices)


@pytest.fixture
def box(monkeypatch):
    """NVML's and torch's answers on a machine with these cards, this driver and this build of torch."""

    def slice_of(one, place):
        if place >= len(one.slices):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return one.slices[place]

    def set_up(*cards, driver_cuda=13000, built="13.0", starts=True):
        nvml = {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "550.54",
            "SystemGetCudaDriverVersion": lambda: driver_cuda,
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": cards.__getitem__,
            "DeviceGetUUID": lambda one: one.uuid,
            "DeviceGetName": lambda one: f"card {one.uuid}",
            "DeviceGetMaxMigDeviceCount": lambda one: 7,
            "DeviceGetMigDeviceHandleByIndex": slice_of,
            "DeviceGetMemoryInfo": lambda one: SimpleNamespace(used=0, total=one.gb * 1e9),
            "DeviceGetUtilizationRates": lambda one: SimpleNamespace(gpu=0),
            "DeviceGetPowerUsage": lambda one: 0,
            "DeviceGetCudaComputeCapability": lambda one: one.capability,
        }
        for name, answer in nvml.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", answer)
        cuda = {
            "is_available": lambda: starts,
            "device_count": lambda: len(cards),
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"],
            "set_device": lambda device: None,
            "is_bf16_supported": lambda including_emulation: cards[0].capability >= (8, 0),
        }
        for name, answer in cuda.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.version, "cuda", built)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return set_up


@pytest.mark.parametrize(
    ("capability", "machine", "said"),
    [
        ((8, 0), {"driver_cuda": 12040, "starts": False}, r"driver 550.54 goes up to CUDA 12.4.*whl/cu126"),
        ((7, 0), {}, r"no kernels for compute capability 7.0.*whl/cu126"),
        ((9, 0), {"built": None, "starts": False}, r"built without CUDA.*whl/cu130"),
        ((12, 0), {"driver_cuda": 12080, "starts": False}, r"whl/cu128"),
        ((8, 0), {"driver_cuda": 11040, "starts": False}, r"Update the NVIDIA driver"),
        ((9, 0), {"starts": False}, r"CUDA does not start"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused_and_the_cpu_stays_possible(box, capability, machine, said):
    box(card("GPU-a", capability), **machine)
    with pytest.raises(InputError, match=f"(?s){said}.*train.device=cpu"):
        choose_placement(TrainSettings())
    assert choose_placement(TrainSettings(device="cpu")).on_cpu


def test_a_usable_card_is_preferred_to_a_larger_old_one_and_hidden_cards_do_not_count(box, monkeypatch):
    box(card("GPU-old", (7, 0), gb=32), card("GPU-new", (8, 9), gb=24))
    assert choose_placement(TrainSettings()).device == torch.device("cuda", 1)
    box(card("GPU-a"), starts=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_placement(TrainSettings()).on_cpu


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_a_card_gets_the_half_precision_that_it_has(box, capability, precision):
    box(card("GPU-a", capability))
    assert choose_placement(TrainSettings()).precision == precision


@pytest.mark.parametrize(
    ("variable", "sizes"),
    [("MIG-big", [40]), ("MIG-small,GPU-b", [10, 24]), ("0,1", [10, 24]), ("1,MIG-none,0", [24]), ("-1", [])],
)
def test_visible_devices_may_be_mig_slices(box, monkeypatch, variable, sizes):
    box(card("GPU-a", slices=[card("MIG-small", gb=10), card("MIG-big", gb=40)]), card("GPU-b", gb=24))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert [gpu.memory_total_gb for gpu in visible_gpus()] == sizes


def test_a_container_s_cpu_quota_limits_the_cores():
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    quota = "mount -t tmpfs none /sys/fs/cgroup && echo '100000 100000' > /sys/fs/cgroup/cpu.max"
    if sys.platform != "linux" or subprocess.run([*private, quota], capture_output=True).returncode:
        pytest.skip("no private mount can be made here")
    ask = "from picca_engine.host.resources import usable_cores; print(usable_cores())"
    assert subprocess.check_output([*private, f'{quota} && "$0" -c "$1"', sys.executable, ask]) == b"1\n"


def test_in_fp16_the_scale_saves_small_gradients_and_halves_at_an_overflow():
    found = []
    for precision, dtype in (("fp32", torch.float32), ("fp16", torch.float16)):
        weight = torch.nn.Parameter(torch.ones(3))
        optimiser = Optimiser({"weight": weight}, TrainSettings(), Placement(precision=precision))
        for size in (2e-8, 50.0):
            loss = size * weight.to(dtype).float().sum()
            assert optimiser.update(loss, optimiser.gradients(loss), 0.1)
            found.append(weight.detach().clone())
    assert_close(found[2:], found[:2], rtol=0, atol=1e-3)
    assert found[0][0] < 0.95
    counted = []
    for _ in range(2):
        loss = 100 * weight.half().float().sum()
        counted.append(bool(optimiser.update(loss, optimiser.gradients(loss), 0.1)))
    assert (counted, optimiser.state()["scale"]) == ([False, True], LOSS_SCALE / 2)


def test_micro_batch_cuts_texts_by_tokens_and_leaves_scoring_whole(tiny):
    counts = []
    for chunk in (0, 8):
        model = Stepper(tiny, f"train.micro_batch={chunk}", method="lora", placement=AsOnGpu()).model
        bank = TextBank(model, [f"a photo of a {number}." for number in range(704)])
        texts, pixels = bank.take(torch.arange(704).numpy()), torch.zeros(64, 3, 32, 32, dtype=torch.uint8)
        bank.embed_all()
        with Launches() as step:
            model.embed_texts(texts)
        with torch.no_grad(), Launches() as scoring:
            model.embed_texts(texts), model.embed_images(pixels)
        counts.append((step.count, scoring.count))
    assert counts[0][0] < counts[1][0] <= 4 * counts[0][0]
    assert counts[1][1] == counts[0][1]


def with_room_for(images, model):
    embed, warnings = model.backbone.embed_images, []

    def in_little_memory(features):
        if len(features) > images:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return embed(features)

    model.backbone.embed_images, model.warn = in_little_memory, warnings.append
    return warnings


def test_out_of_memory_halves_the_chunk_and_gives_the_same_result(tiny):
    common = ("train.cuda_graphs=false", "train.augment=true")
    roomy, small = (Stepper(tiny, *common, placement=AsOnGpu()).in_second_task() for _ in range(2))
    warnings = with_room_for(3, small.model)
    assert_close(small.losses(3), roomy.losses(3), rtol=1e-3, atol=1e-6)
    assert distance(small.gradients(), roomy.gradients()) < 1e-3
    assert [text.split(", so ")[1][:30] for text in warnings] == [
        "steps now go in chunks of 4 im",
        "steps now go in chunks of 2 im",
        "images are now scored 4 at a t",
        "images are now scored 2 at a t",
    ]


def test_out_of_memory_at_one_image_is_reported(tiny):
    stepper = Stepper(tiny, method="lora").in_second_task()
    with_room_for(0, stepper.model)
    with pytest.raises(torch.OutOfMemoryError):
        stepper.step()


def test_gpu_check_says_at_once_that_there_is_no_gpu(pytestconfig, tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    script = pytestconfig.rootpath / "scripts" / "gpu-check"
    ended = subprocess.run([script, tmp_path], env=environment, capture_output=True, text=True)
    assert ended.returncode == 2 and "torch sees 0 CUDA devices" in ended.stderr
    assert (tmp_path / "stages.txt").read_text().startswith("machine.txt: FAILED")
