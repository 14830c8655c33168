"""How many workers to start, what each claims, and whether they fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from playfield.cluster.backends.backend import Resources
from playfield.learners.core.algorithm import (
    DatasetNeeds,
    Needs,
    QueueNeeds,
    ReplayNeeds,
    RoundsNeeds,
)
from playfield.learners.core.config.sections import RunConfig
from playfield.replay.common.errors import InputError
from playfield.replay.prioritized.shard import ROW_BYTES

# Rough speeds. They choose counts only; the replay ratio holds whatever the true ones are.
ACTOR_STEPS_PER_SECOND = 1_400
GPU_SAMPLES_PER_SECOND = 25_000  # about what the host can decode
MAX_THREADS = 8  # more gain little on networks this small
ACTORS_PER_SHARD = 8
SHARES_OF_A_CORE = (1, 0.5, 0.25)  # that an actor may get
MAX_SAMPLES_PER_CALL = 262_144
MAX_CALL_SECONDS = 4
CPU_SECONDS_PER_WEIGHT = 1.2e-8  # of an update, beyond what `cpu_samples_per_second` covers
# Bytes for each weight. A learner also holds gradients, Adam's moments, a target net and a save.
LEARNER_BYTES, PLAYER_BYTES = 56, 10


@dataclass(frozen=True)
class Plan:
    device: str
    homes: tuple[str | None, ...]  # the node of each learner
    learner_threads: int
    learner_claim: Resources
    actor_threads: int
    actors: int = 0  # that there is room for now
    max_actors: int = 0  # that the learners could use
    actor_claim: Resources = field(default_factory=Resources)
    shards: int = 0
    shard_capacity: int = 0
    shard_claim: Resources = field(default_factory=Resources)
    most_updates_per_call: int | None = None
    threads_alone: int = 1  # of a learner, in a phase with no actors
    network_bytes: float = 0  # in all workers

    def place_of(self, actor: int) -> int:
        """Among the seats, which decide an actor's shard and how much it explores. Those that start
        at once are spread evenly over them."""
        spread = [index * self.max_actors // self.actors for index in range(self.actors)]
        return [*spread, *sorted(set(range(self.max_actors)).difference(spread))][actor]


def _homes(config: RunConfig, nodes: Sequence[Resources]) -> tuple[list[Resources], bool]:
    """Each learner's node, and whether it has a GPU there. Of equal nodes the first is taken: that
    is the driver's, which is no spot machine."""
    gpus = [node for node in sorted(nodes, key=lambda n: -n.gpus) for _ in range(int(node.gpus))]
    if config.device == "cuda" and not gpus:
        raise InputError("device is cuda, but no GPU is free")
    if gpus and config.device != "cpu":
        if len(gpus) < config.learners:
            raise InputError(f"learners = {config.learners}, but {len(gpus)} GPU(s) are free")
        return gpus[: config.learners], True
    homes: list[Resources] = []
    for _ in range(config.learners):
        homes.append(max(nodes, key=lambda n: min(n.cpus / (homes.count(n) + 1), MAX_THREADS)))
    return homes, False


def make_plan(
    config: RunConfig,
    needs: Needs,
    frame_bytes: float,
    nodes: Sequence[Resources],
    may_grow: bool = False,
) -> Plan:
    """`frame_bytes` is the expected size of one compressed frame."""
    cpus, learners = sum(node.cpus for node in nodes), config.learners
    if cpus < 1:
        raise InputError("the cluster has no free CPU")
    homes, with_gpu = _homes(config, nodes)
    home_cpus = min(node.cpus / homes.count(node) for node in homes)
    if (config.learner_threads or 0) > max(home_cpus, 1):
        raise InputError(
            f"learner_threads = {config.learner_threads}, but at most {home_cpus:g} CPUs are free "
            "for a learner on one machine"
        )
    if not with_gpu and learners > 2 * cpus:
        raise InputError(f"learners = {learners} needs more CPUs than the {cpus:g} that are free")

    alone = config.learner_threads or max(1, int(min(home_cpus, MAX_THREADS)))

    def learners_alone(threads: int, claimed: float) -> Plan:
        claimed = min(claimed, home_cpus)
        claim = Resources(int(claimed) or claimed, int(with_gpu))  # Ray splits only a single core
        device, places = "cuda" if with_gpu else "cpu", tuple(node.node for node in homes)
        plan = Plan(
            device, places, threads, claim, threads if config.inline else 1, threads_alone=threads
        )
        if isinstance(needs, RoundsNeeds) and not with_gpu:
            most = max(1, int(MAX_CALL_SECONDS * alone * learners / needs.update_seconds))
            return replace(plan, most_updates_per_call=most, threads_alone=alone)
        if with_gpu or isinstance(needs, QueueNeeds):
            return plan
        # A run can only stop between calls, and a large network takes a CPU long.
        seconds = needs.batch_size / (needs.cpu_samples_per_second * threads * learners)
        seconds += needs.weights * CPU_SECONDS_PER_WEIGHT
        return replace(plan, most_updates_per_call=max(1, int(MAX_CALL_SECONDS / seconds)))

    if isinstance(needs, DatasetNeeds):
        return _with_networks(learners_alone(alone, alone), needs, nodes)

    def actors_kept_busy(threads: int) -> float:
        speed = GPU_SAMPLES_PER_SECOND if with_gpu else needs.cpu_samples_per_second * threads
        return learners * speed / needs.replay_ratio / ACTOR_STEPS_PER_SECOND

    threads = config.learner_threads or max(1, int(min(home_cpus, 2 if with_gpu else MAX_THREADS)))
    if not (config.learner_threads or config.inline):
        # A thread that often loses its core to an actor holds up the others.
        while threads > 1 and learners * threads + min(
            actors_kept_busy(threads), config.actors or cpus
        ) > (cpus + 0.25):
            threads -= 1
    wanted = max(1, min(math.ceil(actors_kept_busy(threads)), _most_actors(config, needs)))
    # Actors may also use what a CPU learner leaves idle while it waits for them.
    share_of_work = actors_kept_busy(1) / (actors_kept_busy(1) + learners)
    cores = int(cpus - learners * threads) if with_gpu else math.ceil(cpus * share_of_work)
    actors = config.actors or (1 if config.inline else max(1, min(wanted, cores)))

    roomy = cpus >= learners + 1
    claimed = max(int((cpus - actors) / learners), 1) if roomy else cpus / 2 / learners
    plan = learners_alone(threads, min(threads, claimed))
    spare = cpus - learners * plan.learner_claim.cpus
    share = share_of_a_core(actors, spare)
    if share is None:
        raise InputError(
            f"actors = {actors} needs more CPUs than the {cpus:g} that are free, which hold the "
            f"learner and {int(spare / SHARES_OF_A_CORE[-1])} actors"
        )
    max_actors = max(actors, wanted) if may_grow and not config.actors else actors
    plan = replace(plan, actors=actors, max_actors=max_actors, actor_claim=Resources(cpus=share))
    return _with_shards(_with_networks(plan, needs, nodes), config, needs, frame_bytes, nodes)


