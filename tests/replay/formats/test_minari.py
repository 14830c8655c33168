"""Both ways, against the real library."""

import json
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from actors.config import EnvConfig
from actors.envs import make_envs
from helpers import one_view, random_dataset, read_dataset
from replay.dataset import Dataset
from replay.spec import ObsSpec, View

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
VIEWS = (View("rgb", (3, 40, 40)), View("a/bits", (1, 37, 41), True), View("numbers", (5,)))
IMPORT = ("import", "minari", "games/played-v0", "--out=data")


@pytest.fixture(autouse=True)
def minari_home(cli, monkeypatch, tmp_path):
    (tmp_path / "store").mkdir()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))


def play(env, episodes=2, **options):
    """Stores random games with Minari, and returns them."""
    buffers = []
    env.action_space.seed(0)
    for seed in range(episodes):
        seen, steps = [env.reset(seed=seed)[0]], []
        while not steps or not any(steps[-1][2:]):
            obs, *outcome, _ = env.step(action := env.action_space.sample())
            seen.append(obs)
            steps.append((action, *outcome))
        columns = dict(
            zip(
                ("actions", "rewards", "terminations", "truncations"),
                map(list, zip(*steps, strict=True)),
                strict=True,
            )
        )
        buffers.append(EpisodeBuffer(observations=seen, **columns))
    minari.create_dataset_from_buffers("games/played-v0", buffers, env, **options)
    return buffers


@pytest.mark.parametrize("last_frames", [True, False])
@pytest.mark.parametrize("obs", [one_view((1, 84, 84), 4), ObsSpec(VIEWS, 2)], ids=["one", "three"])
def test_minari_loads_an_export_losslessly_and_it_comes_back_exactly(cli, obs, last_frames):
    expected = random_dataset("data", obs, [1, 5, 270], last_frames=last_frames)
    assert cli("export", "minari", "data", "--out=store/mine-v0")[0] == 0
    loaded = minari.load_dataset("mine-v0")
    assert (loaded.total_episodes, loaded.total_steps) == (3, 276)
    assert "mine-v0" in minari.list_local_datasets()
    for episode, (frames, actions, rewards, terminated) in zip(loaded, expected, strict=True):
        arrays, seen = obs.unpack(frames), episode.observations
        first = seen["rgb"] if len(obs.views) > 1 else seen[..., None]
        assert len(first) == len(actions) + 1
        np.testing.assert_array_equal(
            first[: len(frames)].transpose(0, 3, 1, 2), next(iter(arrays.values()))
        )
        opening = {k: each[0] for k, each in seen.items()} if len(obs.views) > 1 else seen[0]
        assert opening in loaded.observation_space
        assert (episode.actions.tolist(), episode.rewards.tolist()) == (actions, rewards)
        assert (episode.terminations.sum(), episode.truncations.sum()) == (
            terminated,
            not terminated,
        )
        assert episode.terminations[-1] or episode.truncations[-1]
    assert cli("import", "minari", "store/mine-v0", "--out=back")[0] == 0
    np.testing.assert_equal(read_dataset("back"), expected)
    assert Dataset(Path("back")).header == Dataset(Path("data")).header


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_dataset_of_minaris_comes_with_its_env(cli, data_format):
    buffers = play(gym.make("CartPole-v1"), data_format=data_format)
    assert cli(*IMPORT)[0] == 0
    for (frames, *rest), played in zip(read_dataset("data"), buffers, strict=True):
        np.testing.assert_array_equal(frames.view("f4"), played.observations)
        assert rest == [played.actions, played.rewards, True]
    assert Dataset(Path("data")).header.env["env"] == "CartPole-v1"


def test_atari_screens_in_jpeg_are_prepared_as_the_env_with_the_same_rules_shows_them(cli, refuses):
    play(gym.make("ALE/Pong-v5", repeat_action_probability=0.0, max_episode_steps=40), 1)
    refuses(*IMPORT, "--env=ALE/Pong-v5", naming="other rules than the source's")
    assert cli(*IMPORT)[0] == 0
    header, ((frames, actions, _, terminated),) = Dataset(Path("data")).header, read_dataset("data")
    assert header.protocol == {
        "env": "PongNoFrameskip-v4",
        "actions": 6,
        "sticky_actions": 0,
        "frame_skip": 4,
        "max_noops": 0,
        "fire_on_reset": False,
        "max_episode_steps": 40,
    }
    envs = make_envs(EnvConfig(**header.env), [0])
    replayed = [envs.step(np.array([action])).frame[0] for action in [0, *actions]]
    assert not terminated and np.abs(frames[1:] - np.array(replayed[1:], int)).mean() < 2


def test_an_env_that_played_by_other_rules_is_not_claimed(cli, refuses):
    play(gym.make("CartPole-v1", sutton_barto_reward=True))
    refuses(*IMPORT, "--env=Acrobot-v1", naming="Acrobot-v1 has views (6,) and 3 actions")
    assert "names no env" in cli(*IMPORT)[1] and Dataset(Path("data")).header.env is None


def test_an_env_that_cannot_be_made_here_does_not_stop_the_import(cli, monkeypatch):
    play(gym.make("CartPole-v1"))
    monkeypatch.delattr("gymnasium.envs.classic_control.cartpole.CartPoleEnv")
    assert "names no env" in cli(*IMPORT)[1] and len(read_dataset("data")) == 2


@pytest.mark.parametrize("fault", ["cut", "no spaces", "short", "action", "empty", "continuous"])
def test_a_bad_source_is_named_and_nothing_is_left(refuses, fault):
    env = gym.make("Pendulum-v1" if fault == "continuous" else "CartPole-v1")
    play(env, 0 if fault == "empty" else 2)
    data = Path("store/games/played-v0/data")
    main, metadata = data / "main_data.hdf5", data / "metadata.json"
    if fault == "cut":
        main.write_bytes(main.read_bytes()[:5000])
    elif fault == "no spaces":
        metadata.write_text(json.dumps({"env_spec": json.loads(metadata.read_text())["env_spec"]}))
    elif fault in ("short", "action"):
        with h5py.File(main, "a") as file:
            file["episode_1/actions"][0] = 2 * (fault == "action")
            file["episode_1/observations"].resize(
                len(file["episode_1/actions"]) + (fault == "action"), 0
            )
    naming = {
        "cut": "main_data.hdf5",
        "no spaces": "metadata.json does not give its spaces",
        "short": "episode 1 of",
        "action": "action outside Discrete(2)",
        "empty": "played-v0 has no whole episode",
        "continuous": "only Discrete actions",
    }
    refuses(*IMPORT, naming=naming[fault])


def test_bad_names(refuses):
    random_dataset("ours", one_view((2,), 1), [3])
    refuses("export", "minari", "ours", "--out=pong", naming="a name such as pong-v0")
    refuses("export", "minari", "ours", "--out=ours", naming="already in use")
    refuses(*IMPORT, naming="is not a Minari dataset")
