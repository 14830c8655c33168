"""Each algorithm's replayed updates and actions, against eager ones."""

import numpy as np
import pytest
import torch

from playfield.actors.interfaces import ActorContext, TimeStep
from playfield.learners.core import factories
from playfield.learners.core.device import LearnerContext, set_up
from playfield.learners.core.updater import Updater

from helpers import interpret_tapes

UPDATES = 60
# These bring in randomness, branches and schedules.
LIVELY = {
    "rainbow": {"noisy": True, "target_sync_updates": 7, "rate_decay_per_sync": 0.9},
    "a2c": {"minibatch_size": 20},
    "dt-rwkv": {"dropout": 0.1, "warmup_updates": 20},
    "styles": {"steps": UPDATES, "shift_pixels": 2},
    "curiosity": {"model_learning_rate": 1e-3},
}


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    interpret_tapes(monkeypatch)


def make_learner(case, capture, precision="fp32"):
    config = case.configure(capture=capture, inline=True, **LIVELY[case.algo])
    context = LearnerContext(case.spec, 0, precision=set_up("cpu", precision, 1))
    return factories.make_learner(config, context)


def test_replays_equal_eager_updates_through_schedules_syncs_and_a_resume(case, caplog):
    learners = [make_learner(case, capture) for capture in ("never", "always")]
    updaters = list(map(Updater, learners))
    rng = np.random.default_rng(0)
    replays = 0
    for update in range(UPDATES):
        if update == 20:  # each goes on from the other's checkpoint
            saved = [(each.weights(), each.state_dict()) for each in reversed(learners)]
            for learner, updater, checkpoint in zip(learners, updaters, saved, strict=True):
                learner.restore(*checkpoint)
                updater.disturb()
        if update == 40:
            for learner, updater in zip(learners, updaters, strict=True):
                learner.begin_phase("controller")
                updater.disturb()
        if update % 20 == 19:
            assert updaters[1].replays > replays, update
            replays = updaters[1].replays
        batch = case.make_batch(rng)
        eager, replayed = (each.learn(batch, update / UPDATES) for each in updaters)
        assert eager.keys() == replayed.keys()
        for name, value in eager.items():
            torch.testing.assert_close(replayed[name], value, rtol=2e-3, atol=2e-4, msg=name)
    expected, actual = (each.weights() | each.state_dict() for each in learners)
    assert expected.keys() == actual.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=2e-3, atol=2e-4, err_msg=name)
    assert not caplog.records and updaters[0].replays == 0


@pytest.mark.parametrize("case", ["rainbow"], indirect=True)
def test_replays_of_btr_draw_new_fractions_and_refine_the_spectral_norms(case, caplog):
    learners = [
        factories.make_learner(
            case.configure(preset="btr", stream_units=8, target_sync_updates=99, capture=capture),
            LearnerContext(case.spec, 0),
        )
        for capture in ("never", "always")
    ]
    updaters = list(map(Updater, learners))
    rng = np.random.default_rng(0)
    for _ in range(8):
        batch = case.make_batch(rng)
        eager, replayed = (each.learn(batch, 0)["priorities"] for each in updaters)
        torch.testing.assert_close(replayed, eager, rtol=2e-3, atol=2e-4)
    expected, actual = (each.weights() for each in learners)
    for name in (each for each in expected if each.endswith("direction")):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3)
    assert updaters[1].replays and not caplog.records


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_updates_are_captured_in_a_low_precision(case, precision, caplog):
    updater = Updater(make_learner(case, "always", precision))
    rng = np.random.default_rng(0)
    for _ in range(7):
        updater.learn(case.make_batch(rng), 0)
    assert updater.replays and not caplog.records


def test_a_replayed_policy_acts_as_the_eager_one_through_new_weights(case, caplog):
    actor = ActorContext(0, 1, range(4), 4)
    settings = {"inline": True, "precision": "fp32"} | LIVELY[case.algo]
    runners = [
        factories.make_runner(case.configure(capture=capture, **settings), case.spec, actor)
        for capture in ("never", "always")
    ]
    states = [each.initial_state(4) for each in runners]
    rng = np.random.default_rng(0)
    weights = make_learner(case, "never").weights()
    actions = set()
    for step in range(30):
        if step in (10, 20):
            for name in (name for name in weights if name.endswith("weight")):
                weights[name] = weights[name] + rng.normal(0, 0.02, weights[name].shape).astype(
                    "f4"
                )
            for runner in runners:
                runner.load(weights)
        views = {"screen": rng.integers(256, size=(8, 1296)), "variables": rng.normal(size=(8, 3))}
        obs = case.spec.obs.pack(views).reshape(4, 2, -1)
        now = TimeStep(obs, rng.random(4), rng.random(4) < 0.2, rng.integers(3, size=4))
        outputs = [
            each.act(now, state, step / 30) for each, state in zip(runners, states, strict=True)
        ]
        np.testing.assert_equal(*map(tuple, outputs))
        states = [each.state for each in outputs]
        actions.update(outputs[0].action)
    assert runners[1]._captured.replays >= 15 and len(actions) > 1 and not caplog.records
