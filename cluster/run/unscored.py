"""A run keeps the weights that it has yet to evaluate, so that its curve gets no gap."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors.numpy

from playfield.actors.interfaces import Weights
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError
from playfield.replay.common.files import write_atomically

_NAME = re.compile(r"(\d{1,18})-(\d{1,18})-(\d{1,18})\.safetensors")  # steps, updates, milliseconds


def keep_unscored(run: RunFolder, points: Sequence[tuple[Counters, Weights]]) -> None:
    """Make these the only points that are kept, each with the weights that the run had there."""
    folder = run.unscored_folder
    files = {_file(run, at): weights for at, weights in points}
    for path, weights in files.items():
        folder.mkdir(exist_ok=True)
        write_atomically(path, safetensors.numpy.save(weights))
    for path in set(folder.glob("*.safetensors")) - files.keys():
        path.unlink()
    if not files and folder.exists():
        folder.rmdir()


def read_unscored(
    run: RunFolder, config: Config, position: int
) -> Iterator[tuple[Counters, Weights]]:
    """Yield the kept points in order, for a run that goes on from `position`. Those are left out
    that it has scored since, or will pass again."""
    scored = {(row.get("eval_env_steps"), row.get("eval_updates")) for row in run.metrics()}
    names = (_NAME.fullmatch(path.name) for path in run.unscored_folder.glob("*"))
    for steps, updates, milliseconds in sorted(tuple(map(int, n.groups())) for n in names if n):
        at = Counters(env_steps=steps, updates=updates, seconds=milliseconds / 1000)
        if position == 0 or config.position(at) > position or (steps, updates) in scored:
            continue
        path = _file(run, at)
        try:
            yield at, safetensors.numpy.load(path.read_bytes())
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is broken; delete it to go on") from error


def _file(run: RunFolder, at: Counters) -> Path:
    name = f"{at.env_steps}-{at.updates}-{round(1000 * at.seconds)}.safetensors"
    return run.unscored_folder / name
