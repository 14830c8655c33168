"""What an algorithm supplies to the runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from actors.interfaces import EnvSpec, Policy, Seat, Weights
from learners.config import RunConfig
from replay.prioritized import ReplaySettings

if TYPE_CHECKING:
    from torch import Tensor

    from learners.compute import Compute

Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class Needs:
    """The phases of a run (warm up, then collect while learning), and the size of its table."""

    warmup_steps: int
    batch_size: int
    replay_ratio: float  # samples trained per new step
    capacity: int  # rows, over all shards
    reach: int  # rows that one item spans
    cpu_samples_per_second: float  # rough speed of one learner thread, to choose worker counts


class Learner(Protocol):
    def update(
        self, batch: "dict[str, Tensor]", progress: float
    ) -> "tuple[dict[str, Tensor], Tensor]":
        """One gradient step, at this fraction of the budget. Returns scalar metrics, `loss` among
        them, and a priority for each row. All stay on the device: reading one would stall a GPU."""

    def weights(self) -> Weights:
        """A copy of what a policy needs."""

    def state(self) -> Weights:
        """A copy of all else that `restore` needs."""

    def restore(self, weights: Weights, state: Weights) -> None: ...


class Algorithm(Protocol[Config]):
    @property
    def config_type(self) -> type[Config]: ...

    @property
    def presets(self) -> Mapping[str, Mapping[str, Any]]: ...

    def needs(self, config: Config, spec: EnvSpec) -> Needs: ...

    def table(self, config: Config, spec: EnvSpec, capacity: int) -> ReplaySettings: ...

    def policy(self, config: Config, spec: EnvSpec, seat: Seat) -> Policy: ...

    def learner(self, config: Config, spec: EnvSpec, compute: "Compute", seed: int) -> Learner: ...
