"""The class prompts of finished tasks. They are names, so keeping them keeps nothing of any image."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor


def read_prompts(stored: Tensor | None) -> list[str]:
    return [] if stored is None else json.loads(stored.cpu().numpy().tobytes())


def add_prompts(stored: Tensor | None, prompts: Sequence[str]) -> Tensor:
    """As the bytes of a JSON list, since a method's state is tensors."""
    listed = json.dumps(list(dict.fromkeys([*read_prompts(stored), *prompts])))
    return torch.frombuffer(bytearray(listed.encode()), dtype=torch.uint8)
