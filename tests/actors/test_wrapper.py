"""`wrapper` goes around every kind of env, and leaves the env's own rules in force."""

import time
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs, probe
from playfield.replay.common.errors import InputError, PluginError
from playfield.replay.common.plugins import name_of

KINDS = ["CartPole-v1", "fixtures:Cue-v0", "hexagon", "ALE/Breakout-v5", "doom/basic"]


def config_of(env, wrapper=None, **settings):
    return EnvConfig(env=env, wrapper=wrapper and name_of(wrapper), **settings)


def play(config, steps=60, film=False):
    """Return the spec and the steps of random play, and with `film` the last screen."""
    with closing(make_envs(config, [3], film=film)) as envs:
        actions = np.random.default_rng(0).integers(envs.spec.num_actions, size=(steps, 1))
        played = [envs.step(action) for action in actions]
        return envs.spec, played, envs.render() if film else None


class Forgetful(gym.Wrapper):
    """Pays one more at each step, and hides all that a wrapper can."""

    rules = "none of yours"

    def __init__(self, env):
        super().__init__(env)
        self.metadata = {}

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward + 1, terminated, truncated, {}


@pytest.mark.parametrize("env", KINDS)
def test_a_wrapper_changes_only_what_it_means_to(env):
    spec, plain, screen = play(config_of(env), 120, film=env != "fixtures:Cue-v0")
    config = config_of(env, Forgetful)
    own_spec, wrapped, own_screen = play(config, 120, film=screen is not None)
    assert own_spec.protocol == spec.protocol | {"wrapper": config.wrapper}
    assert (own_spec.obs, own_spec.settings) == (spec.obs, spec.settings)
    assert own_spec.action_names == spec.action_names
    bonus = 0
    for ours, theirs in zip(wrapped, plain, strict=True):
        bonus = 0 if theirs.first[0] else bonus + 1
        score = theirs.score if env == "hexagon" else theirs.score + bonus  # it names its score
        np.testing.assert_equal(
            ours, theirs._replace(reward=theirs.reward + (bonus > 0), score=score)
        )
    assert env != "ALE/Breakout-v5" or any(step.life_lost[0] for step in wrapped)
    assert np.shape(own_screen) == np.shape(screen)


def test_a_function_may_change_observations_actions_and_ends():
    def wrap(env):
        env = wrappers.TransformObservation(env, lambda obs: obs[:2], gym.spaces.Box(-9, 9, (2,)))
        env = wrappers.TransformAction(env, lambda action: action % 2, gym.spaces.Discrete(6))
        return wrappers.TimeLimit(env, 5)

    spec, steps, _ = play(config_of("CartPole-v1", wrap), 12)
    assert (spec.obs.views[0].shape, spec.num_actions) == ((2,), 6)
    assert spec.protocol["max_episode_steps"] == 5
    assert [t for t, step in enumerate(steps) if step.truncated[0]] == [5, 11]


def test_a_longer_limit_does_not_lift_the_envs_own():
    spec, _ = probe(config_of("CartPole-v1", lambda env: wrappers.TimeLimit(env, 900)))
    assert spec.protocol["max_episode_steps"] == 500


@pytest.mark.parametrize(
    ("env", "wrapper", "actions"),
    [
        ("CartPole-v1", "gymnasium.wrappers:TimeAwareObservation", 2),
        ("ALE/Pong-v5", "gymnasium.wrappers:GrayscaleObservation", 6),
        ("doom/basic", "gymnasium.wrappers:NormalizeReward", 4),
    ],
)
def test_gymnasiums_own_wrappers_are_named_like_any_other(env, wrapper, actions):
    spec, _ = probe(EnvConfig(env=env, wrapper=wrapper))
    assert (spec.protocol["wrapper"], spec.num_actions) == (wrapper, actions)


