"""A run goes on from any stage, on any machine that can hold it."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from playfield.actors.recording import header_at
from playfield.actors.settings import Mark
from playfield.cluster.backends.backend import Resources
from playfield.cluster.backends.connection import open_backend
from playfield.cluster.caller import Caller
from playfield.cluster.driver.training import Training
from playfield.cluster.run.experiment import Experiment, examine
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import read_record, require_trust
from playfield.cluster.run.provenance import read_provenance
from playfield.cluster.run.recorded_dataset import branch_dataset, other_owner
from playfield.cluster.run.saved import remarks_on_saved, saved_settings
from playfield.learners.core.checkpoint import Checkpoint, Counters
from playfield.learners.core.config.build import build_config, changed, completed, read_file
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError
from playfield.replay.common.text import storable, with_secrets_of

# A flag of one of these groups replaces the whole group.
_GROUPS: tuple[dict[str, Any], ...] = (
    {"steps": None, "minutes": None},
    {"inline": False, "address": None, "nodes": None},
)
# What a run gives up, in this order, on a machine that is too small for it.
_CONCESSIONS: tuple[dict[str, Any], ...] = (
    {},
    {"shards": None},
    {"shards": None, "actors": None, "learner_threads": None},
    {"shards": None, "actors": None, "learner_threads": None, "learners": 1},
    {"shards": None, "actors": None, "learner_threads": None, "learners": 1}
    | {"device": "auto", "actor_device": "auto"},
)


def resume_training(
    run: RunFolder, name: str, changes: Mapping[str, Any], caller: Caller, reschedule: bool = False
) -> None:
    """Go on from a checkpoint. A budget in `changes` replaces the run's, and counts from the run's
    very start. The caller holds the run's lock."""
    checkpoint = run.checkpoint(name) if run.checkpoint_names() or name != "latest" else None
    saved = saved_settings(run, checkpoint)
    config = settings_to_resume(run, checkpoint, saved, changes)
    counters = Counters()
    # A broken file is named before anything starts.
    deque(chain(run.metrics(), run.scores(), read_provenance(run)), maxlen=0)
    if checkpoint:
        checkpoint.verify()
        counters = _counters_to_resume(run, checkpoint, build_config(saved), config, reschedule)
    experiment = examine(config, has_learned=counters.updates > 0)
    remarks = [*remarks_on_saved(checkpoint, config, experiment.spec)] if checkpoint else []
    if not checkpoint:
        remarks.append(f"{run.place} stopped before its first save, so it starts over")
    experiment = _with_own_dataset(experiment, run, "record" in changes, remarks)

    shards = saved["shards"] if checkpoint and checkpoint.has_replay else None
    if shards and config.shards and shards % config.shards:
        *fewer, most = map(str, _divisors(shards))
        counts = f"{', '.join(fewer)} or {most}" if fewer else most
        raise InputError(f"the saved replay would lose steps, unless you give --shards {counts}")

    def check_fit(machine: Resources) -> None:
        _fitted(experiment, [machine], changes, shards)

    with open_backend(config, caller.terminal, check_fit) as backend:
        fitted = _fitted(experiment, backend.nodes(), changes, shards)
        remarks += [
            f"There is no room for {name} = {getattr(experiment.config, name)}, so the run goes on "
            f"with {value or 'auto'}"
            for name, value in fitted.config
            if getattr(experiment.config, name) not in (value, None)
        ]
        caller.terminal.print(*remarks)
        Training(fitted, backend, run, caller).run(True, checkpoint, counters)


def settings_to_resume(
    run: RunFolder,
    checkpoint: Checkpoint | None,
    saved: Mapping[str, Any],
    changes: Mapping[str, Any],
) -> Config:
    """Lay the user's `changes` over the saved settings, once those are known to be the user's."""
    settings = dict(saved)
    record = read_record(run)
    if checkpoint and record.resumed_from == checkpoint.path.name:  # and was killed before a save
        settings |= {name: record.settings.get(name) for name in _GROUPS[0]}
    config = changed(without_replaced(settings, changes), changes)
    require_trust(run, config, settings.keys() - changes.keys(), writes=True)
    config.check_resume(saved)
    if checkpoint and record.settings:
        _refuse_edits(run, record.settings, config)
    # Passwords are not saved, but the run's own URI may have the one for its datasets.
    places = {name: value for name, value in config if value and name in config.marked(Mark.PATH)}
    return config.model_copy(
        update={name: with_secrets_of(run.top.place, value) for name, value in places.items()}
    )


