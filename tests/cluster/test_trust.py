"""Someone else's run or dataset is data, and a user's secrets stay theirs."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from playfield.cluster.backends.connection import cluster_address
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.build import build_config
from playfield.replay.common import stores
from playfield.replay.common.errors import InputError
from playfield.replay.common.text import printable, with_secrets_of, without_secrets

from helpers import played_dataset
from tiny import TINY, TINY_DT, TINY_STYLES

QUIET = ("--inline", "--no-video", "--eval-episodes=0")
POLE = (*TINY, *QUIET, "--env=CartPole-v1", "--steps=400")
THEIR_ENV = "theirs.notes:CartPole-v1"


def edit(run, **settings):
    path = RunFolder(Path(run)).checkpoint().path / "checkpoint.json"
    manifest = json.loads(path.read_text())
    manifest["config"] |= settings
    path.write_text(json.dumps(manifest))


@pytest.fixture
def become_another_user(monkeypatch, tmp_path_factory):
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("other")))


@pytest.fixture
def with_code():
    """Puts a module into the run `theirs`, which leaves the file `ran` if it is imported."""

    def plant():
        Path("theirs/notes.py").write_text("open('ran', 'w').close()")
        edit("theirs", env=THEIR_ENV)

    yield plant
    for name in ("theirs", "theirs.notes"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("algo", "command"),
    [
        (TINY, "eval theirs --episodes=1"),
        (TINY, "record theirs --inline --episodes=1 --out=games"),
        (TINY, "resume theirs --steps=450"),
        (TINY, f"{' '.join(TINY_STYLES + list(QUIET))} --dataset=data --teacher=theirs --steps=2"),
        (TINY_DT, f"{' '.join(TINY_DT + list(QUIET))} --finetune=theirs --steps=9"),
    ],
    ids=["eval", "record", "resume", "teacher", "finetune"],
)
def test_a_runs_module_is_imported_only_when_it_is_trusted(cli, refuses, with_code, algo, command):
    played_dataset("data", "CartPole-v1", 3)
    own = ("--dataset=data", "--steps=2") if algo is TINY_DT else ("--steps=400",)
    assert cli(*algo, *QUIET, "--env=CartPole-v1", *own, "--out=theirs")[0] == 0
    with_code()
    refuses(*command.split(), naming=f"env = '{THEIR_ENV}'")
    assert "add --trust" in cli(*command.split())[2] and not Path("ran").exists()
    # These two then find that the dataset's env is not that one.
    is_judged = "--teacher" in command or "--finetune" in command
    code, _, stderr = cli(*command.split(), "--trust")
    assert (code, "--trust" in stderr) == (2 * is_judged, False)
    assert Path("ran").exists() or "--finetune" in command


def test_trust_is_given_once_to_one_run_and_its_present_settings(cli, refuses, become_another_user):
    for name in ("theirs", "other"):
        assert cli(*TINY, *QUIET, "--steps=20", "--out", name)[0] == 0
    shutil.copytree("theirs", "copy")
    assert cli("eval", "copy", "--episodes=1")[0] == 0
    become_another_user()
    refuses("eval", "theirs", naming="add --trust")
    assert cli("eval", "theirs", "--episodes=1", "--trust")[0] == 0
    assert cli("resume", "theirs", "--steps=40")[0] == 0
    refuses("eval", "other", naming="add --trust")
    refuses("--config=other/config.yaml", naming="add --trust")
    edit("theirs", env="fixtures:Tally-v0")
    refuses("eval", "theirs", naming="add --trust")


@pytest.mark.parametrize(
    ("settings", "own_choice"),
    [
        ({"record": "/nowhere/games"}, "--record=none"),
        ({"inline": False, "address": "127.0.0.1:9"}, "--inline"),
    ],
)
def test_resume_obeys_no_host_or_path_of_a_strangers(cli, refuses, settings, own_choice):
    assert cli(*POLE, "--out=theirs")[0] == 0
    edit("theirs", **settings)
    refuses("resume", "theirs", "--steps=450", naming=repr([*settings.values()][-1]))
    assert cli("eval", "theirs", "--episodes=1")[0] == 0
    assert cli("resume", "theirs", "--steps=450", own_choice)[::2] == (0, "")


@pytest.mark.parametrize("name", ["metrics.jsonl", "curve.png", ".config.yaml.partial", ".lock"])
def test_a_link_in_a_strangers_run_leads_no_write_out_of_it(cli, name):
    assert cli(*POLE, "--out=theirs")[0] == 0  # even one's own run may come back with links in it
    Path("thesis").write_text("")
    Path("theirs", name).unlink(missing_ok=True)
    Path("theirs", name).symlink_to("../thesis")
    before = Path("thesis").stat()
    assert cli("resume", "theirs", "--steps=450")[0] == (0 if name == ".lock" else 2)
    assert Path("thesis").stat().st_mtime_ns == before.st_mtime_ns


def test_the_config_of_a_strangers_run_with_no_checkpoint_needs_trust_too(refuses):
    Path("theirs/source").mkdir(parents=True)
    Path("theirs/source/config.yaml").touch()
    Path("theirs/config.yaml").write_text(f"algo: dt-rwkv\nenv: {THEIR_ENV}\n")
    refuses("--config=theirs/config.yaml", naming="add --trust")
    Path("theirs/.lock").touch()
    refuses("resume", "theirs", naming="add --trust")


def test_a_strangers_folder_is_not_searched_for_modules(cli):
    assert cli(*POLE, "--out=theirs")[0] == 0
    os.chdir("theirs")
    assert cli("eval", ".", "--episodes=1")[0] == 0 and os.getcwd() not in sys.path


def test_a_datasets_env_needs_trust_once(cli, refuses):
    played_dataset("data", "fixtures:Tally-v0", 3)
    command = *TINY_DT, *QUIET, "--dataset=data", "--steps=1"
    refuses(*command, naming="add --trust")
    assert cli(*command, "--trust")[0] == cli(*command)[0] == 0


def test_only_ones_own_cluster_is_joined(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "ray_current_cluster").write_text("127.0.0.1:9")
    owner = os.getuid()
    node = {"name": "raylet", "uids": SimpleNamespace(real=owner), "cmdline": ["--gcs-address=a:1"]}
    monkeypatch.setattr("psutil.process_iter", lambda _: [SimpleNamespace(info=node)])
    auto = build_config({"algo": "a2c", "address": "auto"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: owner + 1)
        assert cluster_address(build_config({"algo": "a2c"})) is None
        with pytest.raises(InputError, match="you run no node"):
            cluster_address(auto)
    (tmp_path / "ray" / "ray_current_cluster").chmod(0o666)
    assert cluster_address(auto) == "a:1"


@pytest.mark.parametrize(
    ("uri", "stored"),
    [
        ("s3://KEY:hunter2@bucket/run", "s3://bucket/run"),
        ("s3://KEY:hun/t@er2@bucket/run?region=eu", "s3://bucket/run?region=eu"),
        ("s3://bucket/a?secret_key=hunter2&scheme=http", "s3://bucket/a?scheme=http"),
        ("abfs://box@account/a?sv=1&sig=hunter2", "abfs://box@account/a?sv=1"),
        ("s3:/KEY:hunter2@bucket/run", "s3:/bucket/run"),
        ("hdfs://me@host:8020/a@b", "hdfs://me@host:8020/a@b"),
        ("hdfs://host:8020/a@b", "hdfs://host:8020/a@b"),
        ("/data/key=1:2@3", "/data/key=1:2@3"),
    ],
)
def test_a_uri_loses_its_secrets_and_nothing_else(uri, stored):
    assert without_secrets(uri) == stored
    assert printable(f"cannot use {uri} today") == f"cannot use {stored} today"


def test_a_password_is_lent_only_to_its_own_host():
    uri = "s3://KEY:hunter2@bucket/run"
    assert with_secrets_of(uri, "s3://bucket/data") == "s3://KEY:hunter2@bucket/data"
    assert with_secrets_of(uri, "s3://bucket2/data") == "s3://bucket2/data"


def test_a_password_that_would_be_taken_for_a_host_is_refused(refuses):
    refuses("inspect", "mock://KEY:hun@ter2#x@bucket/d", naming="mock://bucket/d: write / ?")


def test_no_password_is_stored_or_shown(cli, monkeypatch, tmp_path):
    from pyarrow.fs import LocalFileSystem

    def locked_store(uri):
        if "KEY:hunter2@" not in uri:
            raise InputError(f"cannot open {uri}: access denied")
        return LocalFileSystem(), str(tmp_path / "bucket" / uri.rpartition("@bucket/")[2])

    monkeypatch.setattr(stores, "_file_system", locked_store)
    run, data = "s3://KEY:hunter2@bucket/run", "s3://KEY:hunter2@bucket/data"
    results = [
        cli(*POLE, "--out", run, "--record", data),
        cli("resume", run, "--steps=500"),
        cli(*TINY_DT, *QUIET, "--steps=2", "--dataset", data, "--out=dt"),
        cli("inspect", data),
        cli("report", run, "dt"),
        cli(*POLE, "--out", run),
    ]
    assert [code for code, *_ in results] == [0, 0, 0, 0, 0, 2]
    assert "hunter2" not in repr(results) and "s3://bucket/data" in repr(results)
    for path in Path().rglob("*"):
        assert "hunter2" not in path.name and (path.is_dir() or b"hunter2" not in path.read_bytes())


def test_escapes_in_a_strangers_names_stay_text(cli):
    name = "run\x1b]0;owned\x07\x9b2J"
    assert cli(*POLE, "--out=theirs")[0] == 0
    Path("theirs").rename(name)
    results = [cli("eval", name, "--episodes=1"), cli("resume", name, "--steps=450")]
    edit(name, env=name)
    results.append(cli("eval", name))
    for _, stdout, stderr in results:
        assert r"\x1b]0;owned\x07" in stdout + stderr
        assert (stdout + stderr).replace("\n", "").isprintable()
