import os
from dataclasses import replace
from itertools import chain, product
from types import SimpleNamespace

import numpy as np
import pytest

from playfield.actors import actor as rollout
from playfield.actors import seeds
from playfield.actors.config import EnvConfig
from playfield.actors.envs.gym_envs import GymEnvs
from playfield.actors.envs.interfaces import EnvSpec, Step
from playfield.actors.interfaces import ActorContext, PolicyOutput
from playfield.actors.shared_gpu import GpuAddress, SharedGpu
from playfield.replay.common.errors import PlayfieldError, WorkerLostError
from playfield.replay.prioritized.shard import PrioritizedShard, ReplaySettings

from helpers import Watcher, all_items, make_actor, one_view


class ThreeLives:
    """Each step loses a life, and pays 10, 50 and 200."""

    spec = EnvSpec(one_view((1,), 2), 2, clip_rewards=True, protocol={})
    t, last_fault = -1, ""

    def step(self, actions):
        t = self.t = (self.t + 1) % 4
        frame = np.array([t], np.float32).view(np.uint8)
        values = (frame, [0, 10, 50, 200][t], [0, 10, 60, 260][t], t == 0, t == 3, False, t > 0)
        return Step(*(np.array([value]) for value in (*values, None)))


@pytest.mark.parametrize(
    ("lives_matter", "returns"), [(True, [1, 1, 1]), (False, [1 + 1 / 2 + 1 / 4, 1 + 1 / 2, 1])]
)
def test_three_lives_are_one_raw_score_while_the_learner_sees_ones(
    monkeypatch, lives_matter, returns
):
    monkeypatch.setattr(rollout, "make_envs", lambda *_: ThreeLives())
    shard = PrioritizedShard(ReplaySettings(16, 2, 3, 0.5, 1), 0)
    actor = make_actor("", [shard], life_loss_ends_return=lives_matter)
    results = [actor.collect(2, 0, None) for _ in range(2)]
    assert [(result.steps, result.scores) for result in results] == [(1, []), (2, [260])]
    items = all_items(shard, ThreeLives.spec.obs)
    assert items["reward"].tolist() == returns
    assert items["discount"].tolist() == [0, 0, 0]
    assert items["obs"][..., 0].tolist() == [[0, 0], [0, 1], [1, 2]]  # stacks span lives


def test_rewards_are_scaled_and_then_clipped_while_the_score_stays_raw():
    shard = PrioritizedShard(ReplaySettings(16, 1, 1, 0.5, 1), 0)
    actor = make_actor("Terminates-v0", [shard], reward_scale=0.25, clip_rewards=True)
    assert actor.collect(5, 0, None).scores == [15]
    assert all_items(shard, one_view((1,), 1))["reward"].tolist() == [0.25, 0.5, 1, 1]


