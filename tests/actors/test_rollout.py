from itertools import product

import numpy as np
import pytest

from actors import rollout, seeds
from actors.interfaces import EnvSpec, Step
from fixtures import all_items, make_actor
from replay.frames import ObsSpec
from replay.prioritized import PrioritizedShard, ReplaySettings


class ThreeLives:
    """Each step loses a life, and pays 10, 50 and 200."""

    spec = EnvSpec(ObsSpec((1,), 2), 2, clip_rewards=True, protocol={})
    t = -1

    def step(self, actions):
        t = self.t = (self.t + 1) % 4
        values = ([t], [0, 10, 50, 200][t], t == 0, t == 3, False, t > 0)
        return Step(*(np.array([value]) for value in values))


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
    assert items["returns"].tolist() == returns
    assert items["discount"].tolist() == [0, 0, 0]
    assert items["obs_t"][..., 0].tolist() == [[0, 0], [0, 1], [1, 2]]  # stacks span lives


def test_each_version_is_loaded_once_and_stamped_on_the_data():
    class Table(list):
        add = list.append

    table = Table()
    actor = make_actor("Terminates-v0", [table])
    for version, weights in ((0, None), (1, "a"), (1, "a"), (3, "b")):
        assert actor.collect(2, version, weights).weights_version == version
    assert actor._policy.loaded == ["a", "b"]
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
