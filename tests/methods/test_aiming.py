"""A fresh adapter starts on the inputs that its task uses and the guard does not."""

import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from picca_engine.methods.base import under
from picca_engine.methods.picca import memory as guard
from picca_engine.methods.picca.memory import free_directions


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 100))
def test_the_directions_are_the_generalised_eigenvectors(used_rank, guarded_rank, seed):
    draws = torch.Generator().manual_seed(seed)
    used, guarded = (torch.randn(9, rank, generator=draws).double() for rank in (used_rank, guarded_rank))
    whole = guarded @ guarded.T
    vectors = scipy.linalg.eigh(used @ used.T, whole + whole.trace() / 9 * torch.eye(9).double())[1]
    wanted = torch.nn.functional.normalize(torch.from_numpy(vectors).T.flip(0)[:used_rank])
    found = free_directions(torch.cat([used, torch.zeros_like(used)], dim=1), guarded)
    assert_close((found * wanted).sum(dim=1).abs(), torch.ones(used_rank).double())
    assert_close(free_directions(-used, guarded), found)


def test_aimed_adapters_answer_more_to_their_task_for_what_they_cost_the_guard(workbench, anchors):
    gains, losses = [], []
    for aim in ("true", "false"):
        ours = workbench("picca", anchors, "lora.rank=4", f"method.aim={aim}")
        ours.learner.start(ours.feed_of(0))
        batch = ours.begin(1)
        with guard.recording_inputs(ours.adapters) as moments:
            losses.append(batch.task_loss(batch.embed()))
        used, guarded = guard.input_roots({}, moments, 32, 0), under("guard.", ours.method.carried)
        downs = {
            name: ours.adapters.factors(name, ours.adapters.snapshot())[1] for name in ours.adapters.layers
        }
        ratios = [
            (down @ used[name]).norm(dim=1) / (down @ guarded[name] if name in guarded else down).norm(dim=1)
            for layer, down in downs.items()
            for name in [guard.input_name(layer)]
        ]
        gains.append(torch.stack(ratios).mean(dim=1))
    assert (gains[0] > gains[1]).all()
    assert torch.equal(*losses)


def test_beginning_again_as_on_resume_moves_neither_a_fresh_adapter_nor_a_trained_one(workbench, anchors):
    ours = workbench("picca", anchors, "lora.rank=40")
    ours.learn(0)
    ours.begin(1)
    for _ in range(2):
        before = ours.adapters.snapshot()
        ours.begin(1)
        assert_close(ours.adapters.snapshot(), before, rtol=0, atol=0)
        assert all(down.norm(dim=1).min() > 0.1 for name, down in before.items() if "lora_A" in name)
        ours.take_steps()


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_tower_s_blocks_share_one_random_start_s_length(workbench, anchors, blocks):
    ours = workbench("picca", anchors, "lora.rank=2", f"lora.blocks={blocks}")
    ours.begin(0)
    downs = [down for name, down in ours.adapters.snapshot().items() if "lora_A" in name]
    lengths = torch.cat([down.norm(dim=1) for down in downs])
    assert_close(lengths * blocks, torch.full_like(lengths, 3**-0.5))
