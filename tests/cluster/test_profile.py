import json
import time
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from playfield.cluster.metrics.profile import bottleneck, describe_time, time_shares
from playfield.replay.common import stopwatch

from tiny import TINY


def test_each_moment_counts_once_for_the_innermost_part(monkeypatch):
    clock = SimpleNamespace(now=0)
    fake = SimpleNamespace(process_time=lambda: 2 * clock.now)
    monkeypatch.setattr("playfield.replay.common.clock.now", lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", fake)

    def work(seconds):
        clock.now += seconds
        return SimpleNamespace(result=lambda: work(100))

    watch = stopwatch.Stopwatch()
    (shard,) = watch.timing([SimpleNamespace(call=lambda method: work(10))])
    work(7)
    with watch("replay"):
        work(1)
        with watch("learning"):
            work(3)
        shard.call("sample").result()
        work(1)
    assert watch.take() == stopwatch.Spent({"replay": 2, "learning": 3, "transfer": 110}, 6)
    assert watch.take() == stopwatch.Spent()


def test_rows_weigh_by_the_time_that_they_cover():
    rows = [
        {"seconds": 60, "steps_per_second": 1},  # from a release that did not say
        {"seconds": 70, "steps_per_second": 1, "actor_emulator": 0.9},
        {"seconds": 75, "eval_score": 1},
        {"seconds": 100, "steps_per_second": 1, "actor_emulator": 0.1, "learner_learning": 0.8},
    ]
    shares = time_shares(rows)
    assert shares["actor"] == pytest.approx({"emulator": 0.3, "waiting": 0.7})
    assert shares["learner"] == pytest.approx({"learning": 0.6, "waiting": 0.4})
    assert bottleneck(shares) == ("learner", "learning")
    assert "wait for each other" in list(describe_time(shares))[-1]
    assert not list(describe_time(time_shares(rows[:1])))


@pytest.mark.parametrize(
    ("slowed", "named"),
    [
        ("playfield.actors.envs.gym_envs.GymEnvs.step", "actor emulator"),
        ("playfield.learners.rainbow.policy.RainbowPolicy.act", "actor inference"),
        ("playfield.replay.prioritized.table.PackedBatch.decode", "learner replay"),
        ("playfield.learners.rainbow.learner.RainbowLearner.update", "learner learning"),
    ],
)
def test_a_run_names_the_part_that_was_slowed(cli, monkeypatch, slowed, named):
    """The clock is moved on, so the machine's own speed plays no part."""
    inner, late = resolve_name(slowed), SimpleNamespace(seconds=0)

    def slow(*args):
        late.seconds += 100
        return inner(*args)

    def clock():
        return time.monotonic() + late.seconds

    monkeypatch.setattr(slowed, slow)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(process_time=clock))
    monkeypatch.setattr("playfield.replay.common.clock.now", clock)
    flags = ("--steps=500", "--eval-episodes=0", "--save-every-minutes=1e6", "--out=run")
    code, stdout, _ = cli(*TINY, "--inline", *flags)
    summary, (role, part) = json.loads(Path("run/summary.json").read_text()), named.split()
    assert (code, summary["bottleneck"]) == (0, named)
    assert summary["time"][role][part] == pytest.approx(1, abs=0.05)
    assert f"Bottleneck: the {role}'s {part}" in stdout
