"""Whole runs of `curiosity`, inline."""

import json
import os
import shutil
from pathlib import Path

import h5py
import imageio_ffmpeg
import numpy as np
import pytest

from playfield.cluster.run.folder import RunFolder

from helpers import played_dataset, read_dataset
from tiny import TINY, TINY_CURIOSITY

RUN = RunFolder(Path("run"))
CURIOSITY = (*TINY_CURIOSITY, "--inline", "--no-video", "--out=run")
BRIEF = ("--model-updates=2", "--collect-episodes=2", "--envs-per-actor=2", "--streams=2")


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def shares_of_actions(cli):
    assert cli("record", "run", "--out=played", "--episodes=20", "--inline")[0] == 0
    return np.bincount(taken := np.concatenate([e[1] for e in read_dataset("played")])) / len(taken)


def test_the_model_remembers_and_the_controller_seeks_what_it_cannot_foresee(cli):
    assert cli(*CURIOSITY, "--steps=4000", "--log-every-seconds=1e-3")[::2] == (0, "")
    assert shares_of_actions(cli)[1] > 0.85
    result, rows = summary(), list(RUN.metrics())
    assert result["held_out_balanced_accuracy_0"] > 0.95 > 0.8 > result["held_out_accuracy_1"]
    assert max(row.get("round", 0) for row in rows) == 2
    assert 200 <= len(read_dataset("run/dataset")) < 280 < result["episodes"]
    last = [row for row in rows if "intrinsic_return" in row][-1]
    # Each of about 5.5 steps pays a tenth of the mean of two variables' surprise, log 2 and none.
    assert last["intrinsic_return"] == pytest.approx(5.5 * 0.1 * np.log(2) / 2, rel=0.25)
    assert last["controller_gradient_norm"] > 0 < last["controller_weight_norm"]

    flags = "--dataset=run/dataset", "--no-memory", "--steps=1", "--out=forgetful"
    assert cli(*CURIOSITY, *flags)[::2] == (0, "")
    assert summary("forgetful")["held_out_loss"] > result["held_out_loss"] + 0.05
    assert summary("forgetful")["env_steps"] < 100 and not read_dataset("forgetful/dataset")


def test_the_games_reward_can_be_mixed_in(cli):
    assert cli(*CURIOSITY, "--steps=2000", "--game-reward-weight=1", "--model-updates=5")[0] == 0
    assert summary()["score"] > 4.5 and shares_of_actions(cli)[0] > 0.85


def test_resume_goes_on_in_the_phase_where_the_run_stopped(cli):
    flags = ("--collect-episodes=30", "--model-updates=18", "--controller-steps=250", "--steps=700")
    saves = ("--save-every-minutes=1e-9", "--keep-checkpoints=999", "--publish-every-updates=3")
    assert cli(*CURIOSITY, *flags, *saves, "--eval-episodes=0")[0] == 0
    whole = RunFolder(Path(shutil.copytree("run", "whole")))
    saved = {name: whole.checkpoint(name) for name in whole.checkpoint_names()}
    for phase in range(3):
        name, old = next(
            (name, each)
            for name, each in saved.items()
            if (done := each.manifest.counters).phase == phase
            and (done.episodes, done.updates, done.env_steps)[phase] > done.phase_start
        )
        copy, before = (
            RunFolder(Path(shutil.copytree("whole", f"copy{phase}"))),
            old.manifest.counters,
        )
        assert cli("resume", copy.path, f"--checkpoint={name}", "--steps=700")[::2] == (0, "")
        later = [copy.checkpoint(each) for each in copy.checkpoint_names() if each > name]
        after = later[0].manifest.counters
        assert (after.phase, after.phase_start) == (phase, before.phase_start)
        # Each round fits the model for as long as it would have.
        in_control = [each for each in later if each.manifest.counters.phase == 2]
        states = [each.read("learner") for each in in_control]
        assert {int(each["updates"] - each["controller/updates"]) for each in states} == {18}
        state, weights = in_control[-1].read("learner"), in_control[-1].read("weights")
        np.testing.assert_equal(state["model/head.weight"], weights["model.head.weight"])
        assert later[-1].manifest.counters.env_steps >= 700
        if phase == 1:
            code, _, stderr = cli("resume", "run", f"--checkpoint={name}", "--record=elsewhere")
            assert code == 2 and "no episode to learn from" in stderr


