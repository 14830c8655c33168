"""A saved run may be someone else's, or from an earlier release. Its settings are opened here."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.settings import Mark
from playfield.cluster.grid.axes import combinations
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import RECORD_FILE, follow_moves, open_code, require_trust
from playfield.learners.core.checkpoint import MANIFEST, Checkpoint
from playfield.learners.core.config.build import (
    build_config,
    changed,
    completed,
    left_to_the_env,
    read_file,
)
from playfield.learners.core.config.composed import Config
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.common import plugins
from playfield.replay.common.errors import InputError, PluginError, unknown
from playfield.replay.datasets.dataset import DatasetFolder


def saved_settings(run: RunFolder, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Return every setting of the checkpoint, or of config.yaml for a run that has none."""
    saved = checkpoint.manifest.config if checkpoint else read_file(run.config_file)
    open_code(run, saved)
    try:
        settings = build_config(completed(saved)).model_dump()
    except PluginError:
        raise
    except InputError as error:
        if checkpoint:
            raise checkpoint.broken(MANIFEST, str(error)) from error
        raise InputError(f"{run.config_file} is broken: {error}") from error
    if "max_pool" not in saved and _is_from_minari(settings.get("dataset")):
        settings["max_pool"] = False
    return follow_moves(run, settings)


def written_config(run: RunFolder) -> Config:
    """Return the settings of config.yaml, which may be only those that the run was given."""
    settings = read_file(run.config_file)
    open_code(run, settings)
    try:
        return build_config(settings)
    except PluginError:
        raise
    except InputError as error:
        raise InputError(f"{run.config_file} is broken: {error}") from error


def open_run(
    place: str,
    name: str = "latest",
    changes: Mapping[str, Any] | None = None,
    also_used: Collection[str] = (),
    learner: bool = False,
    also_changed: Collection[str] = (),
) -> tuple[Checkpoint, Config]:
    """Open a checkpoint to read, with `changes` to how it plays, and to those `also_changed`.

    The caller may run the code that the settings name. Of the hosts and paths, it may act on
    those that are `also_used` alone.
    """
    run = RunFolder.to_read(place, learner)
    checkpoint = run.checkpoint(name)
    saved = saved_settings(run, checkpoint)
    before = build_config(saved)
    refuse_other_changes(
        before, changes or {}, [*before.marked(Mark.PLAY), *also_changed], "this command"
    )
    config = changed(saved, changes or {})
    require_trust(run, config, also_used)
    return checkpoint, config


def refuse_other_changes(
    config: Config, changes: Collection[str], allowed: Collection[str], command: str
) -> None:
    """Refuse a change to a saved run that this command cannot make."""
    for name in changes:
        if name in allowed:
            continue
        if name in type(config).model_fields:
            raise InputError(f"{command} cannot change {name}, which the run was trained with")
        if any(name in each.Config.model_fields for each in ALGORITHMS.values()):
            raise InputError(f"--{name.replace('_', '-')} is not a setting of {config.algo}")
        raise unknown("setting", name, allowed)


def plugin_config_type(place: str) -> type[Config] | None:
    """Return the class of a run's settings, if the run's algorithm is a plug-in."""
    try:
        run = RunFolder.to_read(place)
        algo = read_file(run.config_file).get("algo")
    except InputError:  # the command says so itself, once its flags are right
        return None
    return type(written_config(run)) if plugins.is_reference(algo) else None


def read_config_file(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a file for `--config`. One that lies in a run folder is as much that
    run's word as its checkpoints are, and needs the same trust."""
    settings = left_to_the_env(read_file(path, lists=True))
    # A project of the user's own may have a config.yaml too, but none of these beside it.
    signs = "metrics.jsonl", RECORD_FILE, "source/config.yaml", f"checkpoints/*/{MANIFEST}"
    for file in (path.absolute(), path.resolve()):
        run = RunFolder(file.parent)
        if file == run.config_file and any(any(run.path.glob(sign)) for sign in signs):
            settings = left_to_the_env(read_file(path))  # a list could hide a plug-in's name
            used = {name: value for name, value in settings.items() if name not in flags}
            open_code(run, used)  # before building the config imports anything
            for each in combinations(settings | dict(flags)):
                require_trust(run, each.config, used.keys())
    return settings


def remarks_on_saved(checkpoint: Checkpoint, config: Config, spec: EnvSpec) -> Iterator[str]:
    """Say what a user should know about playing or resuming this checkpoint now."""
    snapshot = plugins.find_snapshot(config.code)
    if edited := snapshot.edited_files() if snapshot else []:
        yield (
            f"{', '.join(edited)} changed after the run began, so the run's own copy is used; "
            "`resume --update-code` makes the run take yours"
        )
    yield from _remarks_on_upgrade(checkpoint, config, spec)


def _remarks_on_upgrade(checkpoint: Checkpoint, config: Config, spec: EnvSpec) -> Iterator[str]:
    """Say where release 0.1.0 played this checkpoint's env wrongly, and what happens now."""
    from playfield.actors.envs.atari.vector import runs_on_vector_env

    if checkpoint.manifest.format_version > 1:
        return
    start, protocol = f"{checkpoint.path} is from Playfield 0.1.0, which", spec.protocol
    new_limit = protocol["max_episode_steps"] != config.max_episode_steps
    if spec.is_atari and (new_limit or not runs_on_vector_env(config.env)):
        yield (
            f"{start} did not give {config.env} both the Atari protocol and its own wrappers and "
            "limits. It has them now, so its scores may differ"
        )
    if protocol.get("max_pool") is False:
        yield f"{start} pooled two frames in play, unlike its dataset. It sees single frames now"
    if protocol.keys() & {"files", "time_limit_tics"}:
        yield (
            f"{start} did not follow every file and time limit in its scenario's game_args. "
            "They are followed now, so its scores may differ"
        )
    if spec.settings["image_bytes"]:
        yield f"{start} rounded its images to bytes. It still sees them so, and a new run would not"
    if spec.settings["grayscale"] and not (spec.is_atari or config.is_doom):
        yield f"{start} turned its images grey. It still sees them so, and a new run would not"


def _is_from_minari(dataset: str | None) -> bool:
    with suppress(InputError):  # it need not be here any more
        return dataset is not None and DatasetFolder(Path(dataset)).header.source.startswith(
            "Minari "
        )
    return False
