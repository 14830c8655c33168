"""W&B is tested offline, by reading the files that `wandb sync` would send."""

import json
import os
import struct
import sys
from pathlib import Path

import psutil
import pytest
from wandb.proto.wandb_internal_pb2 import Record

import playfield

from tiny import TINY

RUN = (*TINY, "--env=fixtures:CueImage-v0", "--frame-size=36", "--inline", "--eval-episodes=1")
BLOCK, HEADER = 32_768, 7  # of LevelDB's log format, which the files are in


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")


def records(path):
    data, start, pieces = path.read_bytes(), HEADER, b""
    while start + HEADER <= len(data):
        if BLOCK - start % BLOCK < HEADER:
            start += BLOCK - start % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, start)
        pieces += data[start + HEADER : start + HEADER + size]
        start += HEADER + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {".".join(each.nested_key) or each.key: json.loads(each.value_json) for each in items}


def test_settings_metrics_and_videos_go_to_one_run_across_a_resume(cli, monkeypatch):
    secret = "--name=ftp://me:hunter2@host/x"
    monkeypatch.setattr(sys, "argv", ["playfield", secret])
    children = psutil.Process().children()
    code, _, stderr = cli(*RUN, "--steps=500", "--out=run", "--wandb=lab/tests", secret)
    assert (code, stderr) == (0, "")
    assert cli("resume", "run", "--steps=900")[::2] == (0, "")
    assert "WANDB_SERVICE" not in os.environ and psutil.Process().children() == children

    files = sorted(Path("run/wandb").rglob("*.wandb"))
    stretches = [list(records(file)) for file in files]
    runs = [next(each.run for each in own if each.HasField("run")) for own in stretches]
    assert len(runs) == 2 and runs[0].run_id == runs[1].run_id
    assert (runs[0].entity, runs[0].project) == ("lab", "tests")
    assert [as_dict(run.config.update)["steps"] for run in runs] == [500, 900]

    rows = [as_dict(r.history.item) for own in stretches for r in own if r.HasField("history")]
    metrics = playfield.Run("run").metrics
    assert [row["_step"] for row in rows] == list(range(len(metrics)))
    for row, line in zip(rows, metrics, strict=True):
        assert row["env_steps"] == line.get("eval_env_steps", line["env_steps"])
        assert row.get("eval/score") == line.get("eval_score")
        assert row.get("learner/loss") == line.get("loss")
    assert "eval/video.path" in rows[-1]
    assert Path("run/video.mp4").read_bytes() in map(
        Path.read_bytes, files[1].parent.rglob("*.mp4")
    )
    written = (path for path in Path("run").rglob("*") if path.is_file())
    assert [path for path in written if b"hunter2" in path.read_bytes()] == []


def test_a_run_at_a_uri_has_all_that_was_logged(cli, tmp_path):
    out = f"--out=file://{tmp_path}/bucket/run"
    assert cli(*RUN, "--steps=100", out, "--wandb=tests", "--no-video")[0] == 0
    (there,), (here,) = (Path(folder).rglob("*.wandb") for folder in ("bucket", "runs"))
    assert there.read_bytes() == here.read_bytes()


def test_a_run_that_could_not_log_is_refused_at_once(refuses, monkeypatch):
    refuses(*RUN, "--wandb=a/b/c", naming="PROJECT or ENTITY/PROJECT")
    monkeypatch.delenv("WANDB_MODE")
    refuses(*RUN, "--wandb=tests", naming="wandb login")
    monkeypatch.setitem(sys.modules, "wandb", None)
    refuses(*RUN, "--wandb=tests", naming="pip install wandb")


def test_someone_elses_project_needs_trust(cli, refuses, monkeypatch, tmp_path):
    assert (
        cli(*TINY, "--inline", "--env=CartPole-v1", "--steps=99", "--out=run", "--wandb=tests")[0]
        == 0
    )
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    refuses("resume", "run", "--steps=200", naming="wandb = 'tests'")


def test_the_run_outlasts_a_failure_of_wandb(cli, monkeypatch):
    monkeypatch.setattr("wandb.Run.log", lambda *_, **__: 1 / 0)
    code, stdout, _ = cli(*RUN, "--steps=400", "--out=run", "--wandb=tests", "--no-video")
    assert code == 0 and stdout.count("W&B failed") == 1 and "Finished" in stdout
