"""`agent.make_env()` is a Gymnasium env that plays under the run's protocol."""

import os
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.utils.env_checker import check_env

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.actors.envs.single import AgentEnv
from playfield.replay.common.errors import InputError
from playfield.replay.frames import FrameStack

KINDS = ["ALE/Pong-v5", "awkward:ModePong-v0", "CartPole-v1", "hexagon", "doom/basic"]


def make(name, render_mode=None, **settings):
    return AgentEnv(EnvConfig(env=name, **settings), render_mode)


def play(env, steps, seed=None):
    results = [env.reset(seed=seed)]
    for action in np.random.default_rng(0).integers(env.action_space.n, size=steps):
        results.append(env.step(action))
        if any(results[-1][2:4]):
            results.append(env.reset())
    return results


@pytest.mark.parametrize("name", KINDS)
def test_gymnasiums_checker_passes(name):
    with closing(make(name, "rgb_array")) as env:
        check_env(env)
        picture = env.render()
    assert picture.dtype == np.uint8 and picture.shape[2] == 3 and picture.std() > 0


@pytest.mark.parametrize("name", KINDS)
def test_a_seed_gives_an_actors_steps_even_in_mid_episode(name):
    config = EnvConfig(env=name, max_episode_steps=40)
    with closing(make_envs(config, [7])) as envs, closing(AgentEnv(config)) as env:
        play(env, 33, seed=1)
        stack, over = FrameStack(envs.spec.obs, 1), True
        for t, action in enumerate(np.random.default_rng(1).integers(2, size=100)):
            step = envs.step(np.array([action]))
            if over:
                obs, info = env.reset(seed=None if t else 7)
            else:
                obs, *outcome, info = env.step(action)
                assert outcome == [step.reward[0], step.terminated[0], step.truncated[0]]
            frames = stack.push(step.frame, step.first)[0]
            np.testing.assert_equal(obs, envs.spec.obs.to_observation(frames))
            assert obs in env.observation_space and info == {"score": step.score[0]}
            over = step.terminated[0] or step.truncated[0]


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "CartPole-v1", "hexagon", "doom/basic"])
def test_it_works_in_a_vector_env_that_records_statistics(name):
    def make_one():
        return gym.wrappers.RecordEpisodeStatistics(make(name, max_episode_steps=5))

    with closing(gym.vector.SyncVectorEnv([make_one] * 2)) as envs:
        envs.reset(seed=0)
        for _ in range(2):
            steps = [envs.step(np.zeros(2, int)) for _ in range(6)]
            obs, _, _, truncated, info = steps[4]
            assert truncated.all() and obs in envs.observation_space
            assert info["episode"]["l"].tolist() == [5, 5]
            assert info["episode"]["r"].tolist() == sum(step[1] for step in steps).tolist()


def test_an_atari_episode_has_all_its_lives_and_raw_rewards():
    env = make("SpaceInvadersNoFrameskip-v4")
    env.reset(seed=0)
    rewards, terminated = [], False
    while not terminated:
        _, reward, terminated, _, info = env.step(1)
        rewards.append(reward)
    assert max(rewards) > 1 and info["score"] == sum(rewards) and len(rewards) > 500


def test_envs_without_a_seed_differ_and_any_seed_repeats():
    first, second = (make("CartPole-v1").reset()[0] for _ in range(2))
    assert not np.array_equal(first, second)
    large = partial(play, make("ALE/Pong-v5"), 20, seed=2**40)
    np.testing.assert_equal(large(), large())


def test_misuse_is_named():
    with pytest.raises(InputError, match="HumanRendering"):
        make("CartPole-v1", "human")
    env = make("CartPole-v1", max_episode_steps=1)
    with pytest.raises(ResetNeeded, match="before step"):
        env.step(0)
    with pytest.raises(InputError, match="without options"):
        env.reset(options={"low": 0})
    env.reset()
    with pytest.raises(InputError, match="render_mode='rgb_array'"):
        env.render()
    for action in (2, -1, 0.5, None, np.zeros(2, int)):
        with pytest.raises(InputError, match="an integer from 0 to 1"):
            env.step(action)
    assert env.step(np.array(1))[3]
    with pytest.raises(ResetNeeded, match="the episode is over"):
        env.step(0)
    env.close()
    with pytest.raises(ClosedEnvironmentError):
        env.reset()


def test_a_lost_episode_is_truncated_at_its_last_good_frame():
    with pytest.warns(RuntimeWarning, match="hung up"):
        results = play(make("awkward:Drops-v0"), 70, seed=0)
    (t,) = (t for t, result in enumerate(results) if "lost" in result[-1])
    np.testing.assert_equal(results[t][:4], (results[t - 1][0], 0, False, True))
    assert results[t + 1][1] == {"score": 0}


def test_rendering_leaves_the_hosts_variables_alone():
    before = dict(os.environ)
    with closing(make("CartPole-v1", "rgb_array")) as env:
        env.reset()
        env.render()
        assert {name for name in os.environ.keys() - before if "DRIVER" in name} == set()


def test_close_ends_the_engine():
    def engines():
        return [each for each in psutil.Process().children(True) if each.name() == "vizdoom"]

    env = make("doom/basic")
    env.reset()
    assert len(engines()) == 1
    env.close()
    env.close()
    assert not engines()
