"""A config is built from a preset, a config file and flags, and then checked."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError

from playfield.actors.keywords import without_repeats
from playfield.actors.settings import Mark, Settings
from playfield.learners.core.algorithm import Algorithm
from playfield.learners.core.config.composed import Config
from playfield.learners.core.registry import ALGORITHMS, find_algorithm
from playfield.replay.common import plugins
from playfield.replay.common.errors import InputError, unknown

Checked = TypeVar("Checked", bound=Settings)
MAX_FILE_BYTES = 1_000_000
# What a run that was saved without these settings did in their place.
_AS_BEFORE_THEY_EXISTED = {
    "image_bytes": True,
    "scale_inputs": False,
    "normalize_values": False,
    "eval_every_steps": 0,
}
# What release 0.1.0 wrote for every env, where these settings are now automatic.
FORMER_DEFAULTS = {"grayscale": True, "frame_skip": 4, "max_noops": 30, "max_episode_steps": 27000}


def read_file(path: Path, lists: bool = False) -> dict[str, Any]:
    """Return the settings in a YAML file, which may have `lists` of values if it is for a grid.
    Values stay text until their field's type reads them."""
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
        is_named = isinstance(key, yaml.ScalarNode)
        name = key.value.strip().lower().replace("-", "_") if is_named else ""
        if name in settings:
            raise InputError(f"{where}: {name} is set twice")
        if not is_named:
            raise InputError(f"{where}: each key should be the name of a setting")
        seen: set[yaml.Node] = set()
        if not isinstance(value, yaml.SequenceNode):
            settings[name] = _setting_value(name, value, where, seen)
        elif lists:
            settings[name] = [_setting_value(name, each, where, seen) for each in value.value]
        else:
            raise InputError(f"{where}: {name} has a list, but a run's own file has one value each")
    return settings


