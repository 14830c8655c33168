"""A run that is given no dataset to learn from first makes one."""

import shlex
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from playfield.actors.settings import Mark
from playfield.cluster.backends.signals import Interrupted
from playfield.cluster.caller import Caller
from playfield.cluster.driver.training import how_to_resume, start_new
from playfield.cluster.run.experiment import examine
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import RECORD_FILE, claim
from playfield.cluster.run.resolve import resolve_config, source_of, with_dataset
from playfield.cluster.tasks.resume import resume_training
from playfield.learners.core.config.composed import Config
from playfield.learners.core.registry import algorithm_of
from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import HEADER, DatasetFolder


def train_in_stages(
    settings: Mapping[str, Any],
    run: RunFolder,
    caller: Caller,
    changes: Mapping[str, Any] | None = None,
) -> None:
    """Make the dataset, or finish making it, and then learn from it.

    `changes` are the flags of a `resume`, which holds the run's lock.
    """
    config = resolve_config(settings)
    if config.dataset_place:  # `resume --dataset`
        start_new(settings, run, caller, locked=True)
        return
    is_new = changes is None
    existed = run.path.exists()
    dataset = run.path.resolve() / "dataset"
    experiment = examine(config, settings)  # a mistake is named before the wait
    with run.lock() if is_new else nullcontext():
        run.write_config(config, only={"algo", "env", "code", *settings})
        claim(run, config, is_new)
        run.sync()
        try:
            _make_dataset(config, settings, run, dataset, caller.for_inner_run(), changes or {})
        except KeyboardInterrupt as stop:
            if not isinstance(stop, Interrupted):  # an inner run has said this itself
                caller.terminal.print(how_to_resume(run))
            raise
        except Exception:
            if is_new and not (dataset / HEADER).exists():
                _remove_unused(run, existed)
            raise
        try:
            start_new(with_dataset(experiment.config, settings, dataset), run, caller, locked=True)
        except InputError as error:
            again = f"--dataset {shlex.quote(str(dataset))} and another --out"
            raise type(error)(f"{error}; the episodes are kept, for {again}") from error


def _make_dataset(
    config: Config,
    settings: Mapping[str, Any],
    run: RunFolder,
    dataset: Path,
    caller: Caller,
    changes: Mapping[str, Any],
) -> None:
    source = source_of(config, settings, dataset)
    if source is None:
        if not (dataset / HEADER).exists():
            algorithm_of(config).make_dataset(config, dataset, caller.terminal)
        return
    folder = run.stage("source")
    if not folder.finished():
        caller.terminal.print(
            f"No --dataset was given, so {source['algo']} first plays {config.env}, and "
            f"{config.algo} then learns from its episodes, in {dataset}"
        )
        with folder.lock():
            if folder.config_file.exists():
                placement = {n: changes[n] for n in config.marked(Mark.PLACEMENT) if n in changes}
                resume_training(folder, "latest", placement | {"record": str(dataset)}, caller)
            else:
                start_new(source, folder, caller, locked=True)
    if all(entry.unfinished for part in DatasetFolder(dataset).index().values() for entry in part):
        raise InputError(
            f"{source['algo']} finished no episode; give more --source-steps or --minutes, and "
            "another --out"
        )


def _remove_unused(run: RunFolder, keep_folder: bool) -> None:
    """Nothing has been played, so the same --out can be tried again."""
    shutil.rmtree(run.code_folder, ignore_errors=True)
    for path in sorted(run.path.rglob("*"), reverse=True):
        if path.name in (".lock", run.config_file.name, RECORD_FILE):
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    if run.mirror:
        run.sync()
    if not (keep_folder or any(run.path.iterdir())):
        run.path.rmdir()
