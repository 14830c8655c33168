"""Each algorithm on each kind of env, as whole runs, inline."""

import json
from pathlib import Path

import pytest

from playfield.cluster.run.folder import RunFolder

from tiny import TINY, TINY_A2C

RUN = RunFolder(Path("run"))


@pytest.fixture
def train(cli):
    def run(*flags, out="run"):
        code, _, stderr = cli("--inline", "--no-video", "--out", out, *flags)
        assert (code, stderr) == (0, "")
        return json.loads(Path(out, "summary.json").read_text())

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--max-lag-updates=0",
        "--max-lag-updates=20 --actors=3",
        "--rollouts-per-update=3 --envs-per-actor=2 --actors=2 --max-lag-updates=1",
        "--preset=ppo --minibatch-size=32",
        "--preset=reference --minibatch-size=16",
        "--reward-scale=1000",
        "--env=fixtures:CueImage-v0 --frame-size=36",
    ],
)
def test_a2c_learns(train, flags):
    assert train(*TINY_A2C, "--steps=6000", "--eval-episodes=40", *flags.split())["score"] >= 0.9


@pytest.mark.parametrize("algo", [TINY, TINY_A2C], ids=["rainbow", "a2c"])
def test_a_task_that_needs_every_view_is_learned(train, algo):
    flags = ("--env=fixtures:Scattered-v0", "--frame-size=36", "--frame-stack=1")
    assert train(*algo, *flags, "--steps=6000", "--eval-episodes=40")["score"] >= 0.9


@pytest.mark.parametrize("lag", [0, 4])
def test_only_with_a_lag_are_actions_those_of_older_weights(train, lag):
    train(*TINY_A2C, "--steps=1000", "--precision=fp32", f"--max-lag-updates={lag}")
    gap = max(row.get("log_ratio_to_actor", 0) for row in RUN.metrics())
    assert gap > 1e-2 if lag else gap < 1e-6


def test_a2c_repeats_exactly_whenever_saves_fall_and_resumes(train, cli):
    flags = (*TINY_A2C, "--steps=3000", "--actors=2", "--env=CartPole-v1", "--eval-episodes=0")
    before = train(*flags)
    train(*flags, "--save-every-minutes=0.001", "--keep-checkpoints=99", out="again")
    again = RunFolder(Path("again"))
    assert len(again.checkpoint_names()) > 1
    assert again.checkpoint().manifest.files == RUN.checkpoint().manifest.files

    assert cli("resume", "run", "--steps=4000")[0] == 0
    done, state = RUN.checkpoint().manifest.counters, RUN.checkpoint().read("learner")
    assert state["adam/value.bias/step"] == done.updates > before["updates"]
    assert done.env_steps == pytest.approx(32 * done.updates, rel=0.1)


@pytest.mark.parametrize("algo", [TINY, TINY_A2C], ids=["rainbow", "a2c"])
@pytest.mark.parametrize("env", ["PongNoFrameskip-v4", "doom/basic --doom-depth", "hexagon"])
def test_real_games_train_resume_and_are_filmed(train, cli, algo, env):
    flags = ("--steps=400", "--envs-per-actor=2", "--max-episode-steps=30", "--eval-episodes=0")
    train(*algo, *flags, "--env", *env.split())
    assert cli("resume", "run", "--steps=500")[::2] == (0, "")
    assert RUN.checkpoint().manifest.counters.updates > 20
    result = json.loads(cli("eval", "run", "--episodes=1", "--json", "--video=game.mp4")[1])
    assert result["protocol"]["env"] == env.split()[0] and Path("game.mp4").stat().st_size > 500


@pytest.mark.parametrize(
    ("algo", "preset", "env", "flags"),
    [
        ("rainbow", "reference", "hexagon", "--warmup-steps=200"),
        ("a2c", "reference", "SpaceInvadersNoFrameskip-v4", "--rollout-steps=32"),
        ("a2c", "ppo", "PongNoFrameskip-v4", "--rollout-steps=32"),
        ("a2c", "cluster", "PongNoFrameskip-v4", "--envs-per-actor=2"),
    ],
)
def test_presets_train_on_their_own_games(train, algo, preset, env, flags):
    summary = train("--algo", algo, "--preset", preset, "--steps=240", "--eval-episodes=0", flags)
    assert RUN.checkpoint().manifest.config["env"] == env
    assert summary["updates"] > 0 and abs(list(RUN.metrics())[-1]["loss"]) > 0