def _setting_value(name: str, node: yaml.Node, where: str, seen: set[yaml.Node]) -> str | None:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else str(node.value)
    if name != "env_kwargs":
        raise InputError(f"{where}: settings are flat `key: value` or `key: [value, value]` lines")
    try:
        return json.dumps(_json_value(node, seen))
    except (ValueError, LookupError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{where}: in env_kwargs, {error}") from error


def _json_value(node: yaml.Node, seen: set[yaml.Node]) -> Any:
    """Return what a YAML node holds, in JSON's types. Raise ValueError if it has no such form."""
    if node in seen:  # a few aliases of aliases can stand for gigabytes
        raise ValueError("aliases are not supported")
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        return [_json_value(each, seen) for each in node.value]
    if isinstance(node, yaml.MappingNode):
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise ValueError("each key should be a name")
        return without_repeats([(key.value, _json_value(each, seen)) for key, each in node.value])
    if node.tag.endswith((":null", ":bool", ":int", ":float")):
        return yaml.SafeLoader("").construct_object(node)
    if isinstance(node, yaml.ScalarNode) and node.style is None:
        with suppress(ValueError):
            return json.loads(node.value)  # such as 1e-3, which PyYAML takes for text
    return node.value


def build_config(given: Mapping[str, Any], default_preset: str = "quick") -> Config:
    """Lay the user's settings over the preset, and check them. A plug-in algorithm is imported."""
    algorithm = algorithm_in(given)
    kind = algorithm.Config
    settings = {}
    for name, value in given.items():
        if name not in kind.model_fields:
            raise unknown("setting", name, kind.model_fields)
        settings[name] = _tidy(kind, name, value)
    if default_preset not in algorithm.presets:
        default_preset = next(iter(algorithm.presets))
    settings["preset"] = str(settings.get("preset") or default_preset)
    if settings["preset"] not in algorithm.presets:
        raise unknown("preset", settings["preset"], algorithm.presets)
    preset = algorithm.preset(settings["preset"])
    for name in preset.keys() - kind.model_fields.keys():
        raise InputError(
            f"the preset {settings['preset']!r} of {type(algorithm).__name__} sets {name}, which "
            f"its Config, {kind.__name__}, does not have"
        )
    if _is_from_a_run(given):  # which keeps its own recipe, whatever its preset has gained since
        preset |= kind.added_defaults()
    budgets = kind.marked(Mark.BUDGET)
    if any(settings.get(name) is not None for name in budgets):
        preset |= dict.fromkeys(("steps", *budgets))
    config: Config = validated(kind, preset | settings)
    return config


def _is_from_a_run(settings: Mapping[str, Any]) -> bool:
    """A run's config.yaml has every setting of its release. Nobody gives all of these by hand."""
    return settings.keys() >= {"frame_skip", "max_noops", "segment_steps", "stall_seconds"}


def algorithm_in(settings: Mapping[str, Any]) -> Algorithm[Any]:
    """Return the algorithm that these settings name."""
    name = _tidy(Config, "algo", settings.get("algo"))
    if name is None:
        raise InputError(f"choose an algorithm with --algo: {', '.join(ALGORITHMS)}")
    return find_algorithm(str(name), settings.get("code"))


def _tidy(kind: type[Settings], name: str, value: Any) -> Any:
    """Return a value as its field reads it. The user's own text keeps its letter case."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    may_be_plugin = name in kind.marked(Mark.PLUGIN)
    if may_be_plugin and callable(value):
        return plugins.name_of(value)
    if name == "env" and not isinstance(value, str):
        raise InputError("env should be an id; give your own env one with gymnasium.register")
    if may_be_plugin and isinstance(value, list | tuple):
        raise InputError(f"{name} takes one class or function, which may apply several others")
    if not isinstance(value, str):
        return value
    field = kind.model_fields[name]
    is_text = str in (field.annotation, *get_args(field.annotation))
    is_free_text = is_text and name not in kind.marked(Mark.WORD)
    is_plugin = may_be_plugin and plugins.is_reference(value)
    value = value.strip()
    if not (is_free_text or is_plugin):
        value = value.lower()
    if value == "auto" and field.default is None and not is_free_text:
        return None
    return None if value in ("none", "null") else value


def completed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return all of a saved run's settings. One that came after the run gets the value under which
    the run behaves as it did, and not what a preset now says."""
    fields = algorithm_in(saved).Config.model_fields
    defaults = {
        name: _AS_BEFORE_THEY_EXISTED.get(name, field.get_default(call_default_factory=True))
        for name, field in fields.items()
        if not field.is_required()
    }
    return defaults | dict(saved)


def left_to_the_env(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Make automatic again what a run's env chose, so that its config.yaml suits other envs too.
    A value that has been edited since is the user's, and stays."""
    former = " ".join(f"{name}={value}".lower() for name, value in FORMER_DEFAULTS.items())
    automatic = settings.get("automatic", former if _is_from_a_run(settings) else None)
    chosen = str(automatic or "").split()
    return {
        name: None if f"{name}={value}".lower() in chosen else value
        for name, value in settings.items()
        if name not in Config.marked(Mark.INTERNAL)
    }


def validated(kind: type[Checked], settings: Mapping[str, Any]) -> Checked:
    """Build a section of settings, or raise an InputError that names the first bad one."""
    try:
        return kind(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        subject = f"{problem['loc'][0]} = {problem['input']!r}: " if problem["loc"] else ""
        raise InputError(subject + reason) from error


def changed(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """Lay a command's flags over a saved run's settings. Some may be another algorithm's."""
    saved = completed(saved)
    for name in changes:
        if name not in saved:
            raise InputError(f"--{name.replace('_', '-')} is not a setting of {saved['algo']}")
    config = build_config({**saved, **changes})
    # What `auto` means for these was settled when the run began.
    unset = [name for name in config.marked(Mark.FITTED) if getattr(config, name) is None]
    return config.model_copy(update={name: saved[name] for name in unset})
