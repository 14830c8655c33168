import numpy as np
import pytest
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext
from playfield.cluster.backends.inline import InlineHandle
from playfield.learners.core import factories
from playfield.learners.core.config.build import build_config
from playfield.learners.core.device import LearnerContext, set_up
from playfield.replay.queue import QueueShard, QueueTable
from playfield.replay.table import ReaderContext

from helpers import act, make_queue_actor, one_view

SPEC = EnvSpec(one_view((1, 44, 44), 2), 4, True, {})


def configure(**settings):
    return build_config({"algo": "a2c", "preset": "plain"} | settings)


def make_learner(device="cpu", precision="fp32", seed=0, **settings):
    context = LearnerContext(SPEC, seed, torch.device(device), set_up(device, precision, 1))
    return factories.make_learner(configure(**settings), context)


def make_batch(seed=0, device="cpu", steps=4, envs=3, reward=1, gamma=0.99):
    torch.manual_seed(seed)
    batch = {
        "obs": torch.randint(256, (steps + 1, envs, 2, 44 * 44), dtype=torch.uint8),
        "action": torch.randint(4, (steps, envs)),
        "log_prob": torch.full((steps, envs), 0.25).log(),
        "reward": reward * torch.randn(steps, envs),
        "discount": gamma * (torch.rand(steps, envs) >= 0.2),
        "mask": torch.rand(steps, envs) < 0.8,
    }
    return {name: tensor.to(device) for name, tensor in batch.items()}


@torch.no_grad()
def outputs(learner, batch):
    return learner.network.heads(batch["obs"][0])


@pytest.mark.parametrize(
    ("env", "target"), [("Truncates-v0", 6), ("Terminates-v0", 1), ("EndsBothWays-v0", 1)]
)
def test_a_time_limit_bootstraps_from_the_true_last_frame(env, target):
    """Gamma is 0.5, the last reward 1, and only the last frame, number 4, is worth 10."""
    table, shard, obs = QueueTable(7, 0.5), InlineHandle(QueueShard()), one_view((1,), 1)
    make_queue_actor(env, table, shard, reward_scale=1 / 8).collect(7, 0, None)
    arrays = table.reader(ReaderContext(obs, 0, [shard])).take(1)[0].decode(obs)
    values = torch.tensor(10.0 * (obs.unpack(arrays["obs"])["obs"].ravel() == 4)).float()
    batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    learner = make_learner(gamma=0.5, gae_lambda=1, max_lag_updates=0)
    targets, _ = learner.targets(batch | {"log_prob": 0}, torch.zeros(7, 2), *values.split([7, 1]))
    assert targets.mask.tolist() == [True] * 4 + [False] + [True] * 2
    assert targets.value[2:4].tolist() == [4 / 8 + target / 2, target]


@pytest.mark.parametrize(("lag", "weights"), [(0, [1, 1]), (3, [0.5, 1])])
def test_stale_actions_are_weighed_down_and_never_up(lag, weights):
    batch = make_batch(steps=1, envs=2) | {"mask": torch.ones(1, 2, dtype=torch.bool)}
    batch["log_prob"] = torch.tensor([[0.5, 0.1]]).log()
    log_probs, zeros = torch.full((2, 4), 0.25).log(), torch.zeros(2)
    targets, _ = make_learner(max_lag_updates=lag).targets(batch, log_probs, zeros, zeros)
    assert (targets.advantage / batch["reward"][0]).tolist() == pytest.approx(weights)


def test_the_gradient_is_that_of_the_plain_loss_with_its_norm_clipped():
    settings = {"max_lag_updates": 0, "gamma": 0.5, "normalize_returns": False}
    learner, plain = make_learner(**settings), make_learner(**settings).network
    for step in range(3):
        learner.learn(make_batch(step), 0)
    plain.load_state_dict(learner.network.state_dict())
    batch = make_batch(9, steps=1, envs=16, reward=10, gamma=0.5)
    learner.learn(batch, 0)

    (log_probs, values), (_, after) = (plain.heads(obs) for obs in batch["obs"])
    error = batch["reward"][0] + batch["discount"][0] * after.detach() - values
    policy = torch.distributions.Categorical(logits=log_probs)
    losses = -error.detach() * policy.log_prob(batch["action"][0])
    losses += 0.5 * error**2 - 0.01 * policy.entropy()
    expected = torch.autograd.grad(losses[batch["mask"][0]].mean(), plain.parameters())
    norm = torch.cat([each.flatten() for each in expected]).norm()
    assert norm > 0.5
    actual = [parameter.grad for parameter in learner.network.parameters()]
    torch.testing.assert_close(actual, [each * 0.5 / norm for each in expected])
    assert all(each.abs().sum() > 0 for each in actual)


