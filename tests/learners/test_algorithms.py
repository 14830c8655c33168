"""What every built-in algorithm promises to the runtime, and to a user who subclasses it."""

import numpy as np
import pytest
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext, PolicyOutput, TimeStep
from playfield.actors.policy import Exploration, Policy, PolicyContext
from playfield.actors.runner import PolicyRunner
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.factories import make_network, make_policy
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.common.errors import PlayfieldError

from helpers import act, one_view


def without_the_first_action(losses, action):
    return losses * (action != 0)


def subclass(algo):
    """Its loss leaves out the steps that took action 0, or for Styles doubles the first group's."""

    class Changed(type(ALGORITHMS[algo])):
        def loss(self, config, *inputs):
            result = super().loss(config, *inputs)
            if algo == "rainbow":
                return without_the_first_action(result[0], inputs[0].action), result[1]
            if algo == "dt-rwkv":
                return without_the_first_action(result, inputs[1]["action"])
            if algo == "styles":
                return torch.cat([2 * result[:1], result[1:]])
            return result | {"loss": without_the_first_action(result["loss"], inputs[2].action)}

    return Changed()


def weights_after_training(algorithm, case):
    config, rng = case.configure(), np.random.default_rng(0)
    network = make_network(config, case.spec, 0)
    learner = algorithm.learner(config, network, LearnerContext(case.spec, 0))
    learner.begin_phase("controller")
    for _ in range(3):
        learner.learn(case.make_batch(rng), 0)
    return np.concatenate([array.ravel() for array in learner.weights().values()])


def test_overriding_the_loss_changes_the_update(case):
    plain, again = (weights_after_training(ALGORITHMS[case.algo], case) for _ in range(2))
    np.testing.assert_equal(again, plain)
    assert np.abs(weights_after_training(subclass(case.algo), case) - plain).max() > 1e-4


@pytest.mark.parametrize("training", [False, True])
def test_a_policy_keeps_all_of_its_tensors_on_its_device(monkeypatch, case, training):
    """Torch refuses to mix the meta device with the CPU, or to read a value from it."""
    device, count = torch.device("meta"), 3
    # That device has neither generators nor autocast of its own.
    generator, autocast = torch.Generator, torch.autocast
    monkeypatch.setattr(torch, "Generator", lambda _: generator())
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **kw: autocast("cpu", *args, **kw))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    apex = {"preset": "apex"} if case.algo == "rainbow" else {}  # which stores extras
    policy = make_policy(case.configure(**apex), PolicyContext(case.spec, 0, device))
    obs = case.spec.obs
    timestep = TimeStep(
        torch.zeros(count, obs.stack, obs.frame_bytes, dtype=torch.uint8, device=device),
        torch.zeros(count, device=device),
        torch.ones(count, dtype=torch.bool, device=device),
        torch.zeros(count, dtype=torch.int64, device=device),
    )
    position = torch.linspace(0, 1, count, device=device) if training else None
    state = policy.initial_state(count)
    for has_weights in (False, True):
        with torch.inference_mode():
            outputs = policy.outputs(timestep, state)
            exploration = Exploration(training, 0, has_weights, position)
            action, extras, state = policy.act(timestep, state, exploration)
        assert (action.shape, action.dtype) == ((count,), torch.int64)
        for tensor in (action, *extras.values(), *state.values(), *outputs.values()):
            assert (tensor.device, len(tensor)) == (device, count)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (torch.tensor([0, 1]), "a PolicyOutput, and not a Tensor"),
        (PolicyOutput(torch.tensor([0.0, 1.0])), "2 integers, and not float32"),
        (PolicyOutput(torch.tensor([True, False])), "2 integers, and not bool"),
        (PolicyOutput(torch.tensor([[0], [1]])), r"2 integers, and not int64 of shape \(2, 1\)"),
        (PolicyOutput(torch.tensor([0])), r"2 integers, and not int64 of shape \(1,\)"),
        (PolicyOutput(torch.tensor([0, 3])), r"actions from 0 to 2, and not \[0, 3\]"),
        (PolicyOutput(torch.tensor([-1, 2])), r"actions from 0 to 2, and not \[-1, 2\]"),
    ],
)
def test_a_bad_action_never_reaches_the_env(output, message):
    class Fixed(Policy):
        def act(self, timestep, state, exploration):
            return output

    spec = EnvSpec(one_view((1,), 1), 3, False, {})
    runner = PolicyRunner(Fixed(None, None, PolicyContext(spec, 0)), ActorContext(0, 1))
    with pytest.raises(PlayfieldError, match=f"Fixed.act should return {message}"):
        act(runner, np.zeros((2, 1, 4), np.uint8))
