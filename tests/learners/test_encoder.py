import numpy as np
import pytest
import torch
from torch.nn import functional as F

from playfield.learners.core.config.build import build_config
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.nets import _sparse as sparse
from playfield.learners.nets.encoder import Encoder
from playfield.learners.nets.image_tower import ImageTower
from playfield.learners.nets.pixels import fold
from playfield.learners.nets.towers import TOWERS
from playfield.replay.spec import ObsSpec, View


def network(tower, center):
    return build_config({"algo": "a2c", "tower": tower, "center_inputs": center})


def plain(net, obs, center, leak=0.0, background=None):
    mean = (obs if background is None else background).double().mean((0, 1)).round()
    x = ((obs - mean) * 4 if center else obs).flatten(1, 2).to(net.mean.dtype) / 255
    for conv in net.convs:
        x = F.leaky_relu(F.conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding), leak)
    return x.permute(0, 2, 3, 1).flatten(1)


def assert_same_with_gradients(net, actual, expected, **tolerance):
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(y.square().sum(), net.parameters()) for y in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, **tolerance)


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
    net = ImageTower(View("obs", shape), 4, network(tower, center)).double()
    obs = torch.randint(256, (5, 4, *shape), dtype=torch.uint8)
    net.calibrate(obs, DataParallel())
    expected = plain(net, obs, center, leak=0.01 * (tower == "hexagon"))
    assert_same_with_gradients(net, net.encode(net.prepare(obs, torch.float64)), expected)
    assert net.features == features


