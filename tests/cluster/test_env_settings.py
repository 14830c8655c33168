"""A `wrapper` and `env_kwargs` follow a run through every command, and into its datasets."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import playfield

from tiny import TINY_A2C, TINY_DT

WRAPPER = """import gymnasium as gym

class Tenfold(gym.RewardWrapper):
    def reward(self, reward):
        return 10 * reward
"""
KEYWORDS = '{"max_episode_steps": 3}'
BRIEF = ["--inline", "--eval-episodes=2", "--no-video"]
OWN = ["--env=CartPole-v1", "--wrapper=my_rewards:Tenfold", '--env-kwargs={"max_episode_steps":3}']
TRAIN = [*TINY_A2C, *BRIEF, "--steps=200"]
LEARN = [*TINY_DT, *BRIEF, "--steps=6"]


@pytest.fixture(autouse=True)
def own_module(cli, monkeypatch):
    Path("my_rewards.py").write_text(WRAPPER)
    monkeypatch.setattr("playfield.replay.common.plugins.snapshot._snapshots", {})
    yield
    sys.modules.pop("my_rewards", None)


@pytest.fixture
def succeeds(cli):
    def run(*args):
        code, stdout, stderr = cli(*args)
        assert code == 0, stderr
        return stdout

    return run


def read_json(path):
    return json.loads(Path(path).read_text())


def test_a_run_keeps_both_in_another_folder_and_without_the_file(succeeds, monkeypatch, tmp_path):
    succeeds(*TRAIN, *OWN, "--out=run")
    Path("my_rewards.py").unlink()
    del sys.modules["my_rewards"]
    monkeypatch.setattr("playfield.replay.common.plugins.snapshot._snapshots", {})
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    succeeds("resume", "../run", "--steps=400")
    result = json.loads(succeeds("eval", "../run", "--episodes=2", "--json"))
    assert result["scores"] == [30, 30]
    assert result["protocol"]["wrapper"] == "my_rewards:Tenfold"
    assert result["protocol"]["env_kwargs"] == KEYWORDS


def test_a_dataset_brings_both_and_needs_trust_for_them(succeeds, refuses):
    succeeds(*TRAIN, *OWN, "--out=run")
    succeeds("record", "run", "--episodes=12", "--inline", "--out=data")
    learn = [*LEARN, "--dataset=data"]
    refuses(*learn, naming=f"wrapper = 'my_rewards:Tenfold', env_kwargs = '{KEYWORDS}', which")
    refuses(*learn, "--wrapper=none", naming="wrapper = None, but")
    refuses(*learn, "--env-kwargs={}", naming="env_kwargs = None, but")
    refuses(*learn, "--wrapper=gymnasium:Wrapper", naming="has 'my_rewards:Tenfold'")
    succeeds(*learn, *OWN, "--out=given")
    succeeds(*learn, "--trust", "--out=trusted")
    for run in ("given", "trusted"):
        assert read_json(f"{run}/summary.json")["evaluation"]["scores"] == [30, 30]


def test_a_datasets_wrapper_must_be_at_hand(succeeds, refuses):
    succeeds(*TRAIN, *OWN, "--record=data", "--out=run")
    Path("my_rewards.py").unlink()
    del sys.modules["my_rewards"]
    refuses(*LEARN, "--dataset=data", "--trust", naming="data was played under that wrapper")


def test_a_dataset_without_them_takes_none(succeeds, refuses):
    succeeds(*TRAIN, "--env=CartPole-v1", "--record=data", "--out=run")
    refuses(*LEARN, "--dataset=data", *OWN, naming="data has None")


def test_a_run_that_records_its_own_dataset_needs_no_trust(succeeds):
    succeeds(*LEARN, *OWN, "--source-steps=300", "--out=run")
    assert read_json("run/summary.json")["evaluation"]["scores"] == [30, 30]


@pytest.mark.parametrize("flag", OWN[1:])
def test_someone_elses_run_needs_trust(succeeds, refuses, monkeypatch, tmp_path_factory, flag):
    succeeds(*TRAIN, OWN[0], flag, "--out=run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("stranger")))
    name = flag[2:].partition("=")[0].replace("-", "_")
    refuses("eval", "run", naming=f"run has {name} = ")
    refuses("--config=run/config.yaml", naming=f"has {name} = ")
    succeeds("eval", "run", "--episodes=1", "--trust")


def test_a_secret_in_a_keyword_is_refused_and_not_shown(cli):
    source = "sim://me:hunter2@levels.invalid/a?token=hunter2"
    code, stdout, stderr = cli(*TRAIN, "--env-kwargs", json.dumps({"source": source}), "--out=run")
    assert code == 2 and "environment variable" in stderr
    assert "hunter2" not in stdout + stderr and not Path("run").exists()


def test_mistakes_are_named_before_anything_starts(refuses, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    refuses(*TRAIN, "--wrapper=my_rewards:Twofold", naming="unknown name 'Twofold'")
    refuses(*TRAIN, "--wrapper=gymnasium:RewardWrapper", naming="failed: NotImplementedError")
    refuses(*TRAIN, "--env-kwargs={speed: 1}", naming="should be a JSON object")
    refuses(*TRAIN, *OWN, "--max-episode-steps=9", naming="but env_kwargs has 3")


def test_the_api_takes_an_object_and_a_dict():
    run = playfield.train(
        algo="a2c",
        env="CartPole-v1",
        wrapper=lambda env: gym.wrappers.ClipReward(env, 0, 0.5),
        env_kwargs={"max_episode_steps": 4},
        steps=200,
        inline=True,
        video=False,
        eval_episodes=1,
        out="run",
    )
    assert run.summary["evaluation"]["scores"] == [2]
    env = playfield.load(run).make_env()
    env.reset()
    assert env.step(0)[1] == 0.5
