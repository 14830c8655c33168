"""A run that is stopped keeps the weights that it has yet to evaluate, so its curve has no gap."""

import re
from collections.abc import Iterator
from pathlib import Path

import safetensors.numpy

from playfield.actors.interfaces import Weights
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError
from playfield.replay.common.files import write_atomically

_NAME = re.compile(r"(\d{1,18})-(\d{1,18})-(\d{1,18})\.safetensors")  # steps, updates, milliseconds


def keep_unscored(run: RunFolder, at: Counters, weights: Weights) -> None:
    """Write the weights that the run had `at` these counters."""
    run.unscored_folder.mkdir(exist_ok=True)
    write_atomically(_file(run, at), safetensors.numpy.save(weights))


def discard_unscored(run: RunFolder, at: Counters) -> None:
    """Delete the weights of this point, if they were kept."""
    _file(run, at).unlink(missing_ok=True)
    if run.unscored_folder.exists() and not any(run.unscored_folder.iterdir()):
        run.unscored_folder.rmdir()


def read_unscored(
    run: RunFolder, config: Config, position: int
) -> Iterator[tuple[Counters, Weights]]:
    """Yield the kept points, in order, for a run that goes on from `position`. Those that it will
    pass again are deleted."""
    names = (_NAME.fullmatch(path.name) for path in run.unscored_folder.glob("*"))
    for steps, updates, milliseconds in sorted(tuple(map(int, n.groups())) for n in names if n):
        at = Counters(env_steps=steps, updates=updates, seconds=milliseconds / 1000)
        if position == 0 or config.position(at) > position:
            discard_unscored(run, at)
            continue
        path = _file(run, at)
        try:
            yield at, safetensors.numpy.load(path.read_bytes())
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is broken; delete it to go on") from error


def _file(run: RunFolder, at: Counters) -> Path:
    name = f"{at.env_steps}-{at.updates}-{round(1000 * at.seconds)}.safetensors"
    return run.unscored_folder / name
