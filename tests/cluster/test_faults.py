"""Whole runs, inline, whose workers are lost at chosen moments."""

import json
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from playfield.cluster.backends.inline import Done, InlineBackend, InlineHandle
from playfield.cluster.driver.workers import TimedOutError, Workers
from playfield.cluster.run.folder import RunFolder
from playfield.replay.common.errors import WorkerLostError

from helpers import played_dataset
from tiny import TINY, TINY_A2C, TINY_DT

RUN = RunFolder(Path("run"))
QUIET = ("--inline", "--no-video", "--out=run", "--eval-episodes=20", "--log-every-seconds=0.01")
OFTEN = "--save-every-minutes=0.003"


class Gone:
    def result(self):
        raise WorkerLostError("it died")


@pytest.fixture
def doom(monkeypatch):
    """`doom(role, method, calls, lives)`: the first workers of a role die at that call."""
    # Each pass of the driver takes 30 ms, so pings and saves fall alike on any machine.
    monkeypatch.setattr(
        "playfield.cluster.driver.loop.clock", SimpleNamespace(now=count(0, 0.03).__next__)
    )
    monkeypatch.setattr("playfield.cluster.driver.loop.PING_SECONDS", 0.02)

    def arrange(role, fatal, calls, lives=1):
        class Mortal(InlineHandle):
            left = calls

            def call(self, method, *args):
                self.left -= self.left > 0 and method.__name__ == fatal
                return Done(getattr(self.worker, method.__name__)(*args)) if self.left else Gone()

        doomed = iter(range(lives))

        def spawn(self, name, build, claim):
            mortal = name.startswith(role) and next(doomed, None) is not None
            return (Mortal if mortal else InlineHandle)(build())

        monkeypatch.setattr(InlineBackend, "spawn", spawn)

    return arrange


@pytest.fixture
def train(cli):
    def run(*flags):
        code, stdout, stderr = cli(*flags, *QUIET)
        assert (code, stderr) == (0, "")
        return json.loads(Path("run/summary.json").read_text()) | {"stdout": stdout}

    return run


def test_a_lost_shard_with_no_save_warms_up_again_and_the_ratio_holds(doom, train):
    doom("shard", "add", 15)
    summary = train(*TINY, "--steps=4000")
    done = RUN.checkpoint().manifest.counters
    assert (summary["shard_restarts"], summary["score"]) == (1, 1) and done.refill_steps >= 300
    assert done.updates == (done.env_steps - 300 - done.refill_steps) * 4 // 32


@pytest.mark.parametrize(("method", "calls"), [("add", 45), ("save_piece", 3)])
def test_a_lost_shard_comes_back_with_what_was_saved(doom, train, method, calls):
    doom("shard", method, calls)
    summary = train(*TINY, "--steps=3500", "--shards=2", OFTEN)
    assert (summary["shard_restarts"], summary["score"]) == (1, 1)
    assert len(RUN.checkpoint().read("replay-0-0")["slot"]) > 1500
    RUN.checkpoint().verify()


def test_a_shard_that_cannot_be_started_again_ends_the_run_saved(doom, cli, monkeypatch):
    def never(*_):
        raise TimedOutError("starting a shard stalled")

    doom("shard", "add", 15)
    monkeypatch.setattr(Workers, "replace_shard", never)
    code, _, stderr = cli(*TINY, *QUIET, "--steps=4000")
    assert code == 1 and "without the replay" in stderr
    assert RUN.checkpoint().manifest.counters.updates > 0


def test_a_lost_queue_costs_a_few_updates(doom, train):
    doom("shard", "add", 20)
    summary = train(*TINY_A2C, "--steps=7000")
    assert (summary["shard_restarts"], summary["learner_restarts"]) == (1, 0)
    assert summary["score"] >= 0.9


def test_fine_tuning_outlives_its_shard(doom, train, cli):
    played_dataset("data", "fixtures:Tally-v0", 3)
    flags = ("--dataset=data", "--env=fixtures:Tally-v0", "--steps=2", *QUIET, "--out=first")
    assert cli(*TINY_DT, *flags)[0] == 0
    doom("shard", "add", 2)
    summary = train(*TINY_DT, "--finetune=first", "--steps=5000", "--replay-ratio=0.5")
    assert summary["shard_restarts"] == 1
    assert [row["replay_items"] for row in RUN.metrics() if "loss" in row][-1] > 0


@pytest.mark.parametrize(("flags", "where"), [((), "the start"), ((OFTEN,), "run/checkpoints/0")])
def test_a_lost_learner_takes_the_run_back_to_its_last_checkpoint(doom, train, flags, where):
    doom("learner", "train", 25)
    summary = train(*TINY, "--steps=3000", *flags)
    assert f"it died; going back to {where}" in summary["stdout"]
    assert (summary["learner_restarts"], summary["score"]) == (1, 1) and summary["lost_seconds"] > 0
    assert RUN.checkpoint().read("learner")["updates"] == summary["updates"]
    assert summary["updates"] == (summary["env_steps"] - 300) * 4 // 32
    steps = [row["env_steps"] for row in RUN.metrics()]
    assert steps == sorted(steps)


@pytest.mark.parametrize(("role", "method"), [("learner", "train"), ("shard", "add")])
def test_repeated_crashes_end_the_run_with_the_cause(doom, cli, role, method):
    doom(role, method, 1, lives=99)
    code, _, stderr = cli(*TINY, *QUIET, "--steps=1e6")
    assert (code, stderr.count("\n")) == (1, 1) and "it died (3 times in a row)" in stderr
