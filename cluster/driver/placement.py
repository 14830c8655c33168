"""The plan says how many workers to start, what each claims, and whether they fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from playfield.cluster.backends.backend import Resources
from playfield.cluster.driver.gpu_actors import GpuActors, GpuHost, plan_gpu_actors
from playfield.learners.core.config.composed import Config
from playfield.learners.core.phase import Cost, Phase, fed_table
from playfield.replay.common.errors import InputError
from playfield.replay.prioritized.shard import ROW_BYTES
from playfield.replay.table import Demand, Table

# These guesses choose only how many actors start. The driver then measures the true speeds.
ACTOR_STEPS_PER_SECOND = 1_400  # on one core
GPU_SAMPLES_PER_SECOND = 150_000  # about what the host can decode
GPU_UPDATES_PER_SECOND = 1_500
GROWTH = 4  # the most actors that an autoscaler is asked for, over the guess
ACTOR_BYTES = 5e8  # of a process with torch and its envs
GPU_PUBLISH_SECONDS = 0.1
MAX_THREADS = 8  # more gain little on networks this small
SHARES_OF_A_CORE = (1, 0.5, 0.25)  # that an actor may get
MAX_CALL_SECONDS = 4
CPU_SECONDS_PER_WEIGHT = 1.2e-8  # of an update, beyond what a phase's cost covers
# Bytes for each weight. A learner also holds gradients, Adam's moments, a target net and a save.
LEARNER_BYTES, PLAYER_BYTES = 56, 10
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Workload:
    """The workload is what a run asks of the machines."""

    phases: Sequence[Phase]
    weights: int  # in the network, roughly
    frame_bytes: float  # of one compressed frame, as expected
    has_emulator_threads: bool = False  # whether several threads can step one batch of envs
    network_speed: float = math.inf  # the config's `cpu_speed`


@dataclass(frozen=True)
class Plan:
    """The plan lists the workers of a run, and what each claims."""

    device: str
    homes: tuple[str | None, ...]  # the node of each learner
    learner_threads: int
    learner_claim: Resources
    actor_threads: int
    threads_alone: int  # of a learner, in a phase with no actors
    actors: int = 0  # that start at once
    expected_actors: int = 0  # that the learners will probably keep busy
    max_actors: int = 0
    follows_speeds: bool = False  # or else the number of actors is fixed
    actor_claim: Resources = field(default_factory=Resources)  # of one that infers on a CPU
    on_gpu: GpuActors = field(default_factory=GpuActors)
    publish_seconds: float = 0
    shards: int = 0
    rows_per_shard: int = 0
    shard_claim: Resources = field(default_factory=Resources)
    most_updates_per_call: dict[str, int] = field(default_factory=dict)  # by phase
    network_bytes: float = 0  # in all workers

    def threads_in(self, phase: Phase) -> int:
        """Return a learner's threads in this phase."""
        return self.learner_threads if phase.has_actors else self.threads_alone

    def claim_of(self, actor: int) -> Resources:
        """Return what this actor claims."""
        if actor >= self.on_gpu.count:
            return self.actor_claim
        return Resources(_claimable(self.on_gpu.cores), node=self.homes[actor % len(self.homes)])

    def streams_of(self, actor: int, envs_per_actor: int) -> tuple[range, int]:
        """Return the numbers of an actor's envs, and how many numbers there are in all.

        An env's number decides its shard and how much it explores. The actors that start at once
        therefore span all numbers evenly, and each later one's lie between those of one of them.
        """
        layers = math.ceil(self.max_actors / self.actors)
        layer, place = divmod(actor, self.actors)
        if layer > 0:  # in this order, any first few are spread evenly
            place = sorted(range(self.actors), key=lambda each: each * _GOLDEN_RATIO % 1)[place]
        span = layers * envs_per_actor * self.on_gpu.width
        return range(place * span + layer, (place + 1) * span, layers), self.actors * span


def make_plan(
    config: Config, workload: Workload, nodes: Sequence[Resources], may_grow: bool = False
) -> Plan:
    """Share these machines out, or refuse a run that does not fit them. If the cluster `may_grow`,
    the plan allows for more actors than they hold."""
    machines = _Machines(config, nodes)
    playing = [phase for phase in workload.phases if phase.has_actors]
    table = fed_table(workload.phases)
    if playing:
        # A phase that only records says nothing about how many actors the learner can use.
        busiest = next((phase for phase in playing if phase.feeds_table), playing[0])
        plan = _with_actors(config, machines, workload, busiest, may_grow)
    else:
        plan = machines.plan_learners(machines.threads_alone, machines.threads_alone)
    plan = _with_networks(plan, workload.weights, nodes)
    if table:
        plan = _with_shards(plan, config, table, workload.frame_bytes, nodes)
    if not may_grow:
        plan = _within_memory(plan, workload.weights, nodes)
    return plan if machines.has_gpus else _with_short_calls(plan, workload)


