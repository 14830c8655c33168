"""The settings that a run takes from its dataset, and from the run that it fine-tunes."""

import json
from collections.abc import Iterator, Mapping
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
from replay.stores import local_path

_FREE = {"frame_stack", "emulator_threads", "life_loss_ends_return"}  # whatever the data's were
_FOR_THE_SOURCE = {"seed", "minutes", "inline", "address", "actors", "learner_threads", "device"}
_FOR_THE_SOURCE |= {"precision", "video", "eval_episodes", "log_every_seconds", "stall_seconds"}
_FOR_THE_SOURCE |= {"nodes", "wait_minutes"}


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
        kept = ["dataset", "first_episodes", "hold_out_every"]
        kept += [*EnvConfig.model_fields, *config.play_settings]
        settings = {name: saved[name] for name in kept} | settings | fixed
        config = build_config(settings, default_preset)
    if bool(config.parent) != (config.preset == "finetune"):
        raise InputError(
            f"preset = {config.preset}: --finetune and the preset `finetune` go only together, "
            "since its steps are an env's, and the others' are updates"
        )
    if isinstance(config, DatasetConfig) and config.dataset:
        dataset = Dataset(local_path(config.dataset))
        training, _ = dataset.split(config.first_episodes, config.hold_out_every)
        fitted = config.fitted_to([entry for _, entry in training])
        fitted["frame_stack"] = dataset.header.obs.stack
        settings |= _env_of(dataset, config, settings)
        settings |= {name: value for name, value in fitted.items() if getattr(config, name) is None}
        config = build_config(settings, default_preset)
    return config


def parent_of(config: RunConfig) -> Checkpoint | None:
    """What a run that fine-tunes starts from."""
    return RunFolder.to_read(config.parent, True).checkpoint() if config.parent else None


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
    header = Dataset(local_path(config.dataset)).header
    protocol = json.loads(json.dumps(spec.protocol))  # as a header holds it
    pairs = {
        "views": tuple([(v.shape, v.binary) for v in obs.views] for obs in (spec.obs, header.obs)),
        "actions": (spec.num_actions, header.num_actions),
        "clipped rewards": (spec.clip_rewards, header.clipped_rewards),
    } | {name: (protocol.get(name), value) for name, value in header.protocol.items()}
    for name, (ours, theirs) in pairs.items():
        moved = name == "env" and str(theirs).lower().endswith(".cfg")
        if ours != theirs and not moved:
            raise InputError(
                f"{config.env} has {name} {ours!r}, but {config.dataset} has {theirs!r}"
            )


def data_lines(config: RunConfig) -> Iterator[str]:
    if isinstance(config, DatasetConfig) and config.dataset:
        dataset = Dataset(local_path(config.dataset))
        training, held_out = dataset.split(config.first_episodes, config.hold_out_every)
        returns = [entry.total_reward for _, entry in training]
        yield (
            f"Dataset: {len(training):,} episodes, {sum(e.steps for _, e in training):,} steps of "
            f"{config.dataset}, with {'clipped ' * dataset.header.clipped_rewards}returns from "
            f"{min(returns):g} to {max(returns):g}; {len(held_out):,} more are held out"
        )
        yield from config.remarks_on(returns)


def source_of(
    config: DatasetConfig, given: Mapping[str, Any], dataset: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a run that records `dataset`, and of the run that then learns from it."""
    env = set(EnvConfig.model_fields)
    source = config.source | config.model_dump(include=(env | _FOR_THE_SOURCE) & {"env", *given})
    source["record"] = str(dataset)
    source["steps"] = config.source_steps or build_config(config.source).steps
    own = {name: value for name, value in given.items() if name not in env - _FREE}
    return source, own | {"env": config.env, "dataset": str(dataset)}
