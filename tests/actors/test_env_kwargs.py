"""`env_kwargs` are read from JSON, a dict or YAML, and reach every kind of env."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari.vector import AtariEnvs
from playfield.actors.envs.doom import keywords, scenario
from playfield.actors.envs.in_force import refuse_ignored
from playfield.actors.envs.make import make_envs, make_gym_envs, probe
from playfield.learners.core.config.build import build_config, read_file
from playfield.replay.common.errors import InputError
from playfield.replay.common.trust import trusting


def stored(given):
    return build_config({"algo": "a2c", "env_kwargs": given}).env_kwargs


def play(envs, count=30):
    with closing(envs):
        # Only a Gymnasium env has an `info` to pass on.
        return [envs.step(np.array([t % 2]))._replace(info=None) for t in range(count)]


def test_every_spelling_is_stored_as_one():
    expected = '{"a": [1, 2.5], "b": {"Path": "Maps/x", "on": true}}'
    assert stored(' {"b":{"on":true,"Path":"Maps/x"},"a":[1,2.5]} ') == expected
    assert stored({"b": {"on": True, "Path": Path("Maps/x")}, "a": (np.int8(1), 2.5)}) == expected
    assert [stored(each) for each in ({}, "{}", "none", None)] == [None] * 4


@pytest.mark.parametrize(
    ("given", "naming"),
    [
        ("{a: 1}", "should be a JSON object, .*double quotes"),
        ("[1]", "should be a JSON object"),
        (3, "should be a JSON object"),
        ('{"a": 1, "a": 2}', "'a' is set twice"),
        ('{"a": NaN}', "nan is no JSON value"),
        ({"a": len}, "is no JSON value"),
        ({"a": {1: 2}}, "the key 1 should be a string"),
        ({"render_mode": "human"}, "eval --watch"),
        ({"max_episode_steps": 0}, "max_episode_steps should be from 1"),
    ],
)
def test_what_is_no_json_object_is_refused(given, naming):
    with pytest.raises(InputError, match=f"^env_kwargs = .*{naming}"):
        stored(given)


def test_a_config_file_may_nest_them(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(
        "env-kwargs:\n  Rate: 1e-3\n  map: [SF, '12', 3]\n  wind: yes\n  day: 2020-01-01"
    )
    expected = '{"Rate": 0.001, "day": "2020-01-01", "map": ["SF", "12", 3], "wind": true}'
    assert stored(read_file(file)["env_kwargs"]) == expected
    for text, naming in [("{a: &x [1], b: *x}", "aliases"), ("{a: 1, a: 2}", "set twice")]:
        file.write_text(f"env_kwargs: {text}")
        with pytest.raises(InputError, match=f"line 1: in env_kwargs, .*{naming}"):
            read_file(file)


def test_they_reach_the_env_and_its_protocol():
    plain, _ = probe(EnvConfig(env="FrozenLake-v1"))
    config = EnvConfig(
        env="FrozenLake-v1", env_kwargs={"map_name": "8x8", "max_episode_steps": 300}
    )
    spec, _ = probe(config)
    assert (plain.obs.views[0].shape, spec.obs.views[0].shape) == ((16,), (64,))
    added = {"env_kwargs": config.env_kwargs, "max_episode_steps": 300}
    assert spec.protocol == plain.protocol | added
    assert not plain.protocol.keys() & {"env_kwargs", "wrapper"}


@pytest.mark.parametrize(
    ("given", "in_protocol"),
    [
        ({"repeat_action_probability": 0.5}, {"sticky_actions": 0.5}),
        ({"frameskip": 1, "full_action_space": True}, {"frame_skip": 1, "actions": 18}),
        ({"max_num_frames_per_episode": 116}, {"max_episode_steps": 29}),
        ({"max_num_frames_per_episode": 108_000, "frameskip": 2}, {"max_episode_steps": 54_000}),
    ],
)
def test_the_vector_env_follows_those_that_it_can(given, in_protocol):
    config = EnvConfig(env="ALE/Breakout-v5", env_kwargs=given)
    fast, slow = make_envs(config, [1]), make_gym_envs(config, [1])
    assert isinstance(fast, AtariEnvs) and fast.spec == slow.spec
    assert fast.spec.protocol.items() >= in_protocol.items()
    steps = play(fast)
    np.testing.assert_equal(steps, play(slow))
    assert steps[-1].truncated[0] == (fast.spec.protocol["max_episode_steps"] == 29)


def test_other_atari_keywords_keep_the_protocol():
    given = {"mode": 1, "difficulty": 2, "obs_type": "ram"}
    spec, _ = probe(EnvConfig(env="PongNoFrameskip-v4", env_kwargs=given))
    assert spec.obs.views[0].shape == (128,) and spec.clip_rewards
    expected = {"mode": 1, "difficulty": 2, "frame_skip": 4, "max_noops": 30}
    assert spec.protocol.items() >= expected.items()


@pytest.mark.parametrize(
    ("env", "given", "settings", "naming"),
    [
        ("FrozenLake-v1", {"is_slipery": False}, {}, "the nearest is 'is_slippery'"),
        ("hexagon", {"speed": 2}, {}, "unknown keyword 'speed'; choose from render_mode"),
        ("FrozenLake-v1", {"map_name": "9x9"}, {}, "cannot make FrozenLake-v1: KeyError"),
        ("CartPole-v1", {"max_episode_steps": 9}, {"max_episode_steps": 7}, "env_kwargs has 9"),
        ("ALE/Pong-v5", {"dificulty": 1}, {}, "the nearest is 'difficulty'"),
        ("ALE/Pong-v5", {"mode": 77}, {}, "cannot make ALE/Pong-v5: .*mode"),
        ("ALE/Pong-v5", {"game": "qbert"}, {}, "choose the game with --env"),
        ("ALE/Pong-v5", {"frameskip": [2, 5]}, {}, "give a whole number"),
        ("ALE/Pong-v5", {"repeat_action_probability": 25}, {}, "from 0 to 1"),
        ("ALE/Pong-v5", {"full_action_space": "no"}, {}, "true or false"),
        ("ALE/Pong-v5", {"frameskip": 2}, {"frame_skip": 3}, "with 2 under this env_kwargs"),
        ("ALE/Pong-v5", {"full_action_space": False}, {"all_actions": True}, "env_kwargs"),
        ("ALE/Pong-v5", {"obs_type": "grayscale"}, {"grayscale": False}, "has obs_type"),
        ("doom/basic", {"doom_skil": 1}, {}, "the nearest is 'doom_skill'"),
        ("doom/basic", {"vizdoom_path": "x"}, {}, "unknown keyword 'vizdoom_path'"),
        ("doom/basic", {"doom_skill": 9}, {}, "give 1 to 5"),
        ("doom/basic", {"frame_skip": 2}, {}, "give --frame-skip"),
        ("doom/basic", {"living_reward": "much"}, {}, "living_reward that ViZDoom cannot read"),
        ("doom/basic", {"doom_map": "map01\nseed = 1"}, {}, "one line of text"),
        ("doom/basic", {"doom_map": "map77"}, {}, "names the map map77"),
        ("doom/basic", {"available_buttons": ["FLY"]}, {}, "cannot read: .*fly"),
        ("doom/basic", {"game_args": "-host 2"}, {}, "multiplayer"),
        ("doom/basic", {"available_game_variables": []}, {"doom_variables": "health"}, "replaces"),
    ],
)
def test_a_keyword_that_cannot_be_followed_is_refused(env, given, settings, naming):
    with pytest.raises(InputError, match=naming) as refusal:
        spec, _ = probe(EnvConfig(env=env, env_kwargs=given, **settings))
        refuse_ignored(settings, spec)
    assert "\n" not in str(refusal.value)


def test_for_vizdoom_they_replace_keys_of_the_cfg():
    given = {"living_reward": 0.5, "episode_timeout": 20, "available_buttons": ["MOVE_LEFT"]}
    envs = make_envs(EnvConfig(env="doom/basic", env_kwargs=given), [0])
    last = play(envs, 6)[-1]
    assert (envs.spec.num_actions, last.truncated[0], last.score[0]) == (2, True, 10)


def test_vizdoom_reads_every_key_that_is_offered():
    given = dict.fromkeys(keywords.KEYS, 2) | {"doom_map": "map01", "game_args": "-fast"}
    given |= {key: True for key in keywords.KEYS if key.startswith("render_")}
    given |= {"doom_scenario_path": "basic.wad", "doom_game_path": "freedoom2.wad"}
    given |= {"available_buttons": ["ATTACK"], "available_game_variables": ["HEALTH"]}
    game = scenario.load(EnvConfig(env="doom/basic", env_kwargs=given))
    assert (game.get_doom_skill(), game.get_kill_reward()) == (2, 2)


def test_engine_arguments_need_trust_as_in_a_cfg(tmp_path):
    log = tmp_path / "engine.log"
    config = EnvConfig(env="doom/basic", env_kwargs={"game_args": f"+logfile {log}"})
    with pytest.raises(InputError, match=r"doom/basic with its env_kwargs has game_args .*--trust"):
        probe(config)
    assert not log.exists()
    with trusting():
        probe(config)
    assert log.exists()
