"""A grid checks all of its runs, finds their folders, and then has them trained."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from playfield.cluster.backends.connection import cluster_address, open_backend
from playfield.cluster.backends.inline import InlineBackend
from playfield.cluster.backends.signals import deferred_signals
from playfield.cluster.grid.axes import Combination, axes_of, combinations, seeds_of
from playfield.cluster.grid.folder import GridFolder, inside
from playfield.cluster.grid.scheduler import ClusterScheduler, MachineScheduler, Scheduler
from playfield.cluster.grid.supervisor import Supervisor, Trial
from playfield.cluster.grid.variants import Examiner, shared_preset
from playfield.cluster.terminal import Terminal
from playfield.replay.common.errors import InputError


def run_grid(settings: Mapping[str, Any], out: str | None, terminal: Terminal) -> list[str]:
    """Train every combination of the settings' values, and return the places of the runs."""
    examiner = Examiner(terminal)
    found = [examiner.with_code(each) for each in combinations(settings)]
    seeds = seeds_of(settings, found[0])
    axes = axes_of(found)
    is_on_cluster = _is_on_cluster(found)
    folder = GridFolder(found, out)
    ledger = folder.ledger()

    def pin(preset: str) -> list[Combination]:
        """A combination that names no preset gets the one that the grid began with."""
        return [examiner.pin(each, ledger.preset_of(each.config.algo) or preset) for each in found]

    pinned = pin("quick")
    folder.check(ledger, pinned, axes)
    with ExitStack() as stack:
        scheduler: Scheduler
        if is_on_cluster:
            examiner.variants(pinned)  # names a mistake before the wait for the cluster
            backend = stack.enter_context(open_backend(found[0].config, terminal))
            scheduler = ClusterScheduler(backend)
            pinned = pin(shared_preset(found, backend))
            variants = examiner.variants(pinned, lambda: scheduler.nodes)
        else:
            machine = cache(InlineBackend().nodes)  # which imports torch
            variants = examiner.variants(pinned, machine)
            scheduler = MachineScheduler(machine()[0], all(each.config.inline for each in found))

        ledger = stack.enter_context(folder.claim())
        folder.check(ledger, pinned, axes)
        stems = ledger.enter(variants, axes)
        folder.write(ledger)
        # Seed by seed, so that a grid that is stopped early has tried every variant.
        trials = [Trial(f"{stems[each]}-seed{s}", each, s) for s in seeds for each in variants]
        Supervisor(trials, folder, scheduler, terminal).run(stack.enter_context(deferred_signals()))
    return [inside(folder.place, trial.name) for trial in trials]


def _is_on_cluster(found: Sequence[Combination]) -> bool:
    inline_and_not = {each.config.inline: each.config for each in found}
    addresses = {cluster_address(config) for config in inline_and_not.values()}
    if len(addresses) > 1:
        raise InputError(
            "inline has both values, but a grid cannot train both here and on a cluster"
        )
    return addresses != {None}
