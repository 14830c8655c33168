from collections import Counter
from dataclasses import replace
from itertools import chain, product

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

H100 = [Resources(16, 1, 128e9, "card")]


def plan(nodes, may_grow=False, threaded=True, **settings):
    config = build_config({"algo": "rainbow"} | settings)
    obs = ObsSpec((View("screen", (1, 84, 84)), View("variables", (2,))), 4)
    spec = EnvSpec(obs, 6, True, {})
    phases, weights = make_phases(config, spec), config.count_weights(spec)
    workload = Workload(phases, weights, 400, threaded, config.cpu_speed(obs))
    return make_plan(config, workload, nodes, may_grow)


def test_two_cores_go_where_the_work_is():
    quick, paper = plan(LAPTOP), plan(LAPTOP, preset="paper")
    assert (quick.actors, quick.learner_threads, quick.device) == (1, 1, "cpu")
    assert (quick.max_actors, quick.publish_seconds) == (1, 0)
    lighter = plan(LAPTOP, replay_ratio=2)
    assert (lighter.actors, lighter.max_actors, lighter.learner_threads) == (2, 2, 1)
    assert [lighter.streams_of(actor, 16) for actor in (0, 1)] == [
        (range(16), 32),
        (range(16, 32), 32),
    ]
    assert (paper.actors, paper.learner_threads) == (1, 2)
    assert (plan(LAPTOP, algo="a2c").actors, plan(LAPTOP, algo="a2c").learner_threads) == (2, 1)
    assert plan(CLUSTER, algo="a2c", max_lag_updates=0).actors == 1  # a second could only wait


def test_only_as_many_actors_as_the_ratio_can_use():
    few, many = plan(CLUSTER, preset="cluster"), plan(CLUSTER, preset="apex")
    assert (few.device, few.learner_claim.gpus) == ("cuda", 1)
    assert 2 < few.actors < many.actors < 128
    assert many.shards > 1
    assert plan(CLUSTER, device="cpu").learner_claim.gpus == 0


def test_the_automatic_plan_always_fits():
    presets = [(name, preset) for name, each in ALGORITHMS.items() for preset in each.presets]
    machines = product([1, 2, 3, 4, 7, 16, 96], [0, 2], [1, 2], [False, True])
    for (cpus, gpus, n, threaded), (algo, preset) in product(machines, presets):
        even = {"groups_per_update": 6} if (algo, preset) == ("styles", "reference") else {}
        nodes = [Resources(cpus, gpus, 32e9)]
        made = plan(nodes, False, threaded, algo=algo, preset=preset, learners=n, **even)
        claims = [made.learner_claim] * n + list(map(made.claim_of, range(made.max_actors)))
        assert sum(claim.cpus for claim in claims) <= cpus and made.actors <= made.max_actors
        assert all(claim.cpus <= 1 or claim.cpus % 1 == 0 for claim in claims)  # Ray's rule


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actors": 5}, "hold the learner and 4 actors"),
        ({"device": "cuda"}, "no GPU"),
        ({"actor_device": "cuda"}, "actor_device is cuda, but no GPU"),
        ({"actor_device": "cuda", "device": "cpu"}, "needs the learner on that GPU"),
        ({"inline": True, "publish_every_seconds": 1}, "cannot follow publish_every_seconds"),
        ({"learner_threads": 3}, "learner_threads"),
        ({"learners": 3}, "batch_size = 64 cannot be shared by 3"),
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


def test_later_actors_have_what_cores_and_memory_are_left_or_ask_an_autoscaler():
    small = [Resources(6, 1, 60e9)]
    now, later = (plan(small, grows, preset="apex", actor_device="cpu") for grows in (False, True))
    assert now.max_actors == now.actors == later.actors == 5 and later.max_actors > 100
    assert plan([Resources(32, 0, 60e9)], preset="paper").max_actors == 24
    assert 1 < plan([Resources(32, 0, 4e9)], preset="paper").max_actors < 8
    fixed = plan(small, True, preset="apex", actors=2)
    assert fixed.max_actors == 2 and not fixed.follows_speeds
    assert not plan(small, inline=True).follows_speeds


def test_any_number_of_actors_spreads_evenly_over_the_streams():
    made = replace(plan(LAPTOP), actors=16, max_actors=70)
    streams, totals = zip(*(made.streams_of(actor, 4) for actor in range(70)), strict=True)
    (total,) = set(totals)
    assert len(set(chain(*streams))) == 70 * 4 and max(chain(*streams)) < total
    for actors in range(16, 71):
        by_shard = Counter(stream * 4 // total for stream in chain(*streams[:actors]))
        assert len(by_shard) == 4 and max(by_shard.values()) - min(by_shard.values()) <= 2 * 4


def test_a_machine_with_a_gpu_gives_all_its_cores_to_the_envs():
    quick = plan(H100)
    assert (quick.actors + quick.learner_threads, quick.on_gpu.count) == (16, 0)  # a tiny network
    assert quick.publish_seconds > 0 == plan(H100, publish_every_seconds=0).publish_seconds
    for algo, preset in [("rainbow", "cluster"), ("a2c", "cluster"), ("a2c", "quick")]:
        made = plan(H100, algo=algo, preset=preset)
        on_gpu = made.on_gpu
        assert made.actors == made.max_actors == on_gpu.count <= 6 and on_gpu.takes_turns
        assert made.actors * on_gpu.emulator_threads >= 16
        assert on_gpu.width == (4 if preset == "cluster" else 1)
        assert made.claim_of(0) == Resources(13 // made.actors, gpus=0, node="card")


def test_who_infers_on_the_gpu():
    def on_gpu(nodes=H100, **settings):
        made = plan(nodes, **{"preset": "cluster"} | settings)
        return made.on_gpu.count, made.max_actors, made.on_gpu.width

    assert on_gpu(actor_device="cpu") == on_gpu(preset="quick") == (0, 13, 1)
    assert on_gpu(preset="quick", actor_device="cuda") == (5, 5, 4)
    assert on_gpu(threaded=False) == (6, 13, 1)  # the other cores get actors of their own
    assert on_gpu(CLUSTER) == (2, 130, 1)
    assert on_gpu(actors=3) == (3, 3, 1) and on_gpu(actors=12) == (0, 12, 1)
    assert on_gpu(actors=12, actor_device="cuda") == (12, 12, 1)
    assert on_gpu(inline=True) == (1, 1, 1) and on_gpu(device="cpu")[0] == 0
    assert on_gpu(algo="a2c", rollouts_per_update=6)[2] == 3  # which divides an update
    two = plan([*H100, replace(H100[0], node="other")], preset="cluster", learners=2)
    assert [two.claim_of(actor).node for actor in range(4)] == ["card", "other"] * 2
