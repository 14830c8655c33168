import copy

import numpy as np
import pytest
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext
from playfield.actors.policy import Exploration
from playfield.learners.core import factories
from playfield.learners.core.config.build import build_config
from playfield.learners.core.device import LearnerContext, set_up
from playfield.learners.rainbow import loss
from playfield.learners.rainbow.network import make_support
from playfield.learners.rainbow.policy import epsilons

from helpers import act, one_view

SPEC = EnvSpec(one_view((1, 44, 44), 2), 4, True, {})
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def configure(**settings):
    return build_config({"algo": "rainbow"} | settings)


def make_learner(device="cpu", precision="fp32", seed=0, **settings):
    context = LearnerContext(SPEC, seed, torch.device(device), set_up(device, precision, 1))
    return factories.make_learner(configure(**settings), context)


def make_batch(seed=0, device="cpu", size=8):
    torch.manual_seed(seed)
    obs, next_obs = torch.randint(256, (2, size, 2, 44 * 44), dtype=torch.uint8)
    reward, discount, probability = torch.rand(3, size)
    batch = {"obs": obs, "next_obs": next_obs, "action": torch.randint(4, (size,))}
    batch |= {"reward": reward, "discount": discount, "probability": probability}
    return {name: tensor.to(device) for name, tensor in batch.items()}


@pytest.mark.parametrize(
    ("double", "cheap", "picker"), [(0, 0, 0), (0, 1, 0), (1, 0, 1), (1, 1, 2)]
)
def test_who_picks_the_next_action_and_who_values_it(double, cheap, picker):
    learner = make_learner(
        double=double, pick_from_target_features=cheap, noisy=False, munchausen=0
    )
    batch = make_batch(size=32)
    learner.target = make_learner(seed=1, noisy=False).target
    support, rows = make_support(configure(), SPEC), torch.arange(32)

    def outputs(net, obs):
        return net.logits(batch[obs])

    online, target = (outputs(net, "next_obs") for net in (learner.network, learner.target))
    hybrid = copy.deepcopy(learner.network)
    hybrid.encoder = learner.target.encoder
    picks = [
        loss.expected_values(o, support).argmax(1)
        for o in (target, online, outputs(hybrid, "next_obs"))
    ]
    assert len({tuple(each.tolist()) for each in picks}) == 3
    expected = loss.categorical_loss(
        outputs(learner.network, "obs")[rows, batch["action"]],
        target[rows, picks[picker]],
        batch["reward"],
        batch["discount"],
        support,
    )
    torch.testing.assert_close(learner.losses(batch)[:2], expected)


def test_the_loss_is_weighted_and_the_priority_is_not():
    batch = make_batch()
    learner = make_learner(noisy=False, center_inputs=False, priority_beta=0.5)
    losses, kl, _ = learner.losses(batch)
    metrics = learner.learn(batch, progress=0.5)
    weights = loss.importance_weights(batch["probability"], batch["probability"].min(), 0.75)
    torch.testing.assert_close(metrics["loss"], (weights * losses).mean())
    torch.testing.assert_close(metrics["priorities"], kl)


def test_weight_decay_shrinks_the_weights_beside_the_gradient():
    plain, decayed = (make_learner(learning_rate=0.01, weight_decay=each) for each in (0, 2))
    before = plain.network.advantage.out.weight.clone()
    for each in (plain, decayed):
        each.learn(make_batch(), 0)
    difference = plain.network.advantage.out.weight - decayed.network.advantage.out.weight
    torch.testing.assert_close(difference, 0.02 * before)


def test_the_rate_falls_over_the_second_half():
    learner = make_learner(learning_rate=0.01, rate_decay_start=0.5, final_rate_fraction=0.2)
    rates = [learner.learn(make_batch(), p)["learning_rate"] for p in (0, 0.5, 0.75, 1)]
    assert rates == pytest.approx([0.01, 0.01, 0.006, 0.002])


