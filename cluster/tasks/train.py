"""The commands that train: a new run, and `resume`."""

from collections.abc import Mapping
from typing import Any

from playfield.cluster.cli.terminal import Terminal
from playfield.cluster.driver.training import start_new
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import open_code, require_trust
from playfield.cluster.run.recorded_dataset import check_new_dataset
from playfield.cluster.run.resolve import resolve_config
from playfield.cluster.tasks import resume as resuming
from playfield.cluster.tasks.stages import train_in_stages
from playfield.learners.core.config.build import build_config, read_file
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError, PluginError


def train(settings: Mapping[str, Any], out: str | None) -> int:
    """Train a new run, and return the exit code. Input is checked before anything slow begins."""
    config = resolve_config(settings)
    settings = {**settings, "code": config.code}  # so that every stage has the same snapshot
    run = RunFolder.new(config, out)
    run.check_unused()
    if config.record:
        check_new_dataset(config.record, run)
    return train_in_stages(settings, run) if config.lacks_dataset else start_new(settings, run)


def resume(path: str, name: str, changes: Mapping[str, Any], reschedule: bool = False) -> int:
    """Go on with a run, whatever stage it stopped in, and return the exit code."""
    run = RunFolder.to_resume(path)
    if not run.config_file.exists():
        advice = f"; resume {run.path / 'source'}" if (run.path / "source").is_dir() else ""
        raise InputError(f"{path} is not a run folder: it has no config.yaml{advice}")
    with run.lock():
        if run.checkpoint_names() or not _as_written(run).lacks_dataset:
            return resuming.resume(run, name, changes, reschedule)
        # Until it has its dataset, a run keeps only the settings that it was given.
        given = resuming.without_replaced(read_file(run.config_file), changes)
        require_trust(run, build_config(given | dict(changes)), given.keys() - changes, writes=True)
        Terminal().print(f"{run.place} stopped before it had its dataset")
        return train_in_stages(given | dict(changes), run, changes)


def _as_written(run: RunFolder) -> Config:
    settings = read_file(run.config_file)
    open_code(run, settings)
    try:
        return build_config(settings)
    except PluginError:
        raise
    except InputError as error:
        raise InputError(f"{run.config_file} is broken: {error}") from error
