import pytest
import torch
from torch import nn

from statm_kernels.layers.conv import Conv
from statm_kernels.layers.linear import Linear
from statm_kernels.layers.relu_sequential import ReLUSequential, then_relu


@pytest.mark.parametrize("layer", [Linear(4, 4), Conv(4, 4, 3), nn.Conv2d(4, 4, 1)], ids=["linear", "conv", "torch"])
def test_a_hook_keeps_the_output_from_before_the_relu(layer):
    x, seen = torch.randn(2, 4, 4, 4), []
    fused = then_relu(layer, x)
    with layer.register_forward_hook(lambda _, __, out: seen.append(out)):
        torch.testing.assert_close(then_relu(layer, x), fused)
    assert seen[0].min() < 0
    torch.testing.assert_close(seen[0].relu(), fused)


def test_a_relu_stays_with_its_layer():
    norm, up, down, x = nn.LayerNorm(4), Linear(4, 4), Linear(4, 4), torch.randn(9, 4)
    layers = ReLUSequential(norm, up, down, relu_after=[1])
    torch.testing.assert_close(layers[1:](x), down(up(x).relu()))
    layers.insert(0, nn.Tanh())
    torch.testing.assert_close(layers(x), down(up(norm(x.tanh())).relu()))
    del layers[:2]
    torch.testing.assert_close(layers(x), down(up(x).relu()))
