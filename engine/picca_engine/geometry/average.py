"""A running average of second moments that is multiplied into thin matrices without being formed."""

from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor


class Average(NamedTuple):
    """keep × past + leftᵀ right, with `past` (..., d, d) and this batch's rows (..., n, d)."""

    keep: Tensor
    past: Tensor | None
    left: Tensor
    right: Tensor

    def times(self, thin: Tensor) -> Tensor:
        present = self.left.mT @ (self.right @ thin)
        return present if self.past is None else present.addcmul(self.keep, self.past @ thin)

    def transposed(self) -> Self:
        return type(self)(self.keep, None if self.past is None else self.past.mT, self.right, self.left)

    def formed(self) -> Tensor:
        present = self.left.mT @ self.right
        return present if self.past is None else present.addcmul_(self.keep, self.past)

    def detach(self) -> Self:
        return self._replace(left=self.left.detach(), right=self.right.detach())

    def counting_only_if(self, finite: Tensor) -> Self:
        left, right = (torch.where(finite, rows, 0) for rows in (self.left, self.right))
        return type(self)(torch.where(finite, self.keep, 1), self.past, left, right)


class Smooth(Protocol):
    """Blends a named statistic into its running average."""

    def __call__(self, statistic: str, value: Tensor) -> Tensor: ...

    def moment(self, statistic: str, left: Tensor, right: Tensor) -> Average:
        """For the statistic leftᵀ right / n."""
