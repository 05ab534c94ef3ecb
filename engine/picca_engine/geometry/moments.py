"""A low-rank root of the second moment of more rows than fit in memory."""

import torch
from torch import Tensor

OVERSAMPLING = 16
POWER_STEPS = 1


class SecondMoment:
    """Holds at most about two d × d matrices, and none while it has seen fewer than d rows."""

    def __init__(self) -> None:
        self.count = 0
        self._folded: Tensor | None = None
        self._rows: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self.count += len(rows)
        self._rows.append(rows.float())
        if sum(map(len, self._rows)) >= rows.shape[1]:
            held = torch.cat(self._rows)
            self._folded = held.T @ held if self._folded is None else self._folded.addmm_(held.T, held)
            self._rows = [held.new_empty(0, held.shape[1])]

    def root(self, rank: int, earlier: Tensor | None, generator: torch.Generator) -> Tensor:
        """R, (d, min(rank, d)), with RRᵀ the top of these rows' mean outer product plus earlier's own."""
        rows = torch.cat(self._rows)
        d = rows.shape[1]

        def times(thin: Tensor) -> Tensor:
            product = rows.T @ (rows @ thin)
            if self._folded is not None:
                product += self._folded @ thin
            return product / self.count + (0 if earlier is None else earlier @ (earlier.T @ thin))

        basis = torch.randn(d, min(d, rank + OVERSAMPLING), generator=generator).to(rows)
        for _ in range(1 + POWER_STEPS):
            basis = torch.linalg.qr(times(basis)).Q
        values, vectors = torch.linalg.eigh(basis.T @ times(basis))
        return (basis @ (vectors * values.clamp(min=0).sqrt()))[:, -rank:].flip(-1).contiguous()
