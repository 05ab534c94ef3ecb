"""Aims a fresh adapter at the inputs that its task uses and the guard does not, in place of random ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from picca_engine.compute.world import World
from picca_engine.geometry.cca import with_ridge
from picca_engine.methods.guard import input_name
from picca_engine.models.adapters import Adapters

IMAGES = 64
LEAST_RANK = 64
# The expected length of a row of peft's random start.
ROW_LENGTH = 3**-0.5
# Below this share of the strongest direction's gain, a direction is rounding noise.
NEGLIGIBLE = 1e-5


def is_fresh(adapters: Adapters) -> bool:
    """Then aiming changes no output, and doing it again on resume changes nothing at all."""
    return not any(factor.any() for name, factor in adapters.parameters().items() if "lora_B" in name)


def aim(adapters: Adapters, used: Mapping[str, Tensor], guarded: Mapping[str, Tensor], world: World) -> None:
    """Both hold roots of the inputs' second moments. A layer that `used` lacks keeps its random start."""
    found = {name: free_directions(root, guarded.get(name)) for name, root in used.items()}
    parameters = adapters.parameters()
    for layer in adapters.layers:
        if (directions := found.get(input_name(layer))) is not None:
            down = parameters[f"{layer}.lora_A.weight"].flatten(1)
            rows, aimed = min(len(down), len(directions)), down.clone()
            # Aimed blocks all push an embedding one way. At full length, one step of twelve wrecks CLIP.
            aimed[:rows] = ROW_LENGTH / adapters.blocks_beside(layer) * directions[:rows]
            # Ranks must start from the same bits.
            down.copy_(world.sum(aimed * world.leads))


def free_directions(used: Tensor, guarded: Tensor | None) -> Tensor:
    """Unit rows a, best first, by aᵀNa / aᵀ(C + εI)a, where N and C have these roots and ε is C's mean."""
    solved = used
    if guarded is not None:
        # Woodbury's identity, up to the factor ε.
        gram = with_ridge(guarded.T @ guarded, guarded.square().sum() / len(guarded))
        solved = used - guarded @ torch.linalg.solve(gram, guarded.T @ used)
    gains, mixes = torch.linalg.eigh(used.T @ solved)
    directions = (solved @ mixes[:, gains > NEGLIGIBLE * gains[-1]]).T.flip(0)
    # A sign that does not depend on the solver.
    largest = directions.gather(1, directions.abs().argmax(dim=1, keepdim=True))
    return directions / (largest.sign() * directions.norm(dim=1, keepdim=True))
