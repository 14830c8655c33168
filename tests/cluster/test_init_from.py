"""A new run starts from another run's weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import playfield
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.initial_weights import outline

from helpers import played_dataset
from tiny import TINY, TINY_A2C, TINY_CURIOSITY, TINY_DT, TINY_STYLES, keywords

IMAGE = {"env": "fixtures:CueImage-v0", "frame_size": 36, "grayscale": True}
FROZEN = {"learning_rate": 1e-30}


@pytest.fixture
def train(cli):
    def run(out, flags=TINY, **settings):
        fixed = {"trust": True, "inline": True, "video": False, "steps": 400, "eval_episodes": 0}
        return playfield.train(out=out, **keywords(flags) | fixed | settings)

    return run


def weights(run):
    return RunFolder(run.path).checkpoint().read("weights")


def unchanged(run, source):
    ours, theirs = weights(run), weights(source)
    return {
        name
        for name, array in ours.items()
        if name in theirs and array.shape == theirs[name].shape and np.allclose(array, theirs[name])
    }


def test_a_trained_agent_plays_from_the_first_step(train):
    source = train("source", steps=3000, eval_episodes=20)
    run = train("run", init_from="source", seed=1, eval_episodes=20, interim_episodes=20)
    first = next(row for row in run.metrics if "eval_score" in row)
    assert source.summary["score"] == first["eval_score"] == 1 and first["eval_env_steps"] == 0
    assert np.mean([row["score"] for row in run.scores if row["env_steps"] < 300]) > 0.5
    assert run.summary["updates"] < 20 and "100.0%" in run.provenance[0]["remarks"][1]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (TINY, IMAGE | {"normalize_values": False}),
        (TINY_A2C, {"normalize_returns": False}),
        (TINY_DT, {"dataset": "data", "steps": 4}),
        (TINY_STYLES, {"dataset": "data", "steps": 4, "first_stage_share": 1}),
    ],
    ids=["rainbow", "a2c", "dt-rwkv", "styles"],
)
def test_on_the_same_env_all_is_kept_with_its_centring(train, flags, settings):
    played_dataset("data", "fixtures:Signs-v0", 30)
    source = train("source", flags, **settings)
    run = train("run", flags, init_from="source", seed=1, **settings | FROZEN)
    assert unchanged(run, source) | {"return_range"} >= weights(source).keys()  # the data's own


def test_a_learners_own_copy_of_the_network_starts_from_those_weights_too(train):
    brief = {"collect_episodes": 10, "model_updates": 3, "controller_steps": 100, "steps": 1500}
    source = train("source", TINY_CURIOSITY, **brief)
    frozen = FROZEN | {"model_learning_rate": 1e-30, "seed": 1}
    run = train("run", TINY_CURIOSITY, init_from="source", **brief | frozen)
    assert {"model.cells.0.weight_ih", "controller.policy.weight"} <= unchanged(run, source)


def test_on_another_game_the_action_head_and_the_background_are_new(train, cli):
    source = train("source", **IMAGE)
    other = ("--env=fixtures:Counting-v0", "--frame-size=36", "--learning-rate=1e-30")
    code, stdout, _ = cli(*TINY, *other, "--inline", "--steps=400", "--init-from=source", "--out=b")
    assert code == 0 and "of the weights: encoder, value\n" in stdout
    assert "that fit: advantage; that run has env = fixtures:CueImage-v0" in stdout
    kept = unchanged(playfield.Run("b"), source)
    assert {"encoder.towers.0.convs.0.weight", "value.out.weight"} <= kept
    assert not {"encoder.towers.0.mean", "advantage.out.bias"} & kept


def test_another_algorithm_takes_the_encoder(train):
    source = train("source", TINY_A2C, layer_norm=True)
    run = train("run", init_from="source/checkpoints/000001", **FROZEN)
    assert {name for name in weights(run) if "encoder" in name} <= unchanged(run, source)


def test_ppo_takes_the_scale_of_a2cs_returns(train):
    source = train("source", TINY_A2C, reward_scale=100)
    settings = {"algo": "ppo", "preset": "quick", "init_from": "source", "normalize_returns": False}
    run = train("run", TINY_A2C, **settings)
    theirs, ours = (RunFolder(each.path).checkpoint().read("learner") for each in (source, run))
    assert ours["variance"] == theirs["variance"] > 1


def test_the_centring_is_kept_through_a_stop_in_the_warm_up(train):
    source = train("source", env="CartPole-v1")
    train("run", env="CartPole-v1", init_from="source", seed=1, steps=100)
    run = playfield.resume("run", steps=400)
    assert run.summary["updates"] and "encoder.vectors.mean" in unchanged(run, source)


def test_styles_goes_on_from_the_stage_that_played(train):
    same = {"dataset": played_dataset("data", "fixtures:Signs-v0", 30), "steps": 6}
    theirs = weights(train("source", TINY_STYLES, **same))
    ours = weights(train("run", TINY_STYLES, init_from="source", **same | FROZEN))
    assert not np.allclose(theirs["first.out.up"], theirs["second.out.up"])
    assert np.allclose(ours["second.out.up"], theirs["second.out.up"])


def test_a_saved_run_no_longer_needs_its_source(train):
    train("source")
    train("run", init_from="source")
    shutil.rmtree("source")
    assert playfield.resume("run", steps=800).summary["env_steps"] >= 800


def test_a_source_that_is_of_no_use_is_refused_at_once(train, refuses):
    train("source", **IMAGE)
    Path("empty").mkdir()
    image = (*TINY, "--env=fixtures:CueImage-v0", "--frame-size=36", "--grayscale")
    refuses(*image, "--init-from=missing", naming="is not a run folder")
    refuses(*image, "--init-from=empty", "--seed", 0, 1, naming="is not a run folder")
    refuses(*image, "--init-from=source/checkpoints/best", naming="none is the best")
    refuses(*image, "--init-from=source", "--tower=nature", naming="it has tower = compact")
    refuses(*TINY_DT, "--init-from=source", "--env=CartPole-v1", naming="does not fit")
    refuses(*TINY_DT, "--init-from=source", "--finetune=source", naming="exclude each other")
    Path("source/checkpoints/000001/weights.safetensors").write_bytes(b"cut")
    refuses(*image, "--init-from=source", naming="broken checkpoint")


def test_none_of_the_sources_code_is_run(train):
    source = train("source")
    manifest = Path("source/checkpoints/000001/checkpoint.json")
    manifest.write_text(manifest.read_text().replace("fixtures:Cue-v0", "not_here:Cue-v0"))
    assert "encoder.vectors.linear.weight" in unchanged(
        train("run", init_from="source", **FROZEN), source
    )


def test_an_outline_names_whole_modules():
    names = ["a.x.weight", "a.x.bias", "a.y.weight", "b.weight", "b.bias"]
    assert outline(names[:2] + names[3:4], names) == ["a.x", "b.weight"]
    assert outline(names, names) == ["a", "b"]
