from itertools import product

import pytest

from playfield.actors.envs.interfaces import EnvSpec
from playfield.cluster.backends.backend import Resources
from playfield.cluster.driver.placement import Workload, make_plan
from playfield.learners.core.config.build import build_config
from playfield.learners.core.factories import make_phases
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.common.errors import InputError
from playfield.replay.spec import ObsSpec, View

LAPTOP = [Resources(2, 0, 8e9)]
CLUSTER = [Resources(8, 1, 60e9), *[Resources(32, 0, 60e9)] * 4]


def plan(nodes, may_grow=False, **settings):
    config = build_config({"algo": "rainbow"} | settings)
    obs = ObsSpec((View("screen", (1, 84, 84)), View("variables", (2,))), 4)
    spec = EnvSpec(obs, 6, True, {})
    workload = Workload(make_phases(config, spec), config.count_weights(spec), 400)
    return make_plan(config, workload, nodes, may_grow)


def test_two_cores_go_where_the_work_is():
    quick, paper = plan(LAPTOP), plan(LAPTOP, preset="paper")
    assert (quick.actors, quick.learner_threads, quick.device) == (2, 1, "cpu")
    assert (paper.actors, paper.learner_threads) == (1, 2)
    assert (plan(LAPTOP, algo="a2c").actors, plan(LAPTOP, algo="a2c").learner_threads) == (2, 1)
    assert plan(CLUSTER, algo="a2c", max_lag_updates=0).actors == 1  # a second could only wait


def test_only_as_many_actors_as_the_ratio_can_use():
    few, many = plan(CLUSTER, preset="cluster"), plan(CLUSTER, preset="apex")
    assert (few.device, few.learner_claim.gpus) == ("cuda", 1)
    assert 2 < few.actors < many.actors < 64
    assert many.shards > 1
    assert plan(CLUSTER, device="cpu").learner_claim.gpus == 0


def test_the_automatic_plan_always_fits():
    presets = [(name, preset) for name, each in ALGORITHMS.items() for preset in each.presets]
    for cpus, gpus, n, (algo, preset) in product([1, 2, 3, 4, 7, 16, 96], [0, 2], [1, 2], presets):
        even = {"groups_per_update": 6} if (algo, preset) == ("styles", "reference") else {}
        nodes = [Resources(cpus, gpus, 32e9)]
        made = plan(nodes, True, algo=algo, preset=preset, learners=n, **even)
        assert n * made.learner_claim.cpus + made.actors * made.actor_claim.cpus <= cpus
        assert made.learner_claim.cpus <= 1 or made.learner_claim.cpus % 1 == 0  # Ray's rule


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actors": 5}, "hold the learner and 4 actors"),
        ({"device": "cuda"}, "no GPU"),
        ({"learner_threads": 3}, "learner_threads"),
        ({"learners": 3}, "batch_size = 32 cannot be shared by 3"),
        ({"learners": 8}, "needs more CPUs"),
        ({"learners": 2, "inline": True}, "several need Ray"),
        ({"shards": 17, "actors": 1}, "more than the 16 envs"),
        ({"capacity": 30_000_000}, r"needs about 13\.4 GB .* 8\.0 GB is free"),
        ({"algo": "a2c", "shards": 2}, "one shard"),
        ({"capacity": 100, "warmup_steps": 0}, "too small"),
        ({"capacity": 4000}, "cannot hold warmup_steps"),
    ],
)
def test_what_cannot_fit_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        plan(LAPTOP, **settings)


def test_a_shard_must_fit_on_one_machine():
    with pytest.raises(InputError, match="memory"):
        plan(CLUSTER, capacity=200_000_000, shards=1)
    assert plan(CLUSTER, capacity=200_000_000, shards=2).rows_per_shard == 100_000_000


def test_learners_go_to_the_gpus_and_else_to_the_drivers_node():
    nodes = [Resources(8, 0, 9e9, "head"), Resources(64, 0, 9e9, "spot")]
    assert plan(nodes).homes == ("head",)
    nodes += [Resources(8, 1, 9e9, "one"), Resources(8, 3, 9e9, "three")]
    assert plan(nodes, learners=4).homes == ("three", "three", "three", "one")
    with pytest.raises(InputError, match=r"learners = 8, but 4 GPU"):
        plan(nodes, learners=8)


def test_on_a_cluster_places_are_kept_for_nodes_that_join_later():
    small = [Resources(6, 1, 60e9)]
    now, later = (plan(small, grows, preset="apex") for grows in (False, True))
    assert now.max_actors == now.actors == later.actors == 5
    assert later.max_actors == plan(CLUSTER, preset="apex").actors == 18
    places = [later.place_of(actor) for actor in range(18)]
    assert places[:5] == [0, 3, 7, 10, 14] and sorted(places) == list(range(18))
    assert plan(small, True, preset="apex", actors=2).max_actors == 2
