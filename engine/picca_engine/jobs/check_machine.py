"""The part of `picca-tui check` that says what a run would use of this machine. It loads no weights."""

import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

import open_clip
import torch

from picca_engine.batches.images import loader_count
from picca_engine.data.tasks import Task
from picca_engine.devices.choosing import choose_placement
from picca_engine.devices.placement import Placement, World
from picca_engine.host.cache_folder import cache_folder, entries, size_of
from picca_engine.host.resources import GB, driver_version, usable_cores
from picca_engine.models.open_clip.loading import architecture
from picca_engine.settings.profile import Profile

USUAL_SIDE = 224


def describe_machine(profile: Profile, tasks: Sequence[Task]) -> list[str]:
    """Describes the device, the loaders and the cache. Raises for a device that cannot be used."""
    ranks = profile.train.devices
    placement = choose_placement(profile.train, World(size=ranks, local_size=ranks))
    loaders = loader_count(profile, placement)
    driver = driver_version()
    decoding = f"{loaders}{' for each rank' * (ranks > 1)}" if loaders else "none, the engine decodes"
    return [
        f"device: {placement.describe()}",
        f"driver: {f'NVIDIA {driver}' if driver else 'no NVIDIA driver'}; torch {torch.__version__}",
        f"loaders: {decoding}; usable cores: {usable_cores()}",
        *_cache_room(profile, placement, tasks),
    ]


def cached_bytes(profile: Profile, placement: Placement) -> int | None:
    """Returns the bytes that the cache keeps of one image, or None if only the loaded model can tell."""
    name = architecture(profile.model)
    config = None
    if name in open_clip.list_models() or name.startswith("local-dir:"):
        with suppress(OSError, ValueError):
            config = open_clip.get_model_config(name)
    if not config:
        return None
    vision = open_clip.CLIPVisionCfg(**config["vision_cfg"])
    sides = [vision.image_size] * 2 if isinstance(vision.image_size, int) else vision.image_size
    is_usual_vit = isinstance(vision.layers, int) and not vision.timm_model_name and vision.pool_type == "tok"
    # On a CPU it is the float32 tokens that enter the first adapted block.
    if (
        placement.on_cpu
        and is_usual_vit
        and not vision.attentional_pool
        and 0 < profile.lora.blocks < vision.layers
    ):
        return int(4 * vision.width * (1 + math.prod(side // vision.patch_size for side in sides)))
    return int(3 * math.prod(sides))


def _cache_room(profile: Profile, placement: Placement, tasks: Sequence[Task]) -> list[str]:
    settings = profile.cache
    folder = cache_folder()
    if not settings.enabled:
        return ["cache: off"]
    images = sum(len(task.test) + len(task.train) * settings.training for task in tasks)
    each = cached_bytes(profile, placement)
    needed = images * (each or 3 * USUAL_SIDE**2)
    guess = "" if each else f", if it keeps {USUAL_SIDE} px of each"
    existing = next(filter(os.path.isdir, (folder, *folder.absolute().parents)))
    free = shutil.disk_usage(existing).free
    lines = [f"cache: {_size(needed)} for {images:,} images{guess}; {_size(free)} free at {folder}"]
    if needed > settings.disk_gb * GB:
        way_out = f"raise it with --set cache.disk_gb={math.ceil(1.1 * needed / GB)}"
        lines.append(
            f"  cache.disk_gb is {settings.disk_gb:g}, so each row decodes the rest again; {way_out}"
        )
    if needed > free and needed > free + _held():
        lines.append("  that disk is too small, so each row decodes the rest again; set $PICCA_CACHE")
    return lines


def _held() -> int:
    """Returns the size of the cache, whose entries may be this run's images."""
    with suppress(OSError):
        return sum(map(size_of, entries()))
    return 0


def _size(count: float) -> str:
    return f"{count / GB:,.1f} GB" if count >= GB else f"{math.ceil(count / 1e6)} MB"
