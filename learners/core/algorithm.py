"""An algorithm tells the runtime what to build. The runtime knows none of them by name or type."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from playfield.learners.core.config import composed
from playfield.replay.common.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.actors.interfaces import Weights
    from playfield.actors.policy import Policy, PolicyContext
    from playfield.learners.core.checkpoint import Checkpoint
    from playfield.learners.core.device import LearnerContext
    from playfield.learners.core.learner import Learner
    from playfield.learners.core.phase import Phase

AnyConfig = TypeVar("AnyConfig", bound=composed.Config)


class Console(Protocol):
    """The console is where the driver tells the user what it is doing."""

    def print(self, text: str, /) -> None:
        """Show one line."""

    def bar(self, unit: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """Show a progress bar, and yield the function that advances it."""


@dataclass(frozen=True)
class SavedRun:
    """This is another run, at its latest checkpoint."""

    config: composed.Config
    spec: "EnvSpec"
    checkpoint: "Checkpoint"
    remarks: tuple[str, ...]  # what a user should know about it


class Prepared(NamedTuple):
    """This is what an algorithm loaded on the driver."""

    value: Any = None  # which every learner gets, as `context.prepared`
    remarks: tuple[str, ...] = ()  # which are shown before training


class Algorithm(Generic[AnyConfig]):
    """An algorithm is a subclass that defines `phases`, `network`, `policy` and `learner`.

    Every worker makes its own instance, so an instance should hold no state.
    """

    Config: ClassVar[type[Any]] = composed.Config
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"quick": {"steps": 1_000_000}}

    def phases(self, config: AnyConfig, spec: "EnvSpec") -> "Iterable[Phase]":
        """Return what the run does: one phase, or several that repeat in rounds."""
        raise NotImplementedError(f"{type(self).__name__} should define phases()")

    def network(self, config: AnyConfig, spec: "EnvSpec") -> "nn.Module":
        """Build the network. Its `state_dict` is what the learner sends to the actors."""
        raise NotImplementedError(f"{type(self).__name__} should define network()")

    def policy(
        self, config: AnyConfig, network: Any, context: "PolicyContext"
    ) -> "Policy[Any, Any]":
        """Build the policy that acts with this network."""
        raise NotImplementedError(f"{type(self).__name__} should define policy()")

    def learner(
        self, config: AnyConfig, network: Any, context: "LearnerContext"
    ) -> "Learner[Any, Any]":
        """Build the learner that trains this network."""
        raise NotImplementedError(f"{type(self).__name__} should define learner()")

    def prepare(
        self, config: AnyConfig, spec: "EnvSpec", open_run: Callable[[str], SavedRun]
    ) -> Prepared:
        """Load what the learners need from the driver's machine, before any worker starts."""
        return Prepared()

    def source_run(self, config: AnyConfig) -> dict[str, Any] | None:
        """Return the settings of a run that records the dataset, for when none was given."""
        return None

    def make_dataset(self, config: AnyConfig, path: Path, console: Console) -> None:
        """Write a dataset at `path`, when none was given and there is no `source_run`."""
        raise InputError(f"{config.algo} learns from recorded episodes; give --dataset")

    def discount(self, config: AnyConfig) -> float | None:
        """Return the discount of the network's values, if its runs can be another's teacher.

        The network must then return Q-values (B, A), or a tuple that ends with the values (B,).
        """
        return None

    def load_statistics(self, network: Any, state: "Weights") -> None:
        """Give a trained network whatever its outputs need from the learner's saved state."""

    def preset(self, name: str) -> dict[str, Any]:
        """Return a preset's settings. A default that a subclass's Config declares wins over the
        presets that the subclass only inherits."""
        owner: Any = next(kind for kind in type(self).mro() if "presets" in vars(kind))
        newer = [kind for kind in self.Config.mro() if kind not in owner.Config.mro()]
        declared = {field for kind in newer for field in vars(kind).get("__annotations__", ())}
        return {key: value for key, value in self.presets[name].items() if key not in declared}
