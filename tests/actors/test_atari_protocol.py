"""An Atari game keeps the protocol however it is made."""

import gymnasium as gym
import numpy as np
import pytest
from ale_py import AtariEnv

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari.protocol import unwrapped_reward
from playfield.actors.envs.make import make_envs

ENTRY = "ale_py.env:AtariEnv"


@pytest.fixture
def envs_of():
    def make(entry, seeds=(0,), options=None, limit=None, **settings):
        gym.register("Mine-v0", entry, kwargs=options or {}, max_episode_steps=limit)
        envs = make_envs(EnvConfig(env="Mine-v0", **settings), seeds)
        del gym.registry["Mine-v0"]
        return envs

    return make


def play_out(envs, action=0):
    steps = [envs.step(np.array([action]))]
    while not (steps[-1].terminated[0] or steps[-1].truncated[0]):
        steps.append(envs.step(np.array([action])))
    return steps


@pytest.mark.parametrize(
    ("game", "sticky", "settings"),
    [
        ("breakout", 0.25, {"fire_on_reset": True}),
        ("space_invaders", 0, {}),
        ("seaquest", 0, {"grayscale": False, "max_episode_steps": 150}),
        ("qbert", 0.25, {"frame_skip": 3, "all_actions": True, "frame_size": 110}),
        ("ms_pacman", 0, {"max_pool": False, "max_noops": 7}),
    ],
)
def test_a_factory_gives_the_steps_of_the_vector_env(envs_of, game, sticky, settings):
    options = {"game": game, "repeat_action_probability": sticky}
    fast = envs_of(ENTRY, (3, 41), options, **settings)
    made = envs_of(lambda: gym.Wrapper(AtariEnv(**options)), (3, 41), **settings)
    assert type(fast) is not type(made)
    assert (made.spec.obs, made.spec.settings) == (fast.spec.obs, fast.spec.settings)
    assert made.spec.protocol == fast.spec.protocol | {"wrappers": ["Wrapper"]}
    lives_lost = 0
    for actions in np.random.default_rng(0).integers(fast.spec.num_actions, size=(400, 2)):
        step = made.step(actions)  # of the two, only a Gymnasium env has an `info`
        np.testing.assert_equal(step._replace(info=0), fast.step(actions)._replace(info=0))
        lives_lost += step.life_lost.sum()
    assert lives_lost > 0


def test_a_registered_wrapper_and_limit_count_whole_steps():
    steps = play_out(make_envs(EnvConfig(env="awkward:BonusPong-v0"), [0]))
    assert (len(steps) - 1, steps[-1].score[0], steps[-1].truncated[0]) == (100, 98, True)


def test_a_mode_is_played_under_the_protocol():
    hard, usual = (make_envs(EnvConfig(env=e), [0]) for e in ("awkward:ModePong-v0", "Pong-v4"))
    assert hard.spec.settings == usual.spec.settings and hard.spec.clip_rewards
    assert (hard.spec.protocol["mode"], hard.spec.protocol["difficulty"]) == (1, 2)
    frames = [[envs.step(np.array([2])).frame for _ in range(80)] for envs in (hard, usual)]
    assert not np.array_equal(*frames)


def test_wrappers_that_skip_frames_and_start_at_random_are_not_doubled():
    envs = make_envs(EnvConfig(env="awkward:PreparedPong-v0"), [5])
    assert (envs.spec.settings["frame_skip"], envs.spec.settings["max_noops"]) == (4, 0)
    own = gym.make("awkward:PreparedPong-v0")
    expected = [own.reset(seed=5)[0], *(own.step(2)[0] for _ in range(60))]
    frames = np.concatenate([envs.step(np.array([2])).frame for _ in range(61)])
    np.testing.assert_equal(envs.spec.obs.unpack(frames)["screen"], expected)


@pytest.mark.parametrize("extra", [{}, {"obs_type": "ram"}], ids=["vector env", "wrapper"])
@pytest.mark.parametrize(
    ("options", "limit", "skip", "steps"),
    [({}, 30, 4, 30), ({"max_num_frames_per_episode": 80, "frameskip": 2}, None, 2, 40)],
)
def test_an_ids_own_limit_and_frame_skip_hold(envs_of, extra, options, limit, skip, steps):
    envs = envs_of(ENTRY, options={"game": "pong"} | options | extra, limit=limit)
    assert (envs.spec.protocol["frame_skip"], len(play_out(envs)) - 1) == (skip, steps)


def test_a_score_that_rolls_over_goes_on_rising(envs_of):
    class NearTheTop(gym.Wrapper):
        def reset(self, **options):
            result = self.env.reset(**options)
            for address, digits in ((0x5E, 0x99), (0x5F, 0x99), (0x60, 0x00)):  # 999,900
                self.unwrapped.ale.setRAM(address, digits)
            return result

    envs = envs_of(lambda: NearTheTop(AtariEnv("asterix", repeat_action_probability=0)))
    steps = play_out(envs, action=1)
    assert steps[-1].score[0] > 1_000_000 and min(step.reward[0] for step in steps) == 0


@pytest.mark.parametrize(
    ("reward", "score", "expected"),
    [
        (-999_900, 999_950, 100),
        (-9_990, 9_995, 10),
        (-999, 999, -999),  # a penalty that empties the counter
        (-9_502, -4_000, -9_502),  # Skiing's missed gates
        (-50_000, 60_000, -50_000),
    ],
)
def test_only_a_drop_of_nearly_a_power_of_ten_is_a_roll_over(reward, score, expected):
    assert unwrapped_reward(reward, score) == expected
