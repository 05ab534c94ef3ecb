"""What `picca` makes of a task's adapter: the mean of its last steps, folded into a store of fixed rank."""

import torch

from picca_engine.geometry.updates import with_rank
from picca_engine.methods.base import prefixed, under
from picca_engine.methods.running import RunningState
from picca_engine.models.adapters import Adapters

# Step t counts as t to this power, which is about the last third of a task of any length.
RECENCY = 4


def average_in(adapters: Adapters, running: RunningState, step: int) -> None:
    if not (mean := under("mean.", running.values)):
        running.values |= prefixed("mean.", adapters.snapshot())
        return
    now = adapters.parameters()
    moves = torch._foreach_sub([now[name] for name in mean], list(mean.values()))
    torch._foreach_mul_(moves, running.counted * ((RECENCY + 1) / (step + RECENCY + 1)))
    torch._foreach_add_(list(mean.values()), moves)


def adopt_average(adapters: Adapters, running: RunningState) -> None:
    if mean := under("mean.", running.values):
        adapters.load_state_dict(mean)
    for name in prefixed("mean.", mean):
        del running.values[name]


def fold(adapters: Adapters, rank: int, seed: int) -> None:
    """The next task gets a fresh adapter, and all of that adapter's rank."""
    adapters.absorb(1.0, seed)
    kept = adapters.absorbed()
    fitted: dict[str, torch.Tensor] = {}
    for layer in adapters.layers:
        names = f"{layer}.kept_up", f"{layer}.kept_down"
        fitted |= zip(names, with_rank(kept[names[0]], kept[names[1]], rank), strict=True)
    adapters.load_state_dict(adapters.snapshot() | fitted)