def share_of_a_core(actors: int, cpus: float) -> float | None:
    """Return the most that each actor can get, or None if they do not fit."""
    return next((share for share in SHARES_OF_A_CORE if actors * share <= cpus), None)


def _claimable(cpus: float) -> float:
    """Ray splits only a single core, and counts in ten-thousandths."""
    return int(cpus) if cpus >= 1 else math.floor(cpus * 10_000) / 10_000


class _Machines:
    """The machines, as the learners see them."""

    def __init__(self, config: Config, nodes: Sequence[Resources]) -> None:
        self._inline = config.inline
        self.cpus = sum(node.cpus for node in nodes)
        if self.cpus < 1:
            raise InputError("the cluster has no free CPU")
        self._homes, self.has_gpus = _homes(config, nodes)
        self.other_cpus = sum(node.cpus for node in nodes if node not in self._homes)
        self.home_cpus = min(node.cpus / self._homes.count(node) for node in self._homes)
        if (config.learner_threads or 0) > max(self.home_cpus, 1):
            raise InputError(
                f"learner_threads = {config.learner_threads}, but at most {self.home_cpus:g} CPUs "
                "are free for a learner on one machine"
            )
        if not self.has_gpus and config.learners > 2 * self.cpus:
            raise InputError(
                f"learners = {config.learners} needs more CPUs than the {self.cpus:g} that are free"
            )
        self.threads_alone = config.learner_threads or max(1, int(min(self.home_cpus, MAX_THREADS)))

    def plan_learners(self, threads: int, cpus_each: float) -> Plan:
        """Return a plan with no other workers yet."""
        cpus_each = _claimable(min(cpus_each, self.home_cpus))
        return Plan(
            device="cuda" if self.has_gpus else "cpu",
            homes=tuple(node.node for node in self._homes),
            learner_threads=threads,
            learner_claim=Resources(cpus_each, gpus=int(self.has_gpus)),
            actor_threads=threads if self._inline else 1,
            threads_alone=threads if self.has_gpus else self.threads_alone,
        )


def _homes(config: Config, nodes: Sequence[Resources]) -> tuple[list[Resources], bool]:
    """Return each learner's node, and whether it has a GPU there. Of equal nodes the first is
    taken: that is the driver's, which is no spot machine."""
    gpus = [node for node in sorted(nodes, key=lambda n: -n.gpus) for _ in range(int(node.gpus))]
    for name in ("device", "actor_device"):
        if getattr(config, name) == "cuda" and not gpus:
            raise InputError(f"{name} is cuda, but no GPU is free")
    if gpus and config.device != "cpu":
        if len(gpus) < config.learners:
            raise InputError(f"learners = {config.learners}, but {len(gpus)} GPU(s) are free")
        return gpus[: config.learners], True
    homes: list[Resources] = []
    for _ in range(config.learners):
        homes.append(max(nodes, key=lambda n: min(n.cpus / (homes.count(n) + 1), MAX_THREADS)))
    return homes, False


def _with_actors(
    config: Config, machines: _Machines, workload: Workload, phase: Phase, may_grow: bool
) -> Plan:
    """Split the cores between the learners' threads and as many actors as they may keep busy."""
    cpus, learners = machines.cpus, config.learners

    def kept_busy(threads: int) -> float:
        steps_per_second = _steps_per_second(phase.cost, threads, machines.has_gpus)
        return learners * steps_per_second / ACTOR_STEPS_PER_SECOND

    threads = _learner_threads(config, machines, kept_busy)
    guess = math.ceil(kept_busy(threads))
    table = fed_table(workload.phases)
    most = max(1, table.max_actors(config.envs_per_actor, config.segment_steps)) if table else guess
    if machines.has_gpus:
        cores = int(cpus - learners * threads)
    else:  # actors may also use what a CPU learner leaves idle while it waits for them
        cores = math.ceil(cpus * (kept_busy(1) / (kept_busy(1) + learners)))
    actors = config.actors or (1 if config.inline else max(1, min(guess, most, cores)))

    is_roomy = cpus >= learners + 1
    cpus_each = max(int((cpus - actors) / learners), 1) if is_roomy else cpus / 2 / learners
    plan = machines.plan_learners(threads, min(threads, cpus_each))
    spare = cpus - learners * plan.learner_claim.cpus
    share = share_of_a_core(actors, spare)
    if share is None:
        raise InputError(
            f"actors = {actors} needs more CPUs than the {cpus:g} that are free, which hold the "
            f"learner and {int(spare / SHARES_OF_A_CORE[-1])} actors"
        )

    on_gpu = GpuActors()
    expected = guess
    room = int(spare / share)
    if machines.has_gpus:
        host = GpuHost(
            machines.home_cpus - plan.learner_claim.cpus,
            machines.other_cpus < 1,
            most,
            workload.has_emulator_threads,
            workload.network_speed,
        )
        on_gpu = plan_gpu_actors(config, workload.phases, host)
    if on_gpu.count:
        on_cpus = max(0, math.ceil(guess - on_gpu.count * on_gpu.cores))
        expected = min(on_gpu.count, math.ceil(guess / on_gpu.cores)) + on_cpus
        takes_all = workload.has_emulator_threads or config.actor_device == "cuda"
        left = machines.other_cpus if takes_all else spare - on_gpu.count * on_gpu.cores
        room = on_gpu.count + int(left / share)
        most //= on_gpu.width

    follows_speeds = not (config.actors or config.inline)
    max_actors = actors
    if follows_speeds:
        max_actors = min(most, max(room, GROWTH * expected) if may_grow else room)
        if on_gpu.count:
            actors = min(expected, room, most)
    publish_seconds = GPU_PUBLISH_SECONDS if machines.has_gpus and not config.inline else 0
    if config.publish_every_seconds is not None:
        publish_seconds = config.publish_every_seconds
    return replace(
        plan,
        actors=actors,
        expected_actors=max(actors, min(expected, max_actors)),
        max_actors=max_actors,
        follows_speeds=follows_speeds,
        actor_claim=Resources(cpus=share),
        on_gpu=on_gpu,
        publish_seconds=publish_seconds,
    )


