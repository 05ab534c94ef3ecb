"""LADA's head: tuned class vectors, and a memory of image features."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from picca_engine.evaluation.heads.base import Blend, Head, HeadFit, HeadInputs, by_label, picks_known
from picca_engine.models.lada_memory import remembered
from picca_engine.settings.profile import HeadSettings


class LadaHead(Head):
    """Learned classes compete with their tuned vectors. If one wins, the memory has a say in which."""

    name, TENSORS = "lada", ("vectors", "memory", "weights", "sharpness")

    def _blend(
        self, tensors: Mapping[str, Tensor], inputs: HeadInputs, labels: Tensor, taken: Tensor
    ) -> Blend:
        logits, features, *_ = inputs
        tuned = features @ tensors["vectors"][taken].T
        near = remembered(features, tensors["memory"][taken], tensors["weights"][taken], tensors["sharpness"])
        gate, head_scores = (
            by_label(scores, labels, logits, "amax", -torch.inf) for scores in (tuned, tuned + near)
        )
        gate = torch.where(gate.isfinite(), gate, logits)
        return Blend(torch.where(picks_known(gate, labels), head_scores, gate).softmax(dim=1))


class LadaFit(HeadFit):
    """The head that the `lada` method trains and carries."""

    kind = LadaHead

    def __init__(self, settings: HeadSettings, trained: Callable[[], dict[str, Tensor]]) -> None:
        super().__init__(settings)
        self.carried, self._trained = {}, trained

    @property
    def learned(self) -> int:
        return len(self._trained().get("vectors", ()))

    def served(self) -> dict[str, Tensor]:
        return self._trained()
