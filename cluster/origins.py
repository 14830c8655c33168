"""The settings that a run takes from its dataset, and from the run that it fine-tunes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from actors.config import EnvConfig
from actors.interfaces import EnvSpec
from cluster.run_folder import RunFolder
from learners.checkpoint import Checkpoint
from learners.config import RunConfig
from learners.offline import DatasetConfig, FinetuneConfig
from learners.settings import build_config
from replay.dataset import HEADER, Dataset
from replay.errors import InputError

_FREE = {"frame_stack", "emulator_threads", "life_loss_ends_return"}  # whatever the data's were
_FOR_THE_SOURCE = {"seed", "minutes", "inline", "address", "actors", "learner_threads", "device"}
_FOR_THE_SOURCE |= {"precision", "video", "eval_episodes", "log_every_seconds", "stall_seconds"}


def resolve(given: Mapping[str, Any], default_preset: str = "quick") -> RunConfig:
    """`build_config`, with all that follows from the folders that the settings name."""
    settings, config = dict(given), build_config(given, default_preset)
    if parent := parent_of(config):
        assert isinstance(config, FinetuneConfig)
        saved, default_preset = parent.manifest.config, "finetune"
        if saved["algo"] != config.algo:
            raise InputError(f"finetune = {config.finetune}: that is a run of {saved['algo']}")
        fixed = {name: saved[name] for name in config.inherited}
        _refuse_changes(config, settings, fixed, f"{config.finetune} was trained with")
        kept = ["env", "hold_out_every", *config.play_settings]
        kept += [] if config.dataset else ["dataset", "first_episodes"]
        settings = {name: saved[name] for name in kept} | settings | fixed
        config = build_config(settings, default_preset)
    if isinstance(config, DatasetConfig) and config.dataset:
        dataset = Dataset(Path(config.dataset))
        training, _ = dataset.split(config.first_episodes, config.hold_out_every)
        fitted = config.fitted_to([entry for _, entry in training])
        fitted["frame_stack"] = dataset.header.obs.stack
        settings |= _env_of(dataset, config, settings)
        settings |= {name: value for name, value in fitted.items() if getattr(config, name) is None}
        config = build_config(settings, default_preset)
    return config


def parent_of(config: RunConfig) -> Checkpoint | None:
    """What a run that fine-tunes starts from."""
    return RunFolder(Path(config.parent)).checkpoint() if config.parent else None


def _env_of(dataset: Dataset, config: RunConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    header = dataset.header
    units = {"reward_scale": 1, "clip_rewards": header.clipped_rewards}  # of returns, in play too
    if header.env is None:
        if "env" not in given:
            raise InputError(f"{dataset.path} names no env; give --env, with its views and actions")
        _refuse_changes(config, given, units, f"{dataset.path} has")
        return units
    try:
        played = EnvConfig.model_validate(header.env)
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{dataset.path / HEADER} is broken: env.{problem['loc'][0]}"
        raise InputError(f"{where}: {problem['msg']}") from error
    is_file = played.env.lower().endswith(".cfg")
    # A dataset may be someone else's, and must not choose what code runs.
    if (is_file or ":" in played.env) and "env" not in given:
        raise InputError(
            f"{dataset.path} names the env {played.env!r}, which runs code from this machine; "
            "to allow that, give it as --env too"
        )
    fixed = played.model_dump(exclude=_FREE | ({"env"} if is_file else set())) | units
    _refuse_changes(config, given, fixed, f"{dataset.path} has")
    return fixed


def _refuse_changes(
    config: RunConfig, given: Mapping[str, Any], fixed: Mapping[str, Any], origin: str
) -> None:
    for name, value in fixed.items():
        if name in given and getattr(config, name) not in (value, None):
            raise InputError(f"{name} = {getattr(config, name)!r}, but {origin} {value!r}")


def check_dataset(config: RunConfig, spec: EnvSpec) -> None:
    """Refuse an env that is not the game in the dataset, or has other rules."""
    if not (isinstance(config, DatasetConfig) and config.dataset):
        return
    header = Dataset(Path(config.dataset)).header
    protocol = json.loads(json.dumps(spec.protocol))  # as a header holds it
    pairs = {
        "views": tuple([(v.shape, v.binary) for v in obs.views] for obs in (spec.obs, header.obs)),
        "actions": (spec.num_actions, header.num_actions),
    } | {name: (protocol.get(name), value) for name, value in header.protocol.items()}
    for name, (ours, theirs) in pairs.items():
        if ours != theirs and name != "env":
            raise InputError(
                f"{config.env} has {name} {ours!r}, but {config.dataset} has {theirs!r}"
            )


def data_line(config: RunConfig) -> str | None:
    if not (isinstance(config, DatasetConfig) and config.dataset):
        return None
    dataset = Dataset(Path(config.dataset))
    training, held_out = dataset.split(config.first_episodes, config.hold_out_every)
    return (
        f"Dataset: {len(training):,} episodes, {sum(entry.steps for _, entry in training):,} steps "
        f"of {dataset.path}; {len(held_out):,} more are held out"
    )


def source_of(
    config: DatasetConfig, given: Mapping[str, Any], dataset: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a run that records `dataset`, and of the run that then learns from it."""
    env = set(EnvConfig.model_fields)
    source = config.source | config.model_dump(include=(env | _FOR_THE_SOURCE) & {"env", *given})
    source["record"] = str(dataset)
    if config.source_steps:
        source["steps"] = config.source_steps
    own = {name: value for name, value in given.items() if name not in env - _FREE}
    return source, own | {"env": config.env, "dataset": str(dataset)}
