import pytest
import torch
from torch.nn import functional as F

from learners import layers
from learners.layers import TOWERS, ImageTower, NoisyLinear
from replay.frames import ObsSpec


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(("tower", "shape"), [("nature", (1, 84, 84)), ("small", (3, 36, 36))])
def test_the_folded_tower_equals_plain_convolutions(tower, shape, center):
    torch.manual_seed(0)
    net = ImageTower(ObsSpec(shape, 4), TOWERS[tower], center).double()
    obs = torch.randint(256, (5, 4, *shape), dtype=torch.uint8)
    net.calibrate(obs)
    x = ((obs - obs.double().mean((0, 1)).round()) * 4 if center else obs.double()).flatten(1, 2)
    x = x / 255
    for conv in net.convs:
        x = F.conv2d(x, conv.weight, conv.bias, conv.stride).relu()
    expected, actual = x.permute(0, 2, 3, 1).flatten(1), net(net.prepare(obs, torch.float64))
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(y.square().sum(), net.parameters()) for y in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)
    assert tower != "nature" or net.features == 3136


def test_the_gpu_branch_of_the_fold_gives_the_same(monkeypatch):
    images = torch.randint(256, (3, 4, 36, 36), dtype=torch.uint8)
    on_cpu = layers._fold(images)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for folded in (on_cpu, layers._fold(images)):
        assert torch.equal(folded, F.pixel_unshuffle(images, 4))
        assert folded.is_contiguous(memory_format=torch.channels_last)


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
