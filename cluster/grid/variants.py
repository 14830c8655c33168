"""Each combination is tried against its env before any run starts. Those that turn out to be the
same experiment become one variant."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from playfield.actors.config import ENV_SETTINGS
from playfield.actors.envs.in_force import ignored_settings, refuse_ignored
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.envs.make import probe
from playfield.actors.settings import Mark
from playfield.cluster.backends.backend import Backend, Resources
from playfield.cluster.driver.placement import Plan
from playfield.cluster.grid.axes import Combination, axes_of
from playfield.cluster.grid.env_sets import ENV_SETS
from playfield.cluster.run.experiment import Experiment, asked_for, examine
from playfield.cluster.run.resolve import default_preset, resolve_config, source_of
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.build import build_config
from playfield.replay.common.errors import InputError
from playfield.replay.common.text import storable

_FOR_IMAGES = frozenset({"tower", "frame_size", "frame_width"})


@dataclass(frozen=True, eq=False)
class Variant:
    """A variant is a combination that has been tried, and that no other one repeats."""

    asked: Combination
    settings: dict[str, Any]  # that its runs are given, without those meant for other envs
    experiment: Experiment
    unused: frozenset[str]  # settings that make no difference to its env

    @cached_property
    def in_force(self) -> dict[str, Any]:
        """Return the settings that its runs really have, as they may be stored."""
        return storable(self.experiment.config.model_dump(exclude={"seed", "automatic"}))

    def plan(self, nodes: Sequence[Resources]) -> Plan:
        """Plan the largest stage of a run, or refuse one that does not fit these machines."""
        stages = [self.experiment]
        config = self.experiment.config
        if config.lacks_dataset and (source := source_of(config, self.settings, Path("dataset"))):
            spec, frame_bytes = self.experiment.spec, self.experiment.frame_bytes
            stages.append(Experiment(build_config(source), spec, frame_bytes))
        plans = (stage.plan(nodes) for stage in stages)
        return max(plans, key=lambda each: (len(each.homes), each.learner_threads + each.actors))


class Examiner:
    """The examiner tries a grid's combinations. It plays each env, and reads each set of plug-ins,
    only once."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._probes: dict[str, tuple[EnvSpec, float]] = {}
        self._examined: dict[tuple[str, str], Experiment] = {}
        self._codes: dict[tuple[Any, ...], str | None] = {}

    def with_code(self, each: Combination) -> Combination:
        """Pin the snapshot of its plug-ins, so that its runs share one whenever they start."""
        config = each.config
        named = [getattr(config, name) for name in config.marked(Mark.PLUGIN)]
        key = (*named, config.parent, config.dataset_place)
        if key not in self._codes:
            with each.blamed():
                self._codes[key] = resolve_config(each.settings).code
        return _rebuilt(each, each.settings | {"code": self._codes[key]})

    def pin(self, each: Combination, default: str) -> Combination:
        """Pin its code and its preset. Left to itself, a run that came while the GPUs were taken
        would choose another preset."""
        each = self.with_code(each)
        with each.blamed():
            preset = resolve_config(each.settings, default).preset
        return _rebuilt(each, each.settings | {"preset": preset})

    def variants(
        self, pinned: Sequence[Combination], nodes: Callable[[], Sequence[Resources]] | None = None
    ) -> list[Variant]:
        """Try each combination, also for its fit on any `nodes`, and return the distinct ones."""
        axes = axes_of(pinned)
        # An emulator takes a while to load, and a mistake is likelier in an id that was typed.
        in_sets = {env for envs in ENV_SETS.values() for env in envs}
        order = sorted(range(len(pinned)), key=lambda index: pinned[index].config.env in in_sets)
        by_index = {}
        with self._terminal.bar("combinations checked", len(pinned)) as advance:
            for index in order:
                with pinned[index].blamed():
                    by_index[index] = self._try(pinned[index], axes)
                    if nodes:
                        by_index[index].plan(nodes())
                advance(1)
        tried = [by_index[index] for index in sorted(by_index)]
        _refuse_ignored_by_all(tried)
        variants = _without_repeats(tried, axes)
        for name in axes:
            if all(name in each.unused for each in variants if name in each.asked.settings):
                envs = dict.fromkeys(each.experiment.config.env for each in variants)
                where = next(iter(envs)) if len(envs) == 1 else "any of these envs"
                raise InputError(f"the values of {name} all give the same run on {where}")
        return variants

    def _try(self, asked: Combination, axes: Collection[str]) -> Variant:
        config = resolve_config(asked.settings)
        key = config.model_dump_json(include={*ENV_SETTINGS, *(["code"] if config.wrapper else [])})
        if key not in self._probes:
            self._probes[key] = probe(config)
        spec, _ = self._probes[key]

        for_images = frozenset() if spec.obs.has_images else _FOR_IMAGES
        ignored = ignored_settings(asked_for(config, asked.settings), spec)
        dropped = {*ignored, *for_images.intersection(axes)}
        kept = {name: value for name, value in asked.settings.items() if name not in dropped}
        own = self.with_code(_rebuilt(asked, kept | {"code": None})) if dropped else asked

        settings = own.config.model_dump(include=set(own.settings))
        experiment = self._examine(own, self._probes[key])
        return Variant(asked, settings, experiment, for_images.union(ignored))

    def _examine(self, own: Combination, probed: tuple[EnvSpec, float]) -> Experiment:
        """Rehearsing a plug-in takes seconds, so one env stands for all that have its views."""
        key = own.config.model_dump_json(exclude={"env"}), repr(probed[0].obs)
        config = resolve_config(own.settings)
        experiment = examine(config, own.settings, probed=probed, like=self._examined.get(key))
        experiment.phases()
        # A copy of another run's weights for each would add up.
        self._examined[key] = replace(experiment, initial=None)
        return self._examined[key]


def shared_preset(found: Sequence[Combination], cluster: Backend) -> str:
    """Return the default preset of a grid. It must not differ between the values of `device`."""
    by_device = {each.config.device: each.config for each in found}
    presets = {default_preset(config, cluster) for config in by_device.values()}
    return "cluster" if presets == {"cluster"} else "quick"


def _rebuilt(each: Combination, settings: dict[str, Any]) -> Combination:
    listed = tuple(name for name in each.listed if name in settings)
    with each.blamed():
        return Combination(settings, build_config(settings), listed)


def _refuse_ignored_by_all(tried: Sequence[Variant]) -> None:
    """A value may be meant for some of the envs, but not for none."""
    followed = {pair for each in tried for pair in each.settings.items()}
    for each in tried:
        config = each.asked.config
        dropped = {name: getattr(config, name) for name in each.asked.settings.keys() & each.unused}
        for_none = {name: value for name, value in dropped.items() if (name, value) not in followed}
        refuse_ignored(for_none, each.experiment.spec)


def _without_repeats(tried: Sequence[Variant], axes: Mapping[str, set[Any]]) -> list[Variant]:
    """Keep one of the variants that have equal settings in force. An axis is unused if all of its
    values lead to that one."""
    groups = defaultdict(list)
    for each in tried:
        groups[json.dumps(each.in_force)].append(each)
    variants = []
    for group in groups.values():
        first = group[0]
        unused = {
            name
            for name in axes.keys() & first.asked.settings.keys()
            if {getattr(each.asked.config, name) for each in group} == axes[name]
        }
        variants.append(replace(first, unused=first.unused | unused))
    return variants
