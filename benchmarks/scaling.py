"""Measure what one shard can serve, and what each actor costs the driver. A few minutes.

The driver and Ray are the real ones. The actors stand in for a trivial env: they answer at once,
and only copy the weights, so the driver is as busy as they can make it. Beyond 32 actors, several
actors share a process, which to the driver is the same.
"""

import copy
import io
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from playfield.actors.actor import Actor, Collected
from playfield.actors.envs.make import probe
from playfield.actors.interfaces import ActorContext, Weights
from playfield.benchmarks.common import machine
from playfield.cluster.backends.backend import Backend, Resources
from playfield.cluster.backends.connection import open_backend
from playfield.cluster.driver.evaluations import Evaluations
from playfield.cluster.driver.loop import Driver
from playfield.cluster.driver.phases import PhaseSchedule
from playfield.cluster.metrics.monitor import Monitor
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.terminal import Terminal
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.build import build_config
from playfield.learners.core.factories import make_phases, make_runner
from playfield.learners.core.limiters import ReplayRatioLimiter, segments_per_request
from playfield.learners.core.phase import Phase
from playfield.replay.common.handle import Handle, Worker
from playfield.replay.common.stopwatch import Spent
from playfield.replay.prioritized.shard import PrioritizedShard
from playfield.replay.prioritized.table import PrioritizedTable
from playfield.replay.segment import Rollout

SECONDS = 4
PROCESSES = 32
WEIGHT_BYTES = 7_000_000  # of the Nature CNN
VERSIONS_PER_SECOND = 5  # about what a GPU publishes
SETTINGS = {"algo": "rainbow", "preset": "cluster", "address": "local", "eval_episodes": 0}


def rate(job: Callable[[], object], items: int) -> float:
    """Return the items a second that a job gets through, at `items` for each call."""
    started = time.perf_counter()
    count = 0
    while time.perf_counter() - started < SECONDS:
        job()
        count += items
    return count / (time.perf_counter() - started)


def one_shard(backend: Backend) -> None:
    """Time a shard. One client at a time calls it through Ray, so transfers are included."""
    config = build_config(SETTINGS)
    rollouts: list[Rollout] = []
    writer = cast(Any, SimpleNamespace(add=rollouts.append, shards=[]))
    actor = Actor(
        config, partial(make_runner, config), writer, ActorContext(0, 1, range(16), 16), 0
    )
    for _ in range(4):
        actor.collect(config.segment_steps, 0, None)
    segment = rollouts[-1].segment()
    table = make_phases(config, probe(config)[0])[0].table
    assert isinstance(table, PrioritizedTable)
    shard = backend.spawn("shard-0", partial(table.shard, table.capacity, 0, 0), Resources())
    shard.call(Worker.ping).result()
    starts = iter(range(0, 10**12, segment.length))
    draws = 8192

    def insert() -> None:
        shard.call(PrioritizedShard.add, replace(segment, start=next(starts))).result()

    def sample_and_update() -> None:
        sample, _ = shard.call(PrioritizedShard.sample, draws).result()
        assert sample is not None
        shard.call(PrioritizedShard.update, sample.columns["key"], np.ones(draws)).result()

    inserts = rate(insert, 512)
    samples = rate(sample_and_update, draws)
    step_bytes = len(pickle.dumps(segment)) / 512
    sample_bytes = len(pickle.dumps(shard.call(PrioritizedShard.sample, draws).result())) / draws
    print(f"One shard takes {inserts:,.0f} steps a second, of {step_bytes:,.0f} bytes each")
    print(f"  or serves and updates {samples:,.0f} samples, of {sample_bytes:,.0f} bytes each")
    backend.kill(shard)


class Player(Worker):
    """This stand-in for an actor answers at once."""

    def __init__(self) -> None:
        self._version = 0
        self._weights: Weights | None = None

    def collect(self, rows: int, version: int, weights: Weights | None, *_: float) -> Collected:
        """Copy any new weights, and report steps that were never played."""
        if version != self._version:
            self._version = version
            self._weights = copy.deepcopy(weights)
        return Collected(16 * rows, [], version, Spent())


def drive(
    backend: Backend, actors: list[Handle[Any]], weight_bytes: int
) -> tuple[float, float, float]:
    """Return the steps of a request, and the driver's CPU milliseconds for one request and for one
    version of the weights."""
    config = build_config(SETTINGS | {"minutes": SECONDS / 60})
    counters = Counters()
    # A warm-up that never ends lets the actors run free.
    table = PrioritizedTable(capacity=10**15, batch_size=1, stack=1, gamma=1)
    phase = Phase("train", table, ReplayRatioLimiter(table, 1, warmup_steps=10**15))
    schedule = PhaseSchedule(config, [phase], len(actors), counters)
    workers = cast(Any, SimpleNamespace(actors=actors, shards=[], learners=[None], records=False))
    workers.save = workers.flush = list
    workers.validate = dict
    weights = {"w": np.ones(weight_bytes, np.uint8)}
    terminal = Terminal()
    terminal.file = io.StringIO()
    with tempfile.TemporaryDirectory() as name:
        run = RunFolder(Path(name))
        monitor = Monitor(config, counters, run, terminal)
        evaluations = Evaluations(config, workers, run, monitor, counters)
        driver = Driver(config, backend, workers, schedule, counters, run, evaluations, monitor)
        publishing = 0.0

        def publish_when_due() -> bool:
            nonlocal publishing
            if counters.weights_version <= counters.seconds * VERSIONS_PER_SECOND:
                before = time.process_time()
                driver.publish(weights)
                publishing += time.process_time() - before
            return False

        with monitor.running():
            started = time.process_time()
            driver.train(publish_when_due)
            spent = time.process_time() - started - publishing
    size = 512 * segments_per_request(len(actors))
    requests = counters.env_steps / size
    return size, 1e3 * spent / requests, 1e3 * publishing / counters.weights_version


def main() -> int:
    """Print the figures of a shard, and then those of the driver."""
    print(machine(), flush=True)
    with open_backend(build_config(SETTINGS), Terminal()) as backend:
        one_shard(backend)
        players = [backend.spawn(f"actor-{i}", Player, Resources()) for i in range(PROCESSES)]
        for player in players:
            player.call(Worker.ping).result()
        print("Actors | steps a request | driver's ms for it | with weights | ms a version")
        for count in (1, 2, 4, 8, 16, 32, 100, 1000):
            actors = [players[i % PROCESSES] for i in range(count)]
            size, bare, _ = drive(backend, actors, weight_bytes=1)
            _, each, put = drive(backend, actors, WEIGHT_BYTES)
            print(f"{count:,} | {size:,} | {bare:.2f} | {each:.2f} | {put:.1f}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
