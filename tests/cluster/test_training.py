"""Whole runs, inline."""

import json
import logging
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from playfield.cluster.driver.loop import Driver
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.build import build_config
from playfield.learners.rainbow.learner import RainbowLearner
from playfield.replay.common.errors import PlayfieldError

from helpers import ROOT, scalars
from tiny import TINY

RUN = RunFolder(Path("run"))


@pytest.fixture
def train(cli):
    def run(*flags, out="run"):
        code, stdout, stderr = cli(*TINY, "--inline", "--no-video", "--out", out, *flags)
        assert (code, stderr) == (0, "")
        return json.loads(Path(out, "summary.json").read_text()) | {"stdout": stdout}

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--no-double --munchausen=0",
        "--no-dueling",
        "--no-noisy",
        "--no-distributional",
        "--no-prioritized",
        "--n-step=1",
        "--atom-spacing=even --precision=fp32",
        "--preset=apex --stream-units=0 --replay-ratio=4 --actors=2 --shards=3",
        "--env=fixtures:CueImage-v0 --frame-size=36",
        "--munchausen=0",
        "--algo=dqn --n-step=1",
        "--preset=btr --stream-units=32 --epsilon-decay-fraction=0.2",
    ],
)
def test_rainbow_learns_with_each_part_off(train, flags):
    assert train("--steps=3000", "--eval-episodes=40", *flags.split())["score"] >= 0.95


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_rainbow_learns_on_a_gpu(train):
    flags = ("--env=fixtures:CueImage-v0", "--frame-size=36", "--device=cuda")
    assert train("--steps=3000", "--eval-episodes=40", *flags)["score"] >= 0.95


def test_the_default_preset_learns_cartpole(cli):
    flags = ("--env=CartPole-v1", "--steps=30000", "--no-video", "--learner-threads=1")
    assert cli("--algo=rainbow", "--inline", "--out=run", *flags)[0] == 0
    assert json.loads(cli("eval", "run", "--json", "--episodes=10")[1])["mean"] > 150


@pytest.mark.parametrize("preset", ["quick", "cluster", "paper", "apex", "btr"])
def test_each_preset_trains_on_real_pong(cli, preset):
    flags = ("--steps=400", "--warmup-steps=200", "--envs-per-actor=2", "--batch-size=16")
    flags += ("--replay-ratio=1", "--eval-episodes=0")
    assert cli("--algo=rainbow", "--inline", "--out=run", "--preset", preset, *flags)[0] == 0
    assert RUN.checkpoint().manifest.counters.updates == 200 // 16
    assert list(RUN.metrics())[-1]["loss"] > 0


def test_the_same_seed_and_steps_give_the_same_weights_whenever_saves_fall(train):
    flags = ("--steps=900", "--actors=2", "--shards=2", "--env=fixtures:CueImage-v0")
    train(*flags, out="a")
    train(*flags, "--save-every-minutes=0.002", "--keep-checkpoints=99", out="b")
    train(*flags, "--seed=1", out="c")
    a, b, c = (RunFolder(Path(name)).checkpoint().manifest.files["weights"] for name in "abc")
    assert a == b != c
    assert len(RunFolder(Path("b")).checkpoint_names()) > 1


def test_the_run_folder(train, cli):
    summary = train("--steps=1000", "--video", "--env=CartPole-v1", "--eval-episodes=2")
    assert 1000 <= summary["env_steps"] < 1004
    assert summary["updates"] == (summary["env_steps"] - 300) * 4 // 32
    assert summary["score"] == np.mean(summary["evaluation"]["scores"])
    assert "\x1b" not in summary["stdout"] and "steps/s" in summary["stdout"]
    assert all({"seconds", "env_steps", "updates"} <= row.keys() for row in RUN.metrics())
    for pattern in ("events.out.tfevents.*", "curve.png", "video.mp4"):
        assert next(RUN.path.glob(pattern)).stat().st_size > 500

    assert cli("--config", RUN.config_file, "--out=again")[0] == 0
    assert RunFolder(Path("again")).checkpoint().manifest.files == RUN.checkpoint().manifest.files


