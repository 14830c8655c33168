"""A learner's attributes go into its checkpoint with no code of its own."""

import copy
import threading
from collections import defaultdict, deque

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core.config.sections import OptimizerConfig
from playfield.learners.core.device import LearnerContext, seeded
from playfield.learners.core.learner import Learner
from playfield.learners.core.optimizer import Optimizer

from helpers import one_view

SPEC = EnvSpec(one_view((3,), 1), 2, False, {})
OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, centered=True),
    "NAdam": torch.optim.NAdam,
}


class Hoarder(Learner):
    """Each of its attributes changes in every update, and changes the next."""

    def __init__(self, seed, make_optimizer=torch.optim.Adam):
        with seeded(seed):
            super().__init__(OptimizerConfig(), nn.Linear(3, 1), LearnerContext(SPEC, seed))
            self.critic = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
            self.log_alpha = torch.randn((), requires_grad=True)
        self.optimizer = Optimizer(self.network, self.config, self.context, kind=torch.optim.RAdam)
        self.critic_optimizer = make_optimizer([*self.critic.parameters(), self.log_alpha])
        self.targets = [copy.deepcopy(self.network)]
        self.moments = {"mean": torch.zeros(3), "nested": {"count": 0}}
        self.history = torch.zeros(0)
        self.first_obs = None
        self.visits = np.zeros(2)
        self.best = 0
        self.is_odd = False
        self.name = "never changed"
        self.pair = (nn.Linear(3, 1), nn.Linear(3, 1))
        self.schedule = torch.optim.lr_scheduler.StepLR(self.critic_optimizer, 3, 0.5)
        self.losses = deque(maxlen=4)
        self.seen = defaultdict(list)
        self._cache = torch.zeros(1)

    def update(self, batch, progress):
        x = batch["x"]
        if self.first_obs is None:
            self.first_obs = x[0].clone()
        x = x - self.moments["mean"] + self.first_obs
        shift = self.best + self.visits.sum() + self.moments["nested"]["count"] + self.is_odd
        shift += sum(self.losses) + len(self.seen[True]) + getattr(self, "late", 0)
        shift += sum(each(x).sum().item() for each in self.pair)
        target = self.targets[0](x).detach() + self.history.sum() + shift + self.updates
        loss = (self.network(x) - target - self.critic(x).detach()).square().mean()
        self.optimizer.step(loss, 0.01)
        self.critic_optimizer.zero_grad()
        ((self.critic(x) - target).square().mean() * self.log_alpha.exp()).backward()
        self.critic_optimizer.step()

        self.targets[0].weight.data.lerp_(self.network.weight.data, 0.5)
        self.moments["mean"] = self.moments["mean"].lerp(x.mean(0), 0.1)
        self.moments["nested"]["count"] += 1
        self.history = torch.cat([self.history, x[0, :1]])
        self.visits[self.updates % 2] += 1
        self.best = max(self.best, x.max().item())
        self.is_odd = not self.is_odd
        self.schedule.step()
        self.losses.append(x.mean().item())
        self.seen[self.is_odd].append(x[0])
        self.late = self.updates / 2
        return {"loss": loss}


def train(learner, steps):
    for step in steps:
        learner.learn({"x": torch.randn(5, 3, generator=torch.Generator().manual_seed(step))}, 0)


def through_a_file(arrays):
    return safetensors.numpy.load(safetensors.numpy.save(arrays))


@pytest.mark.parametrize("before", [0, 7])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_restored_learner_goes_on_exactly_as_the_original_does(optimizer, before):
    original, restored = (Hoarder(seed, OPTIMIZERS[optimizer]) for seed in (0, 1))
    train(original, range(before))
    restored.restore(through_a_file(original.weights()), through_a_file(original.state_dict()))
    for learner in (original, restored):
        train(learner, range(before, 12))
    np.testing.assert_equal(restored.weights(), original.weights())
    np.testing.assert_equal(restored.state_dict(), original.state_dict())
    assert [type(each) for each in (restored.updates, restored.best)] == [int, float]


def test_the_state_holds_the_public_attributes_and_is_a_copy():
    learner = Hoarder(0)
    train(learner, range(3))
    state = learner.state_dict()
    assert {name.split("/")[0].removesuffix(".json") for name in state} == {
        *("updates", "critic", "log_alpha", "adam", "critic_optimizer", "targets", "moments"),
        *("history", "first_obs", "visits", "best", "is_odd", "pair", "schedule", "losses"),
        *("seen", "late"),
    }
    before = copy.deepcopy(state)
    train(learner, range(2))
    np.testing.assert_equal(state, before)


def test_a_value_that_learning_left_alone_follows_the_new_learner():
    original, restored = Hoarder(0), Hoarder(0)
    train(original, range(2))
    restored.name = "from a changed config"
    restored.restore(original.weights(), original.state_dict())
    assert restored.name == "from a changed config"


def test_an_attribute_that_cannot_be_saved_is_refused_when_the_learner_is_built():
    class Locked(Hoarder):
        def __init__(self, name):
            super().__init__(0)
            setattr(self, name, threading.Lock())

    with pytest.raises(TypeError, match=r"`lock`.*underscore"):
        Locked("lock")
    assert not [name for name in Locked("_lock").state_dict() if "lock" in name]


def test_validation_changes_no_statistics_and_restores_each_modules_mode():
    learner = Hoarder(0)
    learner.targets[0].eval()
    learner.critic[0].eval()
    before = learner.state_dict()
    with learner.evaluating():
        assert not learner.critic(torch.randn(5, 3)).requires_grad
    np.testing.assert_equal(learner.state_dict(), before)
    assert [each.training for each in learner.critic] == [False, True, True]
