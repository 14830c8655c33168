"""What an algorithm supplies to the runtime."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext, Policy, Weights
from playfield.learners.core.config.sections import RunConfig

if TYPE_CHECKING:
    from torch import Tensor

    from playfield.learners.core.device import Device
    from playfield.replay.table import Source

Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class NetworkNeeds:
    """What every algorithm needs. The runtime fills this in from its config."""

    weights: int = field(default=0, kw_only=True)  # roughly


@dataclass(frozen=True)
class ReplayNeeds(NetworkNeeds):
    """Warm up, then collect into a replay while learning from it at a fixed ratio."""

    warmup_steps: int
    batch_size: int
    replay_ratio: float  # samples trained per new step
    capacity: int  # rows, over all shards
    reach: int  # rows that one item spans
    cpu_samples_per_second: float  # rough speed of one learner thread, to choose worker counts


@dataclass(frozen=True)
class QueueNeeds(NetworkNeeds):
    """Collect into a queue while learning from it, with a bound on the age of what is learned."""

    rollout_steps: int
    rollouts_per_update: int
    max_lag_updates: int
    replay_ratio: float
    cpu_samples_per_second: float

    @property
    def window(self) -> int:
        """The most rollouts that may be asked for and not yet trained on."""
        return self.rollouts_per_update * (self.max_lag_updates + 1)


class Phase(NamedTuple):
    """It lasts until the counter that `unit` names has risen by `length`.

    In one of `episodes`, actors add their games to the run's dataset and nothing is learned. In one
    of `updates`, the learner reads the datasets alone. In one of `env_steps`, it reads the queue.
    """

    name: str
    unit: Literal["episodes", "updates", "env_steps"]
    length: int

    @property
    def records(self) -> bool:
        return self.unit == "episodes"

    @property
    def offline(self) -> bool:
        return self.unit == "updates"


@dataclass(frozen=True)
class RoundsNeeds(QueueNeeds):
    """Go round these phases until the budget is spent. Actors begin new games with each."""

    phases: tuple[Phase, ...]
    first: int
    update_seconds: float  # roughly, of one CPU thread on the datasets


@dataclass(frozen=True)
class DatasetNeeds(NetworkNeeds):
    """Learn from a dataset alone."""

    batch_size: int  # in steps
    cpu_samples_per_second: float


Needs = ReplayNeeds | QueueNeeds | DatasetNeeds


class Learner(Protocol):
    def update(
        self, batch: "dict[str, Tensor]", progress: float
    ) -> "tuple[dict[str, Tensor], Tensor | None]":
        """Learn from one batch, at this fraction of the budget. Returns scalar metrics, `loss`
        among them, and any priorities. All stay on the device: reading one would stall a GPU."""

    def weights(self) -> Weights:
        """A copy of what a policy needs."""

    def state(self) -> Weights:
        """A copy of all else that `restore` needs."""

    def restore(self, weights: Weights, state: Weights) -> None: ...


@runtime_checkable
class Assessor(Protocol):
    """A learner whose table holds data out."""

    def assess(self, batches: "Iterable[dict[str, Tensor]]") -> dict[str, float]:
        """Figures for all of it, `loss` among them, or none without data. Nothing is learned."""


@runtime_checkable
class Labeller(Protocol):
    """A learner that has something to say about each episode of its dataset."""

    def label(self, batch: "dict[str, Tensor]") -> dict[str, Any]: ...


@runtime_checkable
class Phased(Protocol):
    def begin(self, phase: str) -> None:
        """Called again for the same phase when a run resumes."""


class Critic(NamedTuple):
    """A trained network's opinion, in the units of the rewards that it learned from."""

    gamma: float
    values: "Callable[[Tensor], Tensor]"  # from (B, stack, bytes) to Q (B, A) or to V (B,)


class Algorithm(Protocol[Config]):
    @property
    def config_type(self) -> type[Config]: ...

    @property
    def presets(self) -> Mapping[str, Mapping[str, Any]]: ...

    def needs(self, config: Config, spec: EnvSpec) -> Needs: ...

    def table(self, config: Config, spec: EnvSpec, capacity: int) -> "Source":
        """A whole Table, if the run has actors. `capacity` is each shard's share of a replay."""

    def policy(self, config: Config, spec: EnvSpec, context: ActorContext) -> Policy: ...

    def learner(self, config: Config, spec: EnvSpec, compute: "Device", seed: int) -> Learner: ...


@runtime_checkable
class Appraiser(Protocol):
    """An algorithm whose runs can be another's teacher. Its learner has a Critic's `values`."""

    def discount(self, config: Any) -> float: ...


class Screen(Protocol):
    def print(self, text: str, /) -> None: ...

    def bar(self, unit: str, total: int) -> AbstractContextManager[Callable[[int], None]]: ...


@runtime_checkable
class Demonstrator(Protocol):
    """An algorithm that can make the dataset that it was not given."""

    def demonstrate(self, config: Any, dataset: Path, screen: Screen) -> None: ...