def test_flags_override_the_file_which_overrides_the_preset(cli):
    Path("my.yaml").write_text("gamma: 0.5\nn_step: 5\nsteps: 20\nenv: CartPole-v1\ninline: yes\n")
    flags = ("--preset=paper", "--config=my.yaml", "--n-step=2", "--eval-episodes=0")
    code, stdout, _ = cli("--algo=rainbow", "--out=run", *flags)
    config = RUN.checkpoint().manifest.config
    assert (code, config["batch_size"], config["gamma"], config["n_step"]) == (0, 32, 0.5, 2)
    assert "Nothing is learned" in stdout


def test_eval(train, cli):
    train("--steps=500", "--env=CartPole-v1")
    first, again, other = (
        json.loads(cli("eval", "run", "--json", "--episodes=7", *flags)[1])
        for flags in ([], ["--video=game.mp4", "--checkpoint=best"], ["--seed=1"])
    )
    assert first == again and first["scores"] != other["scores"]
    assert len(first["scores"]) == 7 and first["protocol"]["env"] == "CartPole-v1"
    assert Path("game.mp4").stat().st_size > 500


def test_resume_carries_on_with_everything(train, cli):
    before = train("--steps=2500", "--shards=2")
    saved = RUN.checkpoint()
    code, _, stderr = cli("resume", "run")
    assert code == 2 and "used its budget" in stderr
    assert cli("resume", "run", "--steps=2700")[0] == 0

    after, resumed = json.loads(Path("run/summary.json").read_text()), RUN.checkpoint()
    assert after["score"] == 1 and after["seconds"] > before["seconds"]
    assert after["updates"] == (after["env_steps"] - 300) * 4 // 32
    assert resumed.read("learner")["adam/value.out.bias/step"] == after["updates"]
    items = 0
    for name in ("replay-0-0", "replay-1-0"):
        old, new = saved.read(name), resumed.read(name)
        assert np.array_equal(new["action"][: len(old["action"])], old["action"])
        items += np.count_nonzero(new["weight"])
    assert after["env_steps"] - 4 * 2 <= items <= after["env_steps"]
    steps = [row["env_steps"] for row in RUN.metrics()]
    assert steps == sorted(steps)


def test_the_latest_checkpoints_and_the_best_are_kept(train):
    train("--steps=10")
    first = RUN.checkpoint()
    for score in (5, 9, 1, 2, 3):
        saved = RUN.save(build_config(first.manifest.config), first.manifest.counters, [])
        RUN.offer_as_best(saved, score)
        RUN.prune(keep=2)
    assert RUN.checkpoint_names() == ["000003", "000005", "000006"]
    assert RUN.checkpoint("best").path.name == "000003"


def test_a_nan_loss_stops_the_run_and_keeps_the_last_checkpoint(train, cli, monkeypatch):
    train("--steps=600")
    losses = RainbowLearner.losses
    monkeypatch.setattr(RainbowLearner, "losses", lambda *a: [x * np.nan for x in losses(*a)])
    code, _, stderr = cli("resume", "run", "--steps=2000")
    assert code == 1 and stderr.count("\n") == 1 and "the loss became nan" in stderr
    assert RUN.checkpoint_names() == ["000001"]
    RUN.checkpoint().verify()
    assert json.loads(Path("run/summary.json").read_text())["status"] == "failed"


def test_a_broken_checkpoint_is_named_and_an_earlier_one_resumes(train, cli):
    train("--steps=600")
    cli("resume", "run", "--steps=900")
    (RUN.checkpoint().path / "weights.safetensors").write_bytes(b"junk")
    for command in (["eval", "run"], ["resume", "run", "--steps=2000"]):
        code, _, stderr = cli(*command)
        assert code == 2 and stderr.count("\n") == 1 and "000002/weights.safetensors" in stderr
    assert cli("resume", "run", "--steps=800", "--checkpoint=000001")[0] == 0
    assert max(row["env_steps"] for row in RUN.metrics()) < 900
    assert RUN.checkpoint_names() == ["000001", "000002"]
    RUN.checkpoint("best").verify()
    assert len(list(RUN.path.glob("checkpoints/000002-abandoned-*"))) == 1


