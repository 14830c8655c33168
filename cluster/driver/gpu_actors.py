"""A few large actors can infer on each learner's GPU, and step envs on the cores beside it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from playfield.learners.core.config.composed import Config
from playfield.learners.core.phase import Phase
from playfield.replay.common.errors import InputError
from playfield.replay.common.plugins import is_reference

MAX_ACTORS_PER_GPU = 6  # processes take turns on a GPU, and each needs memory there
CORES_PER_ACTOR = 3  # that one Python thread can keep stepping, beside its other work
MAX_EMULATOR_THREADS = 8
WIDE_ENVS = 64  # half of them take about as long to step as an actor may wait for the GPU
SLOW_NETWORK = 1_000  # the `cpu_speed` of the Nature CNN
FAST_NETWORK = 4_000  # that of the two smallest towers, and of a network without images


@dataclass(frozen=True)
class GpuActors:
    """The first `count` actors of a run are like this. They go to the learners' GPUs in turn."""

    count: int = 0
    cores: float = 0  # that each can keep busy
    emulator_threads: int = 1
    takes_turns: bool = False
    width: int = 1  # of every actor in the run, since all requests are alike


@dataclass(frozen=True)
class GpuHost:
    """This is what the machines and the run offer to actors on a GPU."""

    cores: float  # beside each learner
    is_alone: bool  # no other machine has cores
    most_actors: int  # of one width, that the table has room for
    has_emulator_threads: bool
    network_speed: float  # the config's `cpu_speed`


def plan_gpu_actors(config: Config, phases: Sequence[Phase], host: GpuHost) -> GpuActors:
    """Return the actors that infer on the learners' GPUs, which may be none."""
    if not _is_wanted(config, host):
        return GpuActors()
    count = config.actors or (1 if config.inline else _automatic_count(config, host))
    cores = host.cores / math.ceil(count / config.learners)
    if not host.has_emulator_threads:
        return GpuActors(count, min(cores, 1))
    cores = min(cores, MAX_EMULATOR_THREADS)
    # With more threads than cores, one actor's emulators fill the gaps that another's leave.
    threads = min(math.ceil(1.25 * cores), MAX_EMULATOR_THREADS)
    is_free = host.is_alone and not (config.actors or config.inline)
    width = _width(config, phases, host.most_actors // count) if is_free else 1
    # If every env has a thread, half of them take as long to step as all do.
    takes_turns = width * config.envs_per_actor > threads
    return GpuActors(count, cores, threads, takes_turns, width)


def _is_wanted(config: Config, host: GpuHost) -> bool:
    if config.actor_device != "auto":
        if config.actor_device == "cuda" and host.cores <= 0:
            raise InputError("actor_device is cuda, but the learners leave no core for an actor")
        return config.actor_device == "cuda"
    # A plug-in's policy need not work on a GPU.
    if is_reference(config.algo) or host.cores < 1:
        return False
    if (config.actors or 0) > config.learners * min(MAX_ACTORS_PER_GPU, host.cores):
        return False
    # Where the table admits few actors, each must be fast, and cores are left for its emulators.
    are_few = host.has_emulator_threads and 2 * host.most_actors <= config.learners * host.cores
    return host.network_speed <= SLOW_NETWORK or (are_few and host.network_speed < FAST_NETWORK)


def _automatic_count(config: Config, host: GpuHost) -> int:
    each = math.ceil(host.cores / (CORES_PER_ACTOR if host.has_emulator_threads else 1))
    return min(config.learners * min(each, MAX_ACTORS_PER_GPU), host.most_actors)


def _width(config: Config, phases: Sequence[Phase], most: int) -> int:
    """Return how many actors' envs one can play. What is learned from stays as it was."""
    widths = range(min(most, 4, WIDE_ENVS // config.envs_per_actor), 1, -1)
    limiters = [phase.limiter for phase in phases if phase.has_actors]
    return next((width for width in widths if all(each.suits_width(width) for each in limiters)), 1)