def test_the_reference_schedules_follow_syncs_and_steps_and_not_the_budget():
    learner, batch = make_learner(preset="reference"), make_batch()
    seen = []
    for steps in (50_000, 50_000 + 2 * 16_000, 2_000_000, 4_000_000, 5_000_000):
        updates = (steps - 50_000) // 4
        learner.restore(learner.weights(), learner.state_dict() | {"updates": np.array(updates)})
        metrics = learner.learn(batch, progress=0.99)
        seen.append([metrics["learning_rate"] / 1.25e-4, metrics["beta"]])
    expected = [[1, 0.4075], [0.985**2, 0.4123], [0.985**121, 0.7], [0.1, 1], [0.1, 1]]
    np.testing.assert_allclose(seen, expected, rtol=1e-4)


def test_the_mean_over_actions_is_the_value_stream():
    net = make_learner().network
    inputs = net.encoder.prepare(make_batch()["obs"])
    torch.testing.assert_close(net.logits(inputs).mean(1), net.value(net.encoder(inputs), None))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_online_weight_learns_and_the_target_does_not(precision):
    learner = make_learner(precision=precision, stream_units=16)
    learner.learn(make_batch(), 0)
    assert all(
        p.grad.abs().sum() > 0 and p.dtype == torch.float32 for p in learner.network.parameters()
    )
    assert all(p.grad is None for p in learner.target.parameters())


def test_a_sync_period_of_7_fires_10_times_in_70():
    learner, batch, targets = make_learner(target_sync_updates=7), make_batch(size=2), []
    for _ in range(70):
        learner.learn(batch, 0)
        targets.append(learner.target.advantage.out.bias.sum().item())
    assert np.unique(targets, return_counts=True)[1].tolist() == [7] * 10


