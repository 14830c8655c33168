import pytest
import torch
from torch import nn
from torch.nn import functional as F

from playfield.learners.nets.blocks import SpectralConv, impala_layers
from playfield.learners.nets.precision import cast_parameters
from playfield.learners.nets.towers import TOWERS


def exactly_normalised(conv, x):
    weight = conv.weight / torch.linalg.matrix_norm(conv.weight.flatten(1), 2)
    return F.conv2d(x, weight, conv.bias, padding=1)


def settle(module, x):
    for _ in range(300):
        module(x)


def test_training_finds_the_singular_value_and_its_gradient():
    torch.manual_seed(0)
    conv, x = SpectralConv(4), torch.randn(2, 4, 5, 5)
    conv.weight.data.normal_()
    settle(conv, x)
    outputs = conv(x), exactly_normalised(conv, x)
    conv(x)  # a second pass must not spoil the gradient of the first
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-4)
    gradients = (torch.autograd.grad(y.square().sum(), conv.weight) for y in outputs)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_play_changes_nothing_and_works_in_bf16():
    torch.manual_seed(0)
    conv, x = SpectralConv(4).eval(), torch.randn(2, 4, 5, 5)
    before, expected = conv.direction.clone(), conv(x)
    cast_parameters(conv, torch.bfloat16)
    torch.testing.assert_close(conv(x.bfloat16()).float(), expected, rtol=0.03, atol=0.03)
    assert torch.equal(conv.direction, before)


@torch.no_grad()
def test_the_impala_tower_is_that_of_beyond_the_rainbow():
    torch.manual_seed(0)
    tower, images = nn.Sequential(*impala_layers(4, (32, 64, 64))), torch.rand(1, 4, 84, 84)
    convs = [each for each in tower.modules() if isinstance(each, nn.Conv2d)]
    assert [each.out_channels for each in convs] == [32] * 5 + [64] * 10
    for conv in convs:
        if isinstance(conv, SpectralConv):
            left = torch.linalg.svd(conv.weight.flatten(1), full_matrices=False).U[:, 0]
            conv.direction.copy_(left.view(-1, 1, 1, 1))
    x = images
    for stage in range(3):
        first, *others = convs[5 * stage : 5 * stage + 5]
        x = F.max_pool2d(first(x), 3, 2, 1)
        for a, b in (others[:2], others[2:]):
            x = x + exactly_normalised(b, exactly_normalised(a, x.relu()).relu())
    expected = F.adaptive_max_pool2d(x.relu(), 6)
    torch.testing.assert_close(tower(images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sides", [(84, 84), (36, 45), (97, 64)])
def test_the_driver_knows_the_towers_features(sides):
    outputs = nn.Sequential(*impala_layers(1, TOWERS["impala"].stages))(torch.rand(1, 1, *sides))
    assert outputs.numel() == TOWERS["impala"].fit(sides)[1]
