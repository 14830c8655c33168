"""Folders and files that are named by the time stay apart when the clock has not moved."""

from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from playfield.cluster.run import folder as run_folder

from tiny import TINY

BRIEF = (*TINY, "--inline", "--eval-episodes=0", "--steps=40")


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(run_folder, "datetime", SimpleNamespace(now=lambda: datetime(2030, 1, 2)))


def test_like_runs_get_a_folder_each(cli):
    for _ in range(2):
        assert cli(*BRIEF)[::2] == (0, "")
    assert len(list(Path("runs").glob("rainbow-*-seed0-20300102-000000-*/summary.json"))) == 2


def test_each_resume_of_a_uri_gets_a_folder(cli):
    uri = Path("far").absolute().as_uri()
    assert cli(*BRIEF, "--out", uri)[0] == 0
    for steps in (200, 400):
        assert cli("resume", uri, "--steps", steps)[::2] == (0, "")
    assert len(list(Path("runs").glob("far-*"))) == 2


def test_a_checkpoint_number_can_be_set_aside_twice(cli):
    assert cli(*BRIEF, "--out=run")[0] == 0
    for _ in range(3):
        assert cli("resume", "run", "--checkpoint=000001", "--steps=200")[::2] == (0, "")
    assert len(list(Path("run/checkpoints").glob("000002-abandoned-*"))) == 2


def test_each_stretch_keeps_its_tensorboard_events(cli, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.9e9)
    assert cli(*BRIEF, "--out=run")[0] == 0
    assert cli("resume", "run", "--steps=200")[0] == 0
    assert len(list(Path("run").glob("events.out.tfevents.1900000000.*"))) == 2
