"""On a card, or on an emulation of one. They need no download and no data."""

import pytest
import torch
from torch.testing import assert_close

from picca_engine.devices.placement import Placement
from picca_engine.training.step import LOSS_SCALE
from tests.resume.streams import STEPS, choosing, events, stop_after, summary, write_stream
from tests.support.engine import adapter_of, new_run, resume, train
from tests.support.steps import PAPERS_PROMPT_TERM, TRAINED_METHODS, Stepper, distance

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
ON_GPU = "train.device=cuda"


@pytest.mark.parametrize("more", ["train.augment=false", "train.augment=true", "train.cuda_graphs=false"])
@pytest.mark.parametrize("method", TRAINED_METHODS)
def test_the_host_never_waits_between_refreshes(tiny, method, more):
    stepper = Stepper(tiny, ON_GPU, more, method=method).in_second_task()
    stepper.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        counted = [stepper.step()[1] for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(counted)


@pytest.mark.parametrize(("precision", "most"), [("fp32", 0.02), ("bf16", 0.3), ("fp16", 0.05)])
def test_the_gradient_is_the_cpu_s(tiny, precision, most):
    card = Placement(torch.device("cuda"), precision)
    found, wanted = (Stepper(tiny, placement=one).in_second_task().gradients() for one in (card, None))
    assert distance(found / (LOSS_SCALE if precision == "fp16" else 1), wanted) < most


@pytest.mark.parametrize(
    "more",
    ["method.alpha=0.01", "train.augment=true", "lora.towers=image", "lora.blocks=0", "method.lambda3=0"],
)
def test_recorded_steps_are_the_eager_ones(tiny, more):
    # Under bf16, recorded geometry is differentiated in fp32, and eager geometry in TF32.
    common = (ON_GPU, "train.precision=fp32", "method.refresh_every=4", "train.workers=2", more)
    recorded, eager = (
        Stepper(tiny, *common, f"train.cuda_graphs={kind}").in_second_task() for kind in ("true", "false")
    )
    assert recorded.model.recorder.enabled and not eager.model.recorder.enabled
    assert_close(recorded.losses(6), eager.losses(6), rtol=1e-3, atol=1e-6)
    assert distance(recorded.gradients(), eager.gradients()) < 1e-3


@pytest.mark.parametrize("form", [[], ["lora.blocks=0", *(f"method.lambda{term}=0" for term in (1, 2, 3))]])
def test_the_losses_are_the_cpu_s(tiny, form):
    found, wanted = (
        Stepper(tiny, *form, *device, "train.precision=fp32").in_second_task().losses(4)
        for device in ([ON_GPU], ["train.device=cpu"])
    )
    assert_close(found, wanted, rtol=0.02, atol=1e-5, check_device=False)


@pytest.mark.parametrize("cuda_graphs", ["false", "true"])
def test_a_run_is_timed_on_the_card_and_resumes(tmp_path, cuda_graphs):
    profile = write_stream(tmp_path)
    overrides = (*choosing("picca", profile), ON_GPU, "head.name=ridge", "head.features=64")
    overrides += (f"train.cuda_graphs={cuda_graphs}",)
    whole, cut = train(profile, *overrides), stop_after(STEPS + 1, new_run(profile, *overrides))
    assert resume(cut) == 0
    assert torch.cuda.get_device_name() in whole.record()["device"]
    assert [step["ms"] > 0 for step in events(cut, "step")] == [True] * 3 * STEPS
    assert summary(cut)["skipped_steps"] == 0
    assert {tensor.dtype for tensor in adapter_of(cut).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("overrides", "batches"), [([], [1]), ([*PAPERS_PROMPT_TERM, "method.perturbations=4"], [1, 4])]
)
def test_a_refresh_decomposes_one_matrix_and_the_perturbed_ones_together(
    tiny, monkeypatch, overrides, batches
):
    stepper, eigh, sizes = (
        Stepper(tiny, *overrides, ON_GPU, "method.refresh_every=2").in_second_task(),
        torch.linalg.eigh,
        [],
    )
    stepper.losses(2)
    monkeypatch.setattr(torch.linalg, "eigh", lambda one: sizes.append(one.shape[:-2].numel()) or eigh(one))
    stepper.step()
    assert sizes == batches
