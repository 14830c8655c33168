"""Stable-Baselines3's PPO is the oracle: both sides train the same weights on the same rollout."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core import factories
from playfield.learners.core.config.build import build_config
from playfield.learners.core.device import LearnerContext

from helpers import one_view

STEPS, ENVS, SIDE, ACTIONS = 8, 4, 44, 5
SPEC = EnvSpec(one_view((1, SIDE, SIDE), 4), ACTIONS, True, {})
RATE = 1e-4


class Spaces(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (4, SIDE, SIDE), np.uint8)
    action_space = gym.spaces.Discrete(ACTIONS)


def pairs(ours, theirs):
    """Yield each layer of ours beside theirs."""
    trunk = theirs.features_extractor
    yield from zip(ours.encoder.towers[0].convs, trunk.cnn[0:6:2], strict=True)
    yield ours.encoder.shared[0], trunk.linear[0]
    yield ours.policy, theirs.action_net
    yield ours.value, theirs.value_net


def in_our_order(tensor):
    """Their hidden layer reads the 64 x 2 x 2 features channel by channel."""
    is_hidden = tensor.shape == (512, 256)
    return tensor.view(512, 64, 4).mT.flatten(1) if is_hidden else tensor


def record_gradients(optimizer, layers, arrange=lambda tensor: tensor):
    steps = []

    def record(*_):
        grads = [arrange(each.grad).flatten() for layer in layers for each in layer.parameters()]
        steps.append(torch.cat(grads))

    optimizer.register_step_pre_hook(record)
    return steps


def fill_buffer(model, batch):
    images = batch["obs"].view(STEPS + 1, ENVS, 4, SIDE, SIDE)
    ended = (batch["discount"] == 0).numpy()
    with torch.no_grad():
        for t in range(STEPS):
            values, log_prob, _ = model.policy.evaluate_actions(images[t], batch["action"][t])
            starts = ended[t - 1] if t else np.zeros(ENVS)
            action, reward = batch["action"][t].numpy(), batch["reward"][t].numpy()
            model.rollout_buffer.add(images[t].numpy(), action, reward, starts, values, log_prob)
        last_values = model.policy.predict_values(images[-1])
    model.rollout_buffer.compute_returns_and_advantage(last_values, ended[-1])


@pytest.mark.parametrize("minibatch", [STEPS * ENVS, 8])
def test_the_loss_and_the_gradients_equal_stable_baselines(monkeypatch, minibatch):
    torch.manual_seed(0)
    settings = {"algo": "ppo", "preset": "paper", "minibatch_size": minibatch}
    config = build_config(settings | {"learning_rate": RATE, "scale_inputs": False})
    learner = factories.make_learner(config, LearnerContext(SPEC, 0))
    zoo = {"n_epochs": 4, "clip_range": 0.1, "vf_coef": 0.5, "ent_coef": 0.01}
    envs = DummyVecEnv([Spaces] * ENVS)
    model = PPO("CnnPolicy", envs, RATE, STEPS, minibatch, device="cpu", seed=0, **zoo)
    model.set_logger(Logger(None, []))
    with torch.no_grad():
        model.policy.action_net.weight.mul_(100)  # so that ratios soon leave the clip range
        for ours, theirs in pairs(learner.network, model.policy):
            ours.weight.copy_(in_our_order(theirs.weight))
            ours.bias.copy_(theirs.bias)
    batch = {
        "obs": torch.randint(256, (STEPS + 1, ENVS, 4, SIDE * SIDE), dtype=torch.uint8),
        "action": torch.randint(ACTIONS, (STEPS, ENVS)),
        "log_prob": torch.zeros(STEPS, ENVS),
        "reward": torch.randn(STEPS, ENVS),
        "discount": 0.99 * (torch.rand(STEPS, ENVS) > 0.2),
        "mask": torch.ones(STEPS, ENVS, dtype=torch.bool),
    }
    fill_buffer(model, batch)
    # Both take the same minibatches. They count the steps env by env, and we count them in time.
    order = torch.randperm(STEPS * ENVS)
    monkeypatch.setattr(torch, "randperm", lambda *_, **__: order)
    their_order = (order % ENVS * STEPS + order // ENVS).numpy()
    monkeypatch.setattr(np.random, "permutation", lambda _: their_order)
    our_layers, their_layers = zip(*pairs(learner.network, model.policy), strict=True)
    actual = record_gradients(learner.optimizer.torch_optimizer, our_layers)
    expected = record_gradients(model.policy.optimizer, their_layers, in_our_order)

    metrics = learner.learn(batch, progress=0)
    model.train()

    logged = {name[6:]: value for name, value in model.logger.name_to_value.items()}
    assert logged["clip_fraction"] > 0.1
    policy, value, entropy = (
        logged[f"{name}_loss"] for name in ("policy_gradient", "value", "entropy")
    )
    ours = [float(metrics[name]) for name in ("policy_loss", "value_loss", "entropy", "loss")]
    theirs = [policy, value, -entropy, policy + 0.5 * value + 0.01 * entropy]
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert len(actual) == len(expected) == 4 * STEPS * ENVS // minibatch
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).norm() < 1e-3 * b.norm()


def test_the_papers_rate_falls_from_the_start_to_zero():
    config = build_config({"algo": "ppo", "preset": "paper"})
    assert [config.lr_at(p) for p in (0, 0.2, 1)] == pytest.approx([2.5e-4, 2e-4, 0])


def test_every_preset_takes_several_passes():
    for preset in ("quick", "cluster", "paper"):
        assert build_config({"algo": "ppo", "preset": preset}).passes > 1
