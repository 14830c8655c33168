"""Measure a shard's memory per transition, and whether it stays level once the ring is full.

The shard is alone in a process, and the figure is the growth of that process's resident memory from
before the shard existed: frames, columns, tree, Python's objects and the allocator's waste. It is
sampled and updated all along, as in training. About 15 minutes.
"""

import argparse
import math
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import psutil

from playfield.actors.actor import Actor
from playfield.actors.envs.make import probe
from playfield.actors.interfaces import ActorContext
from playfield.benchmarks.common import machine, verdict
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.build import build_config
from playfield.learners.core.factories import make_phases, make_runner
from playfield.replay.common.handle import Future
from playfield.replay.prioritized.shard import PrioritizedShard
from playfield.replay.prioritized.table import PrioritizedTable
from playfield.replay.table import ReaderContext

GAMES = ("Pong", "Breakout", "SpaceInvaders", "Qbert", "Seaquest")
LAPS = 3
_shard: list[PrioritizedShard] = []  # in the shard's process


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def _make_shard(table: PrioritizedTable) -> None:
    _shard.append(table.shard(table.capacity, seed=0, incarnation=0))


def _call_shard(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(_shard[0], name)(*args, **kwargs)


class ShardProcess:
    """This is the handle of a shard that is alone in the pool's one process."""

    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start a call to the shard."""
        return self._pool.submit(_call_shard, method.__name__, *args, **kwargs)


def measure(game: str, capacity: int, run: Path | None) -> list[float]:
    """Return the bytes per transition after each lap of the ring. Play is random, or that of
    `run`'s agent."""
    config = build_config({"algo": "rainbow", "env": f"{game}NoFrameskip-v4", "capacity": capacity})
    envs = config.envs_per_actor
    spec, _ = probe(config)
    table = make_phases(config, spec)[0].table
    assert isinstance(table, PrioritizedTable)
    weights = RunFolder(run).checkpoint().read("weights") if run else None
    rng = np.random.default_rng(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        empty = pool.submit(_resident_bytes).result()
        pool.submit(_make_shard, table).result()
        shard = ShardProcess(pool)
        context = ActorContext(0, 1, range(envs), envs)
        actor = Actor(config, partial(make_runner, config), table.writer([shard], envs), context, 0)
        per_call = config.publish_every_updates
        reader = table.reader(ReaderContext(spec.obs, 0, [shard], batches_per_call=per_call))
        laps = []
        for _ in range(LAPS):
            for _ in range(math.ceil(capacity / (envs * config.segment_steps))):
                actor.collect(config.segment_steps, 1, weights)
                used = reader.take(per_call)
                reader.update(used, rng.random(len(used) * table.batch_size))
            items = shard.call(PrioritizedShard.status).result().items
            laps.append((pool.submit(_resident_bytes).result() - empty) / items)
    return laps


def main() -> int:
    """Measure each game, and return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument(
        "--agents",
        type=Path,
        help="a folder of benchmarks.learning: use its agents where it has one",
    )
    args = parser.parse_args()
    print(machine())
    results = []
    for game in GAMES:
        run = args.agents / f"rainbow-{game}NoFrameskip-v4-0" if args.agents else None
        if run is not None and not run.exists():
            run = None
        laps = measure(game, args.capacity, run)
        results.append(laps)
        by_lap = ", ".join(f"{lap:.0f}" for lap in laps)
        print(f"{game}, {'trained' if run else 'random'} play: {by_lap} bytes by lap", flush=True)
    growth = max(100 * (laps[-1] / laps[-2] - 1) for laps in results)
    met = [
        verdict("Mean bytes per transition", fmean(map(max, results)), 700, at_most=True),
        verdict("Largest growth over the last lap (%)", growth, 3, at_most=True),
    ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
