"""A trained agent plays a number of episodes on actors, into a new dataset."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from playfield.actors import seeds
from playfield.actors.envs.make import probe
from playfield.actors.evaluation import Evaluator
from playfield.actors.recording import header_of, recording
from playfield.cluster.backends.backend import Resources
from playfield.cluster.backends.connection import open_backend
from playfield.cluster.backends.sharing import share
from playfield.cluster.backends.signals import deferred_signals
from playfield.cluster.datasets.inspection import summary_line
from playfield.cluster.driver.placement import share_of_a_core
from playfield.cluster.driver.shutdown import close_all, watch_envs
from playfield.cluster.driver.workers import START_SECONDS
from playfield.cluster.run.saved import open_run, remarks_on_saved
from playfield.cluster.tasks.evaluate import check_episodes
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.composed import Config
from playfield.learners.core.factories import make_runner
from playfield.replay.common import clock
from playfield.replay.common.errors import InputError, PlayfieldError, WorkerLostError
from playfield.replay.common.handle import Future, Handle
from playfield.replay.common.stores import check_place, store_at


def record_run(
    place: str,
    name: str,
    out: str,
    episodes: int,
    seed: int,
    changes: Mapping[str, Any],
    terminal: Terminal,
) -> None:
    """Write a dataset of a checkpoint's play, with these `changes` to how and where it plays."""
    check_episodes(episodes, seed)
    check_place(out, "choose another --out")
    # The run's own cluster and counts may be long gone.
    afresh: dict[str, Any] = {"inline": False, "address": None, "actors": None, "device": "cpu"}
    afresh |= {"nodes": None, "learners": 1}
    checkpoint, config = open_run(place, name, afresh | dict(changes), also_changed=afresh)
    weights = checkpoint.read("weights")
    spec, _ = probe(config)
    source = f"{config.algo} after {config.position(checkpoint.manifest.counters):,} {config.unit}"
    policy = partial(make_runner, config)
    terminal.print(*remarks_on_saved(checkpoint, config, spec))

    with ExitStack() as stack:
        stack.enter_context(checkpoint.loading())
        backend = stack.enter_context(
            open_backend(config, terminal, lambda machine: _share(config, machine.cpus, episodes))
        )
        stack.enter_context(recording(out, header_of(config, spec, source)))
        build = partial(Evaluator, config, policy, 1, share(backend, "record", out))
        count, claim = _share(config, sum(node.cpus for node in backend.nodes()), episodes)
        actors = [backend.spawn(f"recorder-{i}", build, claim) for i in range(count)]
        signals = stack.enter_context(deferred_signals())
        stack.enter_context(watch_envs(backend, config.stall_seconds, signals))
        stack.callback(close_all, backend, actors)  # which records the episodes in play
        terminal.print(f"Recording {config.describe_evaluation(episodes)} on {count} actor(s)")
        # Episodes are assigned beforehand, so that short ones cannot crowd out long ones.
        stored = backend.put(weights)
        calls: dict[Future[Any], Handle[Evaluator]] = {}
        for i, actor in enumerate(actors):
            own = len(range(i, episodes, count)), seeds.derive(seed, "recording", i)
            calls[actor.call(Evaluator.start, stored, *own, False)] = actor
        advance = stack.enter_context(terminal.bar("episodes", episodes * config.players))
        deadline = clock.now() + START_SECONDS
        shown = 0
        while calls and not signals:
            try:
                for future in backend.wait(list(calls), timeout=0.5):
                    actor = calls.pop(future)
                    deadline = clock.now() + config.stall_seconds
                    if not signals and future.result() is None:
                        calls[actor.call(Evaluator.advance)] = actor
                if clock.now() > deadline:
                    raise WorkerLostError("an actor stalled")
            except WorkerLostError as error:
                raise PlayfieldError(f"{error}; any finished episodes are in {out}") from error
            if terminal.is_terminal:
                finished = len(store_at(out).sizes()) - 1  # each episode is a part
                advance(finished - shown)
                shown = finished
        if signals:
            raise KeyboardInterrupt(signals[0])
    terminal.print(summary_line(out))


def _share(config: Config, cpus: float, episodes: int) -> tuple[int, Resources]:
    """Return how many actors to start, and what each claims."""
    count = min(config.actors or (1 if config.inline else max(1, int(cpus))), episodes)
    if each := share_of_a_core(count, cpus):
        return count, Resources(cpus=each)
    raise InputError(f"actors = {count} needs more CPUs than the {cpus:g} that are free")