def _learner_threads(config: Config, machines: _Machines, kept_busy: Callable[[int], float]) -> int:
    """`kept_busy` gives the actors that all learners need, with this many threads each."""
    if config.learner_threads:
        return config.learner_threads
    if machines.has_gpus:  # one thread launches the updates, and others decode their batches
        return max(1, min(int(machines.home_cpus / 4), 3))
    threads = max(1, int(min(machines.home_cpus, MAX_THREADS)))
    # A thread that often loses its core to an actor holds up the others.
    while threads > 1 and not config.inline:
        actors = min(kept_busy(threads), config.actors or machines.cpus)
        if config.learners * threads + actors <= machines.cpus + 0.25:
            break
        threads -= 1
    return threads


def _steps_per_second(cost: Cost, threads: int, has_gpu: bool) -> float:
    """Guess the new steps that one learner uses up."""
    samples = cost.samples_per_second * threads
    if has_gpu:
        samples = min(GPU_SAMPLES_PER_SECOND, GPU_UPDATES_PER_SECOND * cost.samples_per_update)
    return samples / cost.samples_per_step


def _with_networks(plan: Plan, weights: int, nodes: Sequence[Resources]) -> Plan:
    players = plan.actors + 1  # the evaluator holds a network too
    total = weights * (len(plan.homes) * LEARNER_BYTES + players * PLAYER_BYTES)
    free = sum(node.memory for node in nodes)
    if total > free:
        raise InputError(
            f"a network of {weights:,} weights needs about {total / 1e9:,.1f} GB of memory "
            f"in the workers, and {free / 1e9:,.1f} GB is free; it grows with the env's actions, "
            "with frame_size and with hidden_units"
        )
    return replace(plan, network_bytes=total)


def _with_shards(
    plan: Plan, config: Config, table: Table, frame_bytes: float, nodes: Sequence[Resources]
) -> Plan:
    width = plan.on_gpu.width
    demand = Demand(
        actors=plan.actors * width,
        expected_actors=plan.expected_actors * width,
        max_actors=plan.max_actors * width,
        envs_per_actor=config.envs_per_actor,
        segment_steps=config.segment_steps,
        learners=config.learners,
        batches_per_call=config.publish_every_updates,
        cpus=sum(node.cpus for node in nodes),
        shards=config.shards,
    )
    shards, rows, cause = table.sharding(demand)
    shard_bytes = rows * (frame_bytes + ROW_BYTES)
    free = sum(node.memory for node in nodes) - plan.network_bytes
    if sum(node.memory // shard_bytes for node in nodes) < shards or shard_bytes * shards > free:
        raise InputError(
            f"{cause} needs about {shard_bytes * shards / 1e9:,.1f} GB of memory in {shards} "
            f"shard(s), and {free / 1e9:,.1f} GB is free beside the networks"
        )
    return replace(
        plan, shards=shards, rows_per_shard=rows, shard_claim=Resources(memory=shard_bytes)
    )


def _within_memory(plan: Plan, weights: int, nodes: Sequence[Resources]) -> Plan:
    """Allow only for those later actors that fit beside everything else."""
    used = plan.network_bytes + plan.shards * plan.shard_claim.memory + plan.actors * ACTOR_BYTES
    free = max(0, sum(node.memory for node in nodes) - used)
    later = int(free / (ACTOR_BYTES + weights * PLAYER_BYTES))
    return replace(plan, max_actors=min(plan.max_actors, plan.actors + later))


def _with_short_calls(plan: Plan, workload: Workload) -> Plan:
    """A run can only stop between calls, and a large network takes a CPU long."""
    most = {}
    for phase in workload.phases:
        speed = phase.cost.samples_per_second * plan.threads_in(phase) * len(plan.homes)
        seconds = phase.cost.samples_per_update / speed + workload.weights * CPU_SECONDS_PER_WEIGHT
        most[phase.name] = max(1, int(MAX_CALL_SECONDS / seconds))
    return replace(plan, most_updates_per_call=most)