@pytest.mark.parametrize(("preset", "passes", "size"), [("reference", 1, 64), ("ppo", 4, 256)])
def test_minibatches_use_every_step_once_in_each_pass(monkeypatch, preset, passes, size):
    learner, seen = make_learner(preset=preset), []
    step = learner._step
    monkeypatch.setattr(learner, "_step", lambda *args: seen.append(args[2]) or step(*args))
    batch = make_batch(steps=64, envs=8)
    batch |= {"discount": torch.zeros(64, 8), "mask": torch.ones(64, 8).bool()}
    learner.learn(batch | {"reward": torch.arange(512.0).view(64, 8)}, 0)
    assert {len(part.value) for part in seen} == {size}
    for trained in torch.cat([part.value for part in seen]).view(passes, 512):
        assert trained.tolist() != sorted(trained.tolist()) == list(range(512))


def test_large_returns_are_scaled_down_and_predictions_keep_their_meaning():
    learner, batch = make_learner(), make_batch()
    assert learner.learn(make_batch(reward=0.01), 0)["return_scale"] == 1
    scale = learner.learn(make_batch(reward=1000), 0)["return_scale"]
    assert 300 < scale < 3000

    frozen = make_learner(learning_rate=1e-30)
    frozen.restore(learner.weights(), learner.state_dict())
    before = outputs(frozen, batch)[1] * scale + frozen.mean
    after = frozen.learn(make_batch(reward=9000), 0)["return_scale"]
    assert after > 2 * scale and before.abs().min() > 0
    torch.testing.assert_close(
        outputs(frozen, batch)[1] * after + frozen.mean, before, rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_restored_learner_takes_the_very_same_steps(precision):
    learner, restored = (make_learner(precision=precision, seed=seed) for seed in (0, 1))
    for step in range(3):
        learner.learn(make_batch(step, reward=50), 0)
    restored.restore(learner.weights(), learner.state_dict())
    for step in range(3, 6):
        for each in (learner, restored):
            each.learn(make_batch(step, reward=50), 0.7)
    np.testing.assert_equal(restored.weights(), learner.weights())
    np.testing.assert_equal(restored.state_dict(), learner.state_dict())


@pytest.mark.parametrize("preset", ["quick", "plain", "cluster", "reference", "ppo"])
def test_an_update_reads_no_value_back(no_read_back, preset):
    learner, batch = make_learner(preset=preset), make_batch(steps=30)
    with no_read_back:
        metrics = learner.learn(batch, 0)
    assert metrics["entropy"] == pytest.approx(np.log(4), abs=0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("preset", ["quick", "plain", "ppo"])
def test_a_gpu_agrees_with_the_cpu_and_never_syncs(preset):
    cpu, gpu = make_learner(preset=preset), make_learner("cuda", "auto", preset=preset)
    expected, actual = cpu.learn(make_batch(), 0), gpu.learn(make_batch(0, "cuda"), 0)
    assert actual["value_loss"].item() == pytest.approx(expected["value_loss"].item(), rel=0.05)
    batch = make_batch(1, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        gpu.learn(batch, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_actions_are_drawn_with_the_probabilities_that_are_stored():
    config, obs = configure(precision="fp32", eval_greedy=True), np.zeros((4000, 2, 44 * 44), "u1")
    actor, evaluator = (
        factories.make_runner(config, SPEC, ActorContext(0, 1, range(1), 1)),
        factories.make_runner(config, SPEC, ActorContext(0, 1)),
    )
    weights, skewed = make_learner().weights(), np.array([0.1, 0.2, 0.6, 0.1], np.float32)
    for expected in (np.full(4, 0.25), skewed):  # before any weights, then with these
        actions, extras = act(actor, obs)
        assert np.bincount(actions) / 4000 == pytest.approx(expected, abs=0.025)
        np.testing.assert_allclose(np.exp(extras["log_prob"]), expected[actions], rtol=1e-5)
        for policy in (actor, evaluator):
            policy.load(weights | {"policy.bias": np.log(skewed)})
    assert set(act(evaluator, obs[:50])[0]) == {2}
