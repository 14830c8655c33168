"""`--record` and `record`, inline."""

import json
from pathlib import Path

import numpy as np
import pytest

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import DatasetFolder

from fixtures import Counting
from helpers import random_dataset, read_dataset
from tiny import TINY, TINY_A2C

QUIET = ("--inline", "--eval-episodes=0", "--out=run")
COUNTING = ("--env=fixtures:Counting-v0", "--frame-size=36")


def check_against_the_log(episodes):
    """Returns the (env, episode) of each."""
    keys = []
    for frames, actions, rewards, terminated in episodes:
        keys.append(key := Counting.read(frames[0])[:2])
        steps = Counting.LOG[key]
        expected = [Counting.frame(*key, t).ravel() for t in range(len(steps) + 1)]
        np.testing.assert_array_equal(frames, expected)
        assert list(zip(actions, rewards, strict=True)) == [step[:2] for step in steps]
        assert terminated == steps[-1][2]
    assert len(set(keys)) == len(keys)
    return keys


@pytest.mark.parametrize("algo", [TINY, TINY_A2C], ids=["rainbow", "a2c"])
def test_every_finished_training_game_is_kept_once_and_raw_across_a_resume(cli, algo):
    flags = ("--steps=500", "--actors=2", "--clip-rewards", "--reward-scale=0.5")
    Counting.LOG.clear()
    assert (
        cli(
            *algo, *QUIET, *COUNTING, *flags, "--eval-episodes=2", "--no-video", "--record=My Data"
        )[0]
        == 0
    )
    before = len(read_dataset("My Data"))
    assert cli("resume", "run", "--steps=800")[0] == 0
    keys = check_against_the_log(read_dataset("My Data"))
    assert len(keys) > before > 50
    # The last games are played to their ends, though not counted. None after them is recorded.
    envs = {env for env, _ in keys}
    for env in envs:
        recorded = [episode for each, episode in keys if each == env]
        assert recorded == list(range(len(recorded)))
    summary = json.loads(Path("run/summary.json").read_text())
    assert 0 < len(keys) - summary["episodes"] <= len(envs)
    assert sum(len(Counting.LOG[key]) for key in keys) >= summary["env_steps"]


def test_a_lost_episode_is_not_kept(cli):
    assert cli(*TINY_A2C, *QUIET, "--env=fixtures:Flaky-v0", "--steps=200", "--record=data")[0] == 0
    episodes = read_dataset("data")
    assert len(episodes) > 20 and all(each[2] == [1, 2, 4, 8] for each in episodes)
    assert all(each[0].view("f4").ravel().tolist() == [0, 1, 2, 3, 4] for each in episodes)


def test_record_plays_the_trained_agent_and_exactly_the_games_asked_for(cli):
    assert cli(*TINY, *QUIET, "--steps=3000", "--record=during")[0] == 0
    during = len(read_dataset("during"))
    for seed in (0, 1):
        flags = (f"--out=data{seed}", "--episodes=11", "--actors=3", f"--seed={seed}")
        assert cli("record", "run", "--inline", *flags)[0] == 0
    first, second = read_dataset("data0"), read_dataset("data1")
    assert [sum(each[2]) for each in first + second] == [1] * 22
    assert len({tuple(each[1]) for each in first}) > 2
    assert [each[1] for each in first] != [each[1] for each in second]
    assert len(read_dataset("during")) == during


def test_an_atari_game_is_whole_over_lost_lives_and_its_header_rebuilds_the_env(cli):
    flags = ("--env=SpaceInvadersNoFrameskip-v4", "--max-noops=0", "--envs-per-actor=1")
    assert cli(*TINY_A2C, *QUIET, *flags, "--rollout-steps=64", "--steps=1", "--out=run")[0] == 0
    assert cli("record", "run", "--inline", "--out=data", "--episodes=1")[0] == 0
    ((frames, actions, rewards, terminated),) = read_dataset("data")
    envs = make_envs(EnvConfig(**DatasetFolder(Path("data")).header.env), [0])
    steps = [envs.step(np.array([action])) for action in [0, *actions]]
    np.testing.assert_array_equal(frames, [step.frame[0] for step in steps])
    assert terminated and sum(step.life_lost[0] for step in steps) >= 2
    assert sum(rewards) == steps[-1].score[0] and max(rewards) > 1


def test_nothing_is_recorded_over_or_into_other_data(cli, refuses):
    assert cli(*TINY_A2C, *QUIET, "--steps=100", "--record=data")[0] == 0
    other = (*TINY_A2C, *QUIET, "--out=other")
    refuses(*other, "--record=data", naming="data is already in use")
    refuses(*other, "--record=other/data", naming="apart from the run folder")
    refuses(*other, "--record=", naming="should name a folder")
    refuses("record", "run", "--out=data", naming="data is already in use")
    refuses("record", "run", "--out=new", "--episodes=0", naming="episodes = 0")
    refuses(
        "record", "run", "--out=new", "--actors=4000", "--episodes=4000", naming="actors = 4000"
    )
    obs = DatasetFolder(Path("data")).header.obs
    Path("data").rename("moved")
    random_dataset("data", obs, [3])
    refuses("resume", "run", "--steps=200", naming="now holds another dataset")
    assert cli("resume", "run", "--steps=200", "--record=none")[0] == 0
    assert len(read_dataset("data")) == 1
    with pytest.raises(InputError, match="already in use"):  # two runs that start together
        DatasetFolder.create(Path("data"), DatasetFolder(Path("moved")).header)


def test_a_games_own_score_is_kept_beside_its_return(cli):
    assert cli(*TINY_A2C, *QUIET, "--env=hexagon", "--steps=400", "--record=data")[0] == 0
    facts = json.loads(cli("inspect", "data", "--json")[1])
    assert set(facts["returns"]) == {-1}
    assert facts["scores"] == pytest.approx(np.array(facts["lengths"]) / 15, abs=0.07)


def test_a_start_that_fails_can_be_tried_again(cli, monkeypatch):
    command = (*TINY_A2C, *QUIET, "--steps=100", "--record=data")
    with monkeypatch.context() as broken:
        broken.setattr("playfield.cluster.driver.training.Workers", None)
        assert cli(*command)[0] == 1
    assert cli(*command)[0] == 0 and read_dataset("data")
