import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.replay.common.errors import InputError, PlayfieldError


class Constant(gym.Env):
    def __init__(self, space, obs, actions):
        self.observation_space, self.obs, self.action_space = space, obs, actions

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, action, False, False, {}


@pytest.fixture
def envs_of():
    def make(space, obs=None, actions=None, **settings):
        gym.register("Constant-v0", lambda: Constant(space, obs, actions or Discrete(2)))
        return make_envs(EnvConfig(env="Constant-v0", **settings), [0])

    yield make
    del gym.registry["Constant-v0"]


def first_views(envs):
    return envs.spec.obs.unpack(envs.step(np.zeros(1, int)).frame)


RED = np.broadcast_to(np.array([255, 0, 0], np.uint8), (50, 70, 3))


@pytest.mark.parametrize(
    ("obs", "high", "grayscale", "pixel"),
    [
        (RED, 255, True, [76]),
        (RED, 255, False, [255, 0, 0]),
        (RED.transpose(2, 0, 1), 255, False, [255, 0, 0]),
        (RED, 255, None, [255, 0, 0]),
        (RED.transpose(2, 0, 1), 255, None, [255, 0, 0]),
        (np.stack([RED, RED[..., ::-1]]), 255, None, [255, 0, 0, 0, 0, 255]),
        (np.stack([RED, RED[..., ::-1]]), 255, True, [76, 29]),
        (np.tile(RED, (4, 4, 2)), 255, None, [255, 0, 0] * 2),
        (RED[..., 0], 255, True, [255]),
        (RED[:30, :, :1] // 255, 1, True, [255]),  # too small to keep its size
        (RED[..., :2], 255, True, [255, 0]),
    ],
)
def test_images_of_any_layout_and_range(envs_of, obs, high, grayscale, pixel):
    envs = envs_of(Box(0, high, obs.shape, obs.dtype.type), obs, grayscale=grayscale)
    frame = first_views(envs)["obs"]
    assert frame.shape == (1, len(pixel), 84, 84) and frame.dtype == np.uint8
    assert frame[0, :, 40, 40].tolist() == pixel
    assert envs.spec.obs.stack == 4


def test_other_spaces_become_vectors(envs_of):
    envs = envs_of(Dict(a=Discrete(3), b=Box(-9, 9, (2,))), {"a": 1, "b": np.array([4, -2])})
    assert first_views(envs)["obs"].tolist() == [[0, 1, 0, 4, -2]]
    assert (envs.spec.obs.stack, envs.spec.clip_rewards) == (1, False)


@pytest.mark.parametrize("shape", [(60, 60), (37, 41, 3), (2, 37, 41)])
@pytest.mark.parametrize("dtype", [None, bool, np.uint8])
def test_a_binary_image_keeps_every_pixel_and_takes_a_bit_for_each(envs_of, shape, dtype):
    bits = np.random.default_rng(0).integers(2, size=shape).astype(dtype or np.int8)
    envs = envs_of(Box(0, 1, shape, dtype) if dtype else MultiBinary(shape), bits)
    planes = bits[None] if bits.ndim == 2 else bits if shape[0] == 2 else bits.transpose(2, 0, 1)
    assert np.array_equal(first_views(envs)["obs"][0], planes)
    assert envs.spec.obs.frame_bytes < bits.size / 8 + 4


def test_nested_images_become_views_of_their_own(envs_of):
    inner = Tuple([MultiBinary((40, 40)), Dict(hp=Box(0, 999, (1,)), gun=Discrete(2))])
    obs = {"eye": RED, "map": (np.eye(40), {"hp": np.array([700]), "gun": 1})}
    views = first_views(
        envs_of(Dict(eye=Box(0, 255, RED.shape, np.uint8), map=inner), obs, grayscale=True)
    )
    assert list(views) == ["eye", "map/0", "map/1"]
    assert (views["eye"] == 76).all() and np.array_equal(views["map/0"][0, 0], np.eye(40))
    assert views["map/1"].tolist() == [[700, 0, 1]]


def test_an_unsupported_part_is_named(envs_of):
    with pytest.raises(InputError, match="observes 'foes' as Sequence"):
        envs_of(Dict(eye=MultiBinary((40, 40)), foes=Sequence(Discrete(2))))


def test_a_nan_observation_is_blamed_on_the_env(envs_of):
    with pytest.raises(PlayfieldError, match="observation 'obs' is not finite"):
        first_views(envs_of(Box(0, 1, (1,)), np.array([np.nan])))


def test_actions_start_where_the_space_does_and_endless_episodes_are_capped(envs_of):
    envs = envs_of(Discrete(2), 0, Discrete(3, start=-1), max_episode_steps=2)
    steps = [envs.step(np.array([action])) for action in (2, 0, 2, 2)]
    assert [step.reward[0] for step in steps] == [0, -1, 1, 0]
    assert [step.truncated[0] for step in steps] == [False, False, True, False]
    assert [step.first[0] for step in steps] == [True, False, False, True]


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (Discrete(2), MultiDiscrete([2, 2])),
        (Text(20), None),
        (Box(0, 1, (10**6,)), None),
        (Box(0, 255, (2, 4, 64, 64, 3), np.uint8), None),
        (Tuple([Discrete(2), gym.Space()]), None),
    ],
)
def test_unsupported_spaces_are_named(envs_of, space, actions):
    with pytest.raises(InputError, match=re.escape(str(actions or space))):
        envs_of(space, actions=actions)


