"""A scheduler says whether one more run fits beside those of a grid that are going."""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from typing_extensions import override

from playfield.cluster.backends.backend import Backend, Resources
from playfield.cluster.driver.placement import Plan
from playfield.replay.common.errors import InputError

RUN_BYTES = 3e9  # Ray's processes, and torch in each worker

Planner = Callable[[Sequence[Resources]], Plan]


class Allocation(NamedTuple):
    """A run is confined to these. On a cluster there are none, since Ray shares the machines
    out."""

    cores: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()
    memory: float = 0


class Scheduler(Protocol):
    """A scheduler shares out one machine or a cluster."""

    nodes: list[Resources]  # as they were before any run

    def offer(
        self, planner: Planner, taken: Sequence[Allocation], starting: bool
    ) -> Allocation | None:
        """Return room for a run that is to have as much as it would alone, or None if it must wait.
        `starting` says that another has not yet made its claims."""


class MachineScheduler(Scheduler):
    """Each run has cores and GPUs of its own, and sees no others."""

    def __init__(self, machine: Resources, inline: bool) -> None:
        self.nodes = [machine]
        self._inline = inline
        self._cores = sorted(os.sched_getaffinity(0))[: int(machine.cpus)]
        named = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = named.split(",") if named else [str(n) for n in range(int(machine.gpus))]
        del self._gpus[int(machine.gpus) :]

    @override
    def offer(
        self, planner: Planner, taken: Sequence[Allocation], starting: bool
    ) -> Allocation | None:
        plan = planner(self.nodes)
        cards = len(plan.homes) if plan.device == "cuda" else 0
        cpus = min(self._cores_for(plan, cards), len(self._cores))
        memory = plan.shards * plan.shard_claim.memory + plan.network_bytes + RUN_BYTES
        cores = [n for n in self._cores if not any(n in each.cores for each in taken)]
        gpus = [n for n in self._gpus if not any(n in each.gpus for each in taken)]
        spare = self.nodes[0].memory - sum(each.memory for each in taken)
        if taken and (len(cores) < cpus or len(gpus) < cards or spare < memory):
            return None
        return Allocation(tuple(cores[:cpus]), tuple(gpus[:cards]), memory)

    def _cores_for(self, plan: Plan, cards: int) -> int:
        """A run with GPUs gets their share of the cores, and fits its actors to those."""
        learning = len(plan.homes) * plan.learner_threads
        share = len(self._cores) * cards // len(self._gpus) if cards else 0
        if cards and plan.follows_speeds:
            return max(share, learning + 1)
        playing = 0 if self._inline else plan.actors * plan.actor_claim.cpus
        return max(share, math.ceil(learning + playing))


class ClusterScheduler(Scheduler):
    """A run starts when Ray has as much free as that run would take alone."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.nodes = backend.nodes()

    @override
    def offer(
        self, planner: Planner, taken: Sequence[Allocation], starting: bool
    ) -> Allocation | None:
        if starting:
            return None
        alone = planner(self.nodes)
        try:
            now = planner(self._backend.nodes())
        except InputError:
            return None
        fits = (
            now.learner_threads >= alone.learner_threads
            and now.actors >= alone.actors
            and now.actor_claim.cpus >= alone.actor_claim.cpus
        )
        # With none of ours going, what is missing is not about to come back.
        return Allocation() if now.device == alone.device and (fits or not taken) else None
