"""The settings of a run that was saved, possibly by someone else or by an earlier release."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from playfield.actors.envs.interfaces import EnvSpec
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.ownership import RECORD_FILE, follow_moves, open_code, require_trust
from playfield.learners.core.checkpoint import MANIFEST, Checkpoint
from playfield.learners.core.config.build import build_config, changed, completed, read_file
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError, PluginError
from playfield.replay.datasets.dataset import Dataset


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


def open_run(
    place: str,
    name: str = "latest",
    changes: Mapping[str, Any] | None = None,
    also_used: Collection[str] = (),
    learner: bool = False,
) -> tuple[Checkpoint, Config]:
    """Open a checkpoint to read, with the user's `changes` to its settings. The caller may run the
    code that they name. Of the hosts and paths, it may act on those that are `also_used` alone."""
    run = RunFolder.to_read(place, learner)
    checkpoint = run.checkpoint(name)
    config = changed(saved_settings(run, checkpoint), changes or {})
    require_trust(run, config, also_used)
    return checkpoint, config


def check_config_file(path: Path, settings: Mapping[str, Any], given: Collection[str]) -> None:
    """A config file inside a run folder is as much that run's word as its checkpoints are."""
    # A project of the user's own may have a config.yaml too, but none of these beside it.
    signs = "metrics.jsonl", RECORD_FILE, "source/config.yaml", f"checkpoints/*/{MANIFEST}"
    for file in (path.absolute(), path.resolve()):
        run = RunFolder(file.parent)
        if file == run.config_file and any(any(run.path.glob(sign)) for sign in signs):
            unasked = {name: value for name, value in settings.items() if name not in given}
            open_code(run, unasked)  # before building the config imports anything
            require_trust(run, build_config(settings), unasked.keys())


def remarks_on_upgrade(checkpoint: Checkpoint, config: Config, spec: EnvSpec) -> Iterator[str]:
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
        return dataset is not None and Dataset(Path(dataset)).header.source.startswith("Minari ")
    return False