def test_a_nan_reward_is_blamed_on_the_env():
    envs = make_envs(EnvConfig(env="PaysNaN-v0"), [0])
    with pytest.raises(PlayfieldError, match="the env returned"):
        for _ in range(30):
            envs.step(np.zeros(1, int))


@pytest.mark.parametrize(
    ("space", "value", "naming"),
    [
        (
            Box(0, 1, (30, 30)),
            25.0,
            "values from 25 to 25, but its space allows only finite values from 0 to 1",
        ),
        (Box(0, 1, (30, 30)), -0.1, "values from -0.1"),
        (Box(0, 1, (30, 30)), np.nan, "values from nan"),
        (Box(0, np.inf, (40, 40)), np.inf, "values from inf"),
        (Box(0, 255, (30, 30), np.uint8), 0.4, "only whole numbers from 0 to 255"),
        (Box(0, 255, (30, 30), np.uint8), 300, "values from 300"),
        (Box(0, 9, (30, 30), np.uint8), np.uint8(10), "from 0 to 9"),
        (MultiBinary((40, 40)), np.uint8(255), "from 0 to 1"),
    ],
)
def test_an_image_outside_its_space_is_refused(envs_of, space, value, naming):
    with pytest.raises(InputError, match=re.escape(naming)):
        first_views(envs_of(space, np.full(space.shape, value)))


def test_pixels_that_bytes_cannot_hold_stay_floats_unless_bytes_are_asked_for(envs_of):
    space, image = Box(0, 1, RED.shape), RED / 1000 + 1e-7
    kept = first_views(envs_of(space, image))["obs"]
    np.testing.assert_allclose(kept[0, :, 9, 9], image[0, 0], rtol=1e-5)
    rounded = first_views(envs_of(space, RED / 255 + 1e-7, image_bytes=True, grayscale=True))["obs"]
    assert rounded.dtype == np.uint8 and (rounded == 76).all()


def test_an_env_that_raises_is_made_anew_and_its_episode_is_lost():
    envs = make_envs(EnvConfig(env="awkward:Drops-v0"), [0])
    steps = [envs.step(np.zeros(1, int)) for _ in range(200)]
    ends = [step.terminated[0] for step in steps]
    lost = [t for t in range(1, 200) if steps[t].first[0] and not ends[t - 1]]
    assert lost == [62, 124, 186] and sum(ends) == 16 and "hung up" in envs.last_fault
    assert len({b"".join(step.frame.data for step in steps[t : t + 10]) for t in lost}) == 3


def test_an_env_whose_long_episodes_all_fail_goes_on(envs_of, monkeypatch):
    def step(self, action):
        self.steps = getattr(self, "steps", 0) + 1
        return self.obs, 1 / (self.steps < 300), False, False, {}

    monkeypatch.setattr(Constant, "step", step)
    envs = envs_of(Discrete(2), 0)
    assert sum(envs.step(np.zeros(1, int)).first[0] for _ in range(300 * 12)) == 12


def test_an_envs_own_limit_replaces_the_usual_one():
    limits = (
        make_envs(EnvConfig(env="awkward:Long-v0", max_episode_steps=given), [0]).spec.protocol
        for given in (None, 9)
    )
    assert [each["max_episode_steps"] for each in limits] == [50_000, 9]
