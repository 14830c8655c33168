"""A run with plug-ins rehearses one update on the driver, so that a fault shows before any wait."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import safetensors.numpy

from playfield.actors.actor import Actor
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext
from playfield.cluster.backends.host_process import keeping_torch_state
from playfield.cluster.backends.inline import InlineHandle
from playfield.cluster.backends.sharing import dataset_ref
from playfield.learners.core.algorithm import Prepared
from playfield.learners.core.config.composed import Config
from playfield.learners.core.factories import make_phases, make_runner
from playfield.learners.core.phase import fed_table
from playfield.learners.core.worker import LearnerJob
from playfield.replay.common.errors import InputError, PlayfieldError, PluginError, describe
from playfield.replay.common.plugins import is_reference
from playfield.replay.common.stores import store_at


@contextmanager
def blaming_plugins(config: Config) -> Iterator[None]:
    """Turn a failure into one line that names the run's plug-in algorithm or tower, if any."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if not (named := _named_plugins(config)):
            raise
        cause = error.__cause__ if isinstance(error, PlayfieldError) and error.__cause__ else error
        raise PluginError(f"{' with '.join(named)} failed: {describe(cause)}") from cause


def check_plugins(config: Config, spec: EnvSpec, prepared: Prepared) -> int | None:
    """Rehearse a run that has plug-ins, and return the number of its network's weights."""
    if not _named_plugins(config):
        return None
    import torch

    from playfield.learners.nets.encoder import Encoder

    for name, value in config:
        if not isinstance(value, str | int | float | None):  # which flags and files could not hold
            raise InputError(f"{name} = {value!r}: a setting should be a number, a switch or text")
    with blaming_plugins(config), keeping_torch_state():
        if config.lacks_dataset:  # the network may depend on that, but a tower cannot
            Encoder(spec.obs, config)
            return None
        return _rehearse(config, spec, prepared, torch.get_num_threads())


def _named_plugins(config: Config) -> list[str]:
    values = {"algo": config.algo, "tower": config.tower}
    return [f"{name} = {value!r}" for name, value in values.items() if is_reference(value)]


def _rehearse(config: Config, spec: EnvSpec, prepared: Prepared, threads: int) -> int:
    """Play, learn, save and restore once, with one actor and one learner in this process."""
    config = config.model_copy(update={"capture": "never"})
    phases = make_phases(config, spec)
    first = next(phase for phase in phases if phase.in_first_round)
    table = fed_table(phases)
    envs = config.envs_per_actor if table else 1
    rows = table.rows_for_one_batch() if table else 1
    rows_per_shard = 2 * envs * (rows + 1)
    shards = [InlineHandle(table.shard(rows_per_shard, 0, 0))] if table else []
    place = config.dataset_place
    job = LearnerJob(
        config,
        spec,
        seed=0,
        threads=threads,
        shards=shards,
        rows_per_shard=rows_per_shard,
        dataset=dataset_ref(place, store_at(place)) if place else None,
        prepared=prepared.value,
    )
    learner = job.start()
    if len(phases) > 1:
        learner.begin_phase(first.name, threads, None)
    weights, _ = learner.save()

    writer = table.writer(shards, envs) if table else None
    context = ActorContext(0, threads, range(envs), envs)
    with closing(Actor(config, partial(make_runner, config), writer, context, 0)) as actor:
        actor.collect(rows, version=1, weights=weights)
    if first.table:
        learner.train(updates=1, progress=0)
    saved = (safetensors.numpy.load(safetensors.numpy.save(each)) for each in learner.save())
    job.start().restore(*saved)  # as `resume` does, into a new learner
    return sum(array.size for array in weights.values())