def _refuse_edits(run: RunFolder, written: Mapping[str, Any], config: Config) -> None:
    """An edit of config.yaml would have no effect, and would then be overwritten."""
    in_force = storable(config.model_dump())
    for name, value in build_config(completed(read_file(run.config_file))):
        if name in written and value not in (written[name], in_force.get(name)):
            flag = f"--{name.replace('_', '-')}"
            advice = f"give {flag}" if name in config.resumable() else "start a new run"
            raise InputError(
                f"{run.config_file} was edited to {name} = {value!r}, but a run resumes with the "
                f"settings of its checkpoint; undo that, or {advice}"
            )


def without_replaced(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Reset the settings that would contradict the `changes`."""
    settings = dict(settings)
    for group in _GROUPS:
        if group.keys() & changes.keys():
            settings |= group
    if changes.get("inline"):
        settings |= {"learners": 1, "publish_every_seconds": None}
    if changes.get("device") == "cpu":
        settings["actor_device"] = "auto"
    return settings


def _counters_to_resume(
    run: RunFolder, checkpoint: Checkpoint, before: Config, config: Config, reschedule: bool
) -> Counters:
    done = checkpoint.manifest.counters.model_copy()
    # An unfinished run may still owe updates or its evaluation, whatever its budget.
    if run.finished() and config.progress(done) == 1:
        raise InputError(
            f"{run.place} has used its budget ({config.position(done):,} {config.unit} in "
            f"{done.seconds / 60:.1f} minutes); give a larger total --steps or --minutes"
        )
    if reschedule:
        done.schedule_start = done.budget_start = 0
    elif (config.steps, config.minutes) != (before.steps, before.minutes):
        done.schedule_start = before.schedule_progress(done)
        done.budget_start = config.progress(done)
        if done.schedule_start == 1 and config.final_rate_fraction == 0:
            raise InputError(f"the learning rate of {run.place} has fallen to 0; add --reschedule")
    return done


def _with_own_dataset(
    experiment: Experiment, run: RunFolder, chosen: bool, remarks: list[str]
) -> Experiment:
    """Return the run with a new dataset to record into, if it may not add to its present one."""
    place = experiment.config.record
    protocol = experiment.spec.stored_protocol()
    header = header_at(place) if place else None
    if place is None or header is None:
        if place and not chosen:
            remarks.append(f"{place} is gone, so it starts anew; --record names one that has moved")
        return experiment
    folder = run.path.resolve() / "recorded"
    if owner := other_owner(place, header, run, chosen):
        problem = f"the run {owner} records there"
    elif header.protocol != protocol and header.protocol.get("env") == protocol["env"]:
        problem = "its episodes were played under other rules"
    else:
        return experiment
    if chosen:
        raise InputError(f"record = {place}: {problem}; choose another")
    if experiment.has_recording_phase:  # which learns from all of its episodes
        branch_dataset(place, folder)
    remarks.append(f"{place} is left as it is, since {problem}. This run records into {folder}")
    return replace(experiment, config=experiment.config.model_copy(update={"record": str(folder)}))


def _fitted(
    experiment: Experiment,
    nodes: Sequence[Resources],
    given: Collection[str],
    saved_shards: int | None,
) -> Experiment:
    """Return the run with as many of its workers as these machines can hold."""
    config = experiment.config
    for concession in _CONCESSIONS:
        update = {name: value for name, value in concession.items() if name not in given}
        smaller = replace(experiment, config=config.model_copy(update=update))
        try:
            shards = smaller.plan(nodes).shards
        except InputError as error:
            refusal = error
            continue
        if saved_shards:
            update["shards"] = max(count for count in _divisors(saved_shards) if count <= shards)
        return replace(experiment, config=config.model_copy(update=update))
    raise refusal


def _divisors(shards: int) -> list[int]:
    """Whole shards are merged, and only equal groups of them are sure to fit."""
    return [count for count in range(1, shards + 1) if shards % count == 0]
