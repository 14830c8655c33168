"""A run that learns from a dataset takes its env from there, and must match it."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from playfield.actors.config import ENV_SETTINGS, EnvConfig, is_cfg
from playfield.actors.envs.interfaces import EnvSpec
from playfield.cluster.datasets.layout import refuse_other_layout
from playfield.cluster.run.ownership import code_settings
from playfield.learners.core.config.composed import Config
from playfield.replay.common import plugins, trust
from playfield.replay.common.errors import InputError, PluginError
from playfield.replay.common.stores import local_path
from playfield.replay.common.text import first_problem
from playfield.replay.datasets.dataset import HEADER, DatasetFolder, Header
from playfield.replay.spec import ObsSpec

_FREE = {"frame_stack", "emulator_threads", "life_loss_ends_return"}  # whatever the data's were
_AUTOMATIC = {"grayscale", "frame_skip", "max_pool", "max_noops"}
FROM_THE_DATA = ENV_SETTINGS - _FREE


def settings_from_dataset(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the env's settings as the dataset has them, and the automatic ones that it settles."""
    assert config.dataset_place is not None
    dataset = DatasetFolder(local_path(config.dataset_place))
    fitted = fitted_settings(config, dataset) | {"frame_stack": dataset.header.obs.stack}
    unset = {name: value for name, value in fitted.items() if getattr(config, name) is None}
    return _env_of(dataset, config, given) | unset


def fitted_settings(config: Config, dataset: DatasetFolder) -> dict[str, Any]:
    """Return the values that the dataset's training episodes give to the automatic settings."""
    training, _ = dataset.split(config.selection)
    return config.fitted_to([each.entry for each in training])


def _env_of(dataset: DatasetFolder, config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the env's settings that the dataset fixes, and refuse others that were `given`."""
    header = dataset.header
    older = as_in_first_release(header)
    units = {"reward_scale": 1, "clip_rewards": header.clipped_rewards}  # of returns, in play too
    if header.env is None:
        if "env" not in given:
            raise InputError(f"{dataset.path} names no env; give --env, with its views and actions")
        refuse_changes(config, given, units, f"{dataset.path} has")
        return units | older
    try:
        played = EnvConfig.model_validate(header.env)
    except ValidationError as error:
        problem = first_problem(error)
        raise InputError(f"{dataset.path / HEADER} is broken: env.{problem}") from error
    _refuse_other_additions(dataset, played, config, given)
    # A dataset may be someone else's, and must not choose what code runs.
    place = str(config.dataset_place)
    unasked = {
        name: value for name, value in code_settings(dict(played)).items() if name not in given
    }
    trust.require(f"dataset {place}", unasked, place)
    if "wrapper" in unasked:
        _check_wrapper_imports(dataset, unasked["wrapper"], config.code)
    fixed = played.model_dump(include=set(FROM_THE_DATA))
    if is_cfg(played.env) and "env" in given:  # the file may have moved
        del fixed["env"]
    fixed |= units
    # A setting that the dataset's env had no use for is judged as for any other run.
    unused = {name for name in _AUTOMATIC if fixed[name] is None} | older.keys()
    fixed = {name: value for name, value in fixed.items() if name not in unused}
    refuse_changes(config, given, fixed, f"{dataset.path} has")
    return fixed | older


def _refuse_other_additions(
    dataset: DatasetFolder, played: EnvConfig, config: Config, given: Mapping[str, Any]
) -> None:
    """Refuse a `given` wrapper or keywords that are not the dataset's. None is a choice here, and
    does not mean automatic."""
    for name in ("env_kwargs", "wrapper"):
        ours = getattr(config, name)
        theirs = getattr(played, name)
        if name in given and ours != theirs:
            raise InputError(f"{name} = {ours!r}, but {dataset.path} has {theirs!r}")


def _check_wrapper_imports(dataset: DatasetFolder, wrapper: str, code: str | None) -> None:
    """Say where a missing wrapper was named, since the user did not give it."""
    try:
        plugins.load("wrapper", wrapper, code)
    except PluginError as error:
        if not isinstance(error.__cause__, ModuleNotFoundError):
            raise
        raise PluginError(
            f"{error}. {dataset.path} was played under that wrapper, and keeps only its name; "
            "work in the folder that holds its module, or install that"
        ) from error.__cause__


def as_in_first_release(header: Header) -> dict[str, Any]:
    """Return the settings that make play match a dataset from before they existed."""
    if header.format_version > 1:
        return {}
    if header.source.startswith("Minari "):
        return {"image_bytes": True, "max_pool": False}
    return {"image_bytes": True}


def refuse_changes(
    config: Config, given: Mapping[str, Any], fixed: Mapping[str, Any], origin: str
) -> None:
    """Refuse a `given` setting that contradicts a `fixed` one."""
    for name, value in fixed.items():
        if name in given and getattr(config, name) not in (value, None):
            raise InputError(f"{name} = {getattr(config, name)!r}, but {origin} {value!r}")


def check_dataset(config: Config, spec: EnvSpec) -> None:
    """Refuse an env that is not the dataset's or has another protocol, and a damaged dataset."""
    if not config.dataset_place:
        return
    dataset = DatasetFolder(local_path(config.dataset_place))
    header = dataset.header
    protocol = spec.stored_protocol()
    pairs: dict[str, tuple[Any, Any]] = {
        "views": (_described(spec.obs), _described(header.obs)),
        "actions": (spec.num_actions, header.num_actions),
        "clipped rewards": (spec.clip_rewards, header.clipped_rewards),
    }
    for name, value in header.protocol.items():
        pairs[name] = (protocol.get(name), value)
    for name, (ours, theirs) in pairs.items():
        moved = name == "env" and is_cfg(str(theirs))
        if ours != theirs and not moved:
            raise InputError(
                f"{config.env} has {name} {ours!r}, but {config.dataset_place} has {theirs!r}"
            )
    refuse_other_layout(dataset, config)
    dataset.verify()


def _described(obs: ObsSpec) -> list[str]:
    return [view.describe() for view in obs.views]
