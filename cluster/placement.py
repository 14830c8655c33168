"""How many workers to start, what each claims, and whether they fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.backend import Resources
from learners.algorithm import DatasetNeeds, Needs, QueueNeeds, ReplayNeeds
from learners.config import RunConfig
from replay.errors import InputError
from replay.prioritized import ROW_BYTES

# Rough speeds. They choose counts only; the replay ratio holds whatever the true ones are.
ACTOR_STEPS_PER_SECOND = 1_400
GPU_SAMPLES_PER_SECOND = 25_000  # about what the host can decode
MAX_THREADS = 8  # more gain little on networks this small
ACTORS_PER_SHARD = 8
SHARES_OF_A_CORE = (1, 0.5, 0.25)  # that an actor may get
MAX_SAMPLES_PER_CALL = 262_144
MAX_CALL_SECONDS = 4


@dataclass(frozen=True)
class Plan:
    actors: int
    shards: int
    device: str
    learner_threads: int
    actor_threads: int
    shard_capacity: int
    learner_claim: Resources
    actor_claim: Resources
    shard_claim: Resources
    most_updates_per_call: int | None = None


def make_plan(
    config: RunConfig, needs: Needs, frame_bytes: float, nodes: Sequence[Resources]
) -> Plan:
    """`frame_bytes` is the expected size of one compressed frame."""
    cpus = sum(node.cpus for node in nodes)
    if cpus < 1:
        raise InputError("the cluster has no free CPU")
    with_gpu = [node for node in nodes if node.gpus >= 1 and config.device != "cpu"]
    if config.device == "cuda" and not with_gpu:
        raise InputError("device is cuda, but no GPU is free")
    home_cpus = max(node.cpus for node in with_gpu or nodes)
    if (config.learner_threads or 0) > max(home_cpus, 1):
        raise InputError(
            f"learner_threads = {config.learner_threads}, but at most {home_cpus:g} CPUs are free "
            "on one machine"
        )
    device, gpus = ("cuda", 1) if with_gpu else ("cpu", 0)
    if isinstance(needs, DatasetNeeds):
        threads = config.learner_threads or max(1, int(min(home_cpus, MAX_THREADS)))
        claim, playing = Resources(min(threads, home_cpus), gpus), threads if config.inline else 1
        # A run can only stop between calls, and a large network takes a CPU long.
        fitting = MAX_CALL_SECONDS * needs.cpu_samples_per_second * threads / needs.batch_size
        updates = None if with_gpu else max(1, int(fitting))
        return Plan(0, 0, device, threads, playing, 0, claim, Resources(), Resources(), updates)

    def actors_kept_busy(threads: int) -> float:
        speed = GPU_SAMPLES_PER_SECOND if with_gpu else needs.cpu_samples_per_second * threads
        return speed / needs.replay_ratio / ACTOR_STEPS_PER_SECOND

    threads = config.learner_threads or max(1, int(min(home_cpus, 2 if with_gpu else MAX_THREADS)))
    if not (config.learner_threads or config.inline):
        # A thread that often loses its core to an actor holds up the others.
        while threads > 1 and threads + min(actors_kept_busy(threads), config.actors or cpus) > (
            cpus + 0.25
        ):
            threads -= 1
    # Actors may also use what a CPU learner leaves idle while it waits for them.
    share_of_work = actors_kept_busy(1) / (actors_kept_busy(1) + 1)
    cores = int(cpus - threads) if with_gpu else math.ceil(cpus * share_of_work)
    useful = max(1, min(math.ceil(actors_kept_busy(threads)), cores))
    if isinstance(needs, QueueNeeds):
        useful = min(useful, needs.window)
    actors = config.actors or (1 if config.inline else useful)

    learner_cpus = min(threads, home_cpus, max(int(cpus - actors), 1) if cpus >= 2 else 0.5)
    spare = cpus - learner_cpus
    share = share_of_a_core(actors, spare)
    if share is None:
        raise InputError(
            f"actors = {actors} needs more CPUs than the {cpus:g} that are free, which hold the "
            f"learner and {int(spare / SHARES_OF_A_CORE[-1])} actors"
        )

    if isinstance(needs, QueueNeeds):
        if (config.shards or 1) > 1:
            raise InputError(f"shards = {config.shards}, but a queue keeps its order in one shard")
        shards, size = 1, f"max_lag_updates = {needs.max_lag_updates:,}"
        capacity = needs.window * needs.rollout_steps * config.envs_per_actor
    else:
        shards = config.shards or math.ceil(actors / ACTORS_PER_SHARD)
        capacity, size = needs.capacity // shards, f"capacity = {needs.capacity:,}"
        _check_replay(config, needs, actors, shards, cpus)
    shard_bytes = capacity * (frame_bytes + ROW_BYTES)
    if sum(node.memory // shard_bytes for node in nodes) < shards:
        raise InputError(
            f"{size} needs about {shard_bytes * shards / 1e9:,.1f} GB of memory in {shards} "
            f"shard(s), and {sum(node.memory for node in nodes) / 1e9:,.1f} GB is free"
        )
    return Plan(
        actors,
        shards,
        device=device,
        learner_threads=threads,
        actor_threads=threads if config.inline else 1,
        shard_capacity=capacity,
        learner_claim=Resources(cpus=learner_cpus, gpus=gpus),
        actor_claim=Resources(cpus=share),
        shard_claim=Resources(memory=shard_bytes),
    )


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
