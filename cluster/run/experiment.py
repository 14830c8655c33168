"""An experiment is a config that has been tried against its env, its dataset and its plug-ins."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from playfield.actors.envs.in_force import refuse_ignored
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.envs.make import has_emulator_threads, probe
from playfield.cluster.backends.backend import Resources
from playfield.cluster.driver.placement import Plan, Workload, make_plan
from playfield.cluster.metrics.weights_and_biases import check_wandb
from playfield.cluster.run.from_dataset import check_dataset
from playfield.cluster.run.init_from import initial_weights
from playfield.cluster.run.plugin_check import blaming_plugins, check_plugins
from playfield.cluster.run.saved import open_run, remarks_on_saved
from playfield.learners.core.algorithm import Prepared, SavedRun
from playfield.learners.core.config.composed import Config
from playfield.learners.core.factories import make_phases
from playfield.learners.core.initial_weights import InitialWeights
from playfield.learners.core.phase import Phase, fed_table
from playfield.learners.core.registry import algorithm_of


@dataclass(frozen=True)
class Experiment:
    """An experiment holds a run's settings as they are in force, and what trying them showed."""

    config: Config
    spec: EnvSpec
    frame_bytes: float  # compressed
    prepared: Prepared = field(default_factory=Prepared)
    weights: int | None = None  # of the network, where a plug-in had to be built to count them
    initial: InitialWeights | None = None

    def phases(self) -> list[Phase]:
        """Return the run's phases, with rate limiters that have not begun."""
        with blaming_plugins(self.config):
            return make_phases(self.config, self.spec)

    @property
    def has_recording_phase(self) -> bool:
        """Tell whether the run learns from episodes that it records into a dataset of its own."""
        return any(phase.records for phase in self.phases())

    @property
    def saves_replay(self) -> bool:
        """Tell whether checkpoints hold the steps of the run's table."""
        table = fed_table(self.phases())
        return table is not None and table.saved_rows() > 0

    def plan(self, nodes: Sequence[Resources], may_grow: bool = False) -> Plan:
        """Share these machines out among the run's workers, or refuse a run that does not fit."""
        weights = self.weights or self.config.count_weights(self.spec)
        has_threads = has_emulator_threads(self.config)
        speed = self.config.cpu_speed(self.spec.obs)
        workload = Workload(self.phases(), weights, self.frame_bytes, has_threads, speed)
        return make_plan(self.config, workload, nodes, may_grow)


def examine(
    config: Config,
    given: Collection[str] = (),
    has_learned: bool = False,
    probed: tuple[EnvSpec, float] | None = None,
    like: Experiment | None = None,
) -> Experiment:
    """Try the env and the plug-ins. Check that the env follows the settings that were `given`, and
    that it fits any dataset. A run that `has_learned` no longer needs its `init_from`. A grid
    passes what it has `probed` of that env already, and any experiment `like` this one, on another
    env with the same views, whose network has been tried."""
    check_wandb(config)
    spec, frame_bytes = probed or probe(config)
    if given:  # a run that is resumed has been asked for before
        refuse_ignored(asked_for(config, given), spec)
    check_dataset(config, spec)
    in_force = config.model_copy(update=spec.settings | {"automatic": _chosen_by_env(config, spec)})
    with blaming_plugins(config):
        prepared = algorithm_of(config).prepare(config, spec, _open_other_run)
    weights = like.weights if like else check_plugins(in_force, spec, prepared)
    initial = None if has_learned or like else initial_weights(in_force, spec)
    return Experiment(in_force, spec, frame_bytes, prepared, weights, initial)


def asked_for(config: Config, given: Collection[str]) -> dict[str, Any]:
    """Return what the user chose. A preset serves all envs, so its own are left out."""
    preset = algorithm_of(config).preset(config.preset)
    return {name: value for name, value in config if name in given and value != preset.get(name)}


def _chosen_by_env(config: Config, spec: EnvSpec) -> str | None:
    chosen = (config.automatic or "").split()
    for name, value in spec.settings.items():
        if getattr(config, name) is None and value is not None:
            chosen.append(f"{name}={value}".lower())
    return " ".join(dict.fromkeys(chosen)) or None


def _open_other_run(place: str) -> SavedRun:
    checkpoint, config = open_run(place, learner=True)
    spec, _ = probe(config)
    return SavedRun(config, spec, checkpoint, tuple(remarks_on_saved(checkpoint, config, spec)))