@pytest.mark.parametrize("length", [1, 2, 13])
def test_a_lost_episode_is_not_scored_and_its_real_steps_bootstrap(length):
    shard = PrioritizedShard(ReplaySettings(32, 1, 3, 0.5, 1), 0)
    actor = make_actor("Flaky-v0", [shard])
    results = [actor.collect(length, 0, None) for _ in range(-(-13 // length))]
    assert [score for result in results for score in result.scores] == [15, 15]
    assert sum(result.lost_episodes for result in results) == 1
    items = all_items(shard, one_view((1,), 1))
    assert items["reward"].tolist() == [3, 6, 8, 8, 2, 2, 3, 6, 8, 8]
    assert items["discount"][4:6].tolist() == [1 / 4, 1 / 2]
    assert items["next_obs"][4:6].ravel().tolist() == [2, 2]


def test_an_env_that_loses_every_episode_ends_the_run():
    actor = make_actor("Hopeless-v0", [PrioritizedShard(ReplaySettings(32, 1, 3, 0.5, 1), 0)])
    with pytest.raises(PlayfieldError, match=r"the simulator crashed \(10 episodes in a row\)"):
        actor.collect(64, 0, None)


def test_each_version_is_loaded_once_and_stamped_on_the_data():
    class Table(list):
        add = list.append

    table = Table()
    actor = make_actor("Terminates-v0", [table])
    for version, weights in ((0, None), (1, "a"), (1, "a"), (3, "b")):
        assert actor.collect(2, version, weights).weights_version == version
    assert actor._players[0].policy.loaded == ["a", "b"]
    assert [segment.weights_version for segment in table] == [0, 1, 1, 3]


def test_seeds_differ_over_runs_actors_restarts_envs_and_evaluation():
    drawn = []
    for run in range(4):
        for actor, incarnation, env in product(range(4), range(3), range(16)):
            drawn.append(seeds.derive(seeds.derive(run, "actor", actor, incarnation), "env", env))
        for base, game in product((run, seeds.derive(run, "evaluation")), range(30)):
            drawn.append(seeds.derive(base, "evaluation game", game))
    assert len(set(drawn)) == len(drawn)
    assert min(drawn) >= 0 and max(drawn) < 2**31


def test_a_request_of_several_segments_stores_what_single_ones_do():
    shards = [PrioritizedShard(ReplaySettings(999, 1, 2, 0.5, 1), 0) for _ in range(2)]
    apart, joined = (make_actor("Terminates-v0", [shard], range(2)) for shard in shards)
    results = [apart.collect(4, 0, None) for _ in range(3)]
    result = joined.collect(12, 0, None, segments=3)
    assert (result.steps, result.scores) == (sum(each.steps for each in results), [15] * 4)
    np.testing.assert_equal(*(all_items(shard, one_view((1,), 1)) for shard in shards))


class Follower(Watcher):
    """Its actions follow from what each env shows, whichever batch that env is in."""

    def act(self, timestep, state, progress=1):
        seen = timestep.obs.sum((1, 2), np.int64) + timestep.last_action
        return PolicyOutput((seen + 1) % self.num_actions, {"seen": seen}, state)


def rollouts_of(env, make_policy=Follower, **context):
    sent = []
    table = SimpleNamespace(add=sent.append, shards=[])
    config = EnvConfig(env=env, max_episode_steps=11)
    actor = rollout.Actor(config, make_policy, table, ActorContext(0, 1, range(4), 4, **context), 0)
    results = [actor.collect(8, 0, None, 10 * n, sequence_step=2) for n in range(3)]
    actor.close()
    return sent, results


@pytest.mark.parametrize("env", ["PongNoFrameskip-v4", "CartPole-v1"])
def test_halves_in_turn_play_what_one_batch_does_and_a_wide_actor_splits_it(monkeypatch, env):
    monkeypatch.setattr(seeds, "derive", lambda seed, purpose, stream=0: stream)
    whole, plain = rollouts_of(env)
    parts, wide = rollouts_of(env, takes_turns=True, width=2, emulator_threads=2)
    assert [(each.steps, each.scores) for each in wide] == [(r.steps, r.scores) for r in plain]
    assert [part.sequence for part in parts] == [0, 2, 10, 12, 20, 22]
    for part, expected in zip(parts, chain(*(each.split(2) for each in whole)), strict=True):
        np.testing.assert_equal(vars(part), vars(expected) | {"sequence": part.sequence})
    assert any(part.ended.any() for part in parts)


def test_one_half_is_stepping_whenever_the_policy_acts_for_the_other(monkeypatch):
    stepping, seen, policy_seeds = set(), [], set()
    step = GymEnvs.step
    monkeypatch.setattr(GymEnvs, "begin_step", lambda envs, _: stepping.add(envs))
    monkeypatch.setattr(GymEnvs, "step", lambda envs, a: stepping.discard(envs) or step(envs, a))

    class Observer(Follower):
        def __init__(self, spec, context):
            super().__init__(spec, context)
            policy_seeds.add(context.seed)

        def act(self, timestep, state, progress=1):
            seen.append((len(timestep.obs), len(stepping)))
            return super().act(timestep, state)

    rollouts_of("CartPole-v1", Observer, takes_turns=True)
    assert seen == 3 * ([(2, 0)] + 15 * [(2, 1)]) and not stepping and len(policy_seeds) == 2


@pytest.mark.parametrize(
    ("change", "failure", "remark"),
    [
        ({}, None, ""),
        ({"machine": "elsewhere"}, None, "another machine"),
        ({"memory": 4e9}, None, "half of the GPU's memory"),
        ({}, RuntimeError("the device is busy\nand more"), "the device is busy"),
    ],
)
def test_an_actor_takes_the_learners_gpu_or_says_why_not(monkeypatch, change, failure, remark):
    def zeros(*_, device):
        assert (device, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cuda", "5")
        if failure:
            raise failure

    def make_policy(spec, context):
        devices.append(context.device)
        return Follower(spec, context)

    card, devices = SimpleNamespace(total_memory=80e9), []
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)
    monkeypatch.setattr("torch.zeros", zeros)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")  # as Ray sets it for the learner
    address = replace(GpuAddress.of_this_process(), **change)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    _, results = rollouts_of(
        "CartPole-v1", make_policy, device="cuda", gpu=SharedGpu(lambda: address, actors=3)
    )
    assert devices == ["cpu" if remark else "cuda"]
    assert [notice.endswith(remark) for notice in results[0].notices] == [True] * bool(remark)


def test_an_actor_whose_learner_is_lost_still_starts():
    def locate():
        raise WorkerLostError("learner-0 was lost")

    _, results = rollouts_of("CartPole-v1", device="cuda", gpu=SharedGpu(locate, actors=1))
    assert results[0].steps and "learner-0 was lost" in results[0].notices[0]
