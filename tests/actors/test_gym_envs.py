import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text

import fixtures  # noqa: F401
from actors.config import EnvConfig
from actors.envs import make_envs
from replay.errors import InputError, PlayfieldError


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


RED = np.broadcast_to(np.array([255, 0, 0], np.uint8), (50, 70, 3))


@pytest.mark.parametrize(
    ("obs", "high", "grayscale", "pixel"),
    [
        (RED, 255, True, [76]),
        (RED, 255, False, [255, 0, 0]),
        (RED.transpose(2, 0, 1), 255, False, [255, 0, 0]),
        (RED / 255, 1, True, [76]),
        (RED[..., 0], 255, True, [255]),
        (RED[..., :1] // 255, 1, True, [255]),
        (RED[..., :2], 255, True, [255, 0]),
    ],
)
def test_images_of_any_layout_and_range(envs_of, obs, high, grayscale, pixel):
    envs = envs_of(Box(0, high, obs.shape, obs.dtype.type), obs, grayscale=grayscale)
    frame = envs.step(np.zeros(1, int)).frame
    assert frame.shape == (1, len(pixel), 84, 84) and frame.dtype == np.uint8
    assert frame[0, :, 40, 40].tolist() == pixel
    assert envs.spec.obs.stack == 4


def test_other_spaces_become_vectors(envs_of):
    envs = envs_of(Dict(a=Discrete(3), b=Box(-9, 9, (2,))), {"a": 1, "b": np.array([4, -2])})
    assert envs.step(np.zeros(1, int)).frame.tolist() == [[0, 1, 0, 4, -2]]
    assert (envs.spec.obs.stack, envs.spec.clip_rewards) == (1, False)


def test_actions_start_where_the_space_does_and_endless_episodes_are_capped(envs_of):
    envs = envs_of(Discrete(2), 0, Discrete(3, start=-1), max_episode_steps=2)
    steps = [envs.step(np.array([action])) for action in (2, 0, 2, 2)]
    assert [step.reward[0] for step in steps] == [0, -1, 1, 0]
    assert [step.truncated[0] for step in steps] == [False, False, True, False]
    assert [step.first[0] for step in steps] == [True, False, False, True]


@pytest.mark.parametrize(
    ("space", "actions"), [(Discrete(2), MultiDiscrete([2, 2])), (Text(10**6), None)]
)
def test_unsupported_spaces_are_named(envs_of, space, actions):
    with pytest.raises(InputError, match=r"MultiDiscrete|Text"):
        envs_of(space, actions=actions)


def test_a_nan_reward_is_blamed_on_the_env():
    envs = make_envs(EnvConfig(env="PaysNaN-v0"), [0])
    with pytest.raises(PlayfieldError, match="the env returned"):
        for _ in range(3):
            envs.step(np.zeros(1, int))
