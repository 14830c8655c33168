"""Training a run and resuming one. Each checks its input before it starts anything slow."""

import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from actors.interfaces import EnvSpec
from cluster.backend import Resources
from cluster.connection import open_backend
from cluster.origins import (
    default_preset,
    examine,
    resolve,
    source_of,
    with_dataset,
)
from cluster.placement import make_plan
from cluster.run_folder import RunFolder
from cluster.terminal import Terminal
from cluster.training import Training
from learners.algorithm import Demonstrator
from learners.checkpoint import Checkpoint
from learners.config import RunConfig
from learners.offline import OfflineConfig
from learners.registry import ALGORITHMS
from learners.settings import changed, read_file
from replay.dataset import Dataset
from replay.errors import InputError
from replay.stores import check_place


def _check_fit(config: RunConfig, spec: EnvSpec, frame_bytes: float, machine: Resources) -> None:
    make_plan(config, ALGORITHMS[config.algo].needs(config, spec), frame_bytes, [machine])


def train(settings: Mapping[str, Any], out: str | None) -> int:
    config = resolve(settings)
    run = RunFolder.new(config, out)
    run.check_unused()
    if config.record:
        folder, run_folder = Path(config.record).resolve(), Path(run.place).resolve()
        if folder.is_relative_to(run_folder) or run_folder.is_relative_to(folder):
            raise InputError(f"record = {config.record}: should be apart from the run folder")
        check_place(config.record, "choose another --record")
    if not isinstance(config, OfflineConfig) or config.dataset:
        return _start(config, run, settings)

    dataset, algorithm = run.path.resolve() / "dataset", ALGORITHMS[config.algo]
    if isinstance(algorithm, Demonstrator):
        examine(config)  # a mistake is named before the wait
        algorithm.demonstrate(config, dataset, Terminal())
    elif code := _train_source(config, source_of(config, settings, dataset), run):
        return code
    settings = with_dataset(config, settings, dataset)
    try:
        with run.lock():
            return _start(resolve(settings), run, settings, locked=True)
    except InputError as error:
        raise InputError(f"{error}; the games are kept, for {_flags_for(str(dataset))}") from error


def _flags_for(dataset: str) -> str:
    return f"--dataset {shlex.quote(dataset)} and another --out"


def _train_source(config: RunConfig, source: Mapping[str, Any], run: RunFolder) -> int:
    Terminal().print(
        f"No --dataset was given, so {source['algo']} first plays {config.env}, and {config.algo} "
        f"then learns from its games, in {source['record']}"
    )
    if code := train(source, str(run.path / "source")):
        again = _flags_for(source["record"])
        Terminal().print(f"Then, or now, {config.algo} can learn from its games with {again}")
    elif not Dataset(Path(source["record"])).parts():
        raise InputError(
            f"{source['algo']} finished no game; give more --source-steps or --minutes, and "
            "another --out"
        )
    return code


def _start(
    config: RunConfig,
    run: RunFolder,
    given: Mapping[str, Any] | None,
    locked: bool = False,
    checkpoint: Checkpoint | None = None,
) -> int:
    """`given` are the user's settings for a new run, whose preset may depend on the machines."""
    (spec, frame_bytes, teacher), terminal = examine(config), Terminal()
    with open_backend(config, terminal, partial(_check_fit, config, spec, frame_bytes)) as backend:
        if given and (preset := default_preset(config, backend)) != "quick":
            config = resolve(given, preset)
            spec, frame_bytes, teacher = examine(config)
        training = Training(config, spec, frame_bytes, backend, run, terminal, teacher)
        return training.run(locked, checkpoint)


def resume(path: str, name: str, changes: Mapping[str, Any]) -> int:
    """A budget in `changes` replaces the run's, and counts from the run's very start."""
    run = RunFolder.to_resume(path)
    if not run.config_file.exists():
        raise InputError(f"{path} is not a run folder: it has no config.yaml")
    with run.lock():
        # A run that was killed before its first save starts over.
        checkpoint = run.checkpoint(name) if run.checkpoint_names() or name != "latest" else None
        settings = dict(checkpoint.manifest.config if checkpoint else read_file(run.config_file))
        for group in (
            {"steps": None, "minutes": None},
            {"inline": False, "address": None, "nodes": None},
        ):
            if group.keys() & changes.keys():
                settings |= group
        if changes.get("inline"):  # which runs one learner
            settings["learners"] = 1
        config = changed(settings, changes)
        config.check_resume(settings)
        if checkpoint:
            checkpoint.verify()
            done = checkpoint.manifest.counters
            # An unfinished run may still owe updates or its evaluation, whatever its budget.
            if run.finished() and config.progress(done) == 1:
                raise InputError(
                    f"{path} has used its budget ({config.position(done):,} {config.unit} in "
                    f"{done.seconds / 60:.1f} minutes); give a larger total --steps or --minutes"
                )
        return _start(config, run, None, locked=True, checkpoint=checkpoint)
