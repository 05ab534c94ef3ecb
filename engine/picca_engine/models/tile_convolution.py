"""A frozen 3 × 3 convolution on a 4 × 4 map in 36 products where the plain way takes 144.

Convolving is multiplying polynomials. Along each axis the product has six coefficients, so its values at
six points fix it (Toom and Cook). This is most of what training `bridge` costs on a CPU.
"""

import torch
from torch import Tensor, nn

SIDE, TAPS, POINTS = 4, 3, 6


def _values_at_points(coefficients: int) -> Tensor:
    # Points spread round the projective line keep the interpolation well conditioned.
    angles = torch.arange(POINTS, dtype=torch.float64)[:, None] * torch.pi / POINTS
    powers = torch.arange(coefficients)
    return angles.sin() ** powers * angles.cos() ** powers.flip(0)


def _on_both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


FROM_MAP = _on_both_axes(_values_at_points(SIDE))
FROM_KERNEL = _on_both_axes(_values_at_points(TAPS).flip(1))
TO_MAP = _on_both_axes(_values_at_points(POINTS).inverse()[1:-1])


class TileConvolution(nn.Conv2d):
    """For stride 1, padding 1 and no bias. Other sizes and devices take the plain way."""

    _transformed: tuple[Tensor, Tensor] | None = None

    @classmethod
    def like(cls, plain: nn.Conv2d) -> "TileConvolution":
        tiled = cls(plain.in_channels, plain.out_channels, TAPS, padding=1, bias=False, device="meta")
        tiled.weight = plain.weight
        return tiled

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or input.shape[2:] != (SIDE, SIDE) or self.weight.requires_grad:
            return super().forward(input)
        # The interpolation magnifies rounding, which bf16 could not bear.
        with torch.autocast("cpu", enabled=False):
            values = (FROM_MAP @ input.float().reshape(-1, SIDE**2).T).view(POINTS**2, len(input), -1)
            products = values @ self._kernel_values()
            return (products.flatten(1).T @ TO_MAP.T).view(len(input), -1, SIDE, SIDE)

    def _kernel_values(self) -> Tensor:
        # Merging adapters swaps the weight's storage. Holding the old one keeps its address from reuse.
        weight = self.weight.detach()
        if self._transformed is None or self._transformed[0].data_ptr() != weight.data_ptr():
            values = FROM_KERNEL @ weight.transpose(0, 1).reshape(-1, TAPS**2).T
            self._transformed = weight, values.view(POINTS**2, self.in_channels, self.out_channels)
        return self._transformed[1]