def test_continuous_actions_can_be_made_discrete():
    spec, _ = probe(config_of("Pendulum-v1", lambda env: wrappers.DiscretizeAction(env, 5)))
    assert spec.num_actions == 5


def test_a_wrapper_can_observe_the_rendering():
    keywords = {"render_mode": "rgb_array"}
    config = config_of("CartPole-v1", wrappers.AddRenderObservation, env_kwargs=keywords)
    spec, steps, _ = play(config, 3)
    assert spec.obs.views[0].shape == (3, 84, 84) and steps[-1].frame.std() > 0


def test_on_atari_a_wrapper_is_built_on_the_protocol_and_sees_whole_steps():
    seen = []

    class Reversed(gym.ActionWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.last = env.action_space.n - 1

        def action(self, action):
            seen.append((self.last, self.unwrapped.ale.getEpisodeFrameNumber()))
            return self.last - action

    spec, _, _ = play(config_of("PongNoFrameskip-v4", Reversed, all_actions=True), 3)
    assert (spec.num_actions, spec.action_names) == (18, ())
    assert {last for last, _ in seen} == {17} and seen[-1][1] - seen[-2][1] == 4


def test_on_atari_what_the_wrapper_does_is_not_done_twice():
    config = config_of("ALE/Pong-v5", wrappers.AtariPreprocessing, env_kwargs={"frameskip": 1})
    spec, _ = probe(config)
    assert (spec.protocol["frame_skip"], spec.protocol["max_noops"]) == (4, 0)


class FailsToBuild(gym.Wrapper):
    def __init__(self, env):
        raise LookupError("no table")


class FailsToReset(gym.Wrapper):
    def reset(self, **options):
        raise LookupError("no table")


class FailsLater(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 30:
            raise LookupError("no table")
        return self.env.step(action)


@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Pong-v5", "doom/basic"])
@pytest.mark.parametrize("wrapper", [FailsToBuild, FailsToReset, FailsLater])
def test_a_faulty_wrapper_is_named_without_retries(env, wrapper, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited"))
    with pytest.raises(PluginError, match=r"wrapper = .* failed: LookupError: no table") as fault:
        probe(config_of(env, wrapper))
    assert isinstance(fault.value.__cause__, LookupError) and "\n" not in str(fault.value)


@pytest.mark.parametrize(
    ("wrapper", "naming"),
    [
        (lambda env: None, "should return a gymnasium.Wrapper around the env .* not None"),
        (lambda env: gym.Wrapper(env.unwrapped), "around the env that it is given"),
        (lambda env: wrappers.TransformReward(env, lambda reward: np.nan), "not finite"),
        (lambda env: wrappers.TransformObservation(env, lambda x: x[:2], None), "has 2 numbers"),
        (wrappers.ClipReward, "min_reward"),
        (wrappers.TimeLimit, "max_episode_steps"),
    ],
)
def test_a_wrapper_that_breaks_the_contract_is_named(wrapper, naming):
    with pytest.raises(PluginError, match=f"wrapper = .*{naming}"):
        probe(config_of("CartPole-v1", wrapper))


@pytest.mark.parametrize(
    ("name", "naming"),
    [
        ("ClipReward", "named as module:Name"),
        ("", "named as module:Name"),
        ("absent:Wrapper", "No module named 'absent'"),
        ("gymnasium.wrappers:ClipRewards", "the nearest is 'ClipReward'"),
    ],
)
def test_a_wrapper_that_cannot_be_found_is_named(name, naming):
    with pytest.raises(InputError, match=naming):
        probe(EnvConfig(env="ALE/Pong-v5", wrapper=name))


def test_the_envs_own_faults_and_later_ones_only_lose_an_episode():
    assert probe(config_of("awkward:Drops-v0", gym.Wrapper))[0].num_actions == 2
    with closing(make_envs(config_of("CartPole-v1", FailsLater), [0])) as envs:
        for _ in range(80):
            envs.step(np.zeros(1, int))
        assert "no table" in envs.last_fault
