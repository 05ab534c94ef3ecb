import pytest
import torch

from picca_engine.models.tile_convolution import TileConvolution


@pytest.mark.parametrize("side", [4, 5])
def test_it_equals_the_plain_convolution_forward_and_backward_also_after_a_merge(side):
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(6, 10, 3, padding=1, bias=False).requires_grad_(False)
    tiled, maps = TileConvolution.like(plain), torch.randn(3, 6, side, side, requires_grad=True)
    for _ in range(2):
        outputs = [layer(maps) for layer in (tiled, plain)]
        gradients = [torch.autograd.grad(output.square().sum(), maps) for output in outputs]
        torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
        plain.weight.data = plain.weight.data + 0.1
