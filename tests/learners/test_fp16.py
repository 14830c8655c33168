"""In fp16 a step may overflow, which costs that step and nothing else."""

import json
import math

import numpy as np
import pytest
from torch.nn.modules.module import register_module_forward_hook

from playfield.learners.core.device import LearnerContext
from playfield.learners.core.divergence import GROWTH_UPDATES, MAX_OVERFLOWS, DivergenceCheck
from playfield.learners.core.factories import make_learner
from playfield.learners.nets.encoder import Encoder
from playfield.learners.rainbow.learner import RainbowLearner
from playfield.replay.common.errors import LearnerError

from tiny import TINY


def overflowing():
    """Returns a context in which every encoder's features are infinite."""
    return register_module_forward_hook(
        lambda module, _, features: features + math.inf if isinstance(module, Encoder) else None
    )


def build(case, precision="fp16"):
    return make_learner(case.configure(), LearnerContext(case.spec, 0, precision=precision))


def test_an_overflow_leaves_the_learner_whole(case):
    learner, rng = build(case), np.random.default_rng(0)
    for phase in ("model", "controller") if case.algo == "curiosity" else ("train",):
        learner.begin_phase(phase)
        learner.learn(case.make_batch(rng), 0)
        with overflowing():
            assert not learner.learn(case.make_batch(rng), 0)["loss"].isfinite()
        assert learner.learn(case.make_batch(rng), 0)["loss"].isfinite()
    for name, array in (learner.weights() | learner.state_dict()).items():
        assert np.isfinite(array).all(), name


def test_the_loss_scale_is_saved_and_another_precision_can_go_on(case):
    learner, batch = build(case), case.make_batch(np.random.default_rng(0))
    learner.learn(batch, 0)
    with overflowing():
        learner.learn(batch, 0)
    restored, exact, again = build(case), build(case, "fp32"), build(case)
    saved = learner.state_dict()
    assert saved["adam/.loss_scale"] < 2**16
    for each in (restored, exact):
        each.restore(learner.weights(), saved)
    np.testing.assert_equal(restored.state_dict(), saved)
    again.restore(exact.weights(), exact.state_dict())
    assert again.state_dict()["adam/.loss_scale"] == 2**16


def test_a_run_outlasts_an_overflow_and_writes_strict_json(cli, monkeypatch, tmp_path):
    learn = RainbowLearner.learn

    def overflowing_once(self, batch, progress):
        if self.updates != 9:
            return learn(self, batch, progress)
        with overflowing():
            return learn(self, batch, progress)

    monkeypatch.setattr(RainbowLearner, "learn", overflowing_once)
    flags = "--inline", "--precision=fp16", "--steps=600", "--eval-episodes=0", "--out=run"
    assert cli(*TINY, *flags)[::2] == (0, "")
    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    last = [json.loads(line, parse_constant=pytest.fail) for line in lines][-1]
    assert last["updates"] > 20 and last["loss"] > 0


def test_only_rare_overflows_are_put_up_with():
    divergence = DivergenceCheck("fp16")
    for good_updates in (GROWTH_UPDATES, GROWTH_UPDATES - 1):
        for _ in range(MAX_OVERFLOWS):
            divergence.check(math.nan, 1)
        divergence.check(1.0, good_updates)
    with pytest.raises(LearnerError, match="keeps overflowing in fp16"):
        divergence.check(math.inf, 1)
    assert divergence.usable(np.array([1, math.nan, 3, math.inf])).tolist() == [1, 2, 3, 2]
    assert divergence.usable(np.array([math.nan])).tolist() == [1]