@pytest.mark.parametrize("preset", ["quick", "apex"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_restored_learner_takes_the_very_same_steps(precision, preset):
    settings = {"precision": precision, "preset": preset, "noisy": False, "target_sync_updates": 5}
    learner, restored = make_learner(**settings), make_learner(seed=1, **settings)
    for step in range(3):
        learner.learn(make_batch(step), 0)
    restored.restore(learner.weights(), learner.state_dict())
    for step in range(3, 8):
        for each in (learner, restored):
            each.learn(make_batch(step), 0.7)
    np.testing.assert_equal(restored.weights(), learner.weights())
    np.testing.assert_equal(restored.state_dict(), learner.state_dict())


def test_a_state_saved_before_any_update_restores():
    learner, restored = make_learner(noisy=False), make_learner(noisy=False, seed=1)
    restored.restore(learner.weights(), learner.state_dict())
    for each in (learner, restored):
        each.learn(make_batch(), 0)
    np.testing.assert_equal(restored.weights(), learner.weights())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_stays_near_fp32(precision):
    exact, low = (make_learner(precision=each, noisy=False) for each in ("fp32", precision))
    expected, first = (each.learn(make_batch(), 0)["priorities"] for each in (exact, low))
    torch.testing.assert_close(first, expected, rtol=0.05, atol=0.02)
    for _ in range(12):  # fp16 skips its first steps, while the loss scale settles
        last = low.learn(make_batch(), 0)["priorities"]
    assert last.mean() < first.mean() / 2


@pytest.mark.parametrize("preset", ["cluster", "paper", "apex", "btr", "reference"])
def test_an_update_reads_no_value_back(no_read_back, preset):
    learner, batch = make_learner(preset=preset), make_batch()
    with no_read_back:
        metrics = learner.learn(batch, 0)
    assert metrics["loss"] > 0


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_agrees_with_the_cpu_never_syncs_and_its_state_opens_on_a_cpu(precision):
    cpu, gpu = make_learner(noisy=False), make_learner("cuda", precision, noisy=False)
    expected, actual = (
        cpu.learn(make_batch(), 0)["priorities"],
        gpu.learn(make_batch(0, "cuda"), 0)["priorities"],
    )
    torch.testing.assert_close(actual.cpu(), expected, rtol=0.05, atol=0.02)
    batch = make_batch(1, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        gpu.learn(batch, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    cpu.restore(gpu.weights(), gpu.state_dict())
    np.testing.assert_equal(cpu.weights(), gpu.weights())
    assert cpu.learn(make_batch(), 0)["loss"].isfinite()


def test_apex_epsilons_count_envs():
    config = configure(preset="apex")

    def epsilons_of(streams, num_streams):
        runner = factories.make_runner(config, SPEC, ActorContext(0, 1, streams, num_streams))
        return epsilons(config, Exploration(training=True, position=runner._position)).numpy()

    ladder = np.concatenate([epsilons_of(range(i, i + 4), 8) for i in (0, 4)])
    np.testing.assert_allclose(ladder, 0.4 ** np.arange(1, 9))
    assert epsilons_of(range(1), 1) == [0.4]


@pytest.mark.parametrize("epsilon", [0.1, None])
def test_epsilon_falls_linearly_from_one_and_then_stays(epsilon):
    config = configure(algo="dqn", epsilon=epsilon, epsilon_decay_fraction=0.2)
    position = torch.zeros(1)
    seen = [float(epsilons(config, Exploration(True, p, True, position))) for p in (0, 0.1, 0.2, 1)]
    final = epsilon or 0.4
    assert seen == pytest.approx([1, (1 + final) / 2, final, final])


@pytest.mark.parametrize("preset", ["quick", "cluster", "paper"])
def test_dqn_takes_the_plain_one_step_target(preset):
    learner, batch = make_learner(algo="dqn", preset=preset), make_batch()
    learner.target = make_learner(algo="dqn", preset=preset, seed=1).target
    assert (learner.config.n_step, learner.config.prioritized) == (1, False)
    q_taken = learner.network(batch["obs"])[torch.arange(8), batch["action"]]
    target = batch["reward"] + batch["discount"] * learner.target(batch["next_obs"]).amax(1)
    expected = torch.nn.functional.huber_loss(q_taken, target, reduction="none")
    torch.testing.assert_close(learner.losses(batch)[0], expected)


def test_the_quantile_network_follows_the_formula():
    net, obs = make_learner(preset="btr").network.eval(), make_batch(size=2)["obs"]
    fractions = torch.rand(2, 3)
    actual, features = net.logits(obs, None, fractions), net.encoder(obs)
    for row, column in np.ndindex(2, 3):
        cosines = torch.cos(torch.pi * torch.arange(64) * fractions[row, column])
        x = features[row] * (net.embedding.weight @ cosines + net.embedding.bias).relu()
        advantages = net.advantage(x, None)
        expected = net.value(x, None) + advantages - advantages.mean()
        torch.testing.assert_close(actual[row, :, column], expected)
    midpoints = (torch.arange(8) + 0.5).expand(2, 8) / 8
    torch.testing.assert_close(net(obs), net.logits(obs, None, midpoints).mean(2))


def test_quantiles_learn_the_spread_of_a_reward():
    """Rewards are even on [-8, 8], where Huber's loss is least at 7.5 (2 fraction - 1)."""
    settings = {"quantiles": 8, "noisy": False, "prioritized": False, "munchausen": 0}
    learner = make_learner(hidden_units=64, learning_rate=0.01, **settings)
    batch = make_batch(size=32)
    batch |= {"obs": 0 * batch["obs"], "action": 0 * batch["action"], "discount": torch.zeros(32)}
    for update in range(200):
        learner.learn(batch | {"reward": 16 * torch.rand(32) - 8}, update / 200)
    learned = learner.network.logits(batch["obs"][:1], None, torch.tensor([[0.15, 0.5, 0.85]]))
    assert learned[0, 0].tolist() == pytest.approx([-5.25, 0, 5.25], abs=1)


def test_warm_up_is_random_actors_noise_differs_and_evaluation_has_none():
    config, weights = (
        configure(noise_sigma=2, eval_epsilon=0),
        make_learner(noise_sigma=2).weights(),
    )
    obs = make_batch()["obs"][:1].numpy().repeat(400, 0)
    contexts = [
        ActorContext(0, 1, range(400), 800),
        ActorContext(1, 1, range(400, 800), 800),
        ActorContext(2, 1),
    ]
    policies = [factories.make_runner(config, SPEC, context) for context in contexts]
    assert np.bincount(act(policies[0], obs)[0]).min() > 70
    for policy in policies:
        policy.load(weights)
    first, second, greedy = (act(policy, obs)[0] for policy in policies)
    assert len(set(first)) > 1 and (first != second).mean() > 0.3
    assert len(set(greedy)) == 1
