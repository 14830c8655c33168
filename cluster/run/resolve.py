"""A new run's settings are completed from its plug-ins, its dataset and the run it fine-tunes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from playfield.actors.config import ENV_SETTINGS
from playfield.actors.settings import Mark
from playfield.cluster.backends.backend import Backend
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.from_dataset import FROM_THE_DATA, refuse_changes, settings_from_dataset
from playfield.cluster.run.saved import open_run
from playfield.learners.core.checkpoint import Checkpoint
from playfield.learners.core.config.build import build_config
from playfield.learners.core.config.composed import Config
from playfield.learners.core.registry import algorithm_of
from playfield.replay.common import plugins
from playfield.replay.common.errors import InputError

# A run that records another's dataset takes these of that run's settings, beside the env's.
_FOR_THE_SOURCE = {"seed", "minutes", "inline", "address", "nodes", "wait_minutes", "actors"}
_FOR_THE_SOURCE |= {"learner_threads", "device", "precision", "video", "eval_episodes"}
_FOR_THE_SOURCE |= {"actor_device", "log_every_seconds", "stall_seconds"}


def default_preset(config: Config, backend: Backend) -> str:
    """Return `cluster` on a cluster with a free GPU that the run may use, and otherwise `quick`."""
    usable = backend.is_cluster and config.device != "cpu"
    return "cluster" if usable and any(node.gpus >= 1 for node in backend.nodes()) else "quick"


def resolve_config(given: Mapping[str, Any], preset: str = "quick") -> Config:
    """Build the config, with all that follows from the folders and the code that it names.

    Settings that already have a `code` keep that snapshot, so that all stages of a run share one.
    """
    settings = dict(given)
    config = build_config(settings, preset)
    parents_code = None
    if config.parent:
        preset = "finetune"
        settings, parents_code = _with_parents_settings(config, settings)
        config = build_config(settings, preset)
    if "finetune" in algorithm_of(config).presets and bool(config.parent) != (
        config.preset == "finetune"
    ):
        raise InputError(
            f"preset = {config.preset}: --finetune and the preset `finetune` go only together, "
            "since its steps are an env's, and the others' are updates"
        )
    if config.dataset_place:
        settings |= settings_from_dataset(config, settings)
        config = build_config(settings, preset)
    if not plugins.find_snapshot(config.code):
        try:
            code = snapshot_of(config)
        except InputError:  # a parent's plug-ins need not be here any more
            if parents_code is None:
                raise
            code = parents_code
        config = build_config(settings | {"code": code}, preset)
    return config


def snapshot_of(config: Config) -> str | None:
    """Take a snapshot of the config's plug-ins as their files are now, and return its hash."""
    named = {name: getattr(config, name) for name in config.marked(Mark.PLUGIN)}
    return plugins.take_snapshot(named)


def _with_parents_settings(
    config: Config, given: dict[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """Return the settings with those that come from the parent, and the hash of its code."""
    assert config.parent is not None
    _, parent = open_run(config.parent, also_used={"dataset"} - given.keys())
    if parent.algo != config.algo:
        raise InputError(f"finetune = {config.parent}: that is a run of {parent.algo}")
    saved = parent.model_dump()
    fixed = {name: saved[name] for name in config.marked(Mark.INHERITED)}
    refuse_changes(config, given, fixed, f"{config.parent} was trained with")
    kept = {"dataset", *vars(config.selection), *ENV_SETTINGS, *config.marked(Mark.PLAY)}
    return {name: saved[name] for name in kept & saved.keys()} | given | fixed, parent.code


def parent_of(config: Config) -> Checkpoint | None:
    """Return the checkpoint that a run starts from, if it fine-tunes."""
    return RunFolder.to_read(config.parent, True).checkpoint() if config.parent else None


def with_dataset(config: Config, given: Mapping[str, Any], dataset: Path) -> dict[str, Any]:
    """Return the settings for learning from a dataset that was just recorded with these."""
    own = {name: value for name, value in given.items() if name not in FROM_THE_DATA}
    # What names code stays the user's own word, and so needs no trust in the dataset.
    named = {"env", "env_kwargs", "code", "automatic", *config.marked(Mark.PLUGIN)}
    return own | config.model_dump(include=named) | {"dataset": str(dataset)}


def source_of(config: Config, given: Mapping[str, Any], dataset: Path) -> dict[str, Any] | None:
    """Return the settings of the run that records `dataset`, if the algorithm has one do that."""
    source = algorithm_of(config).source_run(config)
    if source is None:
        return None
    passed_on = ((ENV_SETTINGS | _FOR_THE_SOURCE) & given.keys()) | {"env"}
    # Its steps are always given, so that a budget of minutes does not replace them.
    own = {"record": str(dataset), "steps": build_config(source).steps, "eval_every_steps": 0}
    if config.wrapper:  # the dataset must be played under the very same one
        own["code"] = config.code
    return source | config.model_dump(include=set(passed_on)) | own