def _with_networks(plan: Plan, needs: Needs, nodes: Sequence[Resources]) -> Plan:
    """The evaluator holds a network too."""
    total = needs.weights * (len(plan.homes) * LEARNER_BYTES + (plan.actors + 1) * PLAYER_BYTES)
    free = sum(node.memory for node in nodes)
    if total > free:
        raise InputError(
            f"a network of {needs.weights:,} weights needs about {total / 1e9:,.1f} GB of memory "
            f"in the workers, and {free / 1e9:,.1f} GB is free; it grows with the env's actions, "
            "with frame_size and with hidden_units"
        )
    return replace(plan, network_bytes=total)


def _most_actors(config: RunConfig, needs: ReplayNeeds | QueueNeeds) -> int:
    """That the table has room for."""
    if isinstance(needs, QueueNeeds):
        return needs.window
    return needs.capacity // (2 * config.envs_per_actor * (config.segment_steps + needs.reach))


def _with_shards(
    plan: Plan,
    config: RunConfig,
    needs: ReplayNeeds | QueueNeeds,
    frame_bytes: float,
    nodes: Sequence[Resources],
) -> Plan:
    if isinstance(needs, QueueNeeds):
        if config.shards not in (None, 1, config.learners):
            raise InputError(
                f"shards = {config.shards}, but a queue has one shard for each learner"
            )
        shards, size = config.learners, f"max_lag_updates = {needs.max_lag_updates:,}"
        capacity = needs.window * needs.rollout_steps * config.envs_per_actor // shards
    else:
        shards = config.shards or min(math.ceil(plan.max_actors / ACTORS_PER_SHARD), plan.actors)
        capacity, size = needs.capacity // shards, f"capacity = {needs.capacity:,}"
        _check_replay(config, needs, plan.max_actors, shards, sum(node.cpus for node in nodes))
    shard_bytes = capacity * (frame_bytes + ROW_BYTES)
    free = sum(node.memory for node in nodes) - plan.network_bytes
    if sum(node.memory // shard_bytes for node in nodes) < shards or shard_bytes * shards > free:
        raise InputError(
            f"{size} needs about {shard_bytes * shards / 1e9:,.1f} GB of memory in {shards} "
            f"shard(s), and {free / 1e9:,.1f} GB is free beside the networks"
        )
    claim = Resources(memory=shard_bytes)
    return replace(plan, shards=shards, shard_capacity=capacity, shard_claim=claim)


def share_of_a_core(actors: int, cpus: float) -> float | None:
    """The most that each actor can get, or None if they do not fit."""
    return next((share for share in SHARES_OF_A_CORE if actors * share <= cpus), None)


def _check_replay(
    config: RunConfig, needs: ReplayNeeds, actors: int, shards: int, cpus: float
) -> None:
    streams = actors * config.envs_per_actor
    if shards > streams:
        raise InputError(f"shards = {shards} is more than the {streams} envs that feed them")
    if shards > 4 * cpus:
        raise InputError(f"shards = {shards} is more than the {cpus:g} free CPUs can serve")
    if needs.batch_size * config.publish_every_updates > MAX_SAMPLES_PER_CALL:
        raise InputError(f"batch_size x publish_every_updates is above {MAX_SAMPLES_PER_CALL:,}")
    # Each env's newest segment must fit, with the rows that its oldest item reaches back to.
    least = shards * math.ceil(streams / shards) * (config.segment_steps + needs.reach)
    if needs.capacity < least:
        raise InputError(
            f"capacity = {needs.capacity:,} is too small for {streams} envs; use {least:,} or more"
        )
    if needs.capacity < needs.warmup_steps:
        raise InputError(
            f"capacity = {needs.capacity:,} cannot hold warmup_steps = {needs.warmup_steps:,}"
        )
