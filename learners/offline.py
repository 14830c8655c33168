"""The settings of algorithms that learn from a dataset."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from actors.config import Count
from learners.config import NetworkConfig, Place

if TYPE_CHECKING:
    from replay.parts import Entry


class DatasetConfig(NetworkConfig):
    """Dataset"""

    source: ClassVar[dict[str, Any]]  # the run whose games are the dataset, if none is given

    dataset: Place = None
    """The episodes to learn from, which also give the env. Without it, a first run records some."""
    source_steps: Count | None = Field(None, ge=1, le=10**12)
    """Environment steps of that first run; auto is its preset's."""
    first_episodes: Count | None = Field(None, ge=1)
    """Use only this many, the oldest."""
    hold_out_every: Count = Field(20, ge=0)
    """One episode in this many is scored and never trained on; 0 trains on all."""

    @property
    def offline(self) -> bool:
        return True

    def fitted_to(self, episodes: "Sequence[Entry]") -> dict[str, Any]:
        """Values for the automatic settings that follow from the training episodes."""
        return {}

    def remarks_on(self, returns: Sequence[float]) -> list[str]:
        """What a user should know about training episodes with these returns."""
        return []

    @model_validator(mode="after")
    def _check_dataset(self) -> Self:
        if self.hold_out_every == 1:
            raise ValueError("hold_out_every = 1 leaves no episode to train on")
        if self.record and self.offline:
            raise ValueError("record keeps a run's training games, and offline training plays none")
        return self


class FinetuneConfig(DatasetConfig):
    """Online fine-tuning"""

    inherited: ClassVar[tuple[str, ...]]  # the settings that the weights depend on

    finetune: Place = None
    """Go on from this run's latest checkpoint, learning also from the agent's own games."""
    capacity: Count = Field(40_000, ge=1, le=10**10)
    """Steps of those games that the replay holds. It keeps the highest returns."""
    replay_ratio: float = Field(3, gt=0, le=10_000)
    """Steps trained on for each new step."""
    online_share: float = Field(0.75, gt=0, le=1)
    """The share of each batch that comes from the replay once it is full; the rest is dataset."""

    @property
    def offline(self) -> bool:
        return self.finetune is None

    @property
    def parent(self) -> str | None:
        return self.finetune