def test_a_run_stopped_with_updates_owed_resumes_despite_a_cut_log(cli, monkeypatch):
    def publish(driver, weights):
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Driver, "publish", publish)
        flags = ("--steps=364", "--replay-ratio=100", "--env=CartPole-v1", "--no-video")
        assert cli(*TINY, "--inline", "--out=run", *flags)[0] == 143
    assert RUN.checkpoint().manifest.counters.updates < 100
    with RUN.metrics_file.open("a") as log:
        log.write('\n{"seconds": 1')
    assert cli("resume", "--inline", "run")[0] == 0
    done = RUN.checkpoint().manifest.counters
    assert done.updates == (done.env_steps - 300) * 100 // 32


def test_a_failed_video_costs_only_the_video(train, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "/bin/false")
    summary = train("--steps=400", "--env=CartPole-v1", "--video", "--eval-episodes=1")
    assert summary["evaluation"]["mean"] > 0 and "No video" in summary["stdout"]


def test_a_failed_evaluation_does_not_end_the_run(train, monkeypatch):
    def fail(*_):
        raise PlayfieldError("the env broke")

    fail.__name__ = "advance"  # a worker's method is called by its name
    monkeypatch.setattr("playfield.actors.evaluation.Evaluator.advance", fail)
    summary = train("--steps=400")
    assert summary["status"] == "finished" and summary["evaluation"] is None
    assert summary["score"] is None and summary["training_score"] > 0
    assert summary["evaluation_error"] == "the env broke"
    assert "the env broke" in summary["stdout"] and "is not evaluated" in summary["stdout"]


def test_tensorboard_has_an_evaluation_at_the_step_of_its_checkpoint(train):
    train("--steps=900", "--save-every-minutes=1e-4", "--eval-episodes=1")
    steps = [(value, step) for name, value, step in scalars("run") if name == "eval/env_steps"]
    assert len(steps) > 1 and all(value == step for value, step in steps)


def test_a_run_that_is_still_going_cannot_be_resumed(train, cli):
    train("--steps=10")
    with RUN.lock():
        code, _, stderr = cli("resume", "run", "--steps=99")
    assert code == 2 and "still going" in stderr


def test_inline_atari_needs_no_ray_plotting_or_opencv(cli, monkeypatch):
    for name in ("ray", "matplotlib", "matplotlib.figure", "imageio_ffmpeg", "cv2"):
        monkeypatch.setitem(sys.modules, name, None)
    flags = ("--env=PongNoFrameskip-v4", "--steps=400", "--max-episode-steps=20")
    code, stdout, _ = cli(*TINY, "--inline", "--out=run", "--eval-episodes=1", *flags)
    assert code == 0 and "No learning curve" in stdout and "No video" in stdout


@pytest.mark.parametrize(
    "saved", sorted((ROOT / "tests" / "formats").glob("run-*")), ids=lambda path: path.name
)
def test_a_run_saved_in_each_released_format_opens_whole(cli, saved):
    shutil.copytree(saved, "run")
    old = RUN.checkpoint()
    assert json.loads(cli("eval", "run", "--json", "--trust")[1])["mean"] == 1
    assert cli("resume", "run", "--steps", old.manifest.counters.env_steps + 50)[0] == 0
    assert json.loads(Path("run/summary.json").read_text())["score"] == 1
    new = RUN.checkpoint()
    assert new.read("learner")["updates"] > old.read("learner")["updates"]
    for name in old.manifest.files.keys() - {"weights", "learner"}:
        before, after = (np.count_nonzero(each.read(name)["weight"]) for each in (old, new))
        assert after == pytest.approx(before, rel=0.1)


@pytest.mark.parametrize("method", ["__init__", "update"])
def test_a_learners_warning_is_printed_once_by_the_driver(cli, monkeypatch, method):
    plain = getattr(RainbowLearner, method)

    def warning(*arguments):
        logging.getLogger("playfield.kernels").warning("wkv is %s", "slow")
        return plain(*arguments)

    monkeypatch.setattr(RainbowLearner, method, warning)
    code, stdout, stderr = cli(*TINY, "--inline", "--steps=600", "--eval-episodes=0")
    assert (code, stdout.count("wkv is slow\n"), stderr) == (0, 1, "")