def sprites(shape, count, seed=0):
    """Twelve stacks of one backdrop, each with so many pixels changed."""
    rng = np.random.default_rng(seed)
    obs = np.tile(rng.integers(256, size=shape, dtype=np.uint8), (12, 4, 1, 1, 1))
    for stack in obs:
        stack.ravel()[rng.integers(stack.size, size=count)] = rng.integers(256, size=count)
    return torch.from_numpy(obs)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    ("tower", "shape", "count", "sparse_layers"),
    [
        ("small", (1, 84, 84), 0, 3),
        ("small", (1, 84, 84), 2, 3),
        ("small", (1, 84, 84), 20, 2),
        ("small", (1, 84, 84), 150, 1),
        ("small", (1, 84, 84), 2000, 0),
        ("small", (3, 40, 52), 2, 1),  # its second layer is padded
        ("tiny", (1, 84, 84), 2, 2),
        ("nature", (1, 84, 84), 1, 3),
        ("nature", (3, 44, 64), 20, 1),
    ],
)
def test_skipping_what_images_share_changes_nothing(tower, shape, count, sparse_layers, center):
    torch.manual_seed(0)
    net, obs = ImageTower(View("obs", shape), 4, network(tower, center)), sprites(shape, count)
    other = sprites(shape, count, seed=1)  # so that the mean is not the backdrop
    net.calibrate(other, DataParallel())
    inputs = net.prepare(obs, torch.float32)
    assert len(getattr(inputs, "windows", ())) == sparse_layers
    expected = plain(net, obs, center, background=other)
    assert_same_with_gradients(net, net.encode(inputs), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("tower", ["tiny", "nature"])
def test_a_sprite_is_convolved_once_wherever_it_stands(tower):
    net = ImageTower(View("obs", (1, 84, 84)), 4, network(tower, False))
    obs = torch.zeros(12, 4, 1, 84, 84, dtype=torch.uint8)
    for i, stack in enumerate(obs):
        stack[..., 4 * i + 9, 70 - 4 * i] = 200
    inputs = net.prepare(obs, torch.float32)
    assert len(inputs.pixels) == 2
    assert_same_with_gradients(
        net, net.encode(inputs), plain(net, obs, False), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("bits", [1, 6, 17])
def test_merging_rows_loses_none_however_the_hashes_collide(bits, monkeypatch):
    monkeypatch.setattr(sparse, "_HASH_BITS", bits)
    rng = np.random.default_rng(0)
    for width in (1, 4, 9):
        rows = rng.integers(-(2**31), 2**31, (20, width), np.int32)[rng.integers(20, size=300)]
        distinct, index = sparse.distinct_rows(rows)
        np.testing.assert_array_equal(distinct[index], rows)
        assert bits < 17 or len(distinct) == 20


@pytest.mark.parametrize("count", [2, 150])
@pytest.mark.parametrize("held_in_bf16", [False, True])
def test_skipping_works_in_bf16(count, held_in_bf16):
    torch.manual_seed(0)
    shape = (1, 84, 84)
    net, obs = ImageTower(View("obs", shape), 4, network("small", True)), sprites(shape, count)
    net.calibrate(obs, DataParallel())
    expected = plain(net, obs, True)
    net.to(torch.bfloat16 if held_in_bf16 else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=not held_in_bf16):
        actual = net.encode(net.prepare(obs, torch.bfloat16))
    assert actual.dtype == torch.bfloat16 or not held_in_bf16
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("tower", ["tiny", "small"])
@pytest.mark.parametrize("side", [36, 40, 60, 64, 84, 96])
def test_the_small_towers_see_every_pixel(side, tower):
    torch.manual_seed(0)
    net = ImageTower(View("obs", (1, side, side)), 1, network(tower, False))
    x = net.prepare(torch.randint(256, (8, 1, 1, side, side)).byte(), torch.float32)
    assert (
        torch.autograd.grad(net.encode(x.requires_grad_()).sum(), x)[0].abs().sum((0, 1)).min() > 0
    )


def test_the_gpu_branch_of_the_fold_gives_the_same(monkeypatch):
    images = torch.randint(256, (3, 4, 36, 44), dtype=torch.uint8)
    on_cpu = fold(images)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for folded in (on_cpu, fold(images)):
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
    given = {name: torch.from_numpy(a).unflatten(0, (batch, stack)) for name, a in arrays.items()}
    expected = [
        tower.encode(
            tower.prepare((given[view.name] * (255 if view.binary else 1)).byte(), torch.float32)
        )
        for tower, view in zip(net.towers, [view for view in views if view.is_image], strict=True)
    ]
    numbers = torch.cat([given["health"], given["ammo"]], 2).flatten(1).float()
    expected.append(net.vectors.linear(numbers.sign() * numbers.abs().log1p()).relu())
    torch.testing.assert_close(net(obs), torch.cat(expected, 1))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("tower", TOWERS)
def test_float_views_give_the_features_of_packed_frames_and_take_gradients(tower, calibrated):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    spec = ObsSpec(
        (
            View("bytes", (3, 44, 48)),
            View("faint bytes", (1, 45, 47)),
            View("bits", (1, 44, 44), binary=True),
            View("floats", (2, 44, 44), floats=True),
            View("health", (2,)),
            View("faint number", (1,)),
        ),
        2,
    )
    arrays = {
        "bytes": rng.integers(256, size=(6, 3, 44, 48)),
        "faint bytes": rng.integers(9, size=(6, 1, 45, 47)),
        "bits": rng.integers(2, size=(6, 1, 44, 44)),
        "floats": rng.normal(3, 9, (6, 2, 44, 44)),
        "health": rng.normal(50, 30, (6, 2)),
        "faint number": rng.normal(1, 1e-3, (6, 1)),
    }
    obs = torch.from_numpy(spec.pack(arrays)).view(3, 2, -1)
    net = Encoder(spec, network(tower, calibrated)).eval()
    if calibrated:
        net.calibrate(obs, DataParallel())

    arrays["bits"] *= 255
    views = {
        name: torch.from_numpy(array).float().view(3, -1, *array.shape[2:]).requires_grad_()
        for name, array in arrays.items()
    }
    features = net(views)
    torch.testing.assert_close(features, net(obs), rtol=1e-4, atol=1e-4)
    gradients = torch.autograd.grad(features.square().sum(), list(views.values()))
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


@pytest.mark.parametrize("shape", [(2, 8), (3, 2, 1, 8)])
def test_observations_of_another_rank_are_refused(shape):
    net = Encoder(ObsSpec((View("obs", (2,)),), 1), network("small", False))
    with pytest.raises(ValueError, match=r"takes obs \(B, stack, bytes\)"):
        net(torch.zeros(shape, dtype=torch.uint8))
