"""What an algorithm supplies to the runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from actors.interfaces import EnvSpec, Policy, Seat, Weights
from learners.config import RunConfig

if TYPE_CHECKING:
    from torch import Tensor

    from learners.compute import Compute
    from replay.table import Table

Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class ReplayNeeds:
    """Warm up, then collect into a replay while learning from it at a fixed ratio."""

    warmup_steps: int
    batch_size: int
    replay_ratio: float  # samples trained per new step
    capacity: int  # rows, over all shards
    reach: int  # rows that one item spans
    cpu_samples_per_second: float  # rough speed of one learner thread, to choose worker counts


@dataclass(frozen=True)
class QueueNeeds:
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


@dataclass(frozen=True)
class DatasetNeeds:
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

    def assess(self, batch: "dict[str, Tensor]") -> "dict[str, Tensor]":
        """Scalar metrics, each summed over the batch's real steps. Nothing is learned."""


class Algorithm(Protocol[Config]):
    @property
    def config_type(self) -> type[Config]: ...

    @property
    def presets(self) -> Mapping[str, Mapping[str, Any]]: ...

    def needs(self, config: Config, spec: EnvSpec) -> Needs: ...

    def table(self, config: Config, spec: EnvSpec, capacity: int) -> "Table":
        """`capacity` is each shard's share of a replay."""

    def policy(self, config: Config, spec: EnvSpec, seat: Seat) -> Policy: ...

    def learner(self, config: Config, spec: EnvSpec, compute: "Compute", seed: int) -> Learner: ...
