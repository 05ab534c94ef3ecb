"""Under xtail, new prompts are kept off the images of earlier classes."""

import pytest
import torch
from torch.nn import functional

from picca_engine.geometry.cca import moment
from picca_engine.methods.base import under
from picca_engine.methods.picca.terms import Boundary
from tests.support.steps import Stepper

XTAIL = "benchmark.protocol=xtail"


def test_the_loss_is_what_the_images_themselves_would_give_if_they_are_gaussian():
    draws, scale = torch.Generator().manual_seed(0), 5.0
    earlier, new, means = functional.normalize(torch.randn(3, 4, 64, generator=draws), dim=-1)
    spread = 0.2 * torch.rand(64, generator=draws)
    images = means[:, None] + spread * torch.randn(4, 20_000, 64, generator=draws)
    rows, prompts = images.flatten(0, 1), earlier.repeat_interleave(20_000, dim=0)
    sums = {"tt": moment(prompts, prompts), "tv": moment(prompts, rows), "vv": moment(rows, rows), "count": 1}
    odds = (scale * images @ (new - earlier[:, None]).mT).exp().sum(dim=2)
    found = Boundary(sums, earlier, scale).loss(new).item()
    assert found == pytest.approx(odds.mean(dim=1).log1p().mean().item(), rel=0.02)
    assert found > odds.log1p().mean()
    assert Boundary(sums, earlier, scale).loss(means) > found + 1


@pytest.mark.parametrize(
    ("overrides", "acts"),
    [
        ([XTAIL], True),
        ([XTAIL, "method.tether_names=0"], True),
        ([XTAIL, "method.boundary=0"], False),
        (["benchmark.protocol=mtil"], False),
    ],
)
def test_it_acts_under_xtail_alone_and_has_its_switch(tiny, overrides, acts):
    stepper = Stepper(tiny, *overrides).in_second_task()
    assert ("boundary" in stepper.step()[0]) == acts
    assert bool(under("boundary.", stepper.learner.method.carried)) == acts


def test_the_sums_are_the_same_whether_the_images_were_held_or_not(tiny):
    held, decoded = (
        under(
            "boundary.",
            Stepper(tiny, XTAIL, f"cache.memory_gb={room}").in_second_task().learner.method.carried,
        )
        for room in (2, 0)
    )
    torch.testing.assert_close(decoded, held)
    assert held["count"] == 3
