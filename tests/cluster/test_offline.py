"""Whole runs that learn from a dataset, inline."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from playfield.cluster.run.folder import RunFolder
from playfield.replay.datasets.dataset import DatasetFolder, Selection

from helpers import ROOT, one_view, played_dataset, random_dataset, read_dataset
from tiny import TINY, TINY_DT

RUN, TALLY = RunFolder(Path("run")), "--env=fixtures:Tally-v0"
DT = (*TINY_DT, "--inline", "--no-video", "--out=run")


@pytest.fixture
def train(cli):
    def run(*flags):
        code, stdout, stderr = cli(*DT, *flags)
        assert (code, stderr) == (0, "")
        return stdout

    return run


def score(cli, *flags, run="run"):
    return json.loads(cli("eval", run, "--json", *flags)[1])["mean"]


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def edit_header(**changes):
    file = Path("data", "dataset.json")
    header = json.loads(file.read_text())
    file.write_text(json.dumps(header | {k: header[k] | v for k, v in changes.items()}))


def test_from_mixed_play_it_learns_to_remember_and_to_win_or_lose_as_asked(train, cli):
    played_dataset("data", "fixtures:Recall-v0", 400, skill=0.4)
    flags = ("--steps=200", "--hold-out-every=4", "--batch-size=32", "--temperature=0")
    stdout = train("--dataset=data", "--env=fixtures:Recall-v0", *flags)
    assert "300 episodes" in stdout and "held out loss" in stdout
    result = summary()
    assert (result["updates"], result["env_steps"], result["actors"]) == (200, 0, 0)
    # Two of three actions repeat the cue 70% of the time, whatever the return. The third is
    # certain, but in the half of the windows that begin after the cue.
    assert result["held_out_loss"] == pytest.approx((2 * 0.61 + 0.69 / 2) / 3, abs=0.06)
    assert result["score"] >= 0.8 and score(cli, "--target-return", -1) <= -0.8
    assert Path("run", "curve.png").exists()

    assert (
        cli("record", "run", "--out=lost", "--episodes=3", "--inline", "--target-return=-1")[0] == 0
    )
    assert [sum(rewards) for _, _, rewards, _ in read_dataset("lost")] == [-1] * 3


def test_fine_tuning_goes_beyond_the_dataset_and_resumes(train, cli):
    played_dataset("data", "fixtures:Tally-v0", 30)
    train("--dataset=data", TALLY, "--steps=60", "--target-return=12", "--no-use-return")
    before = score(cli)
    flags = ("--capacity=600", "--replay-ratio=2", "--envs-per-actor=4", "--online-share=1")
    flags += ("--explore-temperature=1",)  # as it is scored
    train("--finetune=run", "--out=tuned", "--steps=6000", "--record=own", *flags)
    assert before < 8 and score(cli, run="tuned") > 11
    tuned = RunFolder(Path("tuned"))
    assert tuned.checkpoint().manifest.config["preset"] == "finetune"
    assert tuned.checkpoint().read("learner")["updates"] == 60 + summary("tuned")["updates"]
    assert len(read_dataset("own")) >= summary("tuned")["episodes"] > 400

    assert cli("resume", "tuned", "--steps=6100")[::2] == (0, "")
    assert [row["replay_items"] for row in tuned.metrics() if "loss" in row][-1] == 600


def test_fine_tuning_plays_its_first_step_with_the_trained_agent(train):
    played_dataset("data", "fixtures:Tally-v0", 100)
    train("--dataset=data", TALLY, "--steps=100", "--temperature=0", "--eval-episodes=1")
    flags = ("--steps=30", "--envs-per-actor=1", "--eval-episodes=0")
    train("--finetune=run", "--out=tuned", "--explore-temperature=0.01", *flags)
    assert summary("tuned")["updates"] > 0
    assert summary("tuned")["training_score"] == summary()["score"] >= 9


def test_a_run_repeats_exactly_and_resumes_with_its_dataset_moved(train, cli, refuses):
    played_dataset("data", "CartPole-v1", 5, max_episode_steps=15)
    flags = ("--dataset=data", "--steps=20", "--dropout=0.1", "--eval-episodes=1")
    train(*flags)
    assert summary()["evaluation"]["protocol"]["max_episode_steps"] == 15
    assert cli("--config=run/config.yaml", "--out=again", "--save-every-minutes=1e-4")[0] == 0
    assert RunFolder(Path("again")).checkpoint().manifest.files == RUN.checkpoint().manifest.files

    refuses("resume", "run", naming="used its budget (20 updates")
    shutil.move("data", "moved")
    assert score(cli, "--episodes=1") > 0
    refuses("resume", "run", "--steps=30", naming="is not a dataset")
    assert cli("resume", "run", "--steps=30", "--dataset=moved")[::2] == (0, "")
    assert RUN.checkpoint().read("learner")["adam/head.bias/step"] == summary()["updates"] == 30


def test_without_a_dataset_it_first_records_one(train):
    flags = ("--source-steps=400", "--reward-scale=0.5", "--steps=10", "--eval-episodes=1")
    assert "No --dataset was given" in train(TALLY, *flags)
    source = RunFolder(Path("run", "source")).checkpoint().manifest.config
    assert (source["algo"], source["steps"], source["reward_scale"]) == ("rainbow", 400, 0.5)
    training, _ = DatasetFolder(Path("run/dataset")).split(Selection(hold_out_every=20))
    best = max(each.entry.total_reward for each in training)
    assert RUN.checkpoint().manifest.config["target_return"] == best
    assert summary()["updates"] == 10


@pytest.mark.parametrize(
    ("env", "preset"),
    [("PongNoFrameskip-v4", "quick"), ("doom/basic", "cluster"), ("hexagon", "quick")],
)
def test_real_games_train_and_are_filmed(train, env, preset):
    played_dataset("data", env, 2, max_episode_steps=12)
    train("--dataset=data", f"--preset={preset}", "--steps=2", "--eval-episodes=1", "--video")
    assert summary()["evaluation"]["protocol"]["env"] == env and Path("run/video.mp4").exists()


def test_a_dataset_with_no_env_needs_one_that_fits(train, refuses):
    random_dataset("data", one_view((1, 36, 36), 2), [4], clipped_rewards=True, last_frames=False)
    refuses(*DT, "--dataset=data", naming="names no env")
    refuses(*DT, "--dataset=data", "--env=CartPole-v1", naming="has views")
    train("--dataset=data", "--env=fixtures:Counting-v0", "--frame-size=36", "--steps=2")
    config = RUN.checkpoint().manifest.config
    assert (config["clip_rewards"], config["frame_stack"]) == (True, 2)
    assert "held_out_loss" not in summary()


def test_bad_input(cli, refuses, train):
    played_dataset("data", "CartPole-v1", 3)
    data = (*DT, "--dataset=data", "--steps=1", "--eval-episodes=0")
    refuses(*DT, "--dataset=nowhere", naming="nowhere is not a dataset")
    refuses(*data, "--env=Acrobot-v1", naming="has 'CartPole-v1'")
    refuses(*data, "--max-episode-steps=9", naming="max_episode_steps = 9, but")
    refuses(*data, "--first-episodes=4", naming="has 3")
    refuses(*data, "--record=more", naming="offline training plays none")
    refuses(*data, "--hold-out-every=1", naming="no episode to train on")
    refuses(*data, "--finetune=data", naming="not a run folder")

    train(*data, "--out=first")
    refuses(*DT, "--finetune=first", "--width=8", naming="was trained with 16")
    refuses(*DT, "--finetune=first", "--preset=quick", naming="go only together")
    fitted = RunFolder(Path("first")).checkpoint().manifest.config["target_return"]
    code, stdout, _ = cli("eval", "first", "--json", "--target-return=auto")
    assert code == 0 and json.loads(stdout)["target_return"] == fitted != 0
    played_dataset("slower", "CartPole-v1", 1, max_episode_steps=5)
    refuses("resume", "first", "--steps=2", "--dataset=slower", naming="slower has 5")
    assert cli(*TINY, "--inline", "--steps=20", "--eval-episodes=0", "--out=other")[0] == 0
    refuses(*DT, "--finetune=other", naming="a run of rainbow")
    refuses("eval", "other", "--target-return=1", naming="not a setting of rainbow")
    refuses("eval", "first", "--target-return=nan", naming="target_return")

    edit_header(protocol={"max_episode_steps": 200})
    refuses(*data, naming="has max_episode_steps 500, but")
    edit_header(env={"env": "planted:Game-v0"})
    Path("planted.py").write_text("open('ran', 'w')")
    refuses(*data, naming="add --trust")
    edit_header(env={"frame_size": 1})
    refuses(*data, naming="is broken: env.frame_size")
    shutil.rmtree("data/episodes")
    refuses(*data, naming="has no episode")


def test_a_run_saved_in_the_released_format_opens_whole(cli):
    shutil.copytree(ROOT / "tests" / "formats" / "fine-tuned-1", ".", dirs_exist_ok=True)
    old = RUN.checkpoint()
    assert score(cli, "--episodes=5", "--trust") == summary()["score"] == 12
    assert cli("resume", "run", "--trust", "--steps", old.manifest.counters.env_steps + 8)[::2] == (
        0,
        "",
    )
    np.testing.assert_equal(RUN.checkpoint().read("replay-0-0"), old.read("replay-0-0"))
    assert RUN.checkpoint().read("learner")["updates"] >= old.read("learner")["updates"] > 0
    assert cli("--algo=dt-rwkv", "--finetune=run", "--inline", "--steps=8", "--out=more")[0] == 0


@pytest.mark.parametrize(("name", "steps"), [("styles-1", 22), ("curiosity-1", 300)])
def test_other_runs_saved_in_the_released_format_open_whole(cli, name, steps):
    shutil.copytree(ROOT / "tests" / "formats" / name, ".", dirs_exist_ok=True)
    old = RUN.checkpoint()
    assert score(cli, "--episodes=2", "--trust") > 0
    assert cli("resume", "run", "--trust", f"--steps={steps}")[::2] == (0, "")
    assert summary()["updates"] > old.manifest.counters.updates
    # The first stage, and the state model, are frozen where these runs stopped.
    weights, before = RUN.checkpoint().read("weights"), old.read("weights")
    frozen = {name: before[name] for name in before if name.startswith(("first.", "model."))}
    np.testing.assert_equal(weights, weights | frozen)
    assert frozen and RUN.checkpoint().read("learner").keys() == old.read("learner").keys()
