"""Top-1 accuracy, with and without a head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from picca_engine.contract.summary import WITHOUT_HEAD
from picca_engine.evaluation.test_set import MAIN, Embedded
from picca_engine.methods.ridge_head import Columns, Head

ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Classifier:
    logit_scale: float
    head: Head | None = None

    def accuracy(
        self, scored: Embedded, candidates: Sequence[Embedded], offset: int = 0, columns: Columns = ()
    ) -> dict[str, float]:
        """Among the classes of all `candidates`, where `scored`'s own begin at `offset`.

        Of classes with equal prompts the first wins. `columns` are the head's, for each candidate class.
        """
        assert scored.images is not None
        vectors = torch.cat([found.texts for found in candidates if found.texts is not None])
        first: dict[tuple[str, ...], int] = {}
        prompts = [prompts for found in candidates for prompts in found.set.class_prompts]
        # Copying the column makes the tie exact: equal texts embedded apart can differ in their last bits.
        tied = torch.tensor([first.setdefault(own, place) for place, own in enumerate(prompts)]).to(
            vectors.device
        )
        labels = torch.tensor(scored.set.split.labels).to(vectors.device) + offset
        plain, blended = [], []
        for start in range(0, len(labels), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            cosines = (scored.images[rows] @ vectors.T)[:, tied]
            plain.append(cosines.argmax(dim=1))
            if self.head is not None and scored.untouched_images is not None:
                probabilities = (self.logit_scale * cosines).softmax(dim=1)
                blended.append(
                    self.head.blend(probabilities, scored.untouched_images[rows], columns).argmax(dim=1)
                )
        if not blended:
            return {MAIN: percent(torch.cat(plain) == labels)}
        return {
            MAIN: percent(torch.cat(blended) == labels),
            WITHOUT_HEAD: percent(torch.cat(plain) == labels),
        }


def percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)
