"""Whole runs, inline, on envs whose spaces and rewards are legal but unusual."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from playfield.cluster.backends.backend import Resources
from playfield.cluster.run.experiment import examine
from playfield.cluster.run.resolve import resolve_config
from playfield.replay.common.errors import InputError

import awkward

QUIET = ("--inline", "--learner-threads=1", "--device=cpu", "--no-video", "--out=run")
BRIEF = ("--algo=rainbow", *QUIET, "--steps=20", "--envs-per-actor=1", "--eval-episodes=0")


def trained(cli, env, *flags):
    flags = (f"--env=awkward:{env}-v0", *QUIET, "--eval-episodes=10", *flags)
    assert cli(*flags)[::2] == (0, "")
    return json.loads(Path("run/summary.json").read_text())["score"]


def saved_settings(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.mark.parametrize("env", awkward.SEEN)
def test_what_a_space_can_show_is_learned_from(cli, env):
    assert trained(cli, env, "--algo=a2c", "--steps=16000", "--frame-size=36") > 9


@pytest.mark.parametrize("env", awkward.PAID)
@pytest.mark.parametrize("flags", ["", "--no-distributional", "--atom-spacing=even", "--gamma=1"])
def test_rainbow_learns_at_any_size_of_reward(cli, env, flags):
    right, wrong = awkward.PAID[env]
    score = trained(cli, env, "--algo=rainbow", "--steps=16000", *flags.split())
    assert (score - 10 * wrong) / (right - wrong) > 9


def test_a_rare_huge_reward_does_not_drown_the_others(cli):
    assert trained(cli, "Crashes", "--algo=rainbow", "--steps=16000") > 9


def test_an_env_that_changes_the_working_directory_moves_no_run(cli):
    assert trained(cli, "Wanders", "--algo=a2c", "--steps=100") > 0
    assert cli("resume", "run", "--steps=2000")[::2] == (0, "")
    assert [path.name for path in Path("simulator").iterdir()] == ["assets"]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("awkward:ModePong-v0", (4, 30, True, True, 27_000)),
        ("awkward:ShortPong-v0", (4, 30, True, True, 30)),
        ("awkward:Colours-v0", (None, None, False, False, 27_000)),
        ("CartPole-v1", (None, None, None, False, 500)),
    ],
)
def test_a_run_records_the_settings_in_force(cli, env, expected):
    assert cli(*BRIEF, "--env", env)[0] == 0
    names = "frame_skip", "max_noops", "grayscale", "clip_rewards", "max_episode_steps"
    assert tuple(map(saved_settings().get, names)) == expected


def test_what_one_env_chose_is_not_forced_on_another_but_an_edit_is(cli):
    assert cli(*BRIEF, "--env=awkward:ShortPong-v0")[0] == 0
    text = Path("run/config.yaml").read_text()
    Path("mine.yaml").write_text(text.replace("frame_stack: 4", "frame_stack: 2"))
    assert cli("--config=mine.yaml", "--env=CartPole-v1", "--out=other")[::2] == (0, "")
    names = "max_episode_steps", "clip_rewards", "frame_stack"
    assert tuple(map(saved_settings("other").get, names)) == (500, False, 2)


@pytest.mark.parametrize(
    ("flags", "naming"),
    [
        ("--env=CartPole-v1 --frame-skip=4", "frame_skip = 4, but CartPole-v1 has no use"),
        ("--env=doom/basic --max-noops=5", "max_noops = 5"),
        ("--env=PongNoFrameskip-v4 --doom-depth", "doom_depth = True"),
        ("--env=awkward:PreparedPong-v0 --frame-skip=2", "plays with 4"),
        ("--env=doom/basic_audio", "gives its cue by sound"),
        ("--env CartPole-v1 hexagon --all-actions", "all_actions = True"),
    ],
)
def test_a_setting_that_the_env_would_drop_is_refused(refuses, flags, naming):
    refuses(*BRIEF, *flags.split(), naming=naming)


def test_a_grid_gives_a_setting_to_the_envs_that_have_a_use_for_it(cli):
    assert cli(*BRIEF, "--frame-skip=2", "--env", "CartPole-v1", "Pong-v4")[0] == 0
    runs = "run/CartPole-v1-seed0", "run/Pong-v4-seed0"
    assert [saved_settings(run)["frame_skip"] for run in runs] == [None, 2]


def test_a_large_network_is_counted_beforehand_and_trained_in_short_calls():
    experiment = examine(
        resolve_config({"algo": "rainbow", "env": "awkward:Wide-v0", "inline": True})
    )
    with pytest.raises(InputError, match=r"weights needs about [45]\.\d GB"):
        experiment.plan([Resources(2, 0, 3e9)])
    assert experiment.plan([Resources(2, 0, 30e9)]).most_updates_per_call["train"] <= 10


@pytest.mark.parametrize(
    "flags", [{}, {"preset": "paper"}, {"env": "awkward:Wide-v0", "hidden_units": 32}]
)
def test_the_count_of_weights_is_near_the_networks(flags):
    from playfield.learners.rainbow.network import QNetwork

    experiment = examine(resolve_config({"algo": "rainbow"} | flags))
    network = QNetwork(experiment.config, experiment.spec)
    count = np.sum([each.numel() for each in network.parameters()])
    assert experiment.config.count_weights(experiment.spec) == pytest.approx(count, rel=0.1)
