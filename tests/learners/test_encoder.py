import numpy as np
import pytest
import torch
from torch.nn import functional as F

from learners import encoder
from learners.encoder import TOWERS, Encoder, ImageTower
from learners.settings import build_config
from learners.team import Team
from replay.spec import ObsSpec, View


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    ("tower", "shape", "features"),
    [
        ("nature", (1, 84, 84), 3136),
        ("small", (3, 36, 52), 128),
        ("small", (1, 37, 41), 256),
        ("hexagon", (1, 60, 60), 1600),
    ],
)
def test_a_tower_equals_plain_convolutions(tower, shape, features, center):
    torch.manual_seed(0)
    net = ImageTower(View("obs", shape), 4, TOWERS[tower], center).double()
    obs = torch.randint(256, (5, 4, *shape), dtype=torch.uint8)
    net.calibrate(obs, Team())
    x = ((obs - obs.double().mean((0, 1)).round()) * 4 if center else obs.double()).flatten(1, 2)
    x = x / 255
    for conv in net.convs:
        x = F.leaky_relu(
            F.conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding),
            0.01 * (tower == "hexagon"),
        )
    expected, actual = x.permute(0, 2, 3, 1).flatten(1), net(net.prepare(obs, torch.float64))
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(y.square().sum(), net.parameters()) for y in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)
    assert net.features == features


@pytest.mark.parametrize("side", [36, 40, 60, 64, 84, 96])
def test_the_small_tower_sees_every_pixel(side):
    torch.manual_seed(0)
    net = ImageTower(View("obs", (1, side, side)), 1, TOWERS["small"], center=False)
    x = net.prepare(torch.randint(256, (8, 1, 1, side, side)).byte(), torch.float32)
    assert torch.autograd.grad(net(x.requires_grad_()).sum(), x)[0].abs().sum((0, 1)).min() > 0


def test_the_gpu_branch_of_the_fold_gives_the_same(monkeypatch):
    images = torch.randint(256, (3, 4, 36, 44), dtype=torch.uint8)
    on_cpu = encoder._fold(images)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for folded in (on_cpu, encoder._fold(images)):
        assert torch.equal(folded, F.pixel_unshuffle(images, 4))
        assert folded.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("batch", "stack"), [(1, 1), (1, 3), (5, 1), (5, 3)])
def test_each_image_reaches_its_own_tower_and_the_vectors_are_joined(batch, stack):
    rng = np.random.default_rng(0)
    views = (
        View("odd bits", (1, 37, 41), binary=True),
        View("health", (2,)),
        View("odd bytes", (1, 37, 37)),
        View("bits", (2, 60, 60), binary=True),
        View("ammo", (1,)),
        View("bytes", (3, 36, 36)),
    )
    arrays = {
        view.name: rng.integers(2 if view.binary else 256, size=(batch * stack, *view.shape))
        - (0 if view.is_image else 100)
        for view in views
    }
    spec = ObsSpec(views, stack)
    frames = spec.pack(arrays)
    np.testing.assert_equal(spec.unpack(frames), arrays)

    config = build_config({"algo": "a2c", "center_inputs": False, "hidden_units": 0})
    net, obs = Encoder(spec, config), torch.from_numpy(frames).view(batch, stack, -1)
    plain = {name: torch.from_numpy(a).unflatten(0, (batch, stack)) for name, a in arrays.items()}
    expected = [
        tower(tower.prepare((plain[view.name] * (255 if view.binary else 1)).byte(), torch.float32))
        for tower, view in zip(net.towers, [view for view in views if view.is_image], strict=True)
    ]
    numbers = torch.cat([plain["health"], plain["ammo"]], 2).flatten(1).float()
    expected.append(net.vectors.linear(numbers.sign() * numbers.abs().log1p()).relu())
    torch.testing.assert_close(net(net.prepare(obs, torch.float32)), torch.cat(expected, 1))
