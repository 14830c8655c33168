"""The settings that a run takes from its dataset, and from the run that it fine-tunes."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from playfield.actors.config import EnvConfig, is_cfg, runs_code
from playfield.actors.envs.in_force import refuse_ignored
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.envs.make import probe
from playfield.cluster.backends.backend import Backend, Resources
from playfield.cluster.data.layout import refuse_other_layout
from playfield.cluster.driver.placement import Plan, make_plan
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.saved import open_run, remarks_on_upgrade
from playfield.learners.core.algorithm import Appraiser, Needs
from playfield.learners.core.checkpoint import Checkpoint
from playfield.learners.core.config.build import build_config
from playfield.learners.core.config.dataset import DatasetConfig, FinetuneConfig, OfflineConfig
from playfield.learners.core.config.sections import NetworkConfig, RunConfig
from playfield.learners.core.registry import ALGORITHMS
from playfield.learners.styles.teacher import Teacher, TeacherConfig
from playfield.replay.common import trust
from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import local_path
from playfield.replay.datasets.dataset import HEADER, Dataset, Header

_FREE = {"frame_stack", "emulator_threads", "life_loss_ends_return"}  # whatever the data's were
_AUTOMATIC = {"grayscale", "frame_skip", "max_pool", "max_noops"}
FROM_THE_DATA = EnvConfig.model_fields.keys() - _FREE
_FOR_THE_SOURCE = {"seed", "minutes", "inline", "address", "actors", "learner_threads", "device"}
_FOR_THE_SOURCE |= {"precision", "video", "eval_episodes", "log_every_seconds", "stall_seconds"}
_FOR_THE_SOURCE |= {"nodes", "wait_minutes"}


@dataclass(frozen=True)
class Experiment:
    """A run's settings as they are in force, and what was found by trying its env."""

    config: RunConfig
    spec: EnvSpec
    frame_bytes: float  # compressed
    teacher: Teacher | None = None

    @property
    def needs(self) -> Needs:
        config = self.config
        weights = config.count_weights(self.spec) if isinstance(config, NetworkConfig) else 0
        return replace(ALGORITHMS[config.algo].needs(config, self.spec), weights=weights)

    def plan(self, nodes: Sequence[Resources], may_grow: bool = False) -> Plan:
        return make_plan(self.config, self.needs, self.frame_bytes, nodes, may_grow)


def default_preset(config: RunConfig, backend: Backend) -> str:
    usable = backend.is_cluster and config.device != "cpu"
    return "cluster" if usable and any(node.gpus >= 1 for node in backend.nodes()) else "quick"


def resolve(given: Mapping[str, Any], preset: str = "quick") -> RunConfig:
    """`build_config`, with all that follows from the folders that the settings name."""
    settings, config = dict(given), build_config(given, preset)
    if config.parent:
        assert isinstance(config, FinetuneConfig)
        used = {"env", "dataset"} - settings.keys()
        saved, preset = open_run(config.parent, used=used)[1].model_dump(), "finetune"
        if saved["algo"] != config.algo:
            raise InputError(f"finetune = {config.finetune}: that is a run of {saved['algo']}")
        fixed = {name: saved[name] for name in config.inherited}
        _refuse_changes(config, settings, fixed, f"{config.finetune} was trained with")
        kept = {"dataset", *vars(config.selection), *EnvConfig.model_fields, *config.play_settings}
        settings = {name: saved[name] for name in kept & saved.keys()} | settings | fixed
        config = build_config(settings, preset)
    if bool(config.parent) != (config.preset == "finetune"):
        raise InputError(
            f"preset = {config.preset}: --finetune and the preset `finetune` go only together, "
            "since its steps are an env's, and the others' are updates"
        )
    if isinstance(config, DatasetConfig) and config.dataset:
        dataset = Dataset(local_path(config.dataset))
        fitted = config.fitted_on(dataset) | {"frame_stack": dataset.header.obs.stack}
        settings |= _env_of(dataset, config, settings)
        settings |= {name: value for name, value in fitted.items() if getattr(config, name) is None}
        config = build_config(settings, preset)
    return config


def examine(config: RunConfig, given: Collection[str] = ()) -> Experiment:
    """Try the env, and check that it follows the settings that were `given`, and that it fits any
    dataset and teacher."""
    spec, frame_bytes = probe(config)
    if given:  # a run that is resumed has been asked for before
        refuse_ignored(asked_for(config, given), spec)
    _check_dataset(config, spec)
    chosen = [f"{n}={v}".lower() for n, v in spec.settings.items() if getattr(config, n) is None]
    chosen = [*(config.automatic or "").split(), *(c for c in chosen if not c.endswith("=none"))]
    in_force = config.model_copy(
        update=spec.settings | {"automatic": " ".join(dict.fromkeys(chosen)) or None}
    )
    return Experiment(in_force, spec, frame_bytes, _teacher_of(config, spec))


def asked_for(config: RunConfig, given: Collection[str]) -> dict[str, Any]:
    """Return what the user chose. A preset serves all envs, so its own are left out."""
    preset = ALGORITHMS[config.algo].presets[config.preset]
    return {name: value for name, value in config if name in given and value != preset.get(name)}


