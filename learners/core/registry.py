"""The name that `--algo` takes leads to an algorithm here."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any

from playfield.learners.core.algorithm import Algorithm
from playfield.learners.core.config.composed import Config
from playfield.replay.common import plugins
from playfield.replay.common.errors import InputError, unknown

_BUILT_IN = {
    "rainbow": "playfield.learners.rainbow:Rainbow",
    "dqn": "playfield.learners.rainbow:DQN",
    "a2c": "playfield.learners.a2c:A2C",
    "ppo": "playfield.learners.a2c:PPO",
    "dt-rwkv": "playfield.learners.dt_rwkv:DecisionRwkv",
    "styles": "playfield.learners.styles:Styles",
    "curiosity": "playfield.learners.curiosity:Curiosity",
}


class _Algorithms(Mapping[str, Algorithm[Any]]):
    """Each algorithm is imported when it is first asked for, since a worker needs only one."""

    def __init__(self) -> None:
        self._made: dict[str, Algorithm[Any]] = {}

    def __getitem__(self, name: str) -> Algorithm[Any]:
        if name not in self._made:
            self._made[name] = resolve_name(_BUILT_IN[name])()
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_BUILT_IN)

    def __len__(self) -> int:
        return len(_BUILT_IN)


ALGORITHMS = _Algorithms()
# The command line and the Python API have arguments of these names.
_RESERVED = {"out", "config", "callback", "loggers", "verbose", "trust", "traceback", "version"}
_RESERVED |= {"help", "print_config", "run", "checkpoint", "reschedule", "update_code"}


def algorithm_of(config: Config) -> Algorithm[Any]:
    """Return the algorithm that a config names."""
    return find_algorithm(config.algo, config.code)


def find_algorithm(name: str, code: str | None = None) -> Algorithm[Any]:
    """Return a built-in algorithm, or a plug-in from the snapshot `code`."""
    if not plugins.is_reference(name):
        if name not in ALGORITHMS:
            raise InputError(
                f"{unknown('algorithm', name, ALGORITHMS)}; name your own as module:Class"
            )
        return ALGORITHMS[name]
    kind = plugins.load("algo", name, code)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise InputError(f"algo = {name!r}: should be a subclass of playfield.Algorithm")
    if not (isinstance(kind.Config, type) and issubclass(kind.Config, Config)):
        raise InputError(f"algo = {name!r}: its Config should be a subclass of playfield.Config")
    for setting in _RESERVED & kind.Config.model_fields.keys():
        raise InputError(f"algo = {name!r}: its setting {setting!r} needs another name")
    if not kind.presets:
        raise InputError(f"algo = {name!r}: its presets should hold at least one, such as `quick`")
    with plugins.blaming("algo", name):
        return kind()
