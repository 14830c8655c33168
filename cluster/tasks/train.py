"""Training starts here, for a new run and for one that is resumed."""

from collections.abc import Mapping
from typing import Any

from playfield.cluster.caller import Caller
from playfield.cluster.driver.training import start_new
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import require_trust
from playfield.cluster.run.recorded_dataset import check_new_dataset
from playfield.cluster.run.resolve import resolve_config, snapshot_of
from playfield.cluster.run.saved import refuse_other_changes, saved_settings, written_config
from playfield.cluster.tasks.resume import resume_training, without_replaced
from playfield.cluster.tasks.stages import train_in_stages
from playfield.learners.core.config.build import build_config, read_file


def train_run(settings: Mapping[str, Any], out: str | None, caller: Caller) -> RunFolder:
    """Train a new run, and return its folder. Input is checked before anything slow begins."""
    config = resolve_config(settings)
    settings = {**settings, "code": config.code}  # so that every stage has the same snapshot
    run = RunFolder.new(config, out)
    run.check_unused()
    if config.record:
        check_new_dataset(config.record, run)
    if config.lacks_dataset:
        train_in_stages(settings, run, caller)
    else:
        start_new(settings, run, caller)
    return run


def resume_run(
    place: str,
    checkpoint: str,
    changes: Mapping[str, Any],
    caller: Caller,
    reschedule: bool = False,
    update_code: bool = False,
) -> None:
    """Go on with a run, whatever stage it stopped in."""
    run = RunFolder.to_resume(place)
    run.check_is_run()
    with run.lock():
        if run.checkpoint_names():
            saved = build_config(saved_settings(run, run.checkpoint(checkpoint)))
        else:
            saved = written_config(run)
        refuse_other_changes(saved, changes, saved.resumable(), "resume")
        if update_code:
            changes = {**changes, "code": snapshot_of(saved)}
        if run.checkpoint_names() or not saved.lacks_dataset:
            resume_training(run, checkpoint, changes, caller, reschedule)
            return
        # Until it has its dataset, a run keeps only the settings that it was given.
        given = without_replaced(read_file(run.config_file), changes)
        settings = given | dict(changes)
        require_trust(run, build_config(settings), given.keys() - changes.keys(), writes=True)
        caller.terminal.print(f"{run.place} stopped before it had its dataset")
        train_in_stages(settings, run, caller, changes)