def parent_of(config: RunConfig) -> Checkpoint | None:
    """What a run that fine-tunes starts from."""
    return RunFolder.to_read(config.parent, True).checkpoint() if config.parent else None


def _teacher_of(config: RunConfig, spec: EnvSpec) -> Teacher | None:
    """The run that values this one's actions, once it is known to play the same game."""
    if not (isinstance(config, TeacherConfig) and config.teacher):
        return None
    checkpoint, theirs = open_run(config.teacher, learner=True)
    if not isinstance(algorithm := ALGORITHMS[theirs.algo], Appraiser):
        able = " or ".join(name for name, each in ALGORITHMS.items() if isinstance(each, Appraiser))
        raise InputError(f"teacher = {config.teacher}: that is a run of {theirs.algo}, not {able}")
    their_spec, _ = probe(theirs)
    saved = checkpoint.read("weights"), checkpoint.read("learner")
    remarks = tuple(remarks_on_upgrade(checkpoint, theirs, their_spec))
    teacher = Teacher(theirs, their_spec, algorithm, *saved, remarks)
    teacher.check(config, spec)
    return teacher


def _env_of(dataset: Dataset, config: DatasetConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    header, older = dataset.header, _as_in_first_release(dataset.header)
    units = {"reward_scale": 1, "clip_rewards": header.clipped_rewards}  # of returns, in play too
    if header.env is None:
        if "env" not in given:
            raise InputError(f"{dataset.path} names no env; give --env, with its views and actions")
        _refuse_changes(config, given, units, f"{dataset.path} has")
        return units | older
    try:
        played = EnvConfig.model_validate(header.env)
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{dataset.path / HEADER} is broken: env.{problem['loc'][0]}"
        raise InputError(f"{where}: {problem['msg']}") from error
    is_file = is_cfg(played.env)
    # A dataset may be someone else's, and must not choose what code runs.
    if runs_code(played.env) and "env" not in given:
        place = str(config.dataset)
        trust.require(f"dataset {place}", {"env": played.env}, place)
    fixed = played.model_dump(exclude=_FREE | ({"env"} if is_file and "env" in given else set()))
    fixed |= units
    # A setting that the dataset's env had no use for is judged as for any other run.
    unused = {name for name in _AUTOMATIC if fixed[name] is None} | older.keys()
    fixed = {name: value for name, value in fixed.items() if name not in unused}
    _refuse_changes(config, given, fixed, f"{dataset.path} has")
    return fixed | older


def _as_in_first_release(header: Header) -> dict[str, Any]:
    """The settings that make play match a dataset from before they existed."""
    if header.format_version > 1:
        return {}
    return {"image_bytes": True} | (
        {"max_pool": False} if header.source.startswith("Minari ") else {}
    )


def _refuse_changes(
    config: RunConfig, given: Mapping[str, Any], fixed: Mapping[str, Any], origin: str
) -> None:
    for name, value in fixed.items():
        if name in given and getattr(config, name) not in (value, None):
            raise InputError(f"{name} = {getattr(config, name)!r}, but {origin} {value!r}")


def _check_dataset(config: RunConfig, spec: EnvSpec) -> None:
    """Refuse an env that is not the game in the dataset, or has other rules, and a dataset
    that has been damaged."""
    if not (isinstance(config, DatasetConfig) and config.dataset):
        return
    dataset = Dataset(local_path(config.dataset))
    header = dataset.header
    protocol = json.loads(json.dumps(spec.protocol))  # as a header holds it
    pairs = {
        "views": tuple([view.describe() for view in obs.views] for obs in (spec.obs, header.obs)),
        "actions": (spec.num_actions, header.num_actions),
        "clipped rewards": (spec.clip_rewards, header.clipped_rewards),
    } | {name: (protocol.get(name), value) for name, value in header.protocol.items()}
    for name, (ours, theirs) in pairs.items():
        moved = name == "env" and is_cfg(str(theirs))
        if ours != theirs and not moved:
            raise InputError(
                f"{config.env} has {name} {ours!r}, but {config.dataset} has {theirs!r}"
            )
    refuse_other_layout(dataset, config)
    dataset.verify()


def with_dataset(config: RunConfig, given: Mapping[str, Any], dataset: Path) -> dict[str, Any]:
    """The settings for learning from a dataset that was just recorded with these."""
    own = {name: value for name, value in given.items() if name not in FROM_THE_DATA}
    return own | {"env": config.env, "dataset": str(dataset), "automatic": config.automatic}


def source_of(config: OfflineConfig, given: Mapping[str, Any], dataset: Path) -> dict[str, Any]:
    """The settings of a run that records `dataset`."""
    env = set(EnvConfig.model_fields)
    source = config.source | config.model_dump(include=(env | _FOR_THE_SOURCE) & {"env", *given})
    source["record"] = str(dataset)
    source["steps"] = config.source_steps or build_config(config.source).steps
    return source
