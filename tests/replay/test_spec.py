"""Between stacked frames and the observations that an agent's user sees."""

import numpy as np
import pytest

from playfield.replay.common.errors import InputError
from playfield.replay.spec import ObsSpec, View

SCREEN = View("screen", (2, 3, 5))
GRID = View("grid", (1, 3, 5), binary=True)
STATE = View("state", (3,))


def random_view(rng, name):
    kind = rng.choice(["bytes", "binary", "floats", "vector"])
    shape = tuple(rng.integers(1, 6, 1 if kind == "vector" else 3).tolist())
    return View(name, shape, binary=kind == "binary", floats=kind == "floats")


def random_values(rng, view, count):
    shape = (count, *view.shape)
    if view.binary or view.is_bytes:
        return rng.integers(2 if view.binary else 256, size=shape, dtype=np.uint8)
    return rng.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("seed", range(60))
def test_an_observation_is_the_stack_along_channels_and_turns_back_exactly(seed):
    rng = np.random.default_rng(seed)
    views = tuple(random_view(rng, f"view{number}") for number in range(rng.integers(1, 4)))
    spec = ObsSpec(views, stack=int(rng.integers(1, 5)))
    leading = tuple(rng.integers(0, 4, rng.integers(3)).tolist())
    count = int(np.prod(leading))
    history = [
        {view.name: random_values(rng, view, count) for view in views} for _ in range(spec.stack)
    ]
    stacked = np.stack([spec.pack(arrays) for arrays in history], axis=1)
    stacked = stacked.reshape(*leading, spec.stack, spec.frame_bytes)
    stacked.flags.writeable = False

    obs = spec.to_observation(stacked)

    assert isinstance(obs, dict) == (len(views) > 1)
    for view in views:
        array = obs[view.name] if len(views) > 1 else obs
        expected = np.concatenate([arrays[view.name] for arrays in history], axis=1)
        if view.binary:
            expected *= 255
        assert array.shape == leading + spec.observation_shapes[view.name]
        assert array.dtype == expected.dtype
        np.testing.assert_array_equal(array.reshape(expected.shape), expected)
        assert array.flags.writeable and array.flags.c_contiguous
        assert not np.shares_memory(array, stacked)
    np.testing.assert_array_equal(spec.from_observation(obs), stacked, strict=True)


def test_lists_and_other_types_of_number_are_taken():
    rng = np.random.default_rng(0)
    spec = ObsSpec((SCREEN, GRID, STATE), stack=2)
    stacked = spec.pack({view.name: random_values(rng, view, 2) for view in spec.views})
    obs = spec.to_observation(stacked)
    as_lists = {name: array.tolist() for name, array in obs.items()}
    as_floats = {name: array.astype(float) for name, array in obs.items()}
    for other in (as_lists, as_floats, obs | {"grid": obs["grid"] > 0}):
        np.testing.assert_array_equal(spec.from_observation(other), stacked)


@pytest.mark.parametrize(
    ("views", "obs", "message"),
    [
        ([SCREEN], np.zeros((3, 5, 4)), r"shape \(3, 5, 4\), and should have \(4, 3, 5\)"),
        ([STATE], 1.0, r"shape \(\), and should have \(6,\)"),
        ([SCREEN], np.full((4, 3, 5), 0.5), "from 0.5 to 0.5, .* whole numbers from 0 to 255"),
        ([SCREEN], np.full((4, 3, 5), 256), "whole numbers from 0 to 255"),
        ([SCREEN], np.full((4, 3, 5), -1, np.int8), "whole numbers from 0 to 255"),
        ([SCREEN], np.full((4, 3, 5), np.nan), "whole numbers from 0 to 255"),
        ([GRID], np.full((2, 3, 5), 7), "only 0 and 255"),
        ([STATE], (np.zeros(6), {}), "not an array of numbers"),
        ([STATE], None, "not an array of numbers"),
        ([GRID, STATE], np.zeros(6), r"dict with keys \['grid', 'state'\]"),
        ([GRID, STATE], {"grid": 0}, r"keys \['grid'\], and should have \['grid', 'state'\]"),
        ([GRID, STATE], {"grid": np.zeros((2, 3, 5)), "state": [0]}, "'state' has shape"),
        ([GRID, STATE], {"grid": np.zeros((2, 3, 5)), "state": np.zeros((2, 6))}, "batch axes"),
    ],
)
def test_what_is_no_observation_is_refused(views, obs, message):
    with pytest.raises(InputError, match=message):
        ObsSpec(tuple(views), stack=2).from_observation(obs)