@pytest.mark.parametrize(("preset", "side"), [("quick", 84), ("reference", 240)])
def test_doom_trains_and_the_video_shows_the_predictions(cli, preset, side):
    flags = (
        f"--preset={preset}",
        f"--frame-size={side}",
        "--env=doom/defend_the_center",
        "--max-episode-steps=4",
    )
    flags += ("--segment-steps=5", "--window-steps=2", "--rollout-steps=1", "--steps=18", "--video")
    assert cli(*CURIOSITY, *BRIEF, *flags, "--eval-episodes=1")[::2] == (0, "")
    assert summary()["updates"] > 2 and "held_out_accuracy_killcount" in summary()
    header, *frames = imageio_ffmpeg.read_frames("run/video.mp4")
    assert (header["size"], len(frames)) == ((1106, 480), 5)


def test_bad_input(refuses):
    refuses(*CURIOSITY, "--env=PongNoFrameskip-v4", naming="has no game variables")
    refuses(*CURIOSITY, "--env=doom/basic", "--doom-variables=", naming="has no game variables")
    refuses(*CURIOSITY, "--env=doom/basic", "--doom-variables=helth", naming="nearest is 'health'")
    played_dataset("data", "CartPole-v1", 1)
    refuses("--algo=curiosity", "--dataset=data", "--inline", naming="has no game variables")


def test_watch_shows_any_algorithms_games(cli, refuses, monkeypatch):
    flags = "--env=CartPole-v1", "--max-episode-steps=5", "--steps=10", "--eval-episodes=0"
    assert cli(*TINY, *flags, "--inline", "--out=run")[0] == 0
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    refuses("eval", "run", "--watch", naming="needs a display")
    monkeypatch.setenv("SDL_VIDEODRIVER", "none such")
    refuses("eval", "run", "--watch", naming="cannot open a window")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_VIDEO_DUMMY_SAVE_FRAMES", "1")
    assert cli("eval", "run", "--watch", "--episodes=2", "--video=one.mp4")[::2] == (0, "")
    assert len([name for name in os.listdir() if name.endswith(".bmp")]) - 2 * 6 in (
        0,
        1,
    )  # and a blank one
    assert len(list(imageio_ffmpeg.read_frames("one.mp4"))) == 1 + 6


def write_hdf5(name, steps=3, **changes):
    variables = np.array([[26, 100], [25, 100], [25, 90]])[:steps]
    arrays = {
        "screens": np.linspace(-1, 1, 3)[:steps, None, None, None] * np.ones((3, 60, 80)),
        "variables": variables,
        "actions": np.eye(3)[[2, 0, 1]][:steps],
        "vars": np.array([[-1, 0], [0, -1], [0, 1]])[:steps],
    }
    Path(name).parent.mkdir(exist_ok=True)
    with h5py.File(name, "w") as file:
        for key, array in (arrays | changes).items():
            file[key] = array.astype("f4") if isinstance(array, np.ndarray) else array


def test_an_import_of_hdf5_episodes_starts_a_run(cli, refuses):
    write_hdf5("old/10.hd5", actions=np.eye(4)[[0, 3, 3]])
    write_hdf5("old/9.HD5")
    write_hdf5("old/11.hd5", steps=0)
    command = "import", "doom-hdf5", "old", "--env=doom/defend_the_center"
    assert "3 file(s), 1 of them empty" in cli(*command, "--out=data")[1]
    (frames, actions, rewards, _), (_, others, _, _) = read_dataset("data")
    assert (actions, others, rewards) == ([3, 1, 2], [0, 3, 3], [0] * 3)
    assert frames[:, 0].tolist() == [0, 128, 255, 255]
    assert frames[:, -8:].view("f4").tolist() == [[26, 100], [25, 100], [25, 90], [25, 91]]
    flags = "--dataset=data", command[-1], "--frame-size=84", "--steps=8", "--eval-episodes=0"
    assert cli(*CURIOSITY, *BRIEF, *flags)[::2] == (0, "")
    assert summary()["updates"] > 2 and "held_out_accuracy_ammo2" in summary()

    refuses(*command[:3], "--out=bad", naming="do not name their scenario")
    refuses(*command, "--out=bad", "--doom-variables=health", naming="--doom-variables names")
    for change, problem in (
        ({"vars": np.zeros((3, 2))}, "not the changes"),
        ({"actions": np.ones((3, 3))}, "not one-hot"),
        ({"actions": np.eye(7)[:3]}, "3 buttons"),
        ({"screens": np.full((3, 3, 60, 80), 255)}, "not scaled"),
        ({"screens": np.zeros((3, 60, 80))}, "(T, 3, H, W)"),
        ({"screens": h5py.ExternalLink("9.HD5", "screens")}, "should itself hold"),
    ):
        write_hdf5("old/12.hd5", **change)
        refuses(*command, "--out=bad", naming=problem)
    Path("old/12.hd5").write_bytes(Path("old/9.HD5").read_bytes()[:3000])
    refuses(*command, "--out=bad", naming="cannot read old/12.hd5")
