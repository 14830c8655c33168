"""Whole runs, inline, that go on training while a checkpoint is held up on its way to the disk."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from playfield.cluster.driver.loop import Driver
from playfield.cluster.driver.saver import Saver
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core import checkpoint
from playfield.replay.common.errors import LearnerError

from tiny import TINY

RUN = RunFolder(Path("run"))
FLAGS = (*TINY, "--inline", "--no-video", "--out=run", "--eval-episodes=0", "--capacity=1000")


@pytest.fixture
def slow_save(monkeypatch):
    """`slow_save(then)`: a save begins at step 1,200. It writes nothing until `then(go_on)` lets
    it. That is called at step 2,500, when the whole replay has been overwritten."""
    monkeypatch.setattr("playfield.replay.prioritized.shard.PIECE_ROWS", 256)
    go_on = threading.Event()
    write, is_due, on_collected = checkpoint.write_atomically, Saver.is_due, Driver._on_collected

    def arrange(then):
        to_come = {"save", "then"}

        def once(name, steps, counters):
            has_come = name in to_come and counters.env_steps >= steps
            to_come.difference_update([name] * has_come)
            return has_come

        def collected(driver, result):
            on_collected(driver, result)
            if once("then", 2500, driver._counters):
                assert not RUN.checkpoint_names()
                then(go_on)

        def held_up(path, data):
            assert go_on.wait(60)
            write(path, data)

        monkeypatch.setattr(checkpoint, "write_atomically", held_up)
        monkeypatch.setattr(Driver, "_on_collected", collected)
        monkeypatch.setattr(Saver, "is_due", lambda s: is_due(s) or once("save", 1200, s._counters))

    yield arrange
    go_on.set()


def test_a_save_beside_the_training_describes_the_moment_when_it_began(cli, slow_save):
    def elsewhere(go_on):  # as an env may be, just when the files are written
        here = os.getcwd()
        os.chdir("run")
        go_on.set()
        next(each for each in threading.enumerate() if each.name == "playfield-save").join()
        os.chdir(here)

    slow_save(elsewhere)
    assert cli(*FLAGS, "--steps=3000")[::2] == (0, "")
    saved = RUN.checkpoint("000001")
    saved.verify()
    counters = saved.manifest.counters
    assert 1200 <= counters.env_steps < 2000 and len(saved.manifest.files) == 2 + 4
    assert saved.read("learner")["updates"] == counters.updates
    pieces = [saved.read(name) for name in saved.manifest.files if name.startswith("replay")]
    (written,) = {int(piece["written"]) for piece in pieces}
    assert 0 <= written - counters.env_steps - counters.episodes <= 16  # an episode has a row more
    assert sorted(np.concatenate([piece["slot"] for piece in pieces])) == list(range(1000))
    assert cli("resume", "run", "--checkpoint=000001", "--steps=2000")[::2] == (0, "")


def test_a_learner_that_fails_leaves_the_save_that_was_under_way(cli, slow_save):
    def fail(go_on):
        threading.Timer(0.2, go_on.set).start()
        raise LearnerError("it broke")

    slow_save(fail)
    code, _, stderr = cli(*FLAGS, "--steps=3000")
    assert code == 1 and "the last checkpoint is kept" in stderr
    RUN.checkpoint("000001").verify()


def test_a_user_who_insists_ends_the_save_and_it_leaves_nothing(cli, slow_save):
    def insist(go_on):
        threading.Timer(0.5, go_on.set).start()
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)

    slow_save(insist)
    assert cli(*FLAGS, "--steps=3000")[0] == 130
    assert not list(RUN.checkpoints_folder.iterdir())
    assert "playfield-save" not in [each.name for each in threading.enumerate()]
