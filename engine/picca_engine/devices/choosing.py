"""Chooses a run's device and precision, and refuses a GPU that the installed torch cannot use."""

import os
import re
import shlex
import sys

import torch

from picca_engine.devices.placement import Placement, World
from picca_engine.errors import InputError
from picca_engine.host.resources import Gpu, driver_cuda, driver_version, usable_cores, visible_gpus
from picca_engine.settings.profile import TrainSettings


def choose_placement(settings: TrainSettings, world: World | None = None) -> Placement:
    world = world or World()
    device = _choose_device(settings.device, world)
    automatic = "fp32"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        automatic = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # torch counts the machine's cores, and a container's quota would throttle that many threads.
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
    return Placement(device, automatic if settings.precision == "auto" else settings.precision, world)


def _choose_device(wanted: str, world: World) -> torch.device:
    # This makes NVML and CUDA number the GPUs alike.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    cards = [] if wanted in ("cpu", "mps") else visible_gpus()
    if cards and not gpus:
        raise _unusable(cards[0], _why_cuda_is_missing())
    has_mps = torch.backends.mps.is_available()
    shared = world.size > 1
    if wanted == "auto":
        wanted = "cuda" if gpus else "mps" if has_mps and not shared else "cpu"
    if shared and wanted not in ("cpu", "cuda"):
        raise InputError(f"train.device is {wanted!r}, which {world.size} ranks cannot share; use auto")
    kind, _, number = wanted.partition(":")
    if kind == "mps" and not has_mps:
        raise InputError("train.device is 'mps', but torch sees no Apple GPU; use auto")
    if kind != "cuda":
        return torch.device(kind)
    if int(number or 0) >= gpus:
        raise InputError(f"train.device is {wanted!r}, but torch sees {gpus} CUDA devices; use auto")
    if world.local_size > gpus:
        raise InputError(
            f"{world.local_size} ranks run on this host, but torch sees {gpus} CUDA devices; "
            f"use at most {gpus} for train.devices or --nproc-per-node"
        )
    # NVML may list cards that CUDA cannot use.
    best = max(cards[:gpus], key=lambda card: (_has_kernels_for(card), card.free_gb), default=None)
    index = int(number) if number else world.local_rank if shared else best.index if best else 0
    if index < len(cards) and not _has_kernels_for(cards[index]):
        capability = ".".join(map(str, cards[index].capability or ()))
        raise _unusable(cards[index], f"it has no kernels for compute capability {capability}")
    return torch.device("cuda", index)


def _has_kernels_for(card: Gpu) -> bool:
    """Tells whether torch runs on a card: sm_ serves a generation's later cards, and compute_ all later."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if card.capability is None or not built:
        return True
    return any(
        (int(major), int(minor)) <= card.capability
        and (kind == "compute" or int(major) == card.capability[0])
        for kind, major, minor in built
    )


def _why_cuda_is_missing() -> str:
    built, driver = torch.version.cuda, driver_cuda()
    if built is None:
        return "it was built without CUDA"
    if driver and driver[0] < int(built.partition(".")[0]):
        return f"it needs CUDA {built}, and driver {driver_version()} goes up to CUDA {driver[0]}.{driver[1]}"
    return "CUDA does not start (a container needs --gpus all, and a driver that was just updated a reboot)"


def _unusable(card: Gpu, cause: str) -> InputError:
    """Words the refusal of a GPU. Falling back to the CPU would turn minutes into days."""
    way_out = "Update the NVIDIA driver, or use a newer card"
    if (build := _fitting_build(card)) and build != f"cu{torch.version.cuda}".replace(".", ""):
        way_out = (
            f"Install one that fits:\n  {shlex.quote(sys.executable)} -m pip install --force-reinstall "
            f"torch torchvision --index-url https://download.pytorch.org/whl/{build}"
        )
    elif build:
        way_out = 'For the reason, run: python -c "import torch; torch.cuda.init()"'
    return InputError(
        f"{card.name} is there, but torch {torch.__version__} cannot use it: {cause}. {way_out}\n"
        "To train on the CPU all the same, add --set train.device=cpu"
    )


def _fitting_build(card: Gpu) -> str | None:
    """Names the newest of PyTorch's builds that has kernels for the card and runs on the driver."""
    cuda, capability = (driver_cuda() or (0, 0))[0], card.capability or (8, 0)
    if cuda >= 13 and capability >= (7, 5):
        return "cu130"
    if cuda >= 12 and (5, 0) <= capability < (10, 0):
        return "cu126"
    return "cu128" if cuda >= 12 and capability >= (10, 0) else None
