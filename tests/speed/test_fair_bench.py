"""Both sides of `bench`'s ratios pay for all their work. The clock here counts arithmetic, not time."""

import pytest

from picca_engine.devices.choosing import choose_placement
from picca_engine.errors import ignore_progress
from picca_engine.jobs.bench import timings
from picca_engine.jobs.bench.clock import Clock, flop_counter
from picca_engine.jobs.bench.settings import bench_profile
from picca_engine.jobs.bench.workload import make_workload
from picca_engine.models.factory import build_model
from tests.support.tiny import TINY_CLIP, write_tiny_clip

# As in CLIP, most of the work lies in the image tower's frozen blocks.
DEEP = TINY_CLIP | {"vision_cfg": TINY_CLIP["vision_cfg"] | {"patch_size": 4, "layers": 12}}
SETTINGS = ("lora.blocks=1", "train.device=cpu", "train.batch_size=4", "train.epochs=2", "method.guard=0")


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """`bench`'s figures in operations, and the operations of the frozen stage on one batch."""
    folder = tmp_path_factory.mktemp("bench")
    model = [f"model.{key}={value}" for key, value in write_tiny_clip(folder / "model", DEEP).items()]
    profile, stated = bench_profile([*model, *SETTINGS], folder)
    workload = make_workload(profile, stated, choose_placement(profile.train), folder, None, None)
    encoder = build_model(workload.profile, workload.placement)
    pixels = encoder.backbone.resizer(workload.task.train.images[0].open()).expand(4, -1, -1, -1)
    with pytest.MonkeyPatch.context() as patch, flop_counter() as arithmetic:
        encoder.prepare_images(pixels)
        frozen = arithmetic.get_total_flops()
        patch.setenv("PICCA_CACHE", str(folder / "cache"))
        patch.setattr(Clock, "mark", lambda _: arithmetic.get_total_flops() / 1000)
        patch.setattr(timings, "matmul_peak", lambda _: 1.0)
        patch.setattr(timings, "time_geometry", lambda *_: {"geometry_ms": {"refresh": 0.0}})
        return timings.time_all(workload, 1, ignore_progress, pytest.fail), frozen


def test_an_augmented_step_pays_for_the_frozen_blocks(counted):
    figures, frozen = counted
    assert frozen < figures["step_ms"]["picca_augmented"] < 2 * frozen


@pytest.mark.parametrize("name", ["picca", "lora"])
def test_each_of_two_epochs_pays_for_half_of_the_cached_pass(counted, name):
    figures, frozen = counted
    assert frozen / 2 < figures["step_ms"][name] < frozen


def test_each_of_eleven_evaluations_pays_for_its_share_of_the_cache(counted):
    figures, frozen = counted
    assert frozen / 11 < figures["evaluation_ms"]["picca"] < frozen / 4
