"""A setting with a list of values is an axis of a grid. Nothing here is slow to import or to run,
so a bad value is named at once."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from playfield.cluster.grid.env_sets import envs_in
from playfield.learners.core.config.build import algorithm_in, build_config
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import InputError, unknown

MAX_RUNS = 1_000
# A list of these would only repeat a run, or spread one grid over several clusters.
_ONE_VALUE = ("name", "wandb", "record", "address", "nodes", "wait_minutes")


@dataclass(frozen=True)
class Combination:
    """A combination has one value of each setting. The grid trains it with every seed."""

    settings: dict[str, Any]
    config: Config
    listed: tuple[str, ...]  # the settings in which the grid's other combinations may differ

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add to an error which combination it is about."""
        with _naming({name: self.settings[name] for name in self.listed}):
            yield


def is_grid(settings: Mapping[str, Any]) -> bool:
    """Tell whether any setting has several values."""
    return any(len(_values_of(name, value)) > 1 for name, value in settings.items())


def single_run(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of one run, or refuse those of a grid."""
    single = {}
    for name, value in settings.items():
        single[name], *others = _values_of(name, value)
        if others:
            remark = "; a run takes one class or function, which may apply several others"
            raise InputError(
                f"{name} has {1 + len(others)} values, but `train` trains one run; "
                f"`playfield.grid` trains one for each{remark if name == 'wrapper' else ''}"
            )
    return single


def combinations(settings: Mapping[str, Any]) -> list[Combination]:
    """Check every combination of the values, and return them env by env, with the first seed."""
    lists = {name: _values_of(name, value) for name, value in settings.items()}
    _check_lengths(lists)
    firsts = {name: values[0] for name, values in lists.items()}
    several = [name for name, values in lists.items() if len(values) > 1 and name != "seed"]
    axes = sorted(several, key=lambda name: (name != "env", name != "algo"))
    known = {name for algo in lists.get("algo", [None]) for name in _settings_of(algo)}
    for name in lists:
        if name not in known:
            raise unknown("setting", name, known)
    found = []
    for values in itertools.product(*(lists[name] for name in axes)):
        chosen = firsts | dict(zip(axes, values, strict=True))
        if "algo" in axes:  # a setting may be meant for only some of the algorithms
            foreign = known - _settings_of(chosen["algo"])
            chosen = {name: value for name, value in chosen.items() if name not in foreign}
        listed = tuple(name for name in axes if name in chosen)
        with _naming({name: chosen[name] for name in listed if name != "env"}):
            found.append(Combination(chosen, build_config(chosen), listed))
    return found


def seeds_of(settings: Mapping[str, Any], first: Combination) -> list[int]:
    """Check the grid's seeds, and return each once."""
    given = _values_of("seed", settings.get("seed", first.config.seed))
    return list(dict.fromkeys(build_config(first.settings | {"seed": s}).seed for s in given))


def axes_of(found: Sequence[Combination]) -> dict[str, set[Any]]:
    """Return the values of each setting, other than the env, that has several once they are read.
    `1e-3` and `0.001` are then one value."""
    axes: dict[str, set[Any]] = {}
    for each in found:
        for name in each.listed:
            axes.setdefault(name, set()).add(getattr(each.config, name))
    return {name: values for name, values in axes.items() if len(values) > 1 and name != "env"}


def _values_of(name: str, given: Any) -> list[Any]:
    """Return a setting's values as a list, with the games of any env set in place of its name."""
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, set | frozenset | Iterator):
        raise InputError(f"{name}: give several values as a list, not a {type(given).__name__}")
    if not isinstance(given, list | tuple | range):
        given = [given]
    values = list(given[: MAX_RUNS + 1])  # a range may be endless in effect
    if len(values) > MAX_RUNS:
        raise InputError(f"{name} has more values than the {MAX_RUNS:,} runs that a grid may have")
    if not values:
        raise InputError(f"{name} is an empty list; give it a value, or leave it out")
    if any(isinstance(value, list | tuple | range) for value in values):
        raise InputError(f"{name} has a list inside its list; each value is one run's")
    if name == "env":
        return [env for value in values for env in envs_in(value) or [value]]
    return values


def _check_lengths(lists: Mapping[str, Sequence[Any]]) -> None:
    lengths = {name: len(values) for name, values in lists.items() if len(values) > 1}
    for name in _ONE_VALUE:
        if name in lengths:
            raise InputError(f"{name} takes one value, which is for all runs of a grid")
    count = math.prod(lengths.values())
    if count > MAX_RUNS:
        factors = " × ".join(f"{length} of {name}" for name, length in lengths.items())
        raise InputError(
            f"{count:,} runs are more than the {MAX_RUNS:,} that a grid may have ({factors})"
        )


def _settings_of(algo: Any) -> set[str]:
    return set(algorithm_in({"algo": algo}).Config.model_fields)


@contextmanager
def _naming(values: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        unsaid = [name for name in values if not str(error).startswith(f"{name} = ")]
        cause = error.__cause__
        is_one_bad_value = isinstance(cause, ValidationError) and cause.errors()[0]["loc"]
        if is_one_bad_value or not unsaid:
            raise
        where = ", ".join(f"{name} = {values[name]}" for name in unsaid)
        raise type(error)(f"{error} (in the run with {where})") from cause
