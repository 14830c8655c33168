"""Whole runs of `styles`, inline."""

import csv
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs, probe
from playfield.actors.recording import header_of
from playfield.cluster.run.folder import RunFolder
from playfield.replay.datasets.dataset import DatasetFolder
from playfield.replay.datasets.episode import EpisodeBuilder

from helpers import played_dataset, read_dataset
from tiny import TINY, TINY_A2C, TINY_STYLES

SIGNS = "--env=fixtures:Signs-v0"
STYLES = (*TINY_STYLES, "--inline", "--out=run")
DATA = (*STYLES, "--dataset=data", SIGNS, "--no-video")


def demonstrations(count=90):
    """Player k answers sign s with the pair of actions (k + s) % 3, and within it at random."""
    config, rng = EnvConfig(env="fixtures:Signs-v0"), np.random.default_rng(0)
    envs, episodes, players = make_envs(config, [0]), [], rng.integers(3, size=count)
    for player in players:
        tape = EpisodeBuilder((step := envs.step(np.zeros(1))).frame[0])
        while not step.terminated[0]:
            action = 2 * ((player + step.frame.view("f4").argmax()) % 3) + rng.integers(2)
            step = envs.step(np.array([action]))
            tape.add(action, step.reward[0], step.frame[0])
        episodes.append(replace(tape.finish(True, step.score[0]), name="=cmd()"))
    DatasetFolder.create(Path("data"), header_of(config, probe(config)[0], "test")).add(episodes)
    return players.tolist()


def table(name="run/episodes.csv"):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def summary():
    return json.loads(Path("run/summary.json").read_text())


def play(cli, *flags):
    return json.loads(cli("eval", "run", "--json", "--episodes=10", *flags)[1])


def test_it_finds_the_players_and_then_their_better_actions(cli, refuses):
    players = demonstrations()
    code, stdout, stderr = cli(*DATA, "--steps=400", "--advantage-steps=1", "--gamma=0")
    assert (code, stderr) == (0, "") and "No episode is most like" not in stdout
    pairs = {(int(row["style"]), player) for row, player in zip(table(), players, strict=True)}
    assert len(pairs) == len({style for style, _ in pairs}) == 3
    assert table()[0]["name"] == "'=cmd()"
    assert Counter(row["held_out"] for row in table()) == {"True": 18, "False": 72}
    # One head could do no better than a guess among six.
    assert summary()["held_out_loss"] == pytest.approx(np.log(2), abs=0.05)
    assert summary()["held_out_kl"] > 3 < summary()["held_out_second_kl"]

    first, second = play(cli, "--stage=1"), play(cli)
    assert len(second["scores"]) == 30 and list(second["means"]) == [
        "style 0",
        "style 1",
        "style 2",
    ]
    assert first["mean"] < 7.5 and min(second["means"].values()) > 9
    assert play(cli, "--temperature=0", "--style=2")["means"] == {"style 2": 12}
    for style, player in pairs:
        flags = f"--style={style}", f"--out=own{style}", "--episodes=3", "--inline"
        assert cli("record", "run", *flags)[0] == 0
        shown = [
            (action // 2 - frame.view("f4").argmax()) % 3
            for frames, actions, _, _ in read_dataset(f"own{style}")
            for frame, action in zip(frames, actions, strict=False)
        ]
        assert len(shown) == 36 and shown.count(player) >= 34
    refuses("eval", "run", "--style=3", naming="from 0 to 2")


@pytest.mark.parametrize(
    "teacher",
    [
        (*TINY, "--steps=1500", "--gamma=0.1", "--value-max=2"),
        (*TINY_A2C, "--steps=2000", "--gamma=0.1"),
    ],
)
def test_a_teacher_values_the_actions(cli, teacher):
    demonstrations()
    assert cli(*teacher, SIGNS, "--inline", "--eval-episodes=0", "--out=teacher")[0] == 0
    flags = "--teacher=teacher", "--steps=200", "--advantage-temperature=0.5", "--frame-stack=2"
    code, stdout, _ = cli(*DATA, *flags)
    assert code == 0 and "Actions are valued by" in stdout and summary()["score"] > 9.5
    assert "value_loss" not in Path("run/metrics.jsonl").read_text()
    Path("teacher").rename("moved")
    assert "not a run folder" in cli("resume", "run", "--steps=210")[2]
    assert cli("resume", "run", "--steps=210", "--teacher=moved")[::2] == (0, "")


def test_resume_stays_in_its_stage_and_epochs_set_the_budget(cli):
    demonstrations(10)
    assert cli(*DATA, "--epochs=3", "--eval-episodes=0")[0] == 0
    first = RunFolder(Path("run")).checkpoint().read("weights")
    assert summary()["updates"] == 2 * 3 * (8 * 2) // 8
    assert cli("resume", "run", "--steps=40")[::2] == (0, "")
    later = RunFolder(Path("run")).checkpoint().read("weights")
    assert all((later[name] == first[name]).all() for name in first if "second" not in name)
    assert len(table()) == 10


@pytest.mark.parametrize("preset", ["quick", "reference"])
def test_without_a_dataset_the_scripts_play_and_the_styles_are_filmed(cli, preset):
    flags = "--source-steps=300", "--max-episode-steps=60", "--steps=2", "--eval-episodes=1"
    code, stdout, stderr = cli(*STYLES, f"--preset={preset}", "--mirror", *flags)
    assert (code, stderr) == (0, "") and "three scripted players" in stdout
    assert len(table()) == len(table("run/players.csv")) == len(read_dataset("run/dataset")) == 5
    header, *frames = imageio_ffmpeg.read_frames("run/video.mp4")
    assert (header["size"], len(frames)) == ((2 * 3 * 164, 2 * 226), 61)
    assert summary()["evaluation"]["protocol"]["actions"] == (6 if preset == "quick" else 18)


def test_bad_input(cli, refuses):
    demonstrations(4)
    refuses(*STYLES, "--env=PongNoFrameskip-v4", naming="only Space Invaders")
    refuses(*STYLES, "--teacher=nowhere", naming="not a run folder")
    refuses(*DATA, "--mirror", naming="need images")
    refuses(*DATA, "--top-percent=0", naming="top_percent")
    assert cli(*DATA, "--steps=2", "--first-stage-share=1", "--out=first")[0] == 0
    refuses("eval", "first", "--stage=2", naming="from the first stage")
    refuses(*DATA, "--teacher=first", naming="a run of styles, not rainbow or a2c")

    quiet = "--inline", "--steps=10", "--eval-episodes=0"
    assert cli(*TINY, *quiet, "--env=PongNoFrameskip-v4", "--no-grayscale", "--out=pong")[0] == 0
    refuses(*DATA, "--teacher=pong", naming="it plays PongNoFrameskip-v4")
    played_dataset("grey", "ALE/Pong-v5", 1, max_episode_steps=3)
    refuses(*STYLES, "--dataset=grey", "--teacher=pong", naming="sees screen as (3, 84, 84)")
    played_dataset("fast", "ALE/Pong-v5", 1, max_episode_steps=3, frame_skip=2)
    refuses(*STYLES, "--dataset=fast", "--teacher=pong", naming="its steps are 4 frames")
