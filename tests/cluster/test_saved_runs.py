"""Runs that were edited by hand, and runs of release 0.1.0."""

import json
import shutil
from pathlib import Path

import pytest

from playfield.cluster.run.folder import RunFolder

from helpers import ROOT, played_dataset
from tiny import TINY, TINY_DT

RUN = RunFolder(Path("run"))
BRIEF = (*TINY, "--inline", "--no-video", "--eval-episodes=1", "--steps=400", "--out=run")


def edit_manifest(change):
    path = RUN.checkpoint().path / "checkpoint.json"
    change(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["config"].update(algo=["rainbow"]),
        lambda m: m["config"].update(gamma="high"),
        lambda m: m["config"].update(colour=1),
        lambda m: m["config"].update(hidden_units=48),
        lambda m: m["config"].update(dueling=False),
        lambda m: m["config"].clear(),
        lambda m: m["counters"].update(updates=-1),
        lambda m: m["counters"].pop("env_steps"),
        lambda m: m["files"].pop("weights"),
        lambda m: m["files"].update({"../../x": 1}),
        lambda m: m.update(format_version=0),
    ],
)
def test_an_edited_checkpoint_is_named(cli, refuses, change):
    assert cli(*BRIEF)[0] == 0
    edit_manifest(change)
    refuses("eval", "run", naming="checkpoint.json")
    refuses("resume", "run", "--steps=500", naming="checkpoint.json")


@pytest.mark.parametrize(
    "change", [lambda m: m["files"].pop("replay-0-0"), lambda m: m["config"].update(capacity=350)]
)
def test_an_edit_that_would_spoil_the_replay_is_named(cli, refuses, change):
    assert cli(*BRIEF)[0] == 0
    edit_manifest(change)
    refuses("resume", "run", "--steps=500", naming="checkpoint.json")


@pytest.mark.parametrize(
    "line",
    [
        "[1]",
        "a note",
        '{"score": 3}',
        '{"seconds": "soon", "env_steps": 1, "updates": 1}',
        '{"seconds": 99, "env_steps": 1, "updates": 1, "eval_score": 3}',
    ],
)
def test_an_edited_line_of_metrics_is_named(cli, refuses, line):
    assert cli(*BRIEF)[0] == 0
    RUN.metrics_file.write_text(f"{line}\n{RUN.metrics_file.read_text()}")
    refuses("report", "run", naming="metrics.jsonl is broken: line 1")
    refuses("resume", "run", "--steps=500", naming="metrics.jsonl is broken: line 1")


def test_files_that_a_windows_editor_saved_again_open(cli):
    assert cli(*BRIEF)[0] == 0
    for path in (RUN.metrics_file, RUN.checkpoint().path / "checkpoint.json"):
        path.write_text(path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert cli("resume", "run", "--steps=500")[::2] == (0, "")


def test_a_changed_byte_in_a_dataset_is_named(refuses):
    played_dataset("data", "CartPole-v1", 3)
    (part,) = Path("data/episodes").iterdir()
    data = bytearray(part.read_bytes())
    data[200] ^= 1
    part.write_bytes(data)
    refuses("inspect", "data", naming=part.name)
    refuses(*TINY_DT, "--inline", "--dataset=data", naming=part.name)


@pytest.mark.parametrize(
    ("env", "flags", "remark"),
    [
        ("awkward:BonusPong-v0", (), "Atari protocol"),
        ("awkward:ShortPong-v0", (), "Atari protocol"),
        ("awkward:Colours-v0", ("--grayscale",), "turned its images grey"),
        ("awkward:Dim-v0", ("--image-bytes",), "rounded its images"),
        ("CartPole-v1", (), None),
    ],
)
def test_a_run_of_the_first_release_says_where_it_was_played_wrongly(cli, env, flags, remark):
    def make_old(manifest):
        manifest["format_version"] = 1
        manifest["config"] |= {"max_episode_steps": 27_000, "frame_skip": 4, "max_noops": 30}
        for name in ("image_bytes", "max_pool", "scale_inputs", "normalize_values", "automatic"):
            del manifest["config"][name]

    as_then = "--no-scale-inputs", "--no-normalize-values", "--envs-per-actor=1", "--steps=20"
    assert cli(*BRIEF, "--env", env, *as_then, *flags)[0] == 0
    edit_manifest(make_old)
    code, stdout, stderr = cli("eval", "run", "--episodes=1", "--json")
    assert code == 0 and json.loads(stdout)["scores"]
    assert remark in stderr if remark else stderr == ""


def test_the_config_of_a_first_release_run_still_trains(cli):
    shutil.copy(ROOT / "tests/formats/run-1-a2c/config.yaml", "old.yaml")
    assert cli("--config=old.yaml", "--steps=100", "--out=run")[::2] == (0, "")
