import torch
from torch.nn import functional as F

from playfield.learners.nets.noisy import NoisyLinear


def test_noisy_layer_equals_the_papers_noisy_weights():
    torch.manual_seed(0)
    layer, x = NoisyLinear(5, 3, 0.5), torch.randn(4, 5)
    assert torch.allclose(layer.weight_sigma, torch.tensor(0.5 / 5**0.5))
    layer.weight_sigma.data.normal_()
    actual = layer(x, torch.Generator().manual_seed(1))
    draws = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))
    for row, noise in enumerate(draws.sign() * draws.abs().sqrt()):
        weight = layer.weight + layer.weight_sigma * torch.outer(noise[5:], noise[:5])
        expected = weight @ x[row] + layer.bias + layer.bias_sigma * noise[5:]
        torch.testing.assert_close(actual[row], expected)
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
