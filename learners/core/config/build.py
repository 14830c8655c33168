"""From a preset, a config file and flags to one checked config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from playfield.actors.config import Settings
from playfield.learners.core.config.sections import RunConfig
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.common.errors import InputError, unknown

Checked = TypeVar("Checked", bound=Settings)
MAX_FILE_BYTES = 1_000_000
# What a run that was saved without these settings did in their place.
_AS_BEFORE_THEY_EXISTED = {"image_bytes": True, "scale_inputs": False, "normalize_values": False}
# What release 0.1.0 wrote for every env, where these settings are now automatic.
_FORMER_DEFAULTS = "grayscale=true frame_skip=4 max_noops=30 max_episode_steps=27000"


def read_file(path: Path) -> dict[str, Any]:
    """The settings in a YAML file. Values stay text until their field's type reads them."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is too large for a config file (over 1 MB)")
        document = yaml.compose(data, yaml.SafeLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"cannot read the config file {path}: {error}") from error
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} should hold lines of the form `key: value`")
    settings: dict[str, Any] = {}
    for key, value in document.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
            raise InputError(f"{where}: settings are flat `key: value` lines, with one value each")
        name = key.value.strip().lower().replace("-", "_")
        if name in settings:
            raise InputError(f"{where}: {name} is set twice")
        settings[name] = None if value.tag.endswith(":null") else value.value
    return settings


def build_config(given: Mapping[str, Any], default_preset: str = "quick") -> RunConfig:
    """The preset with the user's settings laid over it."""
    name = _tidy(given.get("algo"), keep_case=False)
    if name is None:
        raise InputError(f"choose an algorithm with --algo: {', '.join(ALGORITHMS)}")
    if str(name) not in ALGORITHMS:
        raise unknown("algorithm", str(name), ALGORITHMS)
    algorithm = ALGORITHMS[name]
    fields, settings = algorithm.config_type.model_fields, dict[str, Any]()
    for key, value in given.items():
        if key not in fields:
            raise unknown("setting", key, fields)
        settings[key] = _tidy(value, verbatim := algorithm.config_type.keeps_case(key))
        if settings[key] == "auto" and fields[key].default is None and not verbatim:
            settings[key] = None
    settings["preset"] = str(settings.get("preset") or default_preset)
    if settings["preset"] not in algorithm.presets:
        raise unknown("preset", settings["preset"], algorithm.presets)
    preset = dict(algorithm.presets[settings["preset"]])
    if any(settings.get(name) is not None for name in algorithm.config_type.budgets):
        preset |= dict.fromkeys(("steps", *algorithm.config_type.budgets))
    config: RunConfig = validated(algorithm.config_type, preset | settings)
    return config


def completed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings. One that came after it gets the value under which the run behaves as it
    did, and not what a preset now says."""
    fields = type(build_config({"algo": saved.get("algo")})).model_fields
    defaults = {
        name: _AS_BEFORE_THEY_EXISTED.get(name, field.default)
        for name, field in fields.items()
        if not field.is_required()
    }
    return defaults | dict(saved)


def left_to_the_env(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Make automatic again what a run's env chose, so that its config.yaml suits other envs too.
    A value that has been edited since is the user's, and stays."""
    is_whole = settings.keys() >= {"frame_skip", "max_noops", "segment_steps", "stall_seconds"}
    chosen = settings.get("automatic", _FORMER_DEFAULTS if is_whole else None) or ""
    return {
        name: None if f"{name}={value}".lower() in str(chosen).split() else value
        for name, value in settings.items()
        if name != "automatic"
    }


def validated(kind: type[Checked], settings: Mapping[str, Any]) -> Checked:
    try:
        return kind(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        subject = f"{problem['loc'][0]} = {problem['input']!r}: " if problem["loc"] else ""
        raise InputError(subject + reason) from error


def _tidy(value: Any, keep_case: bool) -> Any:
    if not isinstance(value, str):
        return value
    value = value.strip() if keep_case else value.strip().lower()
    return None if value in ("none", "null") else value


def changed(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> RunConfig:
    """A run's settings with a command's flags, some of which only other algorithms have."""
    saved = completed(saved)
    for name in changes.keys() - saved.keys():
        raise InputError(f"--{name.replace('_', '-')} is not a setting of {saved['algo']}")
    config = build_config({**saved, **changes})
    # What `auto` means for these was settled when the run began.
    unset = [name for name in config.play_settings if getattr(config, name) is None]
    return config.model_copy(update={name: saved[name] for name in unset if name in config.fitted})
