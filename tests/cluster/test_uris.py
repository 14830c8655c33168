"""Runs and datasets at a pyarrow URI, and folders behind a worker."""

import json
import shutil
from pathlib import Path

import pytest

from playfield.cluster.backends.inline import InlineHandle
from playfield.cluster.run.folder import RunFolder
from playfield.replay.common import stores
from playfield.replay.common.stores import DatasetRef, LocalStore, UriStore, WorkerStore

from helpers import read_dataset
from tiny import TINY, TINY_DT

QUIET = ("--inline", "--no-video", "--eval-episodes=2", "--keep-checkpoints=1")


def uri(name):
    return Path("Far Away", name).absolute().as_uri()


def test_a_run_and_its_datasets_live_at_uris(cli, refuses):
    flags = (*TINY, *QUIET, "--steps=500", "--env=CartPole-v1", "--out", uri("run"))
    assert cli(*flags, "--record", uri("data"))[::2] == (0, "")
    refuses(*flags, naming="run is already in use")
    shutil.rmtree("runs")
    assert cli("resume", uri("run"), "--steps=900")[::2] == (0, "")
    (local,) = Path("runs").iterdir()
    assert UriStore(uri("run")).sizes() == LocalStore(local).sizes()
    saved = RunFolder(Path("Far Away/run")).checkpoint()
    saved.verify()
    assert json.loads(cli("eval", uri("run"), "--json")[1])["env_steps"] >= 900

    facts = json.loads(cli("inspect", uri("data"), "--json")[1])
    assert facts["episodes"] + facts["unfinished"] == len(read_dataset("Far Away/data")) > 15
    assert cli("record", uri("run"), "--inline", "--episodes=2", "--out", uri("more"))[0] == 0
    assert cli("export", "minari", uri("more"), "--out=pole-v0")[0] == 0
    assert cli("import", "minari", "pole-v0", "--out", uri("again"))[0] == 0
    assert len(read_dataset("Far Away/again")) == 2

    offline = (*TINY_DT, *QUIET, "--steps=2", "--dataset", uri("data"), "--out", uri("dt"))
    assert cli(*offline)[::2] == (0, "")
    assert cli(*TINY_DT, *QUIET, "--steps=50", "--finetune", uri("dt"))[::2] == (0, "")
    refuses("inspect", uri("none"), naming="there is nothing at")
    refuses("eval", uri("data"), naming="is not a run folder")
    refuses("eval", "carrier://pigeon", naming="cannot open carrier://pigeon")
    refuses("export", "minari", uri("more"), "--out", uri("x-v0"), naming="a local folder")


@pytest.mark.parametrize("operations", range(9))
def test_a_copy_that_is_cut_short_anywhere_still_resumes(cli, monkeypatch, operations):
    assert cli(*TINY, *QUIET, "--steps=40", "--eval-episodes=0", "--out", uri("run"))[0] == 0
    left = iter(range(operations))

    def failing(method):
        def call(self, name, *args):
            if name.startswith("checkpoints/0") and next(left, None) is None:
                raise OSError("the network is down")
            method(self, name, *args)

        return call

    with monkeypatch.context() as cut:
        cut.setattr(UriStore, "write", failing(UriStore.write))
        cut.setattr(UriStore, "delete", failing(UriStore.delete))
        assert cli("resume", uri("run"), "--steps=80")[0] == (operations < 8)
    shutil.rmtree("runs")
    assert cli("resume", uri("run"), "--steps=120")[::2] == (0, "")
    assert sum(name.startswith("checkpoints/0") for name in UriStore(uri("run")).sizes()) == 4


def test_a_worker_serves_a_folder_in_bounded_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "PIECE_BYTES", 4)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    here = LocalStore(tmp_path / "here")
    here.root.mkdir()
    there = WorkerStore(InlineHandle(here))

    def pieces():
        yield from (b"01234", b"", b"56789")
        assert here.sizes() == {}

    there.write("part", pieces())
    assert list(there.read("part")) == [b"0123", b"4567", b"89"]
    assert DatasetRef(here.root, there.sizes(), there).local_path() == here.root
    copy = DatasetRef(tmp_path / "not here", there.sizes(), there).local_path()
    assert (copy / "part").read_bytes() == b"0123456789"
    assert DatasetRef(tmp_path / "not here", there.sizes(), None).local_path() == copy
